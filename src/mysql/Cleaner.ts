import type mysql from "mysql2"
import { chooseRepeats, succeeds } from "../session/repeats.js"
import type { Run, Statement, WireContext } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { readAssignments, readExtras, readVariables, TRACKER } from "./baseline.js"
import { type ClientInternals, internalsOf } from "./internals.js"
import { type Line, type Listener, RESET } from "./Line.js"

/**
 * Clears the locks, the insert id, the row counts and the warnings, none of which the server reports as a change.
 * Nor does it report `@x := 1`, so this overflows, and fails, if there is a user variable.
 */
const WIPE =
  "SET last_insert_id = (RELEASE_ALL_LOCKS() + (SELECT EXP(1000 * COUNT(*)) FROM information_schema.USER_VARIABLES) < 0)"
/** A reset leaves `FOUND_ROWS()` as it was, and a subquery does not. */
const FORGET_ROWS = "last_insert_id = (SELECT MAX(0))"
/** Fails unless a reset has just turned the tracker off. */
const TRACK = `@@session.${TRACKER} = IF(@@session.${TRACKER} = @@global.${TRACKER}, 1, NULL)`

/** One pool's knowledge: whether any statement has asked for a sequence's last value, which only a reset forgets. */
export interface Habits {
  readsSequences: boolean
}

/**
 * Knows what a session needs after a loan. A wipe keeps its prepared statements, and serves when the server reports
 * no change. A reset undoes the rest.
 */
export class Cleaner {
  #owed = false
  private used = false
  private changed = false
  /** A statement of a kind that can change the database, the role or the character set has run. */
  private unusual = false
  private wiped = false
  private canWipe = false
  private tracks = false
  private restoreSql = ""
  private repeats: ReadonlyArray<Statement> = []
  private readonly bytes = { wipe: RESET, restore: RESET, again: RESET }
  private charset = 0
  private readonly internals: ClientInternals

  constructor(
    private readonly client: mysql.Connection,
    private readonly line: Line,
    private readonly context: WireContext,
    private readonly habits: Habits
  ) {
    this.internals = internalsOf(client)
  }

  get owed(): boolean {
    return this.#owed
  }

  get dirty(): boolean {
    return this.#owed || this.used
  }

  /** Whether the cleaning can do without a reply between its parts, and without a check afterwards. */
  get isQuick(): boolean {
    return !this.unusual && this.repeats.length === 0
  }

  get needsReset(): boolean {
    return this.changed || this.unusual || !this.canWipe || this.habits.readsSequences
  }

  /** A statement that fails if the session is not clean after it, for a borrower's text to follow. */
  get gate(): string | undefined {
    return !this.needsReset ? WIPE : this.tracks ? this.restoreSql : undefined
  }

  /** Call it before looking at `owed`: the loan's first statement may need more than the last cleaning gave. */
  expect(traits: Traits): void {
    this.habits.readsSequences ||= traits.readsSequences
    this.#owed ||= !this.used && this.wiped && this.habits.readsSequences
  }

  note(traits: Traits): void {
    this.used = true
    this.unusual ||= !traits.ordinary
  }

  noteChange(): void {
    this.changed = this.used = true
  }

  endLoan(): void {
    this.#owed ||= this.used
    this.used = false
  }

  /** Writes the reset that `gate` follows, if one is needed. */
  sendReset(listener: Listener): void {
    this.line.send(RESET, (error) => {
      this.internals._statements.clear()
      this.internals.config.charsetNumber = this.charset
      listener(error)
    })
  }

  /** Notes how a cleaning has ended. */
  cleaned(wasReset: boolean, error: Error | undefined): void {
    this.#owed = error !== undefined
    this.wiped = !wasReset
    if (error) this.changed = true
    else if (wasReset) this.changed = this.unusual = false
  }

  /** Writes one cleaning. With `together` its two commands go in one packet. */
  send(together: boolean, done: Listener): void {
    const resets = this.needsReset
    let failure: Error | undefined
    const finish: Listener = (error) => {
      this.cleaned(resets, failure ?? error)
      done(failure ?? error)
    }
    if (!resets) return this.line.send(this.bytes.wipe, finish)
    const restore = (): void => this.line.send(this.bytes.restore, finish)
    this.sendReset((error) => {
      failure = error
      if (!together) this.line.whenFree(restore)
    })
    if (together) restore()
  }

  /** Writes the cleaning behind a loan's last statement, whose reply may yet show that a wipe was not enough. */
  sendAfterLast(done: () => void): void {
    this.send(true, () => {
      this.used = this.changed || this.#owed
      this.#owed = false
      done()
    })
  }

  /** Cleans, with a reset if a wipe does not do. */
  private sendUntilClean(together: boolean, done: Listener): void {
    const wipes = !this.needsReset
    this.send(together, (error) => (error && wipes ? this.send(together, done) : done(error)))
  }

  /** Gives true if the loan may have changed what no cleaning restores. */
  async clean(run: Run, together: boolean): Promise<boolean> {
    const { unusual } = this
    await this.command((done) => this.sendUntilClean(together, done))
    for (const statement of this.repeats) {
      const [row] = await run(statement)
      const missed = this.context.classify(statement.text).takesLock && row?.length === 1 && row[0] === "0"
      if (missed) throw new Error("a lock that its set-up took is somebody else's now")
    }
    // Running again, they may have set a variable to another value than the first time.
    if (this.repeats.length > 0) await this.restoreAgain()
    this.used = this.changed = false
    return unusual
  }

  /** It resets only if it must: MariaDB no longer counts a connection that was reset against its user's limit. */
  async adopt(run: Run, setUp: ReadonlyArray<Statement>, together: boolean): Promise<void> {
    const texts = setUp.map(({ text, values }) => this.client.format(text, values as Array<never>))
    this.charset = this.internals.config.charsetNumber
    const variables = await readVariables(run)
    const sources = [...texts, variables.session.get("init_connect") ?? ""]
    const extras = await readExtras(run, variables.session, sources)
    const list = [...(await readAssignments(run, variables, sources)), ...extras, FORGET_ROWS]
    // The trials make the server report a character set that `init_connect` chose, which mysql2 would take up.
    this.internals.config.charsetNumber = this.charset
    this.tracks = variables.session.has(TRACKER)
    this.restoreSql = `SET ${[...list, ...(this.tracks ? [TRACK] : [])].join(", ")}`
    this.bytes.wipe = this.line.statement(WIPE)
    this.bytes.restore = this.line.statement(this.restoreSql)
    this.bytes.again = this.line.statement(`SET ${[...list, ...(this.tracks ? [`${TRACKER} = 1`] : [])].join(", ")}`)

    this.canWipe = false
    const fromServer = /\b(temporary|get_lock|prepare)\b/i.test(sources.at(-1)!) ? [sources.at(-1)!] : []
    const repeats = (this.repeats = await this.chooseRepeats(run, [...fromServer, ...texts], together))
    await this.restoreAgain()
    const mayWipe = this.tracks && repeats.length === 0 && this.context.reset === "auto"
    this.canWipe = mayWipe && (await succeeds(this.command((done) => this.line.send(this.bytes.wipe, done))))
    this.used = this.changed = this.unusual = false
    if (!this.canWipe) await this.clean(run, together)
  }

  /** Past mysql2, which would change its own encoding to a character set that `init_connect` chose. */
  private restoreAgain(): Promise<void> {
    return this.command((done) => this.line.send(this.bytes.again, done))
  }

  /** What SET does is restored by value, so only other statements may need to run again. */
  private async chooseRepeats(run: Run, texts: ReadonlyArray<string>, together: boolean): Promise<Array<Statement>> {
    const { classify } = this.context
    const temporaryTables = async (): Promise<string> =>
      String(await run({ text: "SHOW SESSION STATUS LIKE 'Com_create_temporary_table'" }))
    const reset = (): Promise<void> => this.command((done) => this.send(together, done))
    const keepsLocks = !texts.some((text) => /\brelease_(all_)?lock/i.test(text))
    if (texts.every((text) => classify(text).single && classify(text).verb === "set")) return []
    const made = await temporaryTables()
    const setUp = texts.map((text) => ({ text }))
    const repeats = await chooseRepeats(setUp, {
      syntax: "mysql",
      classify,
      clean: reset,
      mayBeNeeded: (text) => (keepsLocks && classify(text).takesLock) || classify(text).callsRoutine,
      attempt: async (statement, readOnly) => {
        if (classify(statement.text).verb === "set") throw new Error("not needed")
        await run({ text: `SET SESSION TRANSACTION READ ${readOnly ? "ONLY" : "WRITE"}` })
        await run(statement)
      },
      isRestored: async () => (await temporaryTables()) === made
    })
    await reset()
    return repeats
  }

  private command(send: (done: Listener) => void): Promise<void> {
    return new Promise((resolve, reject) => {
      const { stream } = this.internals
      const closed = (): void => reject(new Error("the server closed the connection"))
      stream.once("close", closed)
      const done: Listener = (error) => (stream.off("close", closed), error ? reject(error) : resolve())
      this.line.whenFree(() => send(done))
    })
  }
}
