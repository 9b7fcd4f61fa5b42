// How every deadline treats a stall of this process, such as a long garbage collection or synchronous work. A reply
// may sit unread in its socket all that time, so the delay must not count against a caller or a server.
//
// There is one rule: the time by which a timer fires late does not count. A stall shows only if a timer falls due
// during it, so a long wait is made in several steps.

/** The number of steps in a long wait. A stall uses up at most one of them, however long it lasts. */
export const STEPS = 4

/** Knows when a timer should fire next, and adds up the time by which it has fired late. */
export class StallClock {
  /** When the timer should fire. */
  due = Infinity
  /** The latest stall, for diagnoses. */
  latest: { readonly millis: number; readonly endedAt: number } | undefined = undefined
  private recorded = 0

  /** `tolerance` is how late a timer may be in a process that is merely busy. */
  constructor(private readonly tolerance: number) {}

  wakeBy(time: number): void {
    if (time < this.due) this.due = time
  }

  /** Sets the timer for the next step towards `deadline`, the end of a wait of `length` milliseconds. */
  stepTowards(deadline: number, length: number, now: number): void {
    this.wakeBy(Math.min(deadline, now + Math.max(length / STEPS, this.tolerance)))
  }

  /** For the start of a tick, which then asks again for each time that it still needs. */
  clearTimer(): void {
    this.due = Infinity
  }

  /** All stalled time so far. The difference of two readings is the stalled time between them. */
  total(now: number): number {
    return this.recorded + this.lateness(now)
  }

  /** Records a stall that has just ended, and returns its milliseconds. Returns 0 if the timer is not late. */
  recordStall(now: number): number {
    const stall = this.lateness(now)
    if (stall === 0) return 0
    this.recorded += stall
    this.latest = { millis: stall + this.tolerance, endedAt: now }
    this.due = now
    return stall
  }

  private lateness(now: number): number {
    return Math.max(0, now - this.due - this.tolerance)
  }
}
