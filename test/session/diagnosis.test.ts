import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it } from "@effect/vitest"
import { Context, Duration, Effect, nanosMethod, Stream } from "#support/effect"
import { createPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { ask, eventually, proxyTo, useServer } from "../support/live.js"
import { here, withLogs } from "../support/logs.js"
import { series, startMariadb } from "../support/mariadb.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const SLOWDOWN = 5

/**
 * Runs `effect` on a clock that is five times slower. To the pool a loan of 100 ms is a slow query, and a busy machine
 * can hold any query up for that long. On this clock it takes 500 ms.
 */
const inSlowMotion = (effect) =>
  Effect.flatMap(Effect.clock, (clock) => {
    const slow = Object.create(clock, {
      [nanosMethod]: { value: () => clock[nanosMethod]() / BigInt(SLOWDOWN) },
      sleep: { value: (time) => clock.sleep(Duration.times(time, SLOWDOWN)) }
    })
    return Effect.withClock(effect, slow)
  })

/** Right after a stall of the process, the pool blames no loan. A test that has met one begins again, on a new pool. */
const STALLED = "has just been stalled"
const unlessStalled = (error) => (error.message.includes(STALLED) ? Effect.fail(STALLED) : Effect.succeed(error))
const againIfStalled = (test) => Effect.retry(Effect.scoped(test), { while: (error) => error === STALLED, times: 10 })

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
      Effect.flatMap(Effect.flip(ask(pool, "SELECT 1")), unlessStalled)
    )
  const underLoad = (pool, work) =>
    Effect.all([start(40, Effect.forever(Effect.ignore(work))), Effect.sleep(1_000)]).pipe(
      // Right after a stall of the process, the pool says only that it is full.
      Effect.zipRight(eventually(pool.diagnose, ({ verdict }) => expect(verdict).not.toBe("full")))
    )

  it.scopedLive("healthy, even with a slow query, while nobody waits", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf()
      yield* Effect.zipRight(start(2, ask(pool, "SELECT pg_sleep(30)")), Effect.sleep(200))
      expect(yield* pool.diagnose).toMatchObject({ verdict: "healthy", holders: [{ count: 2 }] })
    })
  )

  it.scopedLive("held-idle: a network call inside a transaction, beside an innocent line", () =>
    Effect.gen(function* () {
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
    }).pipe(againIfStalled)
  )

  it.scopedLive("a helper's row shows the loan that is to blame, and not its oldest", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf()
      const helper = (name, f) => Effect.withSpan(pool.use(f), name)
      yield* start(
        1,
        helper("report", ({ query }) => query("SELECT pg_sleep(30)"))
      )
      yield* Effect.delay(
        start(
          3,
          helper("checkout", () => Effect.never)
        ),
        50
      )
      expect((yield* timeOut(pool)).diagnosis.holders).toMatchObject([{ span: "checkout", statement: undefined }])
    }).pipe(againIfStalled)
  )

  it.scopedLive("a loan whose connection dies keeps the time of its statement", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* poolOf({ url: server.urlAt(proxy.port) })
      const held = []
      yield* pool.use(({ query, session }) =>
        Effect.all([Effect.exit(query("SELECT pg_sleep(30)")), Effect.delay(Effect.sync(proxy.cut), 200)], {
          concurrency: 2
        }).pipe(Effect.map(() => held.push(session.activity.queryMillis(0))))
      )
      expect(held[0]).toBeGreaterThan(150)
    })
  )

  it.scopedLive("held-idle: many short loans that mostly wait on something else", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf()
      const diagnosis = yield* underLoad(
        pool,
        pool.use((connection) => Effect.zipRight(connection.query("SELECT 1"), Effect.sleep(40)))
      )
      expect(diagnosis.verdict).toBe("held-idle")
      expect(diagnosis.sizing.neededForQueries).toBeLessThan(diagnosis.sizing.needed)
    })
  )

  it.live("slow-queries, with the statement's literals and values removed", () =>
    withLogs(function* (logs) {
      const pool = yield* poolOf()
      yield* start(4, ask(pool, "SELECT 'secret', $1::text, pg_sleep(30) -- secret", ["secret"]))
      const error = yield* timeOut(pool)
      expect(error.diagnosis).toMatchObject({
        verdict: "slow-queries",
        holders: [{ statement: "SELECT ?, $1::text, pg_sleep(?)" }]
      })
      yield* eventually(Effect.void, () => expect(logs).toEqual([`WARN ${error.message} Incident 1 begins.`]))
      expect(JSON.stringify(error)).not.toContain("secret")
    }).pipe(againIfStalled)
  )

  it.scopedLive("leak", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ leakTimeout: 200 })
      const line = here(1)
      yield* Effect.zipRight(Effect.repeatN(pool.get, 3), Effect.sleep(250))
      expect((yield* timeOut(pool)).diagnosis).toMatchObject({
        verdict: "leak",
        holders: [{ site: expect.stringContaining(line), count: 4 }]
      })
    }).pipe(againIfStalled)
  )

  it.live("no leak: a listener, a lock holder, a slow query, an export, and a leader that watches its session", () =>
    withLogs(function* (logs) {
      const pool = yield* poolOf({ leakTimeout: 500, maxSize: 5, minSize: 4 })
      const kept = (statement) => pool.use(({ query }) => Effect.zipRight(query(statement), Effect.never))
      const busy = pool.use(({ query }) => Effect.forever(Effect.delay(query("SELECT 1"), 20)))
      const all = [
        kept("LISTEN jobs"),
        kept("SELECT pg_advisory_lock(1)"),
        ask(pool, "SELECT pg_sleep(30)"),
        busy,
        pool.use(({ lost }) => lost)
      ]
      yield* Effect.forEach(all, (loan) => start(1, loan))
      yield* Effect.sleep(1_500)
      expect([(yield* pool.diagnose).verdict, logs, (yield* pool.history).incidents]).toEqual(["healthy", [], []])
    })
  )

  it.live("a lock that was refused or given back does not excuse a leak", () =>
    withLogs(function* (logs) {
      const pool = yield* poolOf({ leakTimeout: 300 })
      const kept = (...texts) =>
        pool.use(({ query }) =>
          Effect.zipRight(
            Effect.forEach(texts, (it) => query(it)),
            Effect.never
          )
        )
      yield* start(1, kept("SELECT pg_advisory_lock(2), pg_advisory_lock(3)"))
      yield* eventually(server.sql("SELECT FROM pg_locks WHERE objid = 2"), (rows) => expect(rows).toHaveLength(1))
      yield* start(1, kept("SELECT pg_try_advisory_lock(2)"))
      yield* start(1, kept("SELECT pg_advisory_lock(4)", "SELECT pg_advisory_unlock(4)"))
      yield* eventually(Effect.void, () => expect(logs.filter((log) => log.includes("Possible leak"))).toHaveLength(2))
      expect((yield* Effect.delay(pool.stats, 1_000)).leaks).toBe(2)
    })
  )

  it.scopedLive("a stream with a slow reader is no leak", () =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(PgSql, server.url, { leakTimeout: 200 })
      yield* start(
        1,
        Stream.runForEach(sql`SELECT generate_series(1, 1000)`.stream, () => Effect.sleep(50))
      )
      expect(yield* Effect.delay(Context.get(context, PgPool.PgPool).stats, 1_000)).toMatchObject({
        active: 1,
        leaks: 0
      })
    })
  )

  it.scopedLive("Promise code that borrows twice is shown both lines", () =>
    Effect.gen(function* () {
      const pool = Pool.from(yield* PgPool.make({ url: server.url, maxSize: 1, waitTimeout: 500 }))
      const [outer, inner] = [here(2), here(3)]
      const { message } = yield* Effect.promise(async () => {
        const client = await pool.connect()
        const error = await pool.query("SELECT 1").catch((error) => error)
        return (client.release(), error)
      }).pipe(Effect.flatMap(unlessStalled))
      expect(message).toMatch(new RegExp(`${outer}.*Callers wait at \\S*${inner}.*use its client there`))
    }).pipe(againIfStalled)
  )

  it.scopedLive("a line that is busy is not blamed for another's idling, once that has ended", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ waitTimeout: "1 minute" })
      yield* Effect.replicateEffect(
        pool.use(() => Effect.sleep(1_500)),
        4,
        { concurrency: 4 }
      )
      const { verdict, message } = yield* underLoad(pool, ask(pool, `SELECT pg_sleep(${0.02 * SLOWDOWN})`))
      expect([verdict, message]).toEqual([
        expect.stringMatching(/undersized|full/),
        expect.not.stringContaining("Move network")
      ])
    }).pipe(inSlowMotion)
  )

  it.scopedLive("a server that is out of slots", () =>
    Effect.gen(function* () {
      yield* server.during("ALTER USER app CONNECTION LIMIT 0", "ALTER USER app CONNECTION LIMIT -1")
      const { message } = yield* Effect.flip(PgPool.make({ url: server.url }))
      expect(message).toMatch(/too many connections.*out of connection slots. Lower maxSize[^.]*\.$/)
    })
  )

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
    it.scopedLive(`nested-acquire by ${name}`, () =>
      Effect.gen(function* () {
        const pool = yield* poolOf()
        const error = yield* Effect.flip(Effect.all(Array(4).fill(nest(pool)), { concurrency: 4 }))
        expect(error.diagnosis).toMatchObject({
          verdict: "nested-acquire",
          holders: [{ count: 4, waitsForAnother: true }]
        })
      })
    )
  }

  it.scopedLive("unreachable, with the cause", () =>
    Effect.gen(function* () {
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
  )

  it.scopedLive("undersized", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ databaseCores: 2 })
      const diagnosis = yield* underLoad(pool, ask(pool, `SELECT pg_sleep(${0.005 * SLOWDOWN})`))
      expect(diagnosis).toMatchObject({
        verdict: "undersized",
        sizing: { ceiling: 5 },
        message: expect.stringContaining("at most 5")
      })
    }).pipe(inSlowMotion)
  )
})

describe("on MariaDB", () => {
  const server = useServer(startMariadb)

  it("a stream is a leak only when its reader has stopped, though the whole result has arrived", async () => {
    const pool = createPool({ uri: server.url, leakTimeout: 500, logger: { warn() {}, info() {}, debug() {} } })
    const leaks = []
    for await (const { seq } of pool.query(series(1_000)).stream()) {
      await sleep(seq === 500 ? 1_500 : seq < 500 ? 4 : 0)
      if (seq === 499 || seq === 500) leaks.push((await pool.stats()).leaks)
    }
    await pool.promise().end()
    expect(leaks).toEqual([0, 1])
  })
})
