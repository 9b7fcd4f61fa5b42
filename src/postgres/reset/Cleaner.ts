import type { Link, WireContext } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { encode } from "../compat/internals.js"
import { type Step, step } from "../protocol/Pipeline.js"
import { CHECK_SEQUENCES, FOUND_CACHE, Sequences } from "./Sequences.js"

const FOUND_PREPARED = "effect-connection-pool: harmless; it drops what a routine has prepared"
/** Fails if SQL's PREPARE has left a statement. To drop those is slow, and so is done only where that happens. */
export const CHECK_PREPARED = `(SELECT ('${FOUND_PREPARED}: ' || from_sql)::int
  FROM pg_catalog.pg_prepared_statements WHERE from_sql LIMIT 1)`

const texts = {
  // A transaction of its own, so that the failure of a later statement cannot undo it.
  begin: "BEGIN",
  settings: "RESET ALL",
  login: "SET SESSION AUTHORIZATION DEFAULT",
  role: "RESET ROLE",
  cursors: "CLOSE ALL",
  channels: "UNLISTEN *",
  tables: "DISCARD TEMP",
  caches: CHECK_SEQUENCES,
  sequences: "DISCARD SEQUENCES",
  locks: `SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1), ${CHECK_PREPARED}`,
  commit: "COMMIT"
}
type Part = keyof typeof texts

const nameOf = (part: string): string => `effect_connection_pool_${part}`
const cleaning = (step: Step): Step => ({ ...step, cleans: true })
const own = (text: string): Step => cleaning(step(text))

/** Stands where the new seed of `random()` goes, as a binary double. */
export const SEED = Buffer.from("(a seed)")
export const newSeed = (bytes: Buffer, at: number): Buffer => (bytes.writeDoubleBE(Math.random() * 2 - 1, at), bytes)

const run = (named: boolean, ...parts: Array<Part>): Step => ({
  count: parts.length,
  cleans: true,
  bytes: encode((protocol) => {
    for (const part of parts) {
      if (!named) protocol.parse({ text: texts[part] })
      protocol.bind({ statement: named ? nameOf(part) : undefined, values: part === "locks" ? [SEED] : [] })
      protocol.execute({})
    }
  })
})

const makeSteps = (named: boolean): Record<"begin" | "login" | "rest" | "caches" | "sequences" | "commit", Step> => ({
  begin: run(named, "begin", "settings"),
  login: run(named, "login"),
  rest: run(named, "role", "cursors", "channels", "tables", "locks"),
  caches: run(named, "caches"),
  sequences: run(named, "sequences"),
  commit: run(named, "commit")
})
const [named, unnamed] = [makeSteps(true), makeSteps(false)]
const SEED_FROM_END = named.rest.bytes.length - named.rest.bytes.indexOf(SEED)

/** Prepares each text, in place of any statement that has its name. */
export const prepareAll = (byPart: Record<string, string>, name: (part: string) => string): Buffer =>
  encode((protocol) => {
    for (const [part, text] of Object.entries(byPart)) {
      protocol.close({ type: "S", name: name(part) })
      protocol.parse({ name: name(part), text })
    }
  })

const parseAll = prepareAll(texts, nameOf)
const WHICH_PROCESS = own("SELECT pg_catalog.pg_backend_pid()")
const BEGIN = own("BEGIN")
const DISCARD_ALL = own("DISCARD ALL")
const DEALLOCATE_ALL = own("DEALLOCATE ALL")
/** Those of SQL's PREPARE. The statements that a driver has named stay, since it goes on using them. */
const DEALLOCATE = own(`DO $$ DECLARE it text; BEGIN
  FOR it IN SELECT name FROM pg_catalog.pg_prepared_statements WHERE from_sql
  LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', it); END LOOP; END $$`)

const NO_SUCH_STATEMENT = "26000"
/** Our statements were dropped, a timeout or a cancel struck, or an earlier cleaning had failed. */
export const passingErrors = new Set<unknown>([NO_SUCH_STATEMENT, "57014", "25P02"])
export const RESTORE_SETTINGS = "SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text($1)"
const restoring = (settings: string | undefined): Array<Step> =>
  settings ? [cleaning(step(RESTORE_SETTINGS, [settings]))] : []
const MOST_FAILURES = 4

/** What a cleaning does for the sake of the connection's set-up, before and after its own steps. */
export interface SetUpSteps {
  readonly before: ReadonlyArray<Step>
  readonly after: ReadonlyArray<Step>
  readonly prepares: boolean
  /** The settings to restore last, as JSON. */
  readonly settings?: string | undefined
}

export interface CleanerEvents {
  /** The server has dropped every prepared statement. */
  deallocated(): void
  /** A cleaning ran in this server process. */
  ranIn(pid: string): void
}

/** Knows whether a session needs cleaning, and makes the steps that do it. */
export class Cleaner {
  readonly sequences = new Sequences()
  #owed = false
  private used = false
  /** Whether the server has the cleaning's own statements. When they are lost, so are those that pg has named. */
  private statements: "unprepared" | "prepared" | "lost" = "unprepared"
  private failures = 0
  private mayHavePrepared = false
  private routinesPrepare = false
  private changedSchema = false
  private loginChanged = false
  private given: ReadonlyArray<Step> = []
  private givenSettings: string | undefined = undefined
  #settings: ReadonlyArray<string> | undefined = []
  private setUp: SetUpSteps = { before: [], after: [], prepares: false }
  #onlyDiscards: boolean

  constructor(
    private readonly context: WireContext,
    private readonly events: CleanerEvents,
    onlyDiscards: boolean
  ) {
    this.#onlyDiscards = onlyDiscards
  }

  get owed(): boolean {
    return this.#owed
  }

  get dirty(): boolean {
    return this.#owed || this.used
  }

  /** `DISCARD ALL` serves in place of the usual steps: the server refuses one, or they would not reach every server. */
  get onlyDiscards(): boolean {
    return this.#onlyDiscards
  }

  /** The cleaning that is owed needs a round trip of its own, or may have temporary objects to drop, which takes locks. */
  get mayBeSlow(): boolean {
    return this.#owed && (this.changedSchema || this.#onlyDiscards)
  }

  /** The next cleaning drops the borrowers' named statements too. */
  get dropsNames(): boolean {
    return this.#onlyDiscards || this.statements === "lost"
  }

  /** What to restore after a reset of settings, in turn. `undefined` when that is not all there is to it. */
  get settings(): ReadonlyArray<string> | undefined {
    return this.dropsNames || this.routinesPrepare || this.failures > 0 ? undefined : this.#settings
  }

  /** The settings that the session had before any set-up, as JSON. */
  keepGiven(settings: string | undefined): void {
    this.givenSettings = settings
    this.given = restoring(settings)
    this.collectSettings()
  }

  keepSetUp({ before, after, prepares, settings }: SetUpSteps): void {
    const steps = [...after.map(cleaning), ...restoring(settings)]
    this.setUp = { before: before.map(cleaning), after: steps, prepares, settings }
    this.collectSettings()
  }

  private collectSettings(): void {
    const { after, settings } = this.setUp
    const hasOtherSteps = after.length > (settings ? 1 : 0)
    this.#settings = hasOtherSteps ? undefined : [this.givenSettings, settings].filter((json) => json !== undefined)
  }

  /** Notes a borrower's statement. */
  note(traits: Traits): void {
    this.used = true
    this.sequences.note(traits)
    this.mayHavePrepared ||= traits.prepares
    this.changedSchema ||= traits.verb === "create"
  }

  noteTag(tag: string): void {
    this.changedSchema ||= tag.startsWith("CREATE") || tag.startsWith("ALTER")
    if (tag === "DISCARD ALL" || tag === "DEALLOCATE ALL") this.deallocated()
  }

  /** The server has reported a change of the session's user. */
  noteLogin(): void {
    this.loginChanged = true
  }

  endLoan(leftSomething: boolean = this.used): void {
    this.#owed ||= leftSomething
    this.used = false
    this.sequences.endLoan()
  }

  owe(): void {
    this.#owed = true
  }

  /** Returns false when cleaning is not worth trying again. */
  failed({ code, message }: { readonly code?: string | undefined; readonly message: string }): boolean {
    this.#owed = this.loginChanged = true
    this.statements = code === NO_SUCH_STATEMENT || this.statements === "lost" ? "lost" : "unprepared"
    if (message.includes(FOUND_CACHE)) this.sequences.foundCache()
    else if (message.includes(FOUND_PREPARED)) this.routinesPrepare = true
    else if (!passingErrors.has(code)) {
      if (this.#onlyDiscards || this.sequences.haveCache) return false
      this.#onlyDiscards = true
    }
    return ++this.failures < MOST_FAILURES
  }

  /** Without `withSetUp`, it leaves the session fit for a stranger. */
  steps(link: Link, withSetUp: boolean): Array<Step> {
    const restores = withSetUp && this.setUp.after.length > 0 ? [...this.given, ...this.setUp.after] : this.given
    const steps = this.#onlyDiscards ? this.discarding(link, restores) : this.resetting(link, restores)
    this.mayHavePrepared = this.changedSchema = this.loginChanged = false
    if (link === "shared") this.sequences.endLoan()
    return steps
  }

  /** Some servers take `DISCARD ALL` only by itself. A transaction pooler would then send it to any session. */
  private discarding(link: Link, restores: ReadonlyArray<Step>): Array<Step> {
    const discard = { ...DISCARD_ALL, alone: link !== "shared", onDone: this.deallocated }
    if (restores.length > 0) return [discard, BEGIN, ...restores, this.ending(unnamed.commit.bytes)]
    return [{ ...discard, onDone: () => (this.deallocated(), this.cleaned()) }]
  }

  private resetting(link: Link, restores: ReadonlyArray<Step>): Array<Step> {
    const isPrepared = this.statements === "prepared"
    const { begin, login, rest, caches, sequences, commit } = isPrepared ? named : unnamed
    const steps = this.loginChanged || link !== "direct" ? [begin, login] : [begin]
    const mayHavePrepared = this.mayHavePrepared || this.routinesPrepare || this.setUp.prepares
    if (this.statements === "lost") steps.push({ ...DEALLOCATE_ALL, onDone: this.deallocated })
    else if (mayHavePrepared || this.context.reset === "always") steps.push(DEALLOCATE)
    for (const step of this.setUp.before) steps.push(step)
    // The packet is copied before anything else can run, so all sessions can share these bytes.
    newSeed(rest.bytes, rest.bytes.length - SEED_FROM_END)
    steps.push(rest)
    if (link === "proxied") steps.push({ ...WHICH_PROCESS, onRow: this.ranIn })
    if (!this.sequences.haveCache) {
      if (this.sequences.isCheckDue(this.changedSchema)) steps.push(caches)
      steps.push(sequences)
    }
    for (const step of restores) steps.push(step)
    // Behind a proxy, a named statement may be looked for in another session.
    const prepares = link === "direct" && this.statements === "unprepared"
    steps.push(this.ending(prepares ? Buffer.concat([parseAll, commit.bytes]) : commit.bytes))
    if (prepares) this.statements = "prepared"
    return steps
  }

  private ending(bytes: Buffer): Step {
    return { bytes, count: 1, cleans: true, onDone: this.cleaned }
  }

  private readonly cleaned = (): void => {
    this.#owed = false
    this.failures = 0
  }

  private readonly ranIn = ([pid]: ReadonlyArray<string | null>): void => this.events.ranIn(pid!)

  private readonly deallocated = (): void => {
    this.statements = "unprepared"
    this.events.deallocated()
  }
}
