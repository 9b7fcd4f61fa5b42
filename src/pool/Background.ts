import { type Clock, Effect, type Fiber, Runtime } from "effect"

/** The clock and the context of whoever made the pool. Background work runs there, never in a borrower's. */
export interface Background {
  /** Monotonic milliseconds: a step of the wall clock must not move a deadline. */
  readonly now: () => number
  readonly clock: Clock.Clock
  /** Starts a fiber on the next turn, so never in the middle of the caller's bookkeeping. */
  readonly fork: <A, E>(effect: Effect.Effect<A, E>) => Fiber.RuntimeFiber<A, E>
  /** Starts one at once, for a caller that has no bookkeeping under way. */
  readonly run: <A, E>(effect: Effect.Effect<A, E>) => Fiber.RuntimeFiber<A, E>
}

export const makeBackground = (poolName: string): Effect.Effect<Background> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const origin = clock.unsafeCurrentTimeNanos()
    const runFork = Runtime.runFork(yield* Effect.annotateLogs(Effect.runtime(), "pool", poolName))
    return {
      now: () => Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6,
      clock,
      run: (effect) => runFork(effect),
      fork: (effect) => runFork(Effect.interruptible(effect), { immediate: false })
    }
  })

const LOG_INTERVAL = 10_000

/** A log for one kind of warning that can come in storms. It drops those that follow another too closely. */
export const throttledWarnings = (background: Background): ((message: string) => void) => {
  let loggedAt = -Infinity
  return (message) => {
    const now = background.now()
    if (now - loggedAt < LOG_INTERVAL) return
    loggedAt = now
    background.fork(Effect.logWarning(message))
  }
}

const MOST_REMEMBERED = 1_000

/** A log for advice that is worth giving once. Past a bound it says no more, rather than remember without end. */
export const warningsOnce = (background: Background): ((key: string, message: () => string) => void) => {
  const given = new Set<string>()
  return (key, message) => {
    if (given.has(key) || given.size >= MOST_REMEMBERED) return
    given.add(key)
    background.fork(Effect.logWarning(message()))
  }
}
