import { expect, it } from "@effect/vitest"
import { Cause, Data, Effect } from "#support/effect"
import { findConnectionPoolError } from "effect-connection-pool"
import { fakePool, hold } from "../support/fakePool.js"

/** The shape of the errors of `drizzle-orm/effect-postgres`. */
class BuilderError extends Data.TaggedError("BuilderError") {}

it.scoped("a pool error is found inside a Cause, in whichever field", () =>
  Effect.gen(function* () {
    const { pool } = yield* fakePool({ maxSize: 1, maxWait: 0 })
    yield* hold(pool)
    const error = yield* Effect.flip(pool.get)
    for (const cause of [Cause.fail(error), Cause.die(new Error("wrapped", { cause: error }))]) {
      for (const wrapper of [cause, new BuilderError({ cause }), new BuilderError({ failure: cause })])
        expect(findConnectionPoolError(wrapper)).toBe(error)
    }
    expect(findConnectionPoolError(new BuilderError({ cause: Cause.fail("another") }))).toBeUndefined()
  })
)
