import { describe, expect, it } from "@effect/vitest"
import { Effect, Tracer } from "#support/effect"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, borrowId, failureOf, fakePool, hold, settle } from "../support/fakePool.js"
import { withLogs } from "../support/logs.js"

describe("a generic pool", () => {
  it.scoped("says only what it knows", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const [holder, waiter] = [yield* hold(pool), yield* hold(pool)]
      yield* advance("3 seconds")
      const { diagnosis } = yield* failureOf(waiter.fiber)
      const unknown = { queryMillis: undefined, inTransaction: undefined, statement: undefined }
      expect(diagnosis).toMatchObject({
        verdict: "held-long",
        holders: [{ heldMillis: 3_000, ...unknown }],
        sizing: { neededForQueries: undefined }
      })
      yield* Effect.andThen(holder.release, advance("10 seconds"))
      expect(yield* pool.diagnose).toMatchObject({ verdict: "healthy", holders: [] })
    })
  )

  it.scoped("is not called healthy while it turns callers away for a slow connect", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, minSize: 0, maxWait: 0 }, { connect: TestDriver.delay(500) })
      yield* hold(pool)
      expect((yield* Effect.flip(borrowId(pool))).message).toMatch(/unreachable.*connects, pings or resets are slow/)
      expect((yield* pool.stats).ready).toBe(true)
    })
  )

  it.scoped("sizes by Little's law, and forgets old load", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 2, maxWait: 0, databaseCores: 4, databaseDisks: 2 })
      // 100 callers a second, each wanting 50 ms.
      yield* Effect.repeatN(
        Effect.zipRight(Effect.forkScoped(Effect.ignore(pool.use(() => Effect.sleep(50)))), advance(10)),
        212
      )
      const { verdict, sizing } = yield* pool.diagnose
      expect({ verdict, ...sizing }).toMatchObject({
        verdict: "undersized",
        arrivalsPerSecond: expect.closeTo(100, -1),
        needed: expect.toBeOneOf([5, 6]),
        ceiling: 10
      })
      expect(sizing.advice).toContain("Holds of 20 ms or less would fit")
      yield* advance("10 seconds")
      expect((yield* pool.diagnose).sizing.arrivalsPerSecond).toBe(0)
    })
  )

  it.scoped("fibers forked before their parent borrowed are not nested in its loan", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* borrowId(pool)
      yield* Effect.forkScoped(Effect.delay(borrowId(pool), 10))
      const diagnosis = yield* pool.use(() => Effect.zipRight(advance(500), pool.diagnose))
      expect(diagnosis.verdict).toBe("held-long")
    })
  )

  it.effect("a storm of 10,000 timeouts makes a diagnosis a second and two log lines", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* hold(pool)
      const callers = []
      for (let wave = 0; wave < 20; wave++) {
        callers.push(...(yield* Effect.forEach(Array(500), () => Effect.fork(borrowId(pool)))))
        yield* advance(100)
      }
      yield* Effect.repeatN(advance(100), 30)
      const errors = yield* Effect.forEach(callers, failureOf)
      expect(new Set(errors.map(({ diagnosis }) => diagnosis)).size).toBe(2)
      expect([(yield* pool.stats).timeouts, logs.length]).toEqual([10_000, 2])
    })
  )

  it.scoped("a wait shows in the caller's trace, and a borrow without one does not", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, name: "orders" })
      const [native, spans] = [yield* Effect.tracer, []]
      const tracer = Tracer.make({
        context: (f) => f(),
        span: (...args) => spans[spans.push(native.span(...args)) - 1]
      })
      const request = Effect.withTracer(Effect.withSpan(borrowId(pool), "request"), tracer)
      yield* request
      const holder = yield* hold(pool)
      yield* Effect.all([Effect.fork(request), advance(250), holder.release, settle])
      expect(spans.map(({ name }) => name)).toEqual(["request", "request", "pool.wait"])
      const { parent, status, attributes } = spans[2]
      expect([parent.value, status.endTime - status.startTime, [...attributes.values()]]).toEqual([
        spans[1],
        250_000_000n,
        ["orders"]
      ])
      yield* hold(pool)
      yield* Effect.all([Effect.fork(Effect.timeout(request, 100)), advance(100), settle])
      expect([spans[4].name, spans[4].status.exit._tag]).toEqual(["pool.wait", "Failure"])
    })
  )
})
