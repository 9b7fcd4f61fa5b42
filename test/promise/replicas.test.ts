import { setTimeout } from "node:timers/promises"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { Effect, Fiber } from "#support/effect"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import { createBudget, findConnectionPoolError, isWriteToken, PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { statusHandler } from "effect-connection-pool/node"
import { Faults } from "effect-connection-pool/testing"
import { Kysely, PostgresDialect, sql } from "kysely"
import QueryStream from "pg-query-stream"
import { describe, expect, it, onTestFinished, vi } from "@effect/vitest"
import { eventually, useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { silent, until, value } from "../support/promisePools.js"
import { connect } from "../support/sqlClients.js"

const primary = useServer(startPostgres, "SET ROLE app; CREATE TABLE counter AS SELECT 0 AS n")
const replica = useServer(() => startPostgres({ primary }))
const LOOK = "SELECT n, current_setting('port')::int AS port FROM counter"
const TENANT = "SELECT current_setting('app.tenant', true) AS value"

const open = (config) => {
  const pool = new Pool({ connectionString: primary.url, replicas: [replica.url], logger: silent, ...config })
  onTestFinished(() => pool[Symbol.asyncDispose]())
  return pool
}
const look = async (queryable) => (await queryable.query(LOOK)).rows[0]
const set = (queryable, n) => queryable.query(`UPDATE counter SET n = ${n}`)
const caughtUp = async (pool, n) => {
  await set(pool, n)
  await until(async () => expect(await look(pool.readOnly())).toEqual({ n, port: replica.port }))
}

describe("pool.readOnly()", () => {
  it("connects at its first read, which goes to the replica, as do clients, streams and transactions", async () => {
    await caughtUp(open(), 1)
    const pool = open()
    expect((await pool.replicaPools[0].stats()).connecting).toBe(0)
    const view = pool.readOnly()
    expect([(await look(view)).port, (await look(pool)).port]).toEqual([replica.port, primary.port])
    await using client = await view.connect()
    const [streamed] = await client.query(new QueryStream(LOOK)).toArray()
    expect([await look(client), streamed, await view.transaction(look)]).toEqual(Array(3).fill(await look(view)))
  })

  it("sees its pool's writes, and another's by their token, while the replica is behind", async () => {
    const [pool, other] = [open(), open()]
    await caughtUp(pool, 1)
    await replica.admin("SELECT pg_wal_replay_pause(), pg_sleep(0.1)")
    onTestFinished(() => replica.admin("SELECT pg_wal_replay_resume()"))
    await pool.transaction((client) => set(client, 2))
    const [behind, fresh] = [
      { n: 1, port: replica.port },
      { n: 2, port: primary.port }
    ]
    expect([await look(pool.readOnly()), await look(pool.readOnly({ stale: true }))]).toEqual([fresh, behind])
    const after = await pool.writeToken()
    expect([await look(other.readOnly()), await look(other.readOnly({ after }).readOnly())]).toEqual([behind, fresh])
    expect(await look(other.readOnly({ after: encodeURIComponent(after) }))).toEqual(fresh)
    await expect(look(other.readOnly({ after: "nonsense" }))).rejects.toThrow("not a token")
    for (const options of [{ maxlag: 5 }, after]) expect(() => pool.readOnly(options)).toThrow("an object with after")
    expect([after, "", undefined, "nonsense"].map(isWriteToken)).toEqual([true, false, false, false])
  })

  it.each([
    ["a replica", () => ({})],
    ["the primary", () => ({ replicas: [] })],
    ["the primary, when the replica is down", () => ({ replicas: [primary.urlAt(1)] })]
  ])("refuses every kind of write on %s, and leaves the connection writable", async (_, config) => {
    const pool = open({ max: 1, ...config() })
    await set(pool, 1)
    const view = pool.readOnly()
    const kysely = new Kysely({ dialect: new PostgresDialect({ pool: view }) })
    const inTurn = async (...texts) => {
      await using client = await view.connect()
      for (const text of texts) await client.query(text)
    }
    await inTurn("BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", LOOK, "COMMIT")
    for (const write of [
      () => set(view, 9),
      () => view.transaction((client) => set(client, 9)),
      () => kysely.transaction().execute((it) => sql`UPDATE counter SET n = 9`.execute(it)),
      () => view.query("BEGIN READ WRITE; UPDATE counter SET n = 9; COMMIT"),
      () => inTurn("BEGIN", "SET TRANSACTION READ WRITE", "UPDATE counter SET n = 9", "COMMIT")
    ])
      await expect(write()).rejects.toMatchObject({ code: "25006" })
    expect((await pool.query("UPDATE counter SET n = n + 1 RETURNING n")).rows).toEqual([{ n: 2 }])
  })

  it("keeps tenants apart in batches, whose errors are the driver's, after the connect listeners have run", async () => {
    const pool = open({ max: 2, replicas: [{ connectionString: replica.url, max: 1 }] })
    pool.on("connect", (client) => client.query("SET app.mark = 'set up'"))
    const text = "SELECT current_setting('app.tenant') AS tenant, current_setting('app.mark') AS mark, $1::int AS n"
    const read = (n, value = n) => pool.withSettings({ "app.tenant": n }).readOnly({ stale: true }).query(text, [value])
    const numbers = Array.from({ length: 30 }, (_, n) => n)
    await until(async () => {
      const all = numbers.map(async (n) => (await read(n)).rows[0])
      const bad = read(0, "secret").catch((error) => error.message)
      await Promise.race(all)
      const { holders } = await pool.replicaPools[0].diagnose()
      expect(await Promise.all(all)).toEqual(numbers.map((n) => ({ tenant: String(n), mark: "set up", n })))
      expect(await bad).toBe('invalid input syntax for type integer: "secret"')
      expect(holders.some(({ sharedBy }) => sharedBy > 1)).toBe(true)
    })
    expect((await pool.replicaPools[0].stats()).maxSize).toBe(1)
  })

  it("leaves a full replica's queue at its signal, and reads a sandbox's writes", async () => {
    const pool = open({ max: 1 })
    await caughtUp(pool, 1)
    const client = await pool.readOnly().connect()
    await expect(look(pool.readOnly().withSignal(AbortSignal.timeout(50)))).rejects.toThrow("timeout")
    client.release()
    await until(async () => expect(await pool.replicaPools[0].stats()).toMatchObject({ active: 0, pending: 0 }))
    const sandbox = await pool.sandbox()
    await set(pool, 5)
    expect(await look(pool.readOnly({ stale: true })).finally(sandbox.end)).toEqual({ n: 5, port: primary.port })
  })

  it("sends a serializable transaction to the primary, since a standby cannot run one", async () => {
    const pool = open()
    await caughtUp(pool, 1)
    expect((await pool.readOnly().transaction(look, { isolation: "serializable" })).port).toBe(primary.port)
    const program = Effect.flatMap(connect(PgSql, primary.url, { replicas: [replica.url] }), ({ sql, provide }) =>
      provide(sql.unsafe(LOOK).pipe(PgSql.transaction({ isolation: "serializable" }), PgSql.readOnly()))
    )
    expect(await Effect.runPromise(Effect.scoped(program))).toMatchObject([{ port: primary.port }])
  })

  it("invalidateAll reaches the replicas, and the connection that listens", async () => {
    const [pool, onGap] = [open({ max: 1 }), vi.fn()]
    const session = () => value(pool.readOnly({ stale: true }), "SELECT pg_backend_pid() AS value")
    await pool.listen("a", () => {}, { onGap })
    const first = await session()
    await pool.invalidateAll()
    await until(async () =>
      expect([onGap.mock.calls.length, (await pool.replicaPools[0].stats()).total]).toEqual([1, 1])
    )
    expect(await session()).not.toBe(first)
  })

  it("readiness tries a pool that has never connected, ignores a dead replica, and follows the fault down", async () => {
    const statusOf = (pool) =>
      new Promise((resolve) => {
        const response = { writeHead: (status) => (resolve(status), { end() {} }) }
        statusHandler([pool, ...pool.replicaPools], { authorize: () => false })(
          { method: "GET", url: "/ready" },
          response
        )
      })
    expect(await statusOf(open({ connectionString: primary.urlAt(1) }))).toBe(503)
    const refused = open({ credentials: () => ({ user: "nobody" }) })
    for (let count = 0; count < 5; count++) expect(await statusOf(refused)).toBe(503)
    expect((await refused.stats()).connectFailures).toBe(1)
    // Its login outlasts the first probe, and its connection is gone again by the second.
    const slow = open({ credentials: () => setTimeout(1_200, {}), idleTimeout: 50 })
    expect(await statusOf(slow)).toBe(503)
    await until(async () => expect(await slow.stats()).toMatchObject({ opened: 1, total: 0 }))
    expect(await statusOf(slow)).toBe(200)
    const login = { user: "app" }
    const lazy = open({ credentials: () => login, waitTimeout: 1_000 })
    await until(async () => expect(await statusOf(lazy)).toBe(200))
    login.user = "nobody"
    await lazy.invalidateAll()
    await expect(look(lazy)).rejects.toThrow()
    expect(await statusOf(lazy)).toBe(503)
    login.user = "app"
    await until(async () => expect(await statusOf(lazy)).toBe(200))
    const faults = Faults.make()
    const pool = open({ replicas: [primary.urlAt(1)], faults })
    await look(pool.readOnly())
    const { borrows } = await pool.stats()
    expect([await statusOf(pool), (await pool.stats()).borrows]).toEqual([200, borrows])
    faults.always("down")
    expect(await statusOf(pool)).toBe(503)
  })

  it("a first connect's error is the driver's, and counts as the pool's; the server's timeouts take a unit", async () => {
    const error = await drizzle(open({ connectionString: primary.urlAt(1) }))
      .execute("SELECT 1")
      .catch((it) => it)
    expect([error.cause.code, findConnectionPoolError(error)._tag]).toEqual(["ECONNREFUSED", "ConnectError"])
    const pool = open({ connectionString: `${primary.url}?statement_timeout=30s`, lock_timeout: "2s" })
    const timeouts = "SELECT current_setting('statement_timeout') || current_setting('lock_timeout') AS value"
    expect(await value(pool.readOnly({ maxLag: "2s" }), timeouts)).toBe("30s2s")
    const off = open({ connectionString: `${primary.url}?statement_timeout=0`, options: "-c lock_timeout=0" })
    await primary.admin("ALTER ROLE app SET statement_timeout = '77s'")
    onTestFinished(() => primary.admin("ALTER ROLE app RESET statement_timeout"))
    expect(await value(off, timeouts)).toBe("00")
  })

  it("createBudget limits pools together", async () => {
    const budget = createBudget({ maxSize: 1 })
    const pools = [open({ budget, replicas: [] }), open({ budget, replicas: [] })]
    await Promise.all(pools.map(look))
    expect(await budget.stats()).toEqual({ open: 1, waiting: 0 })
    expect(() => open({ budget: { maxSize: 1 } })).toThrow("createBudget")
  })

  it("names replicas where they would be ignored, or are not URLs", async () => {
    for (const replicas of [[undefined], [""], replica.url])
      expect(() => new Pool({ replicas })).toThrow("Option replicas is not a list")
    expect(() => createPool({ replicas: [] })).toThrow("of PgSql and of Pool only")
    for (const { make } of [PgPool, MysqlPool])
      await expect(Effect.runPromise(Effect.scoped(make({ replicas: [] })))).rejects.toThrow("of Pool only")
  })
})

describe("pool.withFiber", () => {
  const shared = Effect.gen(function* () {
    const { sql, provide } = yield* connect(PgSql, primary.url, { maxSize: 2, replicas: [replica.url] })
    const pool = Pool.from(yield* provide(PgPool.PgPool))
    yield* Effect.addFinalizer(() => Effect.promise(() => pool.end()))
    return { sql, pool }
  })

  it.scopedLive("gives Drizzle the fiber's settings, lane, span and replica", () =>
    Effect.gen(function* () {
      const { pool } = yield* shared
      const tenant = pool.withFiber(async (view) => (await drizzle(view).execute(drizzleSql.raw(TENANT))).rows[0].value)
      const tenants = ["a", "b", "c", "d"]
      const each = (name) => PgSql.withSettings(tenant, { "app.tenant": name })
      expect(yield* Effect.forEach(tenants, each, { concurrency: "unbounded" })).toEqual(tenants)
      expect(yield* tenant).toBeFalsy()
      expect((yield* PgSql.readOnly(pool.withFiber(look), { stale: true })).port).toBe(replica.port)
      const diagnosis = pool.withFiber((view) => view.transaction(() => view.diagnose()))
      const { holders } = yield* diagnosis.pipe(PgSql.withLane("reports"), Effect.withSpan("export"))
      expect(holders).toMatchObject([{ lane: "reports", span: "export" }])
    })
  )

  it.scopedLive("stops its statement when the fiber is interrupted, and keeps a pool's error typed", () =>
    Effect.gen(function* () {
      const { pool } = yield* shared
      const sleeping = primary.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
      const work = pool.withFiber((view) => view.transaction((client) => client.query("SELECT pg_sleep(30)")))
      const fibers = [yield* Effect.forkScoped(work), yield* Effect.forkScoped(work)]
      yield* eventually(sleeping, (rows) => expect(rows).toHaveLength(2))
      const full = yield* Effect.flip(pool.withFiber((view) => drizzle(view).execute("SELECT 1")))
      expect(full._tag).toBe("WaitTimeoutError")
      yield* Fiber.interruptAll(fibers)
      yield* eventually(sleeping, (rows) => expect(rows).toEqual([]))
      expect((yield* Effect.flip(pool.withFiber((view) => view.query("SELECT nothing")))).cause.code).toBe("42703")
    })
  )

  it.scopedLive("belongs to its own sandbox, while others are open", () =>
    Effect.gen(function* () {
      const { sql, pool } = yield* shared
      const test = (name) =>
        Effect.gen(function* () {
          yield* sql.unsafe(`CREATE TABLE ${name} AS SELECT '${name}' AS value`)
          yield* Effect.sleep(50)
          return yield* pool.withFiber((view) =>
            Promise.resolve().then(() => value(view.readOnly(), `SELECT * FROM ${name}`))
          )
        }).pipe(PgSql.sandbox)
      expect(yield* Effect.forEach(["one", "two"], test, { concurrency: 2 })).toEqual(["one", "two"])
    })
  )
})
