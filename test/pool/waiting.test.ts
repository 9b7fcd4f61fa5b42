import { describe, expect, it } from "@effect/vitest"
import { Clock, Context, Duration, Effect, Exit, exitOf, Fiber, Layer, onEachFork, Scope } from "#support/effect"
import { ConnectionPool, isConnectionPoolError } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, borrowId, failureOf, fakePool, hold, settle } from "../support/fakePool.js"
import { here } from "../support/logs.js"

describe("waiting", () => {
  it.scoped("callers that release and borrow again are served in strict order of arrival", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const served = []
      const loop = (name) =>
        Effect.repeatN(
          pool.use(
            () =>
              Effect.zipRight(
                Effect.sync(() => served.push(name)),
                Effect.sleep(1)
              ),
            {
              waitTimeout: name === "b" ? "1 minute" : undefined
            }
          ),
          2
        )
      yield* Effect.forEach(["a", "b", "c"], (name) => Effect.zipRight(Effect.fork(loop(name)), settle))
      for (let step = 0; step < 9; step++) yield* advance(1)
      expect(served.join("")).toBe("abcabcabc")
    })
  )

  it.scoped("waitTimeout fails the caller at 3 seconds by default, and a per-call timeout overtakes it", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* hold(pool)
      const usual = yield* hold(pool)
      const hurried = yield* hold(pool, { waitTimeout: "1 second" })
      yield* advance(999)
      expect(yield* pool.stats).toMatchObject({ pending: 2, timeouts: 0 })
      yield* advance(1)
      expect((yield* failureOf(hurried.fiber)).message).toContain("within 1 s")
      yield* advance(1_999)
      expect(exitOf(usual.fiber)).toBeNull()
      yield* advance(1)
      expect((yield* failureOf(usual.fiber))._tag).toBe("WaitTimeoutError")
      expect(yield* pool.stats).toMatchObject({ pending: 0, timeouts: 2 })
    })
  )

  it.scoped("an infinite waitTimeout waits, and a zero one does not", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: Duration.infinity })
      const holder = yield* hold(pool)
      const patient = yield* hold(pool)
      expect((yield* Effect.flip(borrowId(pool, { waitTimeout: 0 })))._tag).toBe("WaitTimeoutError")
      yield* advance("5 minutes")
      yield* holder.release
      expect(patient.connection.id).toBe(1)
    })
  )

  it.scoped("with a waitTimeout of 0, callers wait for the checks of free connections and for nothing else", () =>
    Effect.gen(function* () {
      const slowly = TestDriver.delay(150)
      const { pool, driver } = yield* fakePool(
        { maxSize: 2, waitTimeout: 0, resets: true },
        { ping: slowly, reset: slowly }
      )
      yield* advance("1 second")
      const [first, second, third] = [yield* hold(pool), yield* hold(pool), yield* hold(pool)]
      yield* advance(150)
      expect([first.connection, second.connection]).toEqual([expect.anything(), expect.anything()])
      expect((yield* failureOf(third.fiber))._tag).toBe("WaitTimeoutError")
      yield* first.release
      const next = yield* hold(pool)
      yield* advance(150)
      expect(next.connection).toBe(first.connection)

      yield* Effect.all([
        next.release,
        driver.always("ping", TestDriver.hang),
        driver.always("connect", TestDriver.hang)
      ])
      yield* advance("1 second")
      const unlucky = yield* hold(pool)
      yield* advance(1_500)
      expect((yield* failureOf(unlucky.fiber))._tag).toBe("WaitTimeoutError")
    })
  )

  for (const releaseFirst of [true, false]) {
    it.scoped(
      `a release in the instant of a timeout serves somebody (release ${releaseFirst ? "first" : "last"})`,
      () =>
        Effect.gen(function* () {
          const { pool } = yield* fakePool({ maxSize: 1 })
          const before = releaseFirst ? 3_000 : 1
          yield* Effect.fork(pool.use(() => Effect.zipRight(Effect.sleep(before), Effect.sleep(3_000 - before))))
          yield* settle
          const first = yield* hold(pool)
          yield* advance(1)
          const second = yield* hold(pool)
          yield* advance(2_999)
          expect([first, second].filter((caller) => caller.connection)).toHaveLength(1)
          expect(first.connection !== undefined).toBe(exitOf(first.fiber) === null)
          expect(yield* pool.stats).toMatchObject({ total: 1, active: 1 })
        })
    )
  }

  it.scoped("failing pings share the caller's one deadline", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 5 })
      yield* driver.always("ping", TestDriver.hang)
      yield* driver.always("connect", TestDriver.hang)
      yield* advance("1 second")
      const caller = yield* hold(pool)
      yield* advance(2_999)
      expect(exitOf(caller.fiber)).toBeNull()
      yield* advance(1)
      expect((yield* failureOf(caller.fiber))._tag).toBe("WaitTimeoutError")
    })
  )

  it.scoped("maxWait counts borrowers and waiters, through use and get alike", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 2, maxWait: 1 })
      const scope = yield* Scope.make()
      yield* Scope.extend(pool.get, scope)
      yield* hold(pool)
      const waiter = yield* hold(pool)
      for (const refused of [borrowId(pool), pool.get]) {
        const error = yield* Effect.flip(refused)
        expect(error._tag).toBe("WaitQueueFullError")
        expect(isConnectionPoolError(error)).toBe(true)
      }
      yield* Scope.close(scope, Exit.void)
      yield* hold(pool)
      expect(waiter.connection).toBeDefined()
      expect(yield* pool.stats).toMatchObject({ active: 2, pending: 1, refusals: 2 })
    })
  )

  it.scoped("maxWait 0 waits for a connect but never for a borrower, and follows a resize", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, minSize: 0, maxWait: 0 })
      expect((yield* hold(pool)).connection.id).toBe(1)
      expect((yield* Effect.flip(borrowId(pool)))._tag).toBe("WaitQueueFullError")
      yield* pool.resize({ maxSize: 2 })
      expect(yield* borrowId(pool)).toBe(2)
    })
  )

  it.scoped("inside acquireRelease the wait can still be interrupted, and times out", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* hold(pool)
      const acquire = Effect.scoped(Effect.acquireRelease(pool.get, () => Effect.void))
      const [interrupted, expired] = yield* Effect.forEach([acquire, acquire], Effect.fork)
      yield* settle
      expect(Exit.isInterrupted(yield* Fiber.interrupt(interrupted))).toBe(true)
      yield* advance("3 seconds")
      expect((yield* failureOf(expired))._tag).toBe("WaitTimeoutError")
    })
  )

  it.scoped("the finalizer of an interrupted fiber can wait for a connection", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const holder = yield* hold(pool)
      let cleaned = false
      const cleanUp = Effect.orDie(pool.use(() => Effect.sync(() => (cleaned = true))))
      const fiber = yield* Effect.fork(Effect.ensuring(TestDriver.hang, cleanUp))
      yield* settle
      yield* Effect.zipRight(Fiber.interruptFork(fiber), settle)
      yield* holder.release
      expect(cleaned).toBe(true)
    })
  )

  it.scoped("a borrow that finds an idle connection starts no fiber and no timer", () =>
    Effect.gen(function* () {
      const clock = yield* Effect.clock
      let started = 0
      const counting = Object.create(clock, { sleep: { value: (time) => (started++, clock.sleep(time)) } })
      const watched = (effect) =>
        Effect.withClock(
          onEachFork(effect, () => started++),
          counting
        )
      const { pool } = yield* watched(fakePool({ maxWait: 5 }))
      expect(started).toBeGreaterThan(0)
      started = 0
      yield* watched(Effect.repeatN(Effect.zipRight(borrowId(pool), Effect.scoped(pool.get)), 20))
      yield* settle
      expect(started).toBe(0)
    })
  )

  it.scoped("suspend holds callers and connects; resume serves them in order", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1 })
      yield* pool.suspend
      yield* pool.invalidateAll
      const [first, second] = [yield* hold(pool), yield* hold(pool)]
      expect(yield* driver.counts).toMatchObject({ opened: 1, open: 0 })
      expect((yield* pool.diagnose).verdict).toBe("suspended")
      yield* Effect.zipRight(pool.resume, settle)
      expect([first.connection?.id, second.connection]).toEqual([2, undefined])
    })
  )

  it.scoped("connects run in the pool's context, not the borrower's", () =>
    Effect.gen(function* () {
      class Who extends Context.Tag("Who")() {}
      class Db extends Context.Tag("Db")() {}
      const layer = ConnectionPool.layer(Db, { acquire: Who, minSize: 0 }).pipe(
        Layer.provide(Layer.succeed(Who, "pool"))
      )
      const borrow = Effect.provideService(
        Effect.flatMap(Db, (pool) => pool.use(Effect.succeed)),
        Who,
        "borrower"
      )
      expect(yield* Effect.provide(borrow, layer)).toBe("pool")
      expect(yield* Clock.currentTimeMillis).toBe(0)
    })
  )
})

describe("deadlock", () => {
  it.scoped("of two fibers that nest on a pool of 2, one fails at once with both lines and the other finishes", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 2 })
      const [inner, outer] = [here(1), here(2)]
      const second = () => pool.use(() => Effect.succeed("done"))
      const nest = Effect.either(pool.use(() => Effect.zipRight(Effect.yieldNow(), second())))
      const results = yield* Effect.all([nest, nest], { concurrency: 2 })
      expect(results.flatMap((result) => result.right ?? [])).toEqual(["done"])
      const [error] = results.flatMap((result) => result.left ?? [])
      expect(error._tag).toBe("DeadlockError")
      expect(error.heldAt).toContain(outer)
      expect(error.askedAt).toContain(inner)
      expect(error.message).toContain(inner)
    })
  )

  it.scoped("is not raised while a holder is running, nor for a loan that another fiber can end", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 2 })
      const holder = yield* hold(pool)
      const nested = yield* Effect.fork(pool.use(() => borrowId(pool)))
      yield* Effect.zipRight(settle, holder.release)
      expect(yield* Fiber.join(nested)).toBe(holder.connection.id)

      const scope = yield* Scope.make()
      const afterGet = yield* Effect.fork(
        Effect.zipRight(
          Scope.extend(pool.get, scope),
          pool.use(() => borrowId(pool))
        )
      )
      yield* Effect.zipRight(settle, Scope.close(scope, Exit.void))
      expect(Exit.isSuccess(yield* Fiber.await(afterGet))).toBe(true)
    })
  )

  it.scoped("is raised when a resize takes away the last way out", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 2 })
      const holder = yield* hold(pool)
      const nested = yield* Effect.fork(pool.use(() => borrowId(pool)))
      yield* Effect.all([settle, pool.resize({ maxSize: 1 }), holder.release])
      expect((yield* failureOf(nested))._tag).toBe("DeadlockError")
    })
  )
})
