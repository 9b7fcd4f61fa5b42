import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Stream } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { advance, borrowId, failureOf, failuresOf, fakePool, hold, settle } from "../support/fakePool.js"
import { here } from "../support/logs.js"

const { withLane } = ConnectionPool
const holdIn = (pool, lane, count = 1) => Effect.replicateEffect(withLane(hold(pool), lane), count)
const served = (holders) => holders.filter(({ connection }) => connection).length
const start = (options) => Effect.map(fakePool({ closeTimeout: 0, ...options }), ({ pool }) => pool)
const askIn = (pool, lane) => Effect.zipLeft(Effect.forkScoped(withLane(borrowId(pool), lane)), settle)

it.scoped("a quiet lane is served next, however many of a noisy one came first, and each keeps its order", () =>
  Effect.gen(function* () {
    const pool = yield* start({ maxSize: 1 })
    const [first] = yield* holdIn(pool, "noisy")
    const order = []
    for (const name of ["noisy 1", "noisy 2", "noisy 3", "quiet 1", "quiet 2"]) {
      const borrow = pool.use(() => Effect.sync(() => order.push(name)))
      yield* Effect.zipRight(Effect.forkScoped(borrow.pipe(withLane(name.split(" ")[0]))), settle)
    }
    yield* first.release
    expect(order).toEqual(["quiet 1", "noisy 1", "quiet 2", "noisy 2", "noisy 3"])
  })
)

it.scoped("withLane covers a stream, a scope and child fibers, and the innermost counts", () =>
  Effect.gen(function* () {
    const pool = yield* start()
    const lane = Effect.map(pool.diagnose, ({ holders }) => holders[0].lane)
    const inside = pool.use(() => lane)
    expect([...(yield* Stream.runCollect(withLane(Stream.fromEffect(inside), "stream")))]).toEqual(["stream"])
    expect(yield* withLane(Effect.scoped(Effect.andThen(pool.get, lane)), "__proto__")).toBe("__proto__")
    expect(yield* withLane(Effect.flatMap(Effect.fork(withLane(inside, 7)), Fiber.join), "outer")).toBe("7")
    expect(yield* inside).toBeUndefined()
    expect(() => withLane(inside, undefined)).toThrow("needs the lane's name as a string, and got undefined")
  })
)

describe("limits", () => {
  it.scoped("a reserve stays free however long the others hold theirs, and its lane may use more", () =>
    Effect.gen(function* () {
      const pool = yield* start({ maxSize: 5, minSize: 0, lanes: { web: { reserve: 2 } } })
      const reports = yield* holdIn(pool, "reports", 4)
      expect(served(reports)).toBe(3)
      yield* advance(3_000)
      const { lane, message } = yield* failureOf(reports[3].fiber)
      expect(lane).toBe("reports")
      expect(message).toContain("Lane reports holds 3 of 5 connections, and 2 more are reserved for lane web.")
      const web = yield* holdIn(pool, "web", 3)
      expect(served(web)).toBe(2)
      yield* reports[0].release
      expect(served(web)).toBe(3)
    })
  )

  it.scoped("a connection that is being reset still counts against its lane", () =>
    Effect.gen(function* () {
      const options = { maxSize: 2, resets: true, closeTimeout: 0, lanes: { web: { reserve: 1 } } }
      const { pool } = yield* fakePool(options, { reset: Effect.sleep(500) })
      const reports = yield* holdIn(pool, "reports", 2)
      yield* reports[0].release
      expect([served(reports), served(yield* holdIn(pool, "web"))]).toEqual([1, 1])
      yield* advance(500)
      expect(served(reports)).toBe(2)
    })
  )

  it.scoped("a lane at its max opens no connection, holds up nobody, and is blamed alone", () =>
    Effect.gen(function* () {
      const pool = yield* start({ minSize: 0, lanes: { reports: { max: 2 } } })
      const line = here(1)
      const report = pool.use(() => Effect.never).pipe(withLane("reports"), Effect.forkScoped)
      const fibers = yield* Effect.zipLeft(Effect.replicateEffect(report, 5), settle)
      expect(yield* pool.stats).toMatchObject({ total: 2, pending: 3 })
      expect(served(yield* holdIn(pool, "web", 6))).toBe(6)
      yield* advance(3_000)
      const { message, diagnosis } = yield* failureOf(fibers[2])
      expect(message).toMatch(/for lane reports within 3 s.*Lane reports holds 2 of 10 connections, which is its max/)
      expect(diagnosis.holders[0]).toMatchObject({ lane: "reports", count: 2, site: expect.stringContaining(line) })
    })
  )

  it.scoped("that cannot be met are refused, also at a resize", () =>
    Effect.gen(function* () {
      for (const [lanes, words] of [
        [{ a: { reserve: 6 }, b: { reserve: 5 } }, "lanes reserves 11 in all, and maxSize is 10"],
        [{ a: { reserve: 10 } }, "leaves none for other work"],
        [{ a: { reserve: 3, max: 2 } }, "lanes.a.reserve is 3, above its max"],
        [{ a: { max: 0 } }, "lanes.a.max is 0"],
        [{ a: { reserve: "3" } }, 'lanes.a.reserve is "3"'],
        [{ a: { reserved: 3 } }, "lanes.a.reserved is unknown"],
        [{ a: 3 }, "lanes.a is not an object"],
        [new Map([["a", { max: 1 }]]), "lanes is not a plain object"]
      ])
        expect(yield* Effect.flip(start({ lanes }))).toMatchObject({
          _tag: "PoolConfigError",
          message: expect.stringContaining(words)
        })
      const pool = yield* start({ lanes: { web: { reserve: 3 }, reports: { max: 8 } } })
      expect((yield* Effect.flip(pool.resize({ maxSize: 3 }))).message).toContain("maxSize would be 3")
      expect((yield* pool.stats).maxSize).toBe(10)
      yield* pool.resize({ maxSize: 4 })
      expect(served(yield* holdIn(pool, "reports", 2))).toBe(1)
    })
  )
})

describe("maxWait", () => {
  it.scoped("refuses the last waiter of the noisy lane in place of a quiet newcomer", () =>
    Effect.gen(function* () {
      const pool = yield* start({ maxSize: 2, maxWait: 2 })
      const noisy = yield* holdIn(pool, "noisy", 4)
      const quiet = yield* askIn(pool, "quiet")
      expect(yield* failureOf(noisy[3].fiber)).toMatchObject({ _tag: "WaitQueueFullError", lane: "noisy" })
      expect((yield* failureOf(yield* askIn(pool, "noisy")))._tag).toBe("WaitQueueFullError")
      expect(yield* pool.stats).toMatchObject({ pending: 2, refusals: 2 })
      yield* Effect.zipRight(noisy[0].release, Fiber.join(quiet))
      yield* Effect.forEach(noisy.slice(1, 3), ({ release }) => release)
      yield* holdIn(pool, "noisy", 5)
      expect(yield* pool.stats).toMatchObject({ active: 2, pending: 2, refusals: 3 })
    })
  )

  it.scoped("of 0 refuses at once whoever a limit would keep waiting, and never a reserve", () =>
    Effect.gen(function* () {
      const pool = yield* start({ maxSize: 4, maxWait: 0, lanes: { web: { reserve: 2 }, reports: { max: 1 } } })
      for (const [lane, admitted] of Object.entries({ reports: 1, other: 1, web: 2 })) {
        const holders = yield* holdIn(pool, lane, admitted + 1)
        expect([served(holders), (yield* failureOf(holders.at(-1).fiber))._tag]).toEqual([
          admitted,
          "WaitQueueFullError"
        ])
      }
    })
  )
})

describe("a nested borrow", () => {
  const nested = (pool, inner = (it) => it) => pool.use(() => Effect.delay(inner(borrowId(pool)), 10))

  for (const lanes of [{ reports: { max: 2 } }, { web: { reserve: 8 } }])
    it.scoped(`fails at once when all that its lane may have wait for one, with ${JSON.stringify(lanes)}`, () =>
      Effect.gen(function* () {
        const pool = yield* start({ lanes })
        const fibers = yield* Effect.replicateEffect(Effect.fork(withLane(nested(pool), "reports")), 2)
        yield* advance(10)
        const message = expect.stringContaining("every connection that lane reports may have is held")
        expect(yield* failuresOf(fibers)).toMatchObject([{ _tag: "DeadlockError", lane: "reports", message }])
      })
    )

  it.scoped("waits if it is in another lane, whose holders can end", () =>
    Effect.gen(function* () {
      const pool = yield* start({ lanes: { reports: { max: 1 }, audit: { max: 1 } } })
      const [audit] = yield* holdIn(pool, "audit")
      const report = yield* Effect.fork(withLane(nested(pool, withLane("audit")), "reports"))
      yield* Effect.zipRight(advance(100), audit.release)
      expect(yield* Fiber.join(report)).toBeTypeOf("number")
    })
  )
})

it.scoped("errors, holders and incidents name the lane that holds the pool, as one line of text", () =>
  Effect.gen(function* () {
    const pool = yield* start()
    yield* holdIn(pool, "tenant-3")
    yield* holdIn(pool, "tenant-7", 9)
    const waiter = yield* askIn(pool, "odd\nname")
    yield* advance(3_000)
    const { lane, message, diagnosis } = yield* failureOf(waiter)
    expect(lane).toBe("odd\nname")
    expect(message).toMatch(/^[^\n]+for lane "odd\\nname"[^\n]+tenant-7 holds 9 of 10[^\n]+$/)
    const holders = [
      { lane: "tenant-7", count: 9 },
      { lane: "tenant-3", count: 1 }
    ]
    expect(diagnosis).toMatchObject({ holders, lanes: [{ held: 9 }, { held: 1 }, { held: 0, pending: 1 }] })
    expect((yield* pool.history).incidents).toMatchObject([
      { holders, message: expect.stringContaining("tenant-7 holds 9 of 10") }
    ])
  })
)
