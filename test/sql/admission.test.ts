import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Exit, onLiveClock, onTestClock, Scope, Stream, TestClock } from "#support/effect"
import { Pool } from "effect-connection-pool/pg"
import { ask, eventually, proxyTo, useServer } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const block = (millis) => void Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, millis)

describe.each([pgSql, mysqlSql])("admission on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int)", "GRANT ALL ON items TO app")
  // Ten connections need more than 4 s for 5,000 of these.
  const slowInsert = `INSERT INTO items ${db.sleep(0.008)}`
  const noSessions = eventually(server.sql(db.sessions), (rows) => expect(rows).toEqual([]))

  it.scopedLive("a burst that takes longer than the default wait is served whole", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(db.ours, server.url)
      const calls = Array.from({ length: 5_000 }, () => sql.unsafe(slowInsert))
      expect(yield* Effect.all(calls, { concurrency: "unbounded" })).toHaveLength(5_000)
    })
  )

  it.scopedLive("transactions that queue for one row, and streams, stay inside their lane", () =>
    Effect.gen(function* () {
      yield* server.during("INSERT INTO items VALUES (-1)", "DELETE FROM items")
      const { sql, context } = yield* connect(db.ours, server.url, { maxSize: 3, lanes: { hot: { max: 2 } } })
      const pool = Context.get(context, db.tag)
      const update = sql.withTransaction(Effect.andThen(sql`UPDATE items SET id = -1 WHERE id = -1`, Effect.never))
      for (let n = 0; n < 10; n++) yield* Effect.forkScoped(db.ours.withLane(update, "hot"))
      yield* Effect.forkScoped(Stream.runDrain(db.ours.withLane(sql`SELECT 1`.stream, "hot")))
      yield* eventually(pool.diagnose, ({ lanes }) =>
        expect(lanes).toMatchObject([{ lane: "hot", held: 2, pending: 9 }])
      )
      expect(yield* sql`SELECT id FROM items WHERE id = -1`).toEqual([{ id: -1 }])
    })
  )

  it.scopedLive("a timeout ends a COMMIT that gets no answer", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { sql } = yield* connect(db.ours, server.urlAt(proxy.port), { silenceCheckInterval: Infinity })
      const stalling = sql.withTransaction(Effect.zipRight(sql`INSERT INTO items VALUES (1)`, Effect.sync(proxy.stall)))
      expect((yield* Effect.flip(Effect.timeout(stalling, 500)))._tag).toMatch(/^Timeout/)
      proxy.cut()
    })
  )

  it.scopedLive("a timeout ends a stream that gets no answer, before the connection is given up", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { sql, context } = yield* connect(db.ours, server.urlAt(proxy.port), { validateAfter: Infinity })
      proxy.silent = true
      proxy.stall()
      yield* Effect.flip(Effect.timeout(Stream.runDrain(sql`SELECT 1`.stream), 200))
      expect((yield* Context.get(context, db.tag).stats).closed).toBe(0)
      proxy.cut()
    })
  )

  it.scopedLive("layers that hot reload leaves behind keep one connection each", () =>
    Effect.gen(function* () {
      yield* noSessions
      yield* Effect.replicateEffect(connect(db.ours, server.url, { failFast: true }), 15)
      expect(yield* server.sql(db.sessions)).toHaveLength(15)
    })
  )

  it.scopedLive("an hour passes on TestClock with no work for the server, and leaves it no session", () =>
    Effect.gen(function* () {
      // The delay stands for a busy machine, where the clock outruns every real reply.
      const proxy = Object.assign(yield* proxyTo(server), { delay: 40, sent: "" })
      const cleaned = eventually(Effect.succeed(proxy), ({ sent, answered }) => {
        expect(sent).toMatch(/SELECT 1.*pool_commit/s)
        expect(answered).toBe(true)
      })
      const hour = Effect.gen(function* () {
        const { sql } = yield* connect(db.ours, server.urlAt(proxy.port))
        yield* sql`SELECT 1`
        // A cleaning still under way at the idle close would look stuck, and a second login would end its session.
        if (db === pgSql) yield* onLiveClock(Effect.andThen(cleaned, Effect.sleep(1)))
        yield* TestClock.adjust("1 hour")
        expect(proxy.accepted).toBe(1)
        expect([...(yield* TestClock.sleeps())]).toEqual([])
        expect(yield* sql`SELECT 1 AS value`).toEqual([{ value: 1 }])
      })
      yield* onTestClock(Effect.scoped(hour))
    })
  )

  it.scopedLive("a stall of the process is held against no caller and no connection", () =>
    Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: server.url, validateAfter: 0 })
      yield* eventually(pool.stats, ({ idle }) => expect(idle).toBe(10))
      const calls = Effect.replicateEffect(ask(pool, "SELECT 1 AS value"), 20, { concurrency: 20 })
      const [values] = yield* Effect.all([calls, Effect.sync(() => block(3_200))], { concurrency: 2 })
      expect([values, (yield* pool.stats).opened]).toEqual([Array(20).fill(1), 10])
    })
  )

  it.scopedLive("a query that is no text fails its caller alone, even when it was queued", () =>
    Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: server.url, maxSize: 1 })
      const odd = ({ query }) =>
        Effect.all([query(db.sleep(0.05)), Effect.exit(query({ text: "SELECT 1" }))], { concurrency: 2 })
      expect(Exit.isFailure((yield* pool.use(odd))[1])).toBe(true)
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
    })
  )

  it.scopedLive("closing after DDL ends no session by force", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const scope = yield* Scope.make()
      const pool = yield* Scope.extend(db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1 }), scope)
      yield* Effect.zipRight(ask(pool, "CREATE TABLE made (id int)"), Scope.close(scope, Exit.void))
      yield* noSessions
      expect(proxy.accepted).toBe(1)
    })
  )

  if (db !== pgSql) return

  it("Pool serves a burst whole, but keeps to a timeout that was set", async () => {
    const burst = async (config) => {
      const pool = new Pool({ connectionString: server.url, ...config })
      const results = await Promise.allSettled(Array.from({ length: 5_000 }, () => pool.query(slowInsert)))
      await pool.end()
      return new Set(results.map((result) => result.reason?._tag ?? "served"))
    }
    expect(await burst({})).toEqual(new Set(["served"]))
    expect(await burst({ connectionTimeoutMillis: 1_000 })).toContain("WaitTimeoutError")
  })

  it("a loop that retries on an ended Pool lets timers fire", async () => {
    const pool = new Pool({ connectionString: server.url })
    await pool.end()
    const timer = { fired: false }
    setTimeout(() => (timer.fired = true), 5)
    for (let tries = 0; !timer.fired && tries < 100_000; tries++) await pool.query("SELECT 1").catch(() => {})
    expect(timer.fired).toBe(true)
  })
})
