import { LONG_HOLD } from "../diagnostics/RecentLoad.js"
import { type Site, Unrecorded } from "../diagnostics/site.js"
import type { CallerLoan, Parts } from "./parts.js"
import { NOTICEABLE_WAIT, type Recorder } from "./Recorder.js"

/** At up to 40 µs each on a busy machine, these take about 1% of a core at most. */
const CAPTURES_PER_MILLI = 0.25
const LARGEST_BURST = 5_000
/** How long trouble, and the count of each statement and callback, are remembered. */
const PERIOD = 1_000
/** A statement or callback is frequent after this many calls beyond the allowance in one period. */
const FREQUENT = 20
const MOST_COUNTED = 500
const LONGEST_COUNTED = 10_000
const LOOK_INTERVAL = 20
const SHORTEST_ROTATION = 4

/** The calls that have one statement, or one callback's source. They need not come from one line. */
interface SimilarCalls {
  count: number
  readonly standIn: Unrecorded
}

const withoutHint = new Unrecorded()

const isLongAndUnrecorded = ({ site, since }: CallerLoan, now: number): boolean =>
  now - since >= LONG_HOLD && site instanceof Unrecorded

/**
 * Decides which calls have their line recorded, since a stack costs more than the rest of a borrow. It skips a call only
 * under heavy load, in a pool that shows no sign of trouble. A skipped call is never given another's line.
 */
export class SiteSampler {
  private allowance = LARGEST_BURST
  private refilledAt = 0
  private counts: Map<string, SimilarCalls> | undefined = undefined
  private countedSince = 0
  private hintless = 0
  private lookedAt = -Infinity
  private troubledAt = -Infinity
  /** The samplers of other pools that may serve the same calls, such as replicas. */
  others: ReadonlyArray<SiteSampler> | undefined = undefined

  constructor(
    private readonly parts: Parts,
    private readonly recorder: Recorder
  ) {}

  /** A second stack frame shows who called a helper. It costs a microsecond, so a busy and healthy pool does without. */
  get depth(): number {
    return this.parts.monitor.load.isLight || this.recorder.isSerious ? 2 : 1
  }

  /**
   * The `depth` frames that led to the function which calls this. `work` is the text of a standalone statement, or the
   * callback of a loan.
   */
  capture(depth: number, work?: unknown): Site | undefined {
    if (!this.parts.settings.captureSites) return undefined
    let similar: SimilarCalls | undefined
    if (this.maySkip(typeof work === "string")) {
      if (work === undefined && !this.isTurnOfHintless()) return withoutHint
      similar = this.findSimilar(work)
      if (similar && ++similar.count > FREQUENT) return similar.standIn
    }
    // As in `captureSite`. To call that would put another frame on the stack.
    const limit = Error.stackTraceLimit
    Error.stackTraceLimit = depth + 2
    const site = new Error()
    Error.stackTraceLimit = limit
    if (similar) similar.standIn.sample = site
    return site
  }

  private maySkip(isStatement: boolean): boolean {
    const { background, state } = this.parts
    const now = background.now()
    if (now - this.countedSince >= PERIOD) {
      this.counts = undefined
      this.countedSince = now
    }
    this.allowance = Math.min(LARGEST_BURST, this.allowance + (now - this.refilledAt) * CAPTURES_PER_MILLI)
    this.refilledAt = now
    if (this.allowance >= 1) {
      this.allowance--
      return false
    }
    // A loan can leak, and a statement cannot. So a loan is recorded for as long as the pool keeps up with its callers.
    if (!isStatement && state.waiters.size === 0) return false
    if (now - this.lookedAt >= LOOK_INTERVAL) {
      this.lookedAt = now
      if (this.showsTrouble(now) || this.others?.some((other) => other.showsTrouble(other.parts.background.now())))
        this.troubledAt = now
    }
    return now - this.troubledAt >= PERIOD && !this.recorder.isSerious
  }

  /** A loan with no statement or callback may have nothing else to show, so one in each pool's worth is recorded. */
  private isTurnOfHintless(): boolean {
    return ++this.hintless % Math.max(SHORTEST_ROTATION, this.parts.state.limits.maxSize) === 0
  }

  /** A long loan whose line is known calls for nothing more. */
  private showsTrouble(now: number): boolean {
    const { waiters, loans } = this.parts.state
    return (
      this.recorder.isSerious ||
      waiters.longestWait(now) >= NOTICEABLE_WAIT ||
      loans.some((loan) => isLongAndUnrecorded(loan, now))
    )
  }

  /** Gives nothing for what it has no room to count, which is then recorded. */
  private findSimilar(work: unknown): SimilarCalls | undefined {
    // An inline callback is a new function for each call, but its source stays the same.
    const key = typeof work === "function" ? Function.prototype.toString.call(work) : work
    if (typeof key !== "string" || key.length > LONGEST_COUNTED) return undefined
    const counts = (this.counts ??= new Map<string, SimilarCalls>())
    let similar = counts.get(key)
    if (!similar && counts.size < MOST_COUNTED)
      counts.set(key, (similar = { count: 0, standIn: new Unrecorded(key === work ? "statement" : "callback") }))
    return similar
  }
}
