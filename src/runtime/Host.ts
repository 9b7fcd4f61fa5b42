import { type Clock, Effect, type Fiber, Runtime } from "effect"

/** The clock and the context of whoever made the pool. Background work runs there, never in a borrower's. */
export interface Host {
  /** Monotonic milliseconds: a step of the wall clock must not move a deadline. */
  readonly now: () => number
  readonly clock: Clock.Clock
  /** Starts a fiber on the next turn, so never in the middle of the caller's bookkeeping. */
  readonly fork: <A, E>(effect: Effect.Effect<A, E>) => Fiber.RuntimeFiber<A, E>
}

export const makeHost = (poolName: string): Effect.Effect<Host> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const origin = clock.unsafeCurrentTimeNanos()
    const runFork = Runtime.runFork(yield* Effect.annotateLogs(Effect.runtime(), "pool", poolName))
    return {
      now: () => Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6,
      clock,
      fork: (effect) => runFork(Effect.interruptible(effect), { immediate: false })
    }
  })

const LOG_INTERVAL = 10_000

/** A log for one kind of warning that can come in storms. It drops those that follow another too closely. */
export const throttledWarnings = (host: Host): ((message: string) => void) => {
  let loggedAt = -Infinity
  return (message) => {
    const now = host.now()
    if (now - loggedAt < LOG_INTERVAL) return
    loggedAt = now
    host.fork(Effect.logWarning(message))
  }
}
