import { withFiber } from "#effect"
import { Cause, Effect, Exit, version } from "#support/effect"
import { expect, it } from "@effect/vitest"
import { ConnectionPool } from "effect-connection-pool"

/** Each leaves the fiber able to run, but no longer as the pool expects it. */
const changes = {
  3: { field: "FiberRuntime._steps", change: (fiber) => (fiber._steps = { length: 0 }) },
  4: { field: "Fiber._interruptedCause", change: (fiber) => delete fiber._interruptedCause }
}

it("a pool refuses to start on an Effect whose private fields have changed, and names the version", async () => {
  const { field, change } = changes[version]
  let connects = 0
  const make = Effect.scoped(ConnectionPool.make({ acquire: Effect.sync(() => ++connects), maxSize: 1 }))
  const exit = await Effect.runPromiseExit(withFiber((fiber) => (change(fiber), make)))
  expect([Exit.isFailure(exit), connects]).toEqual([true, 0])
  const { message } = Cause.squash(exit.cause)
  // Effect 4 is in a workspace here, where the pool does not find its package.json.
  expect(message).toMatch(version === 3 ? /with Effect 3\.\d+\.\d+, / : /with Effect 4\./)
  expect(message).toContain(`private field ${field} is missing or has changed. Upgrade effect-connection-pool`)
  await Effect.runPromise(make)
  expect(connects).toBe(1)
})
