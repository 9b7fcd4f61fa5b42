import { describe, expect, it } from "@effect/vitest"
import { Clock, Duration, Effect, exitOf } from "#support/effect"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, borrowId, fakePool, hold, settle } from "../support/fakePool.js"

describe("expiry", () => {
  it.scoped("idleTimeout closes down to minSize, and pings do not put it off", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ minSize: 1, maxSize: 3 })
      for (const holder of [yield* hold(pool), yield* hold(pool), yield* hold(pool)]) yield* holder.release
      yield* advance(599_999)
      expect(yield* driver.counts).toMatchObject({ open: 3, pings: 3 * 19 })
      yield* advance(1)
      expect((yield* driver.counts).open).toBe(1)
    })
  )

  it.scoped("light use keeps one connection busy and lets the rest go idle", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ minSize: 0, idleTimeout: "10 seconds", heartbeatInterval: "3 seconds" })
      for (const holder of [yield* hold(pool), yield* hold(pool), yield* hold(pool)]) yield* holder.release
      yield* Effect.repeatN(Effect.zipRight(advance("1 second"), borrowId(pool)), 10)
      expect((yield* pool.stats).total).toBe(1)
    })
  )

  it.scoped("connections opened together retire apart, never while borrowed, and no caller fails", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxLifetime: "10 seconds" })
      const closedAt = []
      yield* driver.always(
        "close",
        Effect.map(Clock.currentTimeMillis, (now) => closedAt.push(now))
      )
      const work = pool.use((connection) => Effect.zipRight(Effect.sleep(100), connection.query))
      yield* advance(8_500)
      const load = yield* Effect.forEach(Array(12), () => Effect.forkScoped(Effect.forever(work)))
      yield* Effect.repeatN(advance(100), 20)
      expect(load.map((fiber) => exitOf(fiber))).toEqual(Array(12).fill(null))
      expect(closedAt).toHaveLength(10)
      expect(new Set(closedAt).size).toBeGreaterThan(2)
      expect(closedAt.every((time) => time >= 9_000 && time <= 10_100)).toBe(true)
    })
  )

  it.scoped("an idle connection retires within the last tenth of 30 minutes, and is replaced", () =>
    Effect.gen(function* () {
      const { driver } = yield* fakePool({ maxSize: 1, heartbeatInterval: Duration.infinity, leakTimeout: Infinity })
      yield* advance(27 * 60_000 - 1)
      expect((yield* driver.counts).closed).toBe(0)
      yield* advance(3 * 60_000 + 1)
      expect(yield* driver.counts).toMatchObject({ closed: 1, open: 1, pings: 0 })
    })
  )

  it.scoped("maxUses", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, maxUses: 2 })
      expect(yield* Effect.forEach(Array(5), () => borrowId(pool))).toEqual([1, 1, 2, 2, 3])
    })
  )
})

describe("pings", () => {
  it.scoped("a connection idle for 500 millis is pinged before it is lent", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1 })
      yield* Effect.zipRight(advance(499), borrowId(pool))
      expect((yield* driver.counts).pings).toBe(0)
      yield* Effect.zipRight(advance(500), borrowId(pool))
      expect((yield* driver.counts).pings).toBe(1)
    })
  )

  it.scoped("validateAfter 0 pings before every loan, hand-offs included", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1, validateAfter: 0 })
      yield* Effect.forEach(Array(4), () => pool.use(() => Effect.yieldNow()), { concurrency: 4 })
      expect((yield* driver.counts).pings).toBe(4)
    })
  )

  it.scoped("when every idle connection is silent, a caller waits for one ping only", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ pingTimeout: 700 })
      yield* driver.next("ping", ...Array(10).fill(TestDriver.hang))
      yield* advance("1 second")
      const caller = yield* hold(pool)
      yield* advance(699)
      expect(caller.connection).toBeUndefined()
      yield* advance(1)
      expect(caller.connection.id).toBe(11)
    })
  )

  it.scoped("the heartbeat replaces a connection that died silently", () =>
    Effect.gen(function* () {
      const { driver } = yield* fakePool({ maxSize: 2, heartbeatInterval: "5 seconds" })
      yield* (yield* driver.connections)[0].killSilently
      yield* advance("5 seconds")
      expect((yield* driver.connections).map((connection) => connection.isOpen)).toEqual([false, true, true])
    })
  )

  it.scoped("resetTimeout", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, resets: true, resetTimeout: 300 }, { reset: TestDriver.hang })
      yield* Effect.zipRight(borrowId(pool), advance(299))
      expect((yield* pool.stats).closed).toBe(0)
      yield* advance(1)
      expect((yield* pool.stats).closed).toBe(1)
    })
  )
})

describe("controls", () => {
  it.scoped("invalidate closes a connection on release, and replaces it", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* pool.use((connection) => Effect.all([pool.invalidate(connection), settle, connection.query]))
      expect(yield* borrowId(pool)).toBe(2)
    })
  )

  it.scoped("invalidateAll reaches idle, borrowed and connecting connections", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 2 })
      const holder = yield* hold(pool)
      yield* driver.next("connect", TestDriver.delay(100))
      yield* Effect.all([pool.resize({ maxSize: 3 }), settle, pool.invalidateAll, advance(100)])
      expect(holder.connection.isOpen).toBe(true)
      yield* holder.release
      expect(yield* driver.counts).toMatchObject({ opened: 6, open: 3, peak: 3 })
    })
  )

  it.scoped("resize grows for waiters at once, and shrinks as loans end", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const holders = [yield* hold(pool), yield* hold(pool), yield* hold(pool)]
      yield* Effect.zipRight(pool.resize({ maxSize: 4 }), settle)
      expect(yield* pool.stats).toMatchObject({ total: 4, active: 3, minSize: 4 })
      yield* pool.resize({ maxSize: 2, minSize: 1 })
      expect((yield* pool.stats).total).toBe(3)
      for (const holder of holders) yield* holder.release
      expect(yield* pool.stats).toMatchObject({ total: 2, idle: 2, minSize: 1 })
      expect(yield* Effect.flip(pool.resize({ minSize: 3 }))).toMatchObject({
        _tag: "PoolConfigError",
        option: "minSize"
      })
    })
  )
})
