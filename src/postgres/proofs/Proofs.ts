import { LRUCache } from "lru-cache"
import type { RequestSettings } from "../../session/settings/requestSettings.js"
import type { WireContext } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { parameterTypesOf, textOf, withName } from "../protocol/messages.js"
import type { Step } from "../protocol/Request.js"
import { type Finding, prove, type Proving } from "./prove.js"
import { readCode } from "./readCode.js"
import { type Preparable, SchemaGuard } from "./SchemaGuard.js"
import { type Scope, scopeOf } from "./scope.js"

/** A statement cannot change the session, for as long as `guard` holds. */
export interface Proof {
  readonly guard: SchemaGuard
  /** It changes nothing at all, so it can be batched or run again. */
  readonly onlyReads: boolean
  /** It may leave a sequence's `currval`. */
  readonly draws: boolean
  /** Set if it may be kept prepared. */
  readonly prepared: Preparable | undefined
}

const RUNS_BEFORE_PROOF = 3
const MOST_RUNS_BETWEEN_TRIES = 100_000
/** A proof that is used less often than this before its guard fails was not worth making. */
const USEFUL_RUNS = 50
const MOST_SCOPES = 32
const MOST_GUARD_CHARACTERS = 3_000_000
/** So many proofs may follow each other at once, as when a service starts. After that they are spaced out. */
const BURST = 200
const SPACING_MILLIS = 250
/** While callers wait, proofs get no more than this of all the connections' time. */
const SHARE_OF_BUSY_POOL = 0.1

type PoolView = Pick<WireContext, "now" | "counts">

/** What is known of one text, in one scope. */
export class Entry {
  proof: Proof | undefined = undefined
  /** Since the last try to prove it. */
  runs = 0
  runsNeeded = RUNS_BEFORE_PROOF

  constructor(readonly scope: Scope | undefined) {}

  /** The proof, unless the schema has changed since. */
  get current(): Proof | undefined {
    if (!this.proof || this.proof.guard.holds) return this.proof
    this.startAgain(this.runs < USEFUL_RUNS ? 2 * this.runsNeeded : RUNS_BEFORE_PROOF)
    return undefined
  }

  get isDue(): boolean {
    return !this.current && this.runs >= this.runsNeeded
  }

  startAgain(runsNeeded: number): void {
    this.proof = undefined
    this.runs = 0
    this.runsNeeded = Math.min(runsNeeded, MOST_RUNS_BETWEEN_TRIES)
  }
}

/** A statement that has repeated often enough to be proved, as it was last sent. */
export interface Due {
  readonly entry: Entry
  readonly parse: Buffer
}

/** The proof that is being made. */
interface UnderWay extends Due {
  readonly rounds: Proving
  /** The steps of its next round, unless that has been sent. */
  next: ReadonlyArray<Step> | undefined
}

const UNPROVED = { done: true, value: undefined } as const

/** A server that only speaks PostgreSQL's protocol may give answers that cannot be read. */
const advance = (rounds: Proving): ReturnType<Proving["next"]> => {
  try {
    return rounds.next()
  } catch {
    return UNPROVED
  }
}

/** What the connections of one pool have proved. It hangs on the classifier's entry for each text, whose LRU bounds it. */
export class Proofs {
  private readonly entries = new WeakMap<Traits, Map<string, Entry>>()
  private guards: LRUCache<string, SchemaGuard> | undefined = undefined
  private underWay: UnderWay | undefined = undefined
  private lastRound = { began: 0, ended: 0 }
  /** When the proofs so far would all have been made, had they been evenly spaced. */
  private spacedUntil = -Infinity

  /** `undefined` for a statement that is never proved. */
  entryOf(traits: Traits, settings: RequestSettings | undefined): Entry | undefined {
    // The seed of `random()` is the one setting that outlasts its transaction.
    if (!traits.isQuery || (settings && (settings.problem || settings.values.has("seed")))) return undefined
    let byScope = this.entries.get(traits)
    if (!byScope) this.entries.set(traits, (byScope = new Map()))
    const scope = scopeOf(settings)
    const key = scope?.key ?? ""
    let entry = byScope.get(key)
    if (!entry && (!scope || byScope.size < MOST_SCOPES)) byScope.set(key, (entry = new Entry(scope)))
    return entry
  }

  /** Whether a round may be sent: of the proof that is under way, or else of `due`. One runs at a time. */
  hasRound(due: Due | undefined, context: PoolView): boolean {
    const { underWay } = this
    if (underWay ? !underWay.next : !due?.entry.isDue) return false
    const now = context.now()
    if (!underWay && this.spacedUntil >= now + BURST * SPACING_MILLIS) return false
    const { pending, total } = context.counts()
    const { began, ended } = this.lastRound
    return pending === 0 || ended - began <= (now - began) * total * SHARE_OF_BUSY_POOL
  }

  /** Gives that round's steps, after which `endRound` must be called. Nothing if the text rules a proof out. */
  beginRound(due: Due | undefined, canPrepare: boolean, now: number): ReadonlyArray<Step> | undefined {
    if (!this.underWay) this.beginProof(due!, canPrepare, now)
    const steps = this.underWay?.next
    if (this.underWay) this.underWay.next = undefined
    this.lastRound = { began: now, ended: now }
    return steps
  }

  /** If the server has refused a question, the statement stays unproved. */
  endRound(succeeded: boolean, now: number): void {
    const underWay = this.underWay!
    const { entry, parse, rounds } = underWay
    this.lastRound.ended = now
    const { done, value } = succeeded ? advance(rounds) : UNPROVED
    if (!done) return void (underWay.next = value)
    this.underWay = undefined
    entry.startAgain(value ? entry.runsNeeded : 10 * entry.runsNeeded)
    entry.proof = value && this.proofOf(value, parse, entry.scope)
  }

  private beginProof({ entry, parse: named }: Due, canPrepare: boolean, now: number): void {
    const parse = withName(named, "")
    const code = readCode(textOf(parse), "sql")
    this.spacedUntil = Math.max(now, this.spacedUntil) + SPACING_MILLIS
    if (!code) return entry.startAgain(10 * entry.runsNeeded)
    const rounds = prove({ code, parse, scope: entry.scope }, canPrepare)
    this.underWay = { entry, parse, rounds, next: undefined }
    this.endRound(true, now)
  }

  private proofOf(
    { sql, onlyReads, draws, watchesCode, mayStayPrepared, smallestTable }: Finding,
    parse: Buffer,
    scope: Scope | undefined
  ): Proof {
    // The key is about a third of a guard's texts.
    this.guards ??= new LRUCache({ maxSize: MOST_GUARD_CHARACTERS, sizeCalculation: (_, key) => 3 * key.length })
    // The server analyses a prepared statement again whenever it runs under another search path.
    const key = `${scope?.searchPath} ${sql.reporting}`
    let guard = this.guards.get(key)
    if (!guard?.holds) this.guards.set(key, (guard = new SchemaGuard(sql)))
    guard.watchesCode ||= watchesCode
    if (mayStayPrepared) guard.smallestTable = Math.max(guard.smallestTable, smallestTable)
    return {
      guard,
      draws,
      onlyReads,
      prepared: mayStayPrepared
        ? { parse, text: parameterTypesOf(parse).length === 0 ? textOf(parse) : undefined, guard }
        : undefined
    }
  }
}
