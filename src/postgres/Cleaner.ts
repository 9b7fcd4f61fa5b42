import type { Link, WireContext } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import type { Catalog } from "./Catalog.js"
import { encode } from "./internals.js"
import { type Step, step } from "./Packets.js"

const texts = {
  // A transaction of its own, so that the failure of a later statement cannot undo it.
  begin: "BEGIN",
  settings: "RESET ALL",
  login: "SET SESSION AUTHORIZATION DEFAULT",
  role: "RESET ROLE",
  cursors: "CLOSE ALL",
  channels: "UNLISTEN *",
  tables: "DISCARD TEMP",
  sequences: "DISCARD SEQUENCES",
  locks: "SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1)",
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

const makeSteps = (named: boolean): Record<"begin" | "login" | "rest" | "sequences" | "commit", Step> => ({
  begin: run(named, "begin", "settings"),
  login: run(named, "login"),
  rest: run(named, "role", "cursors", "channels", "tables", "locks"),
  sequences: run(named, "sequences"),
  commit: run(named, "commit")
})
const [named, unnamed] = [makeSteps(true), makeSteps(false)]
const SEED_FROM_END = named.rest.bytes.length - named.rest.bytes.indexOf(SEED)

const parseAll = encode((protocol) => {
  for (const [part, text] of Object.entries(texts)) protocol.parse({ name: nameOf(part), text })
})
const WHICH_PROCESS = own("SELECT pg_catalog.pg_backend_pid()")
const BEGIN = own("BEGIN")
const DISCARD_ALL = own("DISCARD ALL")
const FORGET_SEQUENCES = step(texts.sequences)
/** Some statements, such as VACUUM, must be the first of their transaction. */
const FORGET_SEQUENCES_APART: Step = {
  count: 3,
  bytes: Buffer.concat([BEGIN.bytes, FORGET_SEQUENCES.bytes, unnamed.commit.bytes])
}
/** Those of SQL's PREPARE. The statements that a driver has named stay, since it goes on using them. */
const DEALLOCATE = own(`DO $$ DECLARE it text; BEGIN
  FOR it IN SELECT name FROM pg_catalog.pg_prepared_statements WHERE from_sql
  LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', it); END LOOP; END $$`)

/** Our statements were dropped, a timeout or a cancel struck, or an earlier cleaning had failed. */
export const passingErrors = new Set<unknown>(["26000", "57014", "25P02"])
export const RESTORE_SETTINGS = "SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text($1)"
const restoring = (settings: string | undefined): Array<Step> =>
  settings ? [cleaning(step(RESTORE_SETTINGS, [settings]))] : []
const MOST_FAILURES = 4
const changesCatalog = /^((CREATE|ALTER) (SEQUENCE|FUNCTION|PROCEDURE|EXTENSION)|DO$)/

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
  #owed = false
  private used = false
  private prepared = false
  private failures = 0
  private mayHavePrepared = false
  private catalogChanged = false
  private created = false
  private loginChanged = false
  /** The session still knows the last values that earlier loans drew from sequences. */
  private knowsSequences = false
  private mayHaveDrawn = false
  private given: ReadonlyArray<Step> = []
  private givenSettings: string | undefined = undefined
  #settings: ReadonlyArray<string> | undefined = []
  private setUp: SetUpSteps = { before: [], after: [], prepares: false }

  constructor(
    private readonly context: WireContext,
    private readonly catalog: Catalog,
    private readonly events: CleanerEvents,
    /** `DISCARD ALL` serves in place of the usual steps: the server refuses one, or they would not reach every server. */
    private onlyDiscards: boolean
  ) {}

  get owed(): boolean {
    return this.#owed
  }

  get dirty(): boolean {
    return this.#owed || this.used
  }

  /** It may have temporary objects to drop, which takes time and locks. */
  get mayBeSlow(): boolean {
    return this.#owed && this.created
  }

  /** The next cleaning drops the borrowers' named statements too. */
  get discardsAll(): boolean {
    return this.onlyDiscards || this.failures > 0
  }

  /** What to restore after a reset of settings, in turn. `undefined` when that is not all there is to it. */
  get settings(): ReadonlyArray<string> | undefined {
    return this.discardsAll ? undefined : this.#settings
  }

  /** The settings that the session had before any set-up, as JSON. */
  keepGiven(settings: string | undefined): void {
    this.givenSettings = settings
    this.given = restoring(settings)
    this.#settings = settings ? [settings] : []
  }

  keepSetUp({ before, after, prepares, settings }: SetUpSteps): void {
    this.setUp = { before: before.map(cleaning), after: [...after.map(cleaning), ...restoring(settings)], prepares }
    this.#settings = after.length > 0 ? undefined : [this.givenSettings, settings].filter((json) => json !== undefined)
  }

  /** Notes a borrower's statement. Gives a step that must come before it, if there is one. */
  note(traits: Traits, transaction: "none" | "open" | "failed"): Step | undefined {
    this.used = true
    this.mayHavePrepared ||= traits.prepares
    this.created ||= traits.verb === "create"
    if (traits.readsSequences) this.catalog.sequencesAreRead()
    if (!this.knowsSequences || this.mayHaveDrawn || transaction === "failed") return undefined
    if (this.catalog.sparesSequences) {
      this.mayHaveDrawn = !traits.onlyReads
      return undefined
    }
    this.knowsSequences = false
    return transaction === "none" ? FORGET_SEQUENCES_APART : FORGET_SEQUENCES
  }

  noteTag(tag: string): void {
    this.created ||= tag.startsWith("CREATE")
    if (tag === "DISCARD ALL" || tag === "DEALLOCATE ALL") this.deallocated()
    else if (!tag.startsWith("SELECT")) this.catalogChanged ||= changesCatalog.test(tag)
  }

  /** The server has reported a change of the session's user. */
  noteLogin(): void {
    this.loginChanged = true
  }

  endLoan(leftSomething: boolean = this.used): void {
    this.#owed ||= leftSomething
    this.used = false
  }

  owe(): void {
    this.#owed = true
  }

  /** Returns false when cleaning is not worth trying again. */
  failed(code: unknown): boolean {
    const lasting = !passingErrors.has(code)
    const hopeless = (lasting && this.discardsAll) || ++this.failures >= MOST_FAILURES
    this.#owed = true
    this.onlyDiscards ||= lasting
    return !hopeless
  }

  /** Without `withSetUp`, it leaves the session fit for a stranger. */
  steps(link: Link, withSetUp: boolean): Array<Step> {
    const { catalog, context } = this
    const restores = withSetUp && this.setUp.after.length > 0 ? [...this.given, ...this.setUp.after] : this.given
    const thorough = context.reset === "always"
    const deallocates = thorough || this.mayHavePrepared || this.setUp.prepares || catalog.mayPrepare
    this.knowsSequences = catalog.sparesSequences && !thorough && !this.discardsAll
    this.mayHavePrepared = this.mayHaveDrawn = this.created = false
    if (this.discardsAll) {
      return [{ ...DISCARD_ALL, onDone: this.deallocated }, BEGIN, ...restores, this.ending(unnamed.commit.bytes)]
    }

    const { begin, login, rest, sequences, commit } = this.prepared ? named : unnamed
    // The packet is copied before anything else can run, so all sessions can share these bytes.
    newSeed(rest.bytes, rest.bytes.length - SEED_FROM_END)
    const steps = this.loginChanged || link !== "direct" ? [begin, login] : [begin]
    for (const step of this.setUp.before) steps.push(step)
    steps.push(rest)
    this.loginChanged = false
    if (link === "proxied") steps.push({ ...WHICH_PROCESS, onRow: this.ranIn })
    const survey = catalog.survey(context.now(), this.catalogChanged)
    this.catalogChanged = false
    if (survey) steps.push(survey)
    if (!this.knowsSequences) steps.push(sequences)
    if (deallocates) steps.push(DEALLOCATE)
    for (const step of restores) steps.push(step)
    const prepares = link === "direct" && !this.prepared
    steps.push(this.ending(prepares ? Buffer.concat([parseAll, commit.bytes]) : commit.bytes))
    this.prepared ||= prepares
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
    this.prepared = false
    this.events.deallocated()
  }
}
