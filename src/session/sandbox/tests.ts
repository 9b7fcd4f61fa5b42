import { Effect, Exit } from "effect"
import { type Fiber, makeLocal, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"

/** One run of `sandbox(effect)`. It gets a sandbox on each pool that it borrows from. */
export interface Test {
  /** Each ends the sandbox on one pool. */
  readonly ends: Array<() => Promise<void>>
}

const currentTest: Local<Test, Fiber> = makeLocal("effect-connection-pool/Sandbox")

export const runningTests = new Set<Test>()

/** Spares each borrow the look-up in a program that has no sandboxes. */
let isInUse = false

export const testOf = (fiber: Fiber | undefined): Test | undefined =>
  isInUse && fiber ? currentTest.get(fiber) : undefined

/** For a pool's background work, even if the pool is made inside a test. */
export const outsideSandbox = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  currentTest.update(effect, () => undefined)

export const insideSandbox = <A, E>(effect: Effect.Effect<A, E>, test: Test): Effect.Effect<A, E> =>
  currentTest.update(effect, () => test)

const NESTED = "A sandbox cannot be inside another one, since it would not see that one's data. Use one for each test."

/**
 * For tests: on each pool, everything inside runs in one transaction, which is rolled back at the end. Sandboxes can run side
 * by side on one pool.
 * @example yield* PgSql.sandbox(sql`DELETE FROM orders`)
 */
export const sandbox = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  withFiber((fiber) => {
    if (testOf(fiber)) return Effect.die(new Error(NESTED))
    const begin = Effect.sync(() => {
      const test: Test = { ends: [] }
      isInUse = true
      runningTests.add(test)
      return test
    })
    const end = (test: Test, exit: Exit.Exit<A, E>): Effect.Effect<void> =>
      Effect.promise(async () => {
        runningTests.delete(test)
        const failed = (await Promise.allSettled(test.ends.map((end) => end()))).find((it) => it.status === "rejected")
        // A test that has failed has as a rule met the same error already.
        if (failed && Exit.isSuccess(exit)) throw failed.reason
      })
    return Effect.acquireUseRelease(begin, (test) => currentTest.update(effect, () => test), end)
  })
