import type { Link, WireContext } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { type Step, step } from "../protocol/Request.js"
import { PooledCleaning } from "./PooledCleaning.js"
import { CHECK_SEQUENCES, FOUND_CACHE, Sequences } from "./Sequences.js"
import {
  CHECK_PREPARED,
  DROP_PREPARED,
  FOUND_PREPARED,
  NO_SUCH_STATEMENT,
  OwnStatements,
  passingErrors,
  RESTORE_SETTINGS,
  withNewSeed
} from "./statements.js"

const statements = new OwnStatements("effect_connection_pool", {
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
  // One query releases the locks, reseeds `random()` and looks for prepared statements.
  locks: `SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1), ${CHECK_PREPARED}`,
  commit: "COMMIT"
})

const cleaning = (step: Step): Step => ({ ...step, cleans: true })

const makeSteps = (
  named: boolean
): Record<"open" | "begin" | "login" | "usual" | "caches" | "sequences" | "commit", Step> => ({
  open: cleaning(statements.step(named, "begin")),
  begin: cleaning(statements.step(named, "begin", "settings")),
  login: cleaning(statements.step(named, "login")),
  usual: cleaning(statements.step(named, "role", "cursors", "channels", "tables", "locks")),
  caches: cleaning(statements.step(named, "caches")),
  sequences: cleaning(statements.step(named, "sequences")),
  commit: cleaning(statements.step(named, "commit"))
})
const [NAMED, UNNAMED] = [makeSteps(true), makeSteps(false)]

const WHICH_PROCESS = cleaning(step("SELECT pg_catalog.pg_backend_pid()"))
const BEGIN = cleaning(step("BEGIN"))
const DISCARD_ALL = cleaning(step("DISCARD ALL"))
const DEALLOCATE_ALL = cleaning(step("DEALLOCATE ALL"))
const DEALLOCATE = cleaning(step(`DO $$ DECLARE it text; BEGIN ${DROP_PREPARED} END $$`))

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

/**
 * - `usual`: one statement for each kind of state.
 * - `deallocating`: the same, and it drops prepared statements each time, since a routine has been seen to leave one.
 * - `discard-all`: the server refuses one of the usual statements, or they would not reach every server behind a proxy.
 */
type Method = "usual" | "deallocating" | "discard-all"

/** What follows a cleaning. At a `hand-back` that is another client of a pooler, who must not get our set-up. */
export type Occasion = "before-begin" | "before-statement" | "hand-back"

/** What a loan may have done that needs more than the usual steps. */
type Change = "prepared" | "schema" | "login"

/** Knows whether a session needs cleaning, and makes the steps that do it. */
export class Cleaner {
  readonly sequences = new Sequences()
  /** An earlier loan has yet to be cleaned up after. The present one may have begun meanwhile. */
  #owed = false
  private loan: "unused" | "used" = "unused"
  private method: Method
  /** Whether the server has the cleaning's own statements. When they are lost, so are those that pg has named. */
  private prepared: "no" | "yes" | "lost" = "no"
  private failures = 0
  private readonly changes = new Set<Change>()
  /** An earlier loan has drawn from a sequence, and was not cleaned up after. */
  private hasDrawn = false
  /** The steps that restore the settings which the session had before any set-up. */
  private given: ReadonlyArray<Step> = []
  private pooled: PooledCleaning | undefined = undefined
  private setUp: SetUpSteps = { before: [], after: [], prepares: false }

  constructor(
    private readonly context: WireContext,
    private readonly events: CleanerEvents,
    onlyDiscards: boolean
  ) {
    this.method = onlyDiscards ? "discard-all" : "usual"
  }

  get owed(): boolean {
    return this.#owed
  }

  get dirty(): boolean {
    return this.#owed || this.loan === "used"
  }

  get onlyDiscards(): boolean {
    return this.method === "discard-all"
  }

  /** The cleaning that is owed needs a round trip of its own, or may have temporary objects to drop, which takes locks. */
  get mayBeSlow(): boolean {
    return this.#owed && (this.changes.has("schema") || this.onlyDiscards)
  }

  /** The next cleaning drops the borrowers' named statements too. */
  get dropsNames(): boolean {
    return this.onlyDiscards || this.prepared === "lost"
  }

  /** The loan has run a statement that is not proved. */
  get isUsed(): boolean {
    return this.loan === "used"
  }

  /** The cleaning works as usual, and so leaves the pool's prepared statements alone. */
  get isRoutine(): boolean {
    return !this.dropsNames && this.failures === 0
  }

  keepGiven(json: string | undefined, allowsDo: boolean): void {
    this.given = restoring(json)
    this.pooled = allowsDo ? new PooledCleaning(json) : undefined
  }

  keepSetUp({ before, after, prepares, settings }: SetUpSteps): void {
    this.setUp = {
      before: before.map(cleaning),
      after: [...after.map(cleaning), ...restoring(settings)],
      prepares,
      settings
    }
  }

  /** Notes a borrower's statement as it is sent. */
  note(traits: Traits, isProved: boolean): void {
    this.sequences.note(traits)
    if (isProved) return
    this.loan = "used"
    if (traits.prepares) this.changes.add("prepared")
    if (traits.verb === "create") this.changes.add("schema")
  }

  /** A loan of proved statements has left nothing but values of `currval`. */
  noteDraw(): void {
    this.hasDrawn = !this.sequences.haveCache
  }

  /** The steps that make the session forget those, if it has any. */
  sequenceSteps(): ReadonlyArray<Step> {
    if (!this.hasDrawn) return []
    const { open, caches, sequences, commit } = this.prepared === "yes" ? NAMED : UNNAMED
    const check = this.sequences.isCheckDue(false) ? [caches] : []
    return [open, ...check, sequences, this.ending(commit.bytes)]
  }

  /** Notes the tag with which the server says that one has ended. */
  noteTag(tag: string): void {
    if (tag.startsWith("CREATE") || tag.startsWith("ALTER")) this.changes.add("schema")
    if (tag === "DISCARD ALL" || tag === "DEALLOCATE ALL") this.deallocated()
  }

  /** The server has reported a change of the session's user. */
  noteLogin(): void {
    this.changes.add("login")
  }

  endLoan(leftSomething: boolean = this.loan === "used"): void {
    this.#owed ||= leftSomething
    this.loan = "unused"
    this.sequences.endLoan()
  }

  owe(): void {
    this.#owed = true
  }

  /** Learns from a cleaning's error what the next should do. Returns false when that is not worth trying. */
  failed({ code, message }: { readonly code?: string | undefined; readonly message: string }): boolean {
    this.#owed = true
    this.changes.add("login")
    this.prepared = code === NO_SUCH_STATEMENT || this.prepared === "lost" ? "lost" : "no"
    if (message.includes(FOUND_CACHE)) this.sequences.foundCache()
    else if (message.includes(FOUND_PREPARED)) this.method = "deallocating"
    else if (!passingErrors.has(code)) {
      if (this.onlyDiscards || this.sequences.haveCache) return false
      this.method = "discard-all"
    }
    return ++this.failures < MOST_FAILURES
  }

  steps(link: Link, occasion: Occasion): Array<Step> {
    const withSetUp = occasion !== "hand-back"
    const { given, setUp } = this
    const restores = withSetUp && setUp.after.length > 0 ? [...given, ...setUp.after] : given
    const steps = this.onlyDiscards
      ? this.discarding(link, restores)
      : link === "pooled" && this.pooled && this.prepared !== "lost"
        ? this.inOneStatement(occasion)
        : this.resetting(link, restores)
    if (this.changes.size > 0) this.changes.clear()
    if (link === "pooled") this.sequences.endLoan()
    return steps
  }

  /** For a sandbox, whose transaction must stay open. Their failure is not one of a cleaning. */
  stepsInTransaction(what: "settings" | "session"): Array<Step> {
    const { given, setUp } = this
    const { login, usual, sequences } = UNNAMED
    const reset = statements.step(false, "settings")
    const seeded = { ...usual, bytes: withNewSeed(usual.bytes) }
    const steps =
      what === "settings"
        ? [reset, login, statements.step(false, "role"), ...given, ...restoring(setUp.settings)]
        : [reset, login, DEALLOCATE, ...setUp.before, seeded, sequences, ...given, ...setUp.after]
    return steps.map(({ bytes, count }) => ({ bytes, count }))
  }

  /** Some servers take `DISCARD ALL` only by itself. A transaction pooler would then send it to any session. */
  private discarding(link: Link, restores: ReadonlyArray<Step>): Array<Step> {
    const discard = { ...DISCARD_ALL, alone: link !== "pooled", onDone: this.deallocated }
    if (restores.length > 0) return [discard, BEGIN, ...restores, this.ending(UNNAMED.commit.bytes)]
    return [{ ...discard, onDone: () => (this.deallocated(), this.cleaned()) }]
  }

  /** A session that is being handed back is cleaned inside BEGIN, so that a failure keeps it from the pooler's next client. */
  private inOneStatement(occasion: Occasion): Array<Step> {
    const restores = occasion === "hand-back" ? [] : this.setUp.after
    const { haveCache } = this.sequences
    const sequences = haveCache
      ? "kept"
      : this.sequences.isCheckDue(this.changes.has("schema"))
        ? "checked"
        : "discarded"
    // After anything but a COMMIT of its own, the server refuses statements such as VACUUM in the same request.
    const commits = occasion === "before-begin" && restores.length === 0
    const usual = this.pooled!.step(sequences, commits)
    return commits ? [this.ending(usual.bytes)] : [BEGIN, usual, ...restores, this.ending(UNNAMED.commit.bytes)]
  }

  private resetting(link: Link, restores: ReadonlyArray<Step>): Array<Step> {
    const { changes } = this
    const { begin, login, usual, caches, sequences, commit } = this.prepared === "yes" ? NAMED : UNNAMED
    const steps = changes.has("login") || link !== "direct" ? [begin, login] : [begin]
    const mayHavePrepared = changes.has("prepared") || this.method === "deallocating" || this.setUp.prepares
    if (this.prepared === "lost") steps.push({ ...DEALLOCATE_ALL, onDone: this.deallocated })
    else if (mayHavePrepared || this.context.reset === "always") steps.push(DEALLOCATE)
    for (const step of this.setUp.before) steps.push(step)
    steps.push({ bytes: withNewSeed(usual.bytes), count: usual.count, cleans: true })
    if (link === "proxied") steps.push({ ...WHICH_PROCESS, onRow: this.ranIn })
    if (!this.sequences.haveCache) {
      if (this.sequences.isCheckDue(changes.has("schema"))) steps.push(caches)
      steps.push(sequences)
    }
    for (const step of restores) steps.push(step)
    // Behind a proxy, a named statement may be looked for in another session.
    const prepares = link === "direct" && this.prepared === "no"
    steps.push(this.ending(prepares ? Buffer.concat([statements.parseAll, commit.bytes]) : commit.bytes))
    if (prepares) this.prepared = "yes"
    return steps
  }

  private ending(bytes: Buffer): Step {
    return { bytes, count: 1, cleans: true, onDone: this.cleaned }
  }

  private readonly cleaned = (): void => {
    this.#owed = this.hasDrawn = false
    this.failures = 0
  }

  private readonly ranIn = ([pid]: ReadonlyArray<string | null>): void => this.events.ranIn(pid!)

  private readonly deallocated = (): void => {
    this.prepared = "no"
    this.events.deallocated()
  }
}
