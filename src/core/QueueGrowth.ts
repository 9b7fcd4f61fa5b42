const SECOND = 1_000
/** A run of bursts and an overload look alike at first. */
const LONGEST_GROWTH = 10

/** Tells an overload from bursts: the queue has set a new record in ten different seconds, and never been empty since. */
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
