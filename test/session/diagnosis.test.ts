import { describe, expect } from "vitest"
import { Effect } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { ask, eventually, proxyTo, test, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"

describe("verdicts on a real PostgreSQL", () => {
  const server = useServer(startPostgres)
  const poolOf = (options) =>
    Effect.tap(PgPool.make({ url: server.url, maxSize: 4, waitTimeout: 500, closeTimeout: 0, ...options }), (pool) =>
      eventually(pool.stats, ({ idle }) => expect(idle).toBe(4))
    )
  const start = (count, effect) => Effect.forEach(Array(count), () => Effect.forkScoped(effect))
  const timeOut = (pool) =>
    Effect.zipRight(
      eventually(pool.stats, ({ active }) => expect(active).toBe(4)),
      Effect.flip(ask(pool, "SELECT 1"))
    )
  const underLoad = (pool, work) =>
    Effect.all([start(40, Effect.forever(Effect.ignore(work))), Effect.sleep(1_000)]).pipe(
      Effect.zipRight(pool.diagnose)
    )

  test("healthy, even with a slow query, while nobody waits", function* () {
    const pool = yield* poolOf()
    yield* Effect.zipRight(start(2, ask(pool, "SELECT pg_sleep(30)")), Effect.sleep(200))
    expect(yield* pool.diagnose).toMatchObject({ verdict: "healthy", holders: [{ count: 2 }] })
  })

  test("held-idle: a network call inside a transaction, beside an innocent line", function* () {
    const pool = yield* poolOf()
    yield* start(1, ask(pool, "SELECT pg_sleep(30)"))
    const line = here(1)
    const checkout = pool.use((connection) => Effect.zipRight(connection.query("BEGIN"), Effect.never))
    yield* start(3, Effect.withSpan(checkout, "checkout"))
    const { diagnosis, message } = yield* timeOut(pool)
    const [worst, other] = diagnosis.holders
    expect(diagnosis.verdict).toBe("held-idle")
    expect(worst).toMatchObject({
      site: expect.stringContaining(line),
      count: 3,
      span: "checkout",
      inTransaction: true,
      statement: undefined
    })
    expect(worst.queryMillis).toBeLessThan(worst.heldMillis / 2)
    expect(other).toMatchObject({ count: 1, inTransaction: false })
    expect(message).toMatch(new RegExp(`held-idle.*${line}.*holds 3 of 4.*out of that loan or transaction\\.$`))
  })

  test("held-idle: many short loans that mostly wait on something else", function* () {
    const pool = yield* poolOf()
    const diagnosis = yield* underLoad(
      pool,
      pool.use((connection) => Effect.zipRight(connection.query("SELECT 1"), Effect.sleep(40)))
    )
    expect(diagnosis.verdict).toBe("held-idle")
    expect(diagnosis.sizing.neededForQueries).toBeLessThan(diagnosis.sizing.needed)
  })

  test("slow-queries, with the statement's literals and values removed", function* (logs) {
    const pool = yield* poolOf()
    yield* start(4, ask(pool, "SELECT 'secret', $1::text, pg_sleep(30) -- secret", ["secret"]))
    const error = yield* timeOut(pool)
    expect(error.diagnosis).toMatchObject({
      verdict: "slow-queries",
      holders: [{ statement: "SELECT ?, $1::text, pg_sleep(?)" }]
    })
    yield* eventually(Effect.void, () => expect(logs).toEqual([`WARN ${error.message}`]))
    expect(JSON.stringify(error)).not.toContain("secret")
  })

  test("leak", function* () {
    const pool = yield* poolOf({ leakTimeout: 200 })
    const line = here(1)
    yield* Effect.zipRight(Effect.repeatN(pool.get, 3), Effect.sleep(250))
    expect((yield* timeOut(pool)).diagnosis).toMatchObject({
      verdict: "leak",
      holders: [{ site: expect.stringContaining(line), count: 4 }]
    })
  })

  const nestings = {
    "its own fiber": (pool) => Effect.scoped(Effect.zipRight(pool.get, Effect.delay(ask(pool, "SELECT 1"), 20))),
    "a child fiber": (pool) => pool.use(() => Effect.delay(Effect.timeout(ask(pool, "SELECT 1"), "1 minute"), 20)),
    "concurrent children": (pool) =>
      pool.use(() =>
        Effect.delay(
          Effect.forEach([1, 2], () => ask(pool, "SELECT 1"), { concurrency: 2 }),
          20
        )
      )
  }
  for (const [name, nest] of Object.entries(nestings)) {
    test(`nested-acquire by ${name}`, function* () {
      const pool = yield* poolOf()
      const error = yield* Effect.flip(Effect.all(Array(4).fill(nest(pool)), { concurrency: 4 }))
      expect(error.diagnosis).toMatchObject({
        verdict: "nested-acquire",
        holders: [{ count: 4, waitsForAnother: true }]
      })
    })
  }

  test("unreachable, with the cause", function* () {
    const proxy = yield* proxyTo(server)
    const pool = yield* poolOf({ url: server.urlAt(proxy.port) })
    proxy.close()
    yield* eventually(pool.stats, ({ total }) => expect(total).toBe(0))
    const error = yield* Effect.flip(ask(pool, "SELECT 1"))
    expect(error).toMatchObject({
      cause: { code: "ECONNREFUSED" },
      message: expect.stringMatching(/unreachable.*ECONNREFUSED/)
    })
  })

  test("undersized", function* () {
    const pool = yield* poolOf({ databaseCores: 2 })
    const diagnosis = yield* underLoad(pool, ask(pool, "SELECT pg_sleep(0.005)"))
    expect(diagnosis).toMatchObject({
      verdict: "undersized",
      sizing: { ceiling: 5 },
      message: expect.stringContaining("at most 5")
    })
  })
})
