import { Effect, Option } from "effect"
import { makeSemaphore, type Semaphore } from "#effect"
import type { CallerLoan, Parts } from "./parts.js"

/** Enforces `maxWait`, with a permit for each caller that is waiting or borrowing. Nobody ever queues for one. */
export class Admission {
  private readonly permits: Semaphore
  /** `withPermitsIfAvailable` gives its own permit back, so `release(-1)` takes one that lasts. */
  private readonly take: Effect.Effect<unknown>
  private readonly takeIfFree: Effect.Effect<Option.Option<unknown>>

  constructor(private readonly parts: Parts) {
    this.permits = makeSemaphore(parts.settings.maxSize + parts.settings.maxWait)
    this.take = this.permits.release(-1)
    this.takeIfFree = this.permits.withPermitsIfAvailable(1)(this.take)
  }

  resize(maxSize: number): Effect.Effect<void> {
    return this.permits.resize(maxSize + this.parts.settings.maxWait)
  }

  /** In a full pool, the caller may get the permit of a waiter whose lane has more than its part. */
  admit(loan: CallerLoan): boolean {
    const { state } = this.parts
    loan.hasPermit = !state.exceedsMaxWait(loan.laneName) && Option.isSome(Effect.runSync(this.takeIfFree))
    if (loan.hasPermit) return true
    const refused = state.makeRoomFor(loan.laneName)
    if (!refused) return false
    if (refused !== "reserved") this.leave(refused)
    Effect.runSync(this.take)
    return (loan.hasPermit = true)
  }

  leave(loan: CallerLoan): void {
    if (loan.hasPermit) Effect.runSync(this.permits.release(1))
    loan.hasPermit = false
  }
}
