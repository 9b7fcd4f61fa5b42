/** Losses are weighed over at least this time and this many callers, and at most the longer time. */
const SHORTEST_WINDOW = 250
const FEWEST_CALLERS = 10
const LONGEST_WINDOW = 5_000
/** A caller that leaves sooner has lost a race, or was called off. It says nothing of how long callers will wait. */
const SHORTEST_PATIENCE = 200
const LOST_SHARE = 0.2
/** By how many standard deviations losses must pass that share, to be more than chance. */
const CERTAINTY = 3
/** The part of their patience that callers may be expected to wait. */
const HEADROOM = 0.8
/** Callers may have become more patient. So this long after a loss, a trial lets a few of them wait longer. */
const TRIAL_AFTER = 3_000
/** As parts of their patience: how long those wait, and for how long they are let in. */
const TRIAL_WAIT = 1.25
const TRIAL_LENGTH = 0.3
/** When nobody has been refused for this long, the overload is over. */
const SHORTEST_MEMORY = 1_000
const SMOOTHING = 16

interface Trial {
  until: number
  /** Of those that were served. */
  longestWait: number
  lostAny: boolean
}

/**
 * Keeps an overloaded queue short enough to be worth joining. Left alone it grows until each caller reaches its head
 * just as it gives up. Nobody is refused until that keeps happening, and all is forgotten when the queue has gone.
 */
export class Shedding {
  /** How long callers last, waiting and borrowing together. */
  patience = 0
  /** From one grant of a connection until it is ready for the next. */
  private cycle = 0
  private cycles = 0
  /** How many callers one cycle serves. */
  private callers = 1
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
    // If others wait far longer and are served, the queue is not too long. This caller was in a hurry.
    if (waited >= HEADROOM * longestWait && this.isFlowing(now)) this.lose(waited, now)
  }

  /** Unlike an interruption, this is never on purpose, so one window of such losses is enough. */
  timedOut(now: number): void {
    this.alarmedAt = now
  }

  /** A borrower was interrupted. */
  leftLoan(waited: number, held: number, now: number): void {
    this.returnedAt = now
    if (waited > held) this.lose(waited + held, now)
  }

  /** A connection has nobody to serve, or the last waiter has left. So a limit cannot outlive the load that it was for. */
  drained(now: number): void {
    // Under a new limit the queue can run out for a moment, as the last of those who came before it give up.
    if (now - this.limitedAt < this.patience) return
    this.neededAt = this.alarmedAt = -Infinity
    this.lost = this.lostPatience = 0
  }

  expectedWait(waiters: number, connections: number): number {
    return (waiters * this.cycle) / (Math.max(1, connections) * this.callers)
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

  private isLimiting(now: number): boolean {
    return now - this.neededAt <= Math.max(SHORTEST_MEMORY, this.patience, FEWEST_CALLERS * this.cycle)
  }

  private limit(patience: number, now: number): void {
    this.patience = patience
    this.neededAt = this.limitedAt = now
    this.trial = undefined
    this.safeWait = 0
    this.nextTrialAt = now + Math.max(TRIAL_AFTER, 2 * patience)
  }

  /** Had the last trial lost many callers, `review` would have dropped it. */
  private beginTrial(now: number): void {
    const { longestWait = 0, lostAny = true } = this.trial ?? {}
    this.patience = Math.max(this.patience, longestWait + this.cycle)
    // One good trial may have come to the very edge, so it takes a second to leave no headroom.
    this.safeWait = lostAny ? 0 : longestWait * (this.safeWait > 0 ? 1 : HEADROOM)
    this.trial = { until: now + TRIAL_LENGTH * this.patience, longestWait: 0, lostAny: false }
    this.nextTrialAt = this.trial.until + TRIAL_WAIT * this.patience + this.cycle + SHORTEST_WINDOW
  }

  /** While nothing comes back, nobody can say how long a wait will be. */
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

  private review(now: number): void {
    const { lost, served, cycle } = this
    const age = now - this.windowStart
    if (lost === 0 || age < Math.max(SHORTEST_WINDOW, cycle) || lost + served < FEWEST_CALLERS) return
    const patience = this.lostPatience / lost
    // In a burst the impatient all leave at once. Those who have outlasted them show that they were few.
    const callers = lost + served + this.waitingSince(now - patience / HEADROOM)
    const excess = lost - LOST_SHARE * callers
    if (excess > 0 && age < LONGEST_WINDOW + FEWEST_CALLERS * cycle) {
      if (excess <= CERTAINTY * Math.sqrt(callers * LOST_SHARE * (1 - LOST_SHARE))) return
      // A batch that is called off leaves all at once, and an overload goes on losing callers.
      if (this.isLimiting(now) || this.windowStart - this.alarmedAt <= patience) this.limit(patience, now)
      this.alarmedAt = now
    }
    this.lost = this.lostPatience = 0
  }
}
