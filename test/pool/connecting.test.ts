import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, borrowId, failureOf, fakePool, hold, settle } from "../support/fakePool.js"
import { withLogs } from "../support/logs.js"

const advanceBy = (step, times) => Effect.repeatN(advance(step), times - 1)

describe("start-up", () => {
  it.scoped("prefills to maxSize, which is 10", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool()
      expect(yield* pool.stats).toMatchObject({ name: "default", total: 10, idle: 10, opened: 10, ready: true })
    })
  )

  it.scoped("a lazy pool connects on first use", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ minSize: 0 })
      expect((yield* driver.counts).attempts).toBe(0)
      yield* borrowId(pool)
      expect((yield* driver.counts).attempts).toBe(1)
    })
  )

  it.scoped("fails with ConnectError after one attempt, and tries no more", () =>
    Effect.gen(function* () {
      const driver = yield* TestDriver.make({ connect: TestDriver.fail("refused") })
      const error = yield* Effect.flip(ConnectionPool.make({ ...driver.lifecycle, name: "orders" }))
      expect(error).toMatchObject({ _tag: "ConnectError", pool: "orders", cause: { message: "refused" } })
      yield* advance("10 seconds")
      expect((yield* driver.counts).attempts).toBe(1)
    })
  )

  it.scoped("connectTimeout ends a connect that cannot be interrupted, and its late result is closed", () =>
    Effect.gen(function* () {
      const closed = []
      const acquire = Effect.acquireRelease(Effect.as(Effect.sleep(5_000), "late"), (c) =>
        Effect.sync(() => closed.push(c))
      )
      const starting = yield* Effect.fork(ConnectionPool.make({ acquire, connectTimeout: "2 seconds" }))
      yield* advance("2 seconds")
      expect((yield* failureOf(starting)).message).toContain("no answer within 2 s")
      yield* advance("3 seconds")
      expect(closed).toEqual(["late"])
    })
  )

  it.scoped("failFast false starts without the server", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ failFast: false }, { connect: TestDriver.fail() })
      expect((yield* pool.stats).ready).toBe(false)
      yield* Effect.zipRight(driver.always("connect", TestDriver.succeed), advance(100))
      expect(yield* pool.stats).toMatchObject({ total: 10, ready: true })
    })
  )
})

describe("connecting", () => {
  it.effect("with 1,000 callers and every connect refused, it backs off, says why, and recovers", () =>
    withLogs(function* (logs) {
      const { pool, driver } = yield* fakePool({ minSize: 0 }, { connect: TestDriver.fail("ECONNREFUSED") })
      const callers = yield* Effect.forEach(Array(1_000), () => Effect.fork(borrowId(pool)))
      yield* advanceBy(100, 30)
      const errors = yield* Effect.forEach(callers, failureOf)
      expect(errors.every((error) => error._tag === "WaitTimeoutError" && error.cause.message === "ECONNREFUSED")).toBe(
        true
      )
      const { attempts } = yield* driver.counts
      expect(attempts).toBeGreaterThan(3)
      expect(attempts).toBeLessThanOrEqual(9)
      expect(logs).toHaveLength(2)

      const caller = yield* hold(pool)
      yield* driver.always("connect", TestDriver.succeed)
      yield* advance("1 second")
      expect(caller.connection).toBeDefined()
    })
  )

  it.scoped("a permanent failure turns callers away at once, without a storm of logins", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ minSize: 0 }, { connect: TestDriver.failForGood("bad password") })
      const errors = yield* Effect.forEach(Array(50), () => Effect.flip(borrowId(pool)))
      expect(new Set(errors.map((error) => error._tag))).toEqual(new Set(["ConnectError"]))
      expect((yield* driver.counts).attempts).toBe(1)
      yield* Effect.zipRight(driver.always("connect", TestDriver.succeed), advance("5 seconds"))
      expect(yield* borrowId(pool)).toBe(1)
    })
  )

  it.scoped("a permanent failure does not fail callers whom an open connection can serve", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ minSize: 1 })
      yield* driver.always("connect", TestDriver.failForGood())
      const [holder, waiter] = [yield* hold(pool), yield* hold(pool)]
      yield* holder.release
      expect(waiter.connection.id).toBe(1)
    })
  )

  it.scoped("a burst is served by the connections there are, while a few more open", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ minSize: 5, maxSize: 50 })
      yield* driver.always("connect", TestDriver.delay(150))
      const burst = yield* Effect.fork(
        Effect.forEach(Array(50), () => pool.use(() => Effect.sleep(2)), { concurrency: 50 })
      )
      yield* advanceBy(2, 10)
      yield* Effect.zipRight(Fiber.join(burst), advance("1 second"))
      expect((yield* driver.counts).opened).toBe(8)
    })
  )

  it.scoped("a connection that dies is replaced, even while borrowed, and the others are pinged", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 3 })
      const holder = yield* hold(pool)
      const silent = (yield* driver.connections).find((connection) => connection !== holder.connection)
      yield* Effect.all([silent.killSilently, holder.connection.kill, settle])
      expect([holder.connection.isOpen, silent.isOpen]).toEqual([false, false])
      yield* holder.release
      expect(yield* pool.stats).toMatchObject({ total: 3, idle: 3, opened: 5, closed: 2 })
    })
  )

  it.scoped("connections that die as soon as they open do not cause a busy loop", () =>
    Effect.gen(function* () {
      for (const maxSize of [1, 2, 5]) {
        // Connections stop dying after 500, so that a busy loop fails the test rather than hanging it.
        const awaitDeath = ({ id }) => (id < 500 ? Effect.void : TestDriver.hang)
        const { driver } = yield* fakePool({ maxSize, awaitDeath })
        yield* advanceBy(100, 10)
        expect((yield* driver.counts).opened).toBeLessThan(20)
      }
    })
  )
})

describe("a step that throws, dies or never ends gives its slot back", () => {
  const throws = Effect.sync(() => {
    throw new Error("thrown")
  })
  const faults = { throws, fails: TestDriver.fail(), "never ends": Effect.uninterruptible(TestDriver.hang) }
  for (const step of ["connect", "ping", "reset", "close"]) {
    for (const [name, fault] of Object.entries(faults)) {
      it.scoped(`${step} ${name}`, () =>
        Effect.gen(function* () {
          const { pool, driver } = yield* fakePool({ maxSize: 1, resets: true })
          yield* driver.next(step, fault)
          yield* borrowId(pool)
          if (step === "connect" || step === "close") yield* pool.invalidateAll
          yield* advanceBy("5 seconds", 8)
          expect(yield* pool.stats).toMatchObject({ total: 1, idle: 1, closing: 0 })
          const { pings } = yield* driver.counts
          yield* advance("30 seconds")
          expect((yield* driver.counts).pings).toBe(pings + 1)
          expect(yield* borrowId(pool)).toBe(2)
        })
      )
    }
  }

  it.scoped("callbacks that throw before they return an Effect", () =>
    Effect.gen(function* () {
      const boom = () => {
        throw new Error("boom")
      }
      const { pool, driver } = yield* fakePool({ maxSize: 1, ping: boom, isPermanent: boom })
      yield* driver.next("connect", TestDriver.fail())
      yield* advanceBy("1 second", 31)
      yield* Effect.zipRight(pool.invalidateAll, settle)
      expect(yield* borrowId(pool)).toBe(3)
    })
  )
})
