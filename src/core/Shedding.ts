/**
 * Callers that time out or give up are "lost". They are counted in windows of at least this time and this many callers.
 */
const SHORTEST_WINDOW = 250
export const FEWEST_CALLERS = 10
const LONGEST_WINDOW = 5_000
/** A caller that leaves sooner was cancelled for another reason, such as a lost race, and is not counted. */
const SHORTEST_PATIENCE = 200
/** The pool is overloaded when it loses more than this fraction of its callers. */
const LOST_FRACTION = 0.2
/** Losses must exceed that fraction by this many standard deviations, to rule out chance. */
const CERTAINTY = 3
/** A newcomer is admitted if its expected wait is within this fraction of `patience`. */
const HEADROOM = 0.8
/** Callers may have become more patient. So this long after a limit is set, a trial lets a few of them wait longer. */
const TRIAL_AFTER = 3_000
/** As multiples of `patience`: how long the callers in a trial may wait, and for how long the trial admits them. */
const TRIAL_WAIT = 1.25
const TRIAL_LENGTH = 0.3
/** When nobody has been refused for this long, the overload is over. */
const SHORTEST_MEMORY = 1_000
/** The moving averages span about this many loans. */
const SMOOTHING = 16

interface Trial {
  until: number
  /** The longest wait of a caller that was served during the trial. */
  longestWait: number
  lostAny: boolean
}

/**
 * Load shedding. Under overload, a queue grows until each caller reaches the front just as it gives up, and almost
 * nobody is served. When that keeps happening, this class has the pool refuse newcomers whose expected wait is too
 * long. The limit ends when the queue has drained.
 */
export class Shedding {
  /** How long lost callers took to give up, counting both their wait and their loan. */
  patience = 0
  /** The mean time from one grant of a connection until it is ready for the next. */
  private cycle = 0
  private cycles = 0
  /** The mean number of callers that one cycle serves: more than 1 with batches. */
  private callers = 1
  /** When a connection last came back, when the limit was last set, and when it was last needed. */
  private returnedAt = -Infinity
  private limitedAt = -Infinity
  private neededAt = -Infinity
  private trial: Trial | undefined = undefined
  /** A wait that trials have shown to lose nobody. */
  private safeWait = 0
  private nextTrialAt = 0
  /** The end of the last window that lost too many, or the last timeout. */
  private alarmedAt = -Infinity
  private windowStart = 0
  private served = 0
  private lost = 0
  private lostPatience = 0

  constructor(
    /** How many of those in the queue have waited since before this time. */
    private readonly waitingSince: (time: number) => number
  ) {}

  /** A loan has run to its end, and its connection is ready again. */
  completed(waited: number, cycle: number, now: number, callers = 1): void {
    if (this.cycles < SMOOTHING) this.cycles++
    this.cycle += (cycle - this.cycle) / this.cycles
    this.callers += (callers - this.callers) / this.cycles
    this.served += callers
    this.returnedAt = now
    if (this.trial) this.trial.longestWait = Math.max(this.trial.longestWait, waited)
    this.review(now)
  }

  /** A caller left the queue unserved, while the one at its head had waited for `longestWait`. */
  leftQueue(waited: number, longestWait: number, now: number): void {
    // If others have waited far longer, this caller just had a short deadline, which says nothing about the queue.
    if (waited >= HEADROOM * longestWait && this.isFlowing(now)) this.lose(waited, now)
  }

  /** An interruption may be on purpose, so it takes two bad windows to set a limit. After a timeout, one is enough. */
  timedOut(now: number): void {
    this.alarmedAt = now
  }

  /** A borrower was interrupted. */
  leftLoan(waited: number, held: number, now: number): void {
    this.returnedAt = now
    // If no loan has ever been let run to its end, this is the only sign of how long they take.
    if (this.cycles === 0) this.cycle = Math.max(this.cycle, held)
    if (waited > held) this.lose(waited + held, now)
  }

  /** Ends the limit, because a connection has nobody to serve or the last waiter has left. */
  drained(now: number): void {
    // Just after a limit is set, the queue can be empty for a moment, as the callers from before it give up.
    if (now - this.limitedAt < this.patience) return
    this.neededAt = this.alarmedAt = -Infinity
    this.lost = this.lostPatience = 0
  }

  expectedWait(waiters: number, connections: number): number {
    return (waiters * this.cycle) / (connections * this.callers)
  }

  refuses(waiters: number, connections: number, now: number): boolean {
    if (!this.isLimiting(now) || waiters < connections || !this.isFlowing(now)) return false
    const wait = this.expectedWait(waiters, connections)
    if (wait <= Math.max(this.safeWait, HEADROOM * (this.patience - this.cycle))) return false
    this.neededAt = now
    if (now >= this.nextTrialAt) this.beginTrial(now)
    if (this.trial && wait > TRIAL_WAIT * this.patience) this.trial.until = -Infinity
    return !this.trial || now > this.trial.until
  }

  isLimiting(now: number): boolean {
    return now - this.neededAt <= Math.max(SHORTEST_MEMORY, this.patience, FEWEST_CALLERS * this.cycle)
  }

  private limit(patience: number, now: number): void {
    this.patience = patience
    this.neededAt = this.limitedAt = now
    this.trial = undefined
    this.safeWait = 0
    this.nextTrialAt = now + Math.max(TRIAL_AFTER, 2 * patience)
  }

  /**
   * Adopts the result of the last trial and starts the next. If that one lost many callers, `review` has dropped it.
   */
  private beginTrial(now: number): void {
    const { longestWait = 0, lostAny = true } = this.trial ?? {}
    this.patience = Math.max(this.patience, longestWait + this.cycle)
    // The first good trial may have only just succeeded, so the headroom goes only after a second.
    this.safeWait = lostAny ? 0 : longestWait * (this.safeWait > 0 ? 1 : HEADROOM)
    this.trial = { until: now + TRIAL_LENGTH * this.patience, longestWait: 0, lostAny: false }
    this.nextTrialAt = this.trial.until + TRIAL_WAIT * this.patience + this.cycle + SHORTEST_WINDOW
  }

  /** Whether connections are coming back. While none does, a wait cannot be estimated. */
  private isFlowing(now: number): boolean {
    return now - this.returnedAt <= Math.max(SHORTEST_WINDOW, 2 * this.cycle)
  }

  private lose(lasted: number, now: number): void {
    if (lasted < SHORTEST_PATIENCE) return
    // A window begins with its first loss, so that a calm before it does not hide it.
    if (this.lost++ === 0) [this.windowStart, this.served] = [now, 0]
    this.lostPatience += lasted
    if (this.trial) this.trial.lostAny = true
    this.review(now)
  }

  /** Ends the window once it has enough evidence, and sets a limit if it lost too many callers. */
  private review(now: number): void {
    const { lost, served, cycle } = this
    const age = now - this.windowStart
    if (lost === 0 || age < Math.max(SHORTEST_WINDOW, cycle) || lost + served < FEWEST_CALLERS) return
    const patience = this.lostPatience / lost
    // In a burst, all impatient callers leave at once. Counting those that still wait shows that they were a minority.
    const callers = lost + served + this.waitingSince(now - patience / HEADROOM)
    const excess = lost - LOST_FRACTION * callers
    if (excess > 0 && age < LONGEST_WINDOW + FEWEST_CALLERS * cycle) {
      if (excess <= CERTAINTY * Math.sqrt(callers * LOST_FRACTION * (1 - LOST_FRACTION))) return
      // One bad window may be a group of callers that were cancelled together. An overload goes on losing callers.
      if (this.isLimiting(now) || this.windowStart - this.alarmedAt <= patience) this.limit(patience, now)
      this.alarmedAt = now
    }
    this.lost = this.lostPatience = 0
  }
}
