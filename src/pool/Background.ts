import { Effect } from "effect"
import { captureRunner, checkInternals, type Fiber, withFiber } from "#effect"
import type { Runner } from "../effect/shapes.js"
import { withoutLane } from "./withLane.js"

/** The clock and the context of whoever made the pool. Background work runs there, never in a borrower's. */
export type Background = Runner<Fiber>

/**
 * After each test file, Jest 30 deletes the properties of every object that has been a global, unless it has this mark.
 * Effect makes each fiber a global while it runs, so a pool that was still closing would fail the suite with a stack
 * overflow.
 */
const protectFibersFromJest: Effect.Effect<void> = withFiber((fiber) => {
  const mark = Symbol.for("$$jest-protect-from-deletion")
  if (process.env.JEST_WORKER_ID) Reflect.defineProperty(Object.getPrototypeOf(fiber) as object, mark, { value: [] })
  return Effect.void
})

/** The first step in starting any pool. */
export const makeBackground = (poolName: string): Effect.Effect<Background> =>
  Effect.gen(function* () {
    yield* checkInternals
    yield* protectFibersFromJest
    const { now, wallTime, fork } = yield* withoutLane(captureRunner)
    return { now, wallTime, fork: (effect) => fork(Effect.annotateLogs(effect, "pool", poolName)) }
  })

const MOST_REMEMBERED = 1_000

/** Logs each warning once for its key. After 1,000 keys it logs no more, which bounds both its memory and the log. */
export const warningsOnce = (background: Background): ((key: string, message: () => string) => void) => {
  let given: Set<string> | undefined
  return (key, message) => {
    given ??= new Set()
    if (given.has(key) || given.size >= MOST_REMEMBERED) return
    given.add(key)
    background.fork(Effect.logWarning(message()))
  }
}
