import type { Task, Limits, Loan, Slot } from "./model.js"

/** A waiter stops counting on a ping or reset that has taken this long plus two round trips, and another is started. */
const QUICK_CHECK = 100
/** The same for a connect. */
const QUICK_CONNECT = 1_000

/** The connects, pings and resets that are running, and how long each may take, given the latency of the server. */
export class Tasks<T extends Loan> {
  readonly slots = new Set<Slot<T>>()
  private roundTrip = 0
  private lastConnect = 0

  constructor(private readonly limits: Limits) {}

  begin(slot: Slot<T>, task: Task, now: number): void {
    slot.task = task
    slot.taskSince = now
    this.slots.add(slot)
  }

  end(slot: Slot<T>): void {
    this.slots.delete(slot)
  }

  connected(slot: Slot<T>, roundTrip: number, now: number): void {
    this.lastConnect = now - slot.taskSince
    this.roundTrip = roundTrip
  }

  pinged(slot: Slot<T>, now: number): void {
    this.roundTrip = now - slot.taskSince
  }

  /** The latency may have risen, so later pings get more time, until a ping or a connect has measured it again. */
  pingWasOverdue(slot: Slot<T>, now: number): void {
    this.roundTrip = Math.min(now - slot.taskSince, this.limits.connectTimeout) / 2
  }

  timeLimit({ task }: Slot<T>): number {
    const { connectTimeout, pingTimeout, resetTimeout, growsWithLatency } = this.limits
    if (task === "connect") return connectTimeout
    // A reset may have to log in, to cancel a statement.
    return task === "ping"
      ? pingTimeout + (growsWithLatency.ping ? 2 * this.roundTrip : 0)
      : resetTimeout + (growsWithLatency.reset ? 8 * this.roundTrip : 0)
  }

  /** Until when a waiter may count on this task to give it a connection. */
  expectedUntil(slot: Slot<T>): number {
    const { taskSince, task, suspect } = slot
    if (task !== "connect") return suspect ? -Infinity : taskSince + QUICK_CHECK + 2 * this.roundTrip
    return taskSince + Math.max(Math.min(QUICK_CONNECT, this.limits.waitTimeout / 3), 2 * this.lastConnect)
  }

  /** A connect is under way that has not yet taken much longer than the last one did. */
  connectIsDue(now: number): boolean {
    return [...this.slots].some(({ task, taskSince }) => task === "connect" && now - taskSince < 2 * this.lastConnect)
  }
}
