/** Losses are weighed over at least this time and this many callers. */
const WINDOW = 250
const FEWEST_CALLERS = 10
const LOST_SHARE = 0.2
/** The part of their patience that callers may be expected to wait. */
const HEADROOM = 0.8
/** The limit grows by this part of itself each millisecond, in case callers have become more patient. */
const RELAXING = 0.005 / 1_000
/** When nobody has been refused or lost for this long, the overload is over. */
const MEMORY = 5_000
const SMOOTHING = 16

/**
 * Keeps an overloaded queue short enough to be worth joining. Left alone it grows until each caller reaches its head
 * just as it gives up. Nobody is refused until that is happening.
 */
export class Shedding {
  /** How long the callers that were lost could have waited and still been served. */
  patience = Infinity
  /** From one grant of a connection until it is ready for the next. */
  private cycle = 0
  private cycles = 0
  private returnedAt = -Infinity
  private learnedAt = -Infinity
  private neededAt = -Infinity
  private windowStart = 0
  private served = 0
  private lost = 0
  private lostPatience = 0

  /** A loan has run to its end, and its connection is ready again. */
  completed(cycle: number, now: number): void {
    if (this.cycles < SMOOTHING) this.cycles++
    this.cycle += (cycle - this.cycle) / this.cycles
    this.served++
    this.returnedAt = now
    this.review(now)
  }

  /** A caller left the queue unserved, while the one at its head had waited for `longestWait`. */
  leftQueue(waited: number, longestWait: number, now: number): void {
    // If others wait far longer and are served, the queue is not too long. This caller was in a hurry.
    if (waited >= HEADROOM * longestWait && this.isFlowing(now)) this.lose(waited, now)
  }

  /** A borrower was interrupted. */
  leftLoan(waited: number, held: number, now: number): void {
    this.returnedAt = now
    if (waited > held) this.lose(waited + held, now)
  }

  expectedWait(waiters: number, connections: number): number {
    return (waiters * this.cycle) / Math.max(1, connections)
  }

  refuses(waiters: number, connections: number, now: number): boolean {
    if (now - this.neededAt > MEMORY || waiters < connections || !this.isFlowing(now)) return false
    const limit = HEADROOM * this.patience * (1 + RELAXING * (now - this.learnedAt))
    if (this.expectedWait(waiters, connections) <= limit) return false
    this.neededAt = now
    return true
  }

  /** While nothing comes back, nobody can say how long a wait will be. */
  private isFlowing(now: number): boolean {
    return now - this.returnedAt <= Math.max(WINDOW, 2 * this.cycle)
  }

  private lose(lasted: number, now: number): void {
    // A window begins with its first loss, so that a calm before it does not hide it.
    if (this.lost++ === 0) [this.windowStart, this.served] = [now, 0]
    this.lostPatience += Math.max(0, lasted - this.cycle)
    this.review(now)
  }

  private review(now: number): void {
    const { lost, served } = this
    if (lost === 0 || now - this.windowStart < Math.max(WINDOW, this.cycle) || lost + served < FEWEST_CALLERS) return
    if (lost > LOST_SHARE * (lost + served) && now - this.windowStart < MEMORY + 2 * this.cycle) {
      this.patience = this.lostPatience / lost
      this.learnedAt = this.neededAt = now
    }
    this.lost = this.lostPatience = 0
  }
}
