import { setFlagsFromString } from "node:v8"
import { runInNewContext } from "node:vm"
import { describe, expect, it } from "@effect/vitest"
import { Effect, exitOf, Fiber, Metric, sluggish, TestClock, Tracer, withLogger } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, borrowId, failureOf, fakePool, hold, oddValues, settle, stallableClock } from "../support/fakePool.js"

const boom = () => {
  throw new Error("boom")
}

describe("a loop that retries at once leaves the event loop its turns", () => {
  const refusing = {
    closed: Effect.scoped(fakePool()),
    full: Effect.tap(fakePool({ maxSize: 1, maxWait: 0 }), ({ pool }) => hold(pool)),
    "out of time": Effect.tap(fakePool({ maxSize: 1, waitTimeout: 0 }), ({ pool }) => hold(pool)),
    "refused by the server": fakePool({ minSize: 0 }, { connect: TestDriver.failForGood() })
  }
  for (const [name, make] of Object.entries(refusing)) {
    it.scoped(`on a pool that is ${name}`, () =>
      Effect.gen(function* () {
        const { pool } = yield* make
        let tries = 0
        const worker = Effect.retry(
          Effect.suspend(() => (tries++, borrowId(pool))),
          { while: () => tries < 50_000 }
        )
        yield* Effect.replicateEffect(Effect.forkScoped(worker), 50)
        yield* Effect.repeatN(
          Effect.promise(() => new Promise(setImmediate)),
          4
        )
        expect([tries > 50, tries < 1_000]).toEqual([true, true])
      })
    )
  }
})

describe("late timers", () => {
  it.scoped("a caller is served after a stall longer than its timeout, and no connection is replaced", () =>
    Effect.gen(function* () {
      const { stall, stallable } = yield* stallableClock
      const { pool, driver } = yield* stallable(fakePool({}, { ping: TestDriver.delay(1) }))
      yield* advance(600)
      const caller = yield* hold(pool)
      yield* stall(3_200)
      expect(caller.connection).toBeDefined()
      yield* Effect.all([caller.release, advance(26_200), stall(1_200), advance(1_000)])
      expect(yield* driver.counts).toMatchObject({ opened: 10, closed: 0 })
    })
  )
})

describe("a task that hangs", () => {
  it.scoped("a slow reset does not keep a caller from the idle connections", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ resets: true })
      yield* Effect.all([advance(600), driver.next("reset", TestDriver.hang), borrowId(pool)])
      expect((yield* hold(pool)).connection).toBeDefined()
    })
  )

  for (const maxSize of [10, 1]) {
    it.scoped(`a first connect that hangs costs no caller its turn, with maxSize ${maxSize}`, () =>
      Effect.gen(function* () {
        const { pool, driver } = yield* fakePool({ minSize: 0, maxSize })
        yield* driver.next("connect", TestDriver.hang)
        const callers = yield* Effect.replicateEffect(Effect.fork(borrowId(pool)), 5)
        yield* advance(2_999)
        expect(callers.map((caller) => exitOf(caller)?._tag)).toEqual(Array(5).fill("Success"))
        expect((yield* pool.diagnose).verdict).toBe("healthy")
      })
    )
  }
})

describe("one user's fault is no other's", () => {
  it.scoped("a tracer that throws", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const holder = yield* hold(pool)
      const parent = Tracer.externalSpan({ spanId: "a", traceId: "b" })
      const traced = yield* borrowId(pool).pipe(
        Effect.withParentSpan(parent),
        Effect.withTracer(Tracer.make({ context: (f) => f(), span: boom })),
        Effect.fork
      )
      const next = yield* hold(pool)
      yield* holder.release
      expect([exitOf(holder.fiber)._tag, yield* Fiber.join(traced), next.connection.id]).toEqual(["Success", 1, 1])
    })
  )

  it.scoped("a step that fails with a value that cannot be printed, under a logger that throws", () =>
    Effect.gen(function* () {
      for (const value of oddValues) {
        const { pool, driver } = yield* withLogger(fakePool({ maxSize: 1, minSize: 0, resets: true }), boom)
        yield* driver.always("connect", Effect.fail(value))
        const refused = yield* hold(pool)
        yield* advance(3_000)
        expect((yield* failureOf(refused.fiber))._tag).toBe("WaitTimeoutError")
        yield* Effect.all([
          driver.always("connect", TestDriver.succeed),
          driver.next("reset", Effect.die(value)),
          driver.next("close", Effect.die(value)),
          advance(1_000)
        ])
        expect([yield* borrowId(pool), yield* borrowId(pool)]).toEqual([1, 2])
      }
    })
  )

  it.scoped("a connection that dies as it is handed over", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1 })
      yield* driver.always("connect", TestDriver.delay(500))
      const gate = Effect.unsafeMakeLatch()
      yield* Effect.fork(
        Effect.flatMap(
          pool.use((connection) => Effect.as(gate.await, connection)),
          (connection) => connection.kill
        )
      )
      yield* settle
      // This borrower's fiber is slow to resume once it has been given a connection.
      const first = yield* sluggish(hold(pool))
      yield* settle
      const second = yield* hold(pool)
      yield* Effect.zipRight(gate.open, Effect.all([settle, advance(500), settle, settle]))
      expect([first.connection?.id, second.connection]).toEqual([2, undefined])
    })
  )
})

describe("at rest", () => {
  it.scoped("an empty pool runs no timer", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ minSize: 0, idleTimeout: "10 seconds" })
      yield* Effect.zipRight(borrowId(pool), advance("1 minute"))
      expect([...(yield* TestClock.sleeps())]).toEqual([])
      yield* Effect.zipRight(hold(pool), advance("20 seconds"))
      expect((yield* pool.stats).leaks).toBe(1)
    })
  )

  it.live("pools that have closed leave no series and no memory", () => {
    setFlagsFromString("--expose-gc")
    const heap = Effect.sync(() => (runInNewContext("gc")(), process.memoryUsage().heapUsed))
    const series = Effect.map(Metric.snapshot, (all) => all.length)
    let made = 0
    const cycle = Effect.suspend(() =>
      ConnectionPool.make({ acquire: Effect.succeed({}), name: `pool ${made++}`, maxSize: 1 })
    ).pipe(
      Effect.flatMap((pool) => pool.use(Effect.succeed)),
      Effect.scoped
    )
    const program = Effect.gen(function* () {
      yield* Effect.repeatN(cycle, 1_999)
      const before = yield* Effect.all([series, heap])
      yield* Effect.repeatN(cycle, 999)
      const after = yield* Effect.all([series, heap])
      expect(after[0]).toBe(before[0])
      expect((after[1] - before[1]) / 1_000).toBeLessThan(2_000)
    })
    return withLogger(program, () => {})
  })
})
