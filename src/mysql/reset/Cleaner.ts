import type mysql from "mysql2"
import { property } from "../../diagnostics/words.js"
import { isRejected, type Link, type Run, type Statement, type WireContext } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { readAssignments, readStoppedClock, readVariables, ROLE, setRole, TRACKER, type Variables } from "./baseline.js"
import { CannotClean, refuseRows } from "../../session/CannotClean.js"
import { type ClientInternals, internalsOf, makeQuery, startUntraced } from "../compat/internals.js"
import { ALLOW_SCRIPTS, FORBID_SCRIPTS, type Pipeline, type Listener, RESET } from "../protocol/Pipeline.js"
import {
  areAllNamed,
  chooseRepeats,
  findHiddenCode,
  holdsAny,
  readHoldings,
  refuseHiddenVariables,
  type Step,
  stepsOf
} from "./chooseRepeats.js"
import { assigns, overrides, type Repeat, repeat } from "./repeats.js"
import { creating, namesIn, PORTABLE_TEXT, readDefinitions, readRefill, readRoutineTexts } from "./temporaryTables.js"
import { type Describe, readUserVariables } from "./userVariables.js"

const MARK = "@effect_connection_pool"
/** A reset leaves `FOUND_ROWS()` as it was. This overwrites it, and the reset then drops the variable. */
const FORGET_ROWS = `SELECT 1 INTO ${MARK}`
/** MariaDB's reset keeps the texts that its profiler has recorded. It trims them after each statement that it records. */
const FORGET_PROFILES = ["SET profiling = 1, profiling_history_size = 0", "DO 0", "SET profiling = 0"]
/** The server is going down, or somebody has killed the statement or the session. */
const interruptions = new Set<unknown>([1053, 1317, 1927])

/** The server, or a proxy, has said no to one of our commands. */
const isRefusal = (error: unknown): boolean => {
  const errno = property(isRejected(error) ? property(error, "cause") : error, "errno")
  return typeof errno === "number" && errno > 0 && !interruptions.has(errno)
}

const isTaken = (work: Promise<unknown>): Promise<boolean> =>
  work.then(
    () => true,
    (error) => (isRefusal(error) ? false : Promise.reject(error))
  )

/** What surrounds the reset in one way of cleaning. */
interface Recipe {
  /** It has only what proxies understand, and relies on a look at the session afterwards. */
  readonly isPlain: boolean
  /** These come before the reset, in its packet. */
  readonly before?: ReadonlyArray<Buffer>
  /** The same, after a loan in which the server reported a change. */
  readonly beforeIfChanged?: ReadonlyArray<Buffer>
  /** These follow the reset. The last is the SET that restores the variables. */
  readonly restore: ReadonlyArray<Buffer>
  /** The same as a script that fails unless a reset came just before it, so that a borrower's text can follow. */
  readonly gate?: ReadonlyArray<string> | undefined
}

/** Cleans a session after a loan: a reset, since the server reports too few changes for anything less, and a restore. */
export class Cleaner {
  #owed = false
  private used = false
  private changed = false
  /** A statement of a kind that can change the database or the character set has run. */
  private unusual = false
  private recipe: Recipe = { isPlain: true, restore: [] }
  private repeats: ReadonlyArray<Repeat> = []
  /** How the session was before any `onConnect`, which is where the repeats start from. */
  private login: { readonly variables: Variables; readonly restore: ReadonlyArray<Buffer> } | undefined = undefined
  /** These follow the repeats, and bring back how the set-up ended. */
  private afterRepeats: ReadonlyArray<Buffer> = []
  private readonly database: string | undefined
  private charset = 0
  /** The running statement, if its text shows no change to the session. */
  private innocent: Statement | undefined = undefined
  /** Such statements of the set-up that changed it all the same. */
  private readonly changers = new WeakSet<Statement>()
  private readonly internals: ClientInternals

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    private readonly context: WireContext,
    private readonly link: Link,
    /** Commands may be written ahead of the replies to earlier ones. */
    private readonly pipelines: boolean
  ) {
    this.internals = internalsOf(client)
    this.database = client.config.database
  }

  get owed(): boolean {
    return this.#owed
  }

  get dirty(): boolean {
    return this.#owed || this.used
  }

  /** Whether the cleaning can do without a reply between its parts, and without a check afterwards. */
  get isQuick(): boolean {
    return this.pipelines && !this.recipe.isPlain && !this.unusual && this.afterRepeats.length === 0
  }

  get gate(): ReadonlyArray<string> | undefined {
    return this.isQuick ? this.recipe.gate : undefined
  }

  note(statement: Statement, traits: Traits, settingUp: boolean): void {
    this.used = true
    this.unusual ||= !traits.ordinary
    this.innocent = settingUp && traits.ordinary && !assigns.test(statement.text) ? statement : undefined
  }

  /** The running statement belongs to the set-up, and only the server can tell whether it changes the session. */
  get isWatching(): boolean {
    return this.innocent !== undefined
  }

  /** The server says that the running statement has changed the session. */
  noteChange(): void {
    this.changed = true
    if (this.innocent) this.changers.add(this.innocent)
  }

  endLoan(): void {
    this.#owed ||= this.used
    this.used = false
  }

  /** Writes the reset that `gate` follows. */
  sendReset(listener: Listener): void {
    const before = this.changed ? this.recipe.beforeIfChanged : this.recipe.before
    this.changed = false
    for (const bytes of before ?? []) this.pipeline.send(bytes, () => {})
    this.pipeline.send(RESET, (error) => {
      this.internals._statements.clear()
      this.internals.config.charsetNumber = this.charset
      listener(error)
    })
  }

  /** Notes how a cleaning has ended. */
  cleaned(error: Error | undefined): void {
    this.#owed = error !== undefined
    this.unusual &&= this.#owed
  }

  /** Writes one cleaning, in one packet where it may. */
  send(done: Listener, restore = this.recipe.restore): void {
    const { pipeline, pipelines } = this
    let failure: Error | undefined
    let answered = 0
    const hear: Listener = (error) => {
      const next = restore[answered++]
      failure ??= error
      if (!next) {
        this.cleaned(failure)
        done(failure)
      } else if (!pipelines) pipeline.whenFree(() => pipeline.send(next, hear))
    }
    this.internals.stream.cork()
    this.sendReset(hear)
    if (pipelines) for (const bytes of restore) pipeline.send(bytes, hear)
    this.internals.stream.uncork()
  }

  /** Writes the cleaning behind a loan's last statement. */
  sendAfterLast(done: () => void): void {
    this.send((error) => {
      this.used = error !== undefined
      this.#owed = false
      done()
    })
  }

  /** Gives true if the loan may have changed what the cleaning does not restore. */
  async clean(run: Run): Promise<boolean> {
    const { unusual, recipe, pipelines, repeats, login } = this
    await this.reset(this.afterRepeats.length > 0 ? login!.restore : recipe.restore)
    for (const each of repeats)
      await repeat(each, { run, classify: this.context.classify, variables: login!.variables })
    for (const bytes of this.afterRepeats) await this.command(bytes)
    this.used = false
    // That look at the session also overwrites FOUND_ROWS().
    return unusual || recipe.isPlain || !pipelines
  }

  /** Learns what the session is like now, and proves that a cleaning brings that back. */
  async adopt(run: Run, setUp: ReadonlyArray<Statement>): Promise<void> {
    this.innocent = undefined
    this.charset = this.internals.config.charsetNumber
    try {
      await this.learn(run, setUp)
    } catch (error) {
      if (!isRefusal(error)) throw error
      throw new CannotClean(`the server refuses a part of the cleaning (${(error as Error).message})`, undefined, error)
    }
  }

  private async learn(run: Run, setUp: ReadonlyArray<Statement>): Promise<void> {
    const variables = await readVariables(run)
    const steps: Array<Step> = [
      ...stepsOf(variables.get("init_connect")!, false),
      ...setUp.flatMap((statement) =>
        stepsOf(this.client.format(statement.text, statement.values as Array<never>), this.changers.has(statement))
      )
    ]
    const texts = steps.map(({ text }) => text)
    const left = steps.length > 0 && {
      clock: await readStoppedClock(run, variables),
      variables: await readUserVariables(run, this.describe, variables, texts),
      holdings: await readHoldings(run, texts)
    }

    const { classify } = this.context
    const hasTables = left && left.holdings.tables > 0
    const lacksVariables = left && !left.variables.areAll
    const hiddenCode = hasTables || lacksVariables ? await findHiddenCode(steps, run, classify) : new Set<Step>()
    if (lacksVariables) refuseHiddenVariables(hiddenCode)
    const inRoutines = hasTables && hiddenCode.size > 0 ? await readRoutineTexts(run) : []
    const tables = hasTables
      ? await readDefinitions(run, namesIn([...texts, ...inRoutines]))
      : new Map<string, string>()
    const refill = await readRefill(run, tables).catch(refuseRows)
    const mustRepeat = left && holdsAny(left.holdings)

    this.recipe = { isPlain: true, restore: [] }
    this.repeats = this.afterRepeats = []
    if (left) await this.reset()
    const defaults = left ? await readVariables(run) : variables
    const touched = mustRepeat ? [...texts, ...overrides(variables, false), PORTABLE_TEXT] : texts
    const { chosen, all } = await readAssignments(run, variables, defaults, touched)
    const extras = left ? [...Array.from(left.variables.values, (pair) => pair.join(" = ")), ...left.clock] : []
    const tryFull = async (): Promise<void> =>
      this.tryRecipe(run, await this.fullRecipe(variables, [...all, ...extras]))
    if (this.link !== "direct" || !(await isTaken(tryFull()))) {
      const restore = [this.pipeline.statement(`SET ${[...chosen, ...extras].join(", ")}`)]
      await this.tryRecipe(run, { isPlain: true, restore })
    }
    const login = (this.login ??= { variables, restore: this.recipe.restore })
    if (!mustRepeat) return

    // Tables alone can be made from their definitions, with no statement of the set-up run again.
    const hasOnlyTables = !left.holdings.others.some(Boolean) && areAllNamed(steps, tables, left.holdings.tables)
    const creates = hasOnlyTables ? creating(tables) : undefined
    // A reset keeps the database.
    const movesOn = this.database && steps.some(({ text }) => classify(text).verb === "use")
    if (movesOn) steps.unshift({ text: `USE ${this.client.escapeId(this.database)}`, changedSession: false })
    if (!creates)
      this.repeats = await chooseRepeats(steps, {
        run,
        classify,
        variables,
        wanted: { ...left, tables, hiddenCode },
        restart: () => this.reset(login.restore),
        readUserVariables: () => readUserVariables(run, this.describe, variables, texts)
      })
    const changesRole =
      variables.get(ROLE) !== login.variables.get(ROLE) || texts.some((text) => /\brole\b/i.test(text))
    const role = variables.has(ROLE) && changesRole ? [this.pipeline.statement(setRole(variables))] : []
    // The repeats may have needed a variable that the set-up went on to clear.
    const cleared = [...(await readUserVariables(run, this.describe, variables, texts)).values.keys()].filter(
      (name) => !left.variables.values.has(name)
    )
    const clear = cleared.length > 0 ? [`SET ${cleared.map((name) => `${name} = NULL`).join(", ")}`] : []
    const refilling =
      refill.length > 0
        ? [
            "SET NAMES utf8mb4",
            `${PORTABLE_TEXT}, ${overrides(variables, true).join(", ")}`,
            ...(creates ?? []),
            ...refill
          ]
        : []
    const commands = (texts: Array<string>): Array<Buffer> => texts.map((sql) => this.pipeline.statement(sql))
    this.afterRepeats = [...commands(refilling), ...role, ...commands(clear), this.recipe.restore.at(-1)!]
    await this.clean(run)
  }

  /** A reset keeps the role and the resource group, and a stored function can change either. */
  private async fullRecipe(variables: Variables, assignments: ReadonlyArray<string>): Promise<Recipe> {
    const { pipeline } = this
    const isMariadb = variables.has("in_transaction")
    const group = "SET RESOURCE GROUP USR_default"
    const tracks = variables.has(TRACKER)
    const set = (tracker: string): string =>
      `SET ${[...assignments, ...(tracks ? [`@@session.${TRACKER} = ${tracker}`] : [])].join(", ")}`
    // A reset drops the mark that is set just before it, and turns the tracker off. Without one, this fails.
    const gatedSet = set(`IF(${MARK} IS NULL AND NOT @@session.${TRACKER}, 1, 2)`)
    const takes = async (...commands: Array<Buffer>): Promise<boolean> =>
      (await Promise.all(commands.map((bytes) => isTaken(this.command(bytes))))).every(Boolean)
    const toggles = this.internals.config.multipleStatements ? [] : [ALLOW_SCRIPTS, FORBID_SCRIPTS]
    const [hasGroups, hasGate] = await Promise.all([
      !isMariadb && takes(pipeline.statement(group)),
      this.pipelines && tracks && takes(pipeline.statement(gatedSet), ...toggles)
    ])
    const first = [...(variables.has(ROLE) ? [setRole(variables)] : []), ...(hasGroups ? [group] : [])]
    const restore = [...first, set("1")].map((sql) => pipeline.statement(sql))
    const ahead = (texts: Array<string>): Array<Buffer> =>
      this.pipelines ? texts.map((sql) => pipeline.statement(sql)) : []
    const before = ahead([FORGET_ROWS])
    const beforeIfChanged = ahead([...(isMariadb ? FORGET_PROFILES : []), FORGET_ROWS])
    return { isPlain: false, before, beforeIfChanged, restore, gate: hasGate ? [...first, gatedSet] : undefined }
  }

  /**
   * Some proxies answer a reset without passing it on. Others take a SET that they do not understand, and then refuse
   * the next query.
   */
  private async tryRecipe(run: Run, recipe: Recipe): Promise<void> {
    this.recipe = recipe
    const together = this.pipelines && !recipe.isPlain
    const marked = this.command(this.pipeline.statement(together ? FORGET_ROWS : `SET ${MARK} = 1`))
    if (!together) await marked
    const cleaned = this.reset()
    if (!together) await cleaned
    const looked = run({ text: `SELECT ${MARK} LIMIT 1` })
    // No reply may be left on its way when another recipe is tried.
    await Promise.allSettled([marked, cleaned, looked])
    const [, , [row]] = await Promise.all([marked, cleaned, looked])
    if (row?.[0] !== null) throw new CannotClean("the server answers COM_RESET_CONNECTION, but keeps the session")
    this.used = false
  }

  private reset(restore?: ReadonlyArray<Buffer>): Promise<void> {
    return this.whenAnswered((done) => this.send(done, restore))
  }

  /** Past mysql2, which would change its own encoding to a character set that `init_connect` chose. */
  private command(bytes: Buffer): Promise<void> {
    return this.whenAnswered((done) => this.pipeline.send(bytes, done))
  }

  private readonly describe: Describe = async (sql) => {
    let columns: unknown
    await this.whenAnswered((done) => {
      const query = makeQuery({ sql }, (error, _, fields) => {
        columns = fields
        done((error as Error | null) ?? undefined)
      })
      startUntraced(this.client, query)
    })
    return columns as Array<mysql.FieldPacket>
  }

  private whenAnswered(send: (done: Listener) => void): Promise<void> {
    return new Promise((resolve, reject) => {
      const { stream } = this.internals
      const closed = (): void => reject(new Error("the server closed the connection"))
      stream.once("close", closed)
      const done: Listener = (error) => (stream.off("close", closed), error ? reject(error) : resolve())
      this.pipeline.whenFree(() => send(done))
    })
  }
}
