const SECOND = 1_000
/** In seconds. A series of bursts looks like an overload at first. */
const LONGEST_GROWTH = 10

/**
 * Tells an overload from bursts. It is an overload when the queue has reached a new greatest length in more than ten
 * different seconds, without once being empty.
 */
export class QueueGrowth {
  private record = 0
  private seconds = 0
  private countedAt = -Infinity

  get isOverload(): boolean {
    return this.seconds > LONGEST_GROWTH
  }

  /** A caller has joined the queue, which now has this length. */
  joined(length: number, now: number): void {
    if (length === 1) this.record = this.seconds = 0
    if (length <= this.record) return
    this.record = length
    if (now - this.countedAt < SECOND) return
    this.countedAt = now
    this.seconds++
  }
}
