import type { Chore, Limits, Slot } from "./model.js"

/** A ping or reset that has taken this long, beyond the way there and back, is no longer waited for. */
const PROMPT_CHECK = 100
const PROMPT_CONNECT = 1_000

/** The connects, pings and resets that are under way, and how long each may take on a server this far away. */
export class Chores<T> {
  readonly slots = new Set<Slot<T>>()
  private roundTrip = 0
  private lastConnect = 0

  constructor(private readonly limits: Limits) {}

  begin(slot: Slot<T>, chore: Chore, now: number): void {
    slot.chore = chore
    slot.choreSince = now
    this.slots.add(slot)
  }

  end(slot: Slot<T>): void {
    this.slots.delete(slot)
  }

  connected(slot: Slot<T>, roundTrip: number, now: number): void {
    this.lastConnect = now - slot.choreSince
    this.roundTrip = roundTrip
  }

  pinged(slot: Slot<T>, now: number): void {
    this.roundTrip = now - slot.choreSince
  }

  /** The server may have moved further away, so the next pings get longer, until one of them or a connect tells. */
  pingWasOverdue(slot: Slot<T>, now: number): void {
    this.roundTrip = Math.min(now - slot.choreSince, this.limits.connectTimeout) / 2
  }

  allowance({ chore }: Slot<T>): number {
    const { connectTimeout, pingTimeout, resetTimeout, stretches } = this.limits
    if (chore === "connect") return connectTimeout
    // A reset may have to log in, to cancel a statement.
    return chore === "ping"
      ? pingTimeout + (stretches.ping ? 2 * this.roundTrip : 0)
      : resetTimeout + (stretches.reset ? 8 * this.roundTrip : 0)
  }

  /** Until when it is fair to expect that this one will serve a waiter. */
  promptUntil(slot: Slot<T>): number {
    const { choreSince, chore, suspect } = slot
    if (chore !== "connect") return suspect ? -Infinity : choreSince + PROMPT_CHECK + 2 * this.roundTrip
    return choreSince + Math.max(Math.min(PROMPT_CONNECT, this.limits.waitTimeout / 3), 2 * this.lastConnect)
  }

  /** A connect is under way that has not yet taken much longer than the last one did. */
  connectIsDue(now: number): boolean {
    return [...this.slots].some(
      ({ chore, choreSince }) => chore === "connect" && now - choreSince < 2 * this.lastConnect
    )
  }
}
