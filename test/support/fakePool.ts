import { adjustClock, Deferred, Effect, Fiber, settle } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"

export { settle }

export const advance = (time) => Effect.all([settle, adjustClock(time), settle], { discard: true })

/** A pool of fake connections. It has no `reset` unless `resets` is set. */
export const fakePool = ({ resets = false, ...options } = {}, behaviours = {}) =>
  Effect.gen(function* () {
    const driver = yield* TestDriver.make(behaviours)
    const reset = resets ? driver.lifecycle.reset : undefined
    const starting = ConnectionPool.make({ ...driver.lifecycle, reset, ...options })
    const pool = yield* starting
    yield* settle
    return { pool, driver }
  })

/** Starts a borrower that holds its connection until `release`. */
export const hold = (pool, options) =>
  Effect.gen(function* () {
    const gate = yield* Deferred.make()
    const holder = { connection: undefined }
    const fiber = yield* Effect.forkScoped(
      pool.use((connection) => {
        holder.connection = connection
        return Deferred.await(gate)
      }, options)
    )
    yield* settle
    const release = Effect.all([Deferred.succeed(gate, undefined), Fiber.await(fiber), settle], { discard: true })
    return Object.assign(holder, { fiber, release })
  })

export const borrowId = (pool, options) => pool.use((connection) => Effect.succeed(connection.id), options)

export const failureOf = (fiber) => Effect.flip(Fiber.join(fiber))

/** The errors of those fibers that fail, once all have ended. */
export const failuresOf = (fibers) =>
  Effect.map(
    Effect.forEach(fibers, (fiber) =>
      Effect.match(Fiber.join(fiber), { onFailure: (it) => [it], onSuccess: () => [] })
    ),
    (all) => all.flat()
  )

/** What `String`, `in` or reading a property throws on. */
export const oddValues = [
  Object.create(null),
  Symbol("odd"),
  null,
  Object.defineProperty({}, "message", { get: () => null.oops }),
  { message: Object.create(null) }
]

/** During `stall`, time passes for what is `stallable`, but none of its timers fires until the end. */
export const stallableClock = Effect.map(Effect.clock, (clock) => {
  const awake = Effect.unsafeMakeLatch(true)
  const late = Object.create(clock, { sleep: { value: (time) => Effect.zipRight(clock.sleep(time), awake.await) } })
  return {
    stallable: Effect.withClock(late),
    stall: (time) => Effect.all([settle, awake.close, adjustClock(time), awake.open, settle, settle], { discard: true })
  }
})
