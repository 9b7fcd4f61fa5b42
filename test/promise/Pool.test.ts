import { AsyncLocalStorage } from "node:async_hooks"
import { EventEmitter, once } from "node:events"
import { inspect } from "node:util"
import { describe, expect, it, onTestFinished, vi } from "@effect/vitest"
import { Effect, version } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { Kysely, PostgresDialect, sql } from "kysely"
import pg from "pg"
import Cursor from "pg-cursor"
import { postgres } from "../support/databases.js"
import { freePort } from "../support/daemon.js"
import { here } from "../support/logs.js"
import { PASSWORD, startPgBouncer } from "../support/postgres.js"
import { pgPools, silent, until, usePgPools, value } from "../support/promisePools.js"
import { runScript } from "../support/scripts.js"

const { server, open, stored } = usePgPools()
const fields = () => ({ connectionString: undefined, host: "127.0.0.1", port: server.port, user: "app" })

describe.each(pgPools)("what %s does", (_, Class) => {
  it("connects lazily, counts, queues and emits", async () => {
    const pool = open({ max: 1, min: 1 }, Class)
    const events = []
    for (const event of ["connect", "acquire", "release", "remove"]) pool.on(event, () => events.push(event))
    await new Promise((resolve) => setTimeout(resolve, 50))
    expect([pool instanceof pg.Pool, pool.totalCount]).toEqual([true, 0])
    const client = await pool.connect()
    const waiting = pool.query({ text: "SELECT $1::int", values: [1], rowMode: "array" })
    expect([pool.totalCount, pool.idleCount, pool.waitingCount]).toEqual([1, 0, 1])
    const release = client.release.bind(client)
    release()
    expect(release).toThrow("already been released")
    expect((await waiting).rows).toEqual([[1]])
    expect([pool.totalCount, pool.idleCount, pool.waitingCount]).toEqual([1, 1, 0])
    await pool.end()
    await until(() => expect(events).toEqual(["connect", "acquire", "release", "acquire", "release", "remove"]))
    await expect(pool.query("SELECT 1")).rejects.toThrow("after calling end")
    await expect(pool.end()).rejects.toThrow("more than once")
  })

  it("has options from which a library can open a client of its own", () => {
    expect(new pg.Client(open({}, Class).options)).toMatchObject({ port: server.port, password: PASSWORD })
  })

  it("takes callbacks", async () => {
    const pool = open({}, Class)
    const viaQuery = await new Promise((resolve) => pool.query("SELECT $1::int AS n", [1], (...args) => resolve(args)))
    expect(viaQuery.slice(0, 2)).toMatchObject([undefined, { rows: [{ n: 1 }] }])
    const error = await new Promise((resolve) =>
      pool.connect((_, client, done) => client.query("SELECT nonsense", (error) => (done(), resolve(error))))
    )
    expect(error).toBeInstanceOf(pg.DatabaseError)
    await new Promise((resolve) => pool.end(resolve))
    expect(pool.ended).toBe(true)
  })

  it("rejects with the real error", async () => {
    await expect(open({}, Class).query("SELECT nonsense")).rejects.toBeInstanceOf(pg.DatabaseError)
    const connectionString = server.url.replace(PASSWORD, "wrong")
    await expect(open({ connectionString }, Class).connect()).rejects.toMatchObject({ code: "28P01" })
  })

  it("drops a client released with an error, or past maxUses or idleTimeoutMillis", async () => {
    const pool = open(
      { ...fields(), password: async () => PASSWORD, max: 1, maxUses: 2, idleTimeoutMillis: 300 },
      Class
    )
    const client = await pool.connect()
    const ids = [await value(client, postgres.sessionId)]
    client.release(new Error("bad"))
    for (let use = 0; use < 3; use++) ids.push(await value(pool, postgres.sessionId))
    expect(ids.map((id) => ids.indexOf(id))).toEqual([0, 1, 1, 3])
    await until(() => expect(pool.totalCount).toBe(0))
  })

  it("finishes statements sent before release, and before end", async () => {
    const pool = open({ max: 1 }, Class)
    const client = await pool.connect()
    const slow = client.query("INSERT INTO items SELECT 1 FROM pg_sleep(0.2)")
    client.release()
    await slow
    const fresh = open({}, Class)
    await Promise.all([fresh.query("INSERT INTO items VALUES (2)"), fresh.end()])
    expect(await stored()).toEqual([1, 2])
  })

  it("rejects when verify does, and drops that client", async () => {
    const errors = [new Error("unfit")]
    const pool = open({ max: 1, verify: (_, done) => done(errors.pop()) }, Class)
    let connects = 0
    pool.on("connect", () => connects++)
    await expect(pool.connect()).rejects.toThrow("unfit")
    expect([await value(pool, "SELECT 1 AS value"), connects]).toEqual([1, 2])
  })

  it("tells an error listener of an idle client that died", async () => {
    const pool = open({}, Class)
    const heard = new Promise((resolve) => pool.on("error", resolve))
    await server.admin(postgres.kill(await value(pool, postgres.sessionId)))
    expect((await heard).code).toBe("57P01")
  })

  it("counts a connection from the call that opens it, and not from the moment that it is dropped", async () => {
    const pool = open({ poolSize: 1 }, Class)
    const counts = () => [pool.totalCount, pool.idleCount, pool.waitingCount]
    const first = pool.connect()
    expect([pool.options.max, counts()]).toEqual([1, [1, 0, 0]])
    const second = pool.connect()
    expect(counts()).toEqual([1, 0, 1])
    ;(await first).release()
    ;(await second).release(true)
    expect(counts()).toEqual([0, 0, 0])
  })

  it("lends a client that looks like pg's", async () => {
    const client: any = await open({}, Class).connect()
    const heard = []
    const listener = function (notice) {
      heard.push([this === client, notice.message])
    }
    expect(client.on("notice", listener).once("notice", listener)).toBe(client)
    expect([client.listenerCount("notice"), client.listeners("notice")[0]]).toEqual([2, listener])
    await client.query("DO $$ BEGIN RAISE NOTICE 'a'; RAISE NOTICE 'b'; END $$")
    expect(heard.join(" ")).toBe("true,a true,a true,b")
    expect(["processID", "query", "release", "nothing"].map((key) => key in client)).toEqual([true, true, true, false])
    expect([String(client), client instanceof pg.Client, client.database]).toEqual(["[object Object]", true, "app"])
    const [query, again] = [client.query, client.query]
    expect([query === again, (await query.call(client, "SELECT 1")).rowCount]).toEqual([true, 1])
    client.release()
    expect(client.escapeLiteral("it's")).toBe("'it''s'")
  })

  it("tells the holder of a client that dies, and gives the server's reason", async () => {
    const client = await open({ idle_in_transaction_session_timeout: 50 }, Class).connect()
    const errors = []
    client.on("error", (error) => errors.push(error.code))
    await client.query("BEGIN")
    await new Promise((resolve) => client.on("end", resolve))
    await new Promise((resolve) => setTimeout(resolve, 20))
    expect(errors[0]).toBe("25P03")
    const reason = Class === Pool ? /idle-in-transaction timeout/ : /not queryable/
    await expect(client.query("SELECT 1")).rejects.toThrow(reason)
    client.release()
  })

  it("runs a wrapper of connect for every query, with the client that release is told of", async () => {
    const pool = open({ max: 2 }, Class)
    const [connect, lent] = [pool.connect.bind(pool), []]
    pool.connect = (callback) => connect((error, client, done) => (lent.push(client), callback(error, client, done)))
    for (let round = 0; round < 4; round++) {
      await Promise.all(Array.from({ length: 20 }, (_, n) => pool.query("SELECT $1::int", [n])))
    }
    expect(lent.filter((client) => client instanceof pg.Client)).toHaveLength(80)
    const [[, released]] = await Promise.all([once(pool, "release"), pool.query("SELECT 1")])
    expect(released).toBe(lent.at(-1))
  })

  it("keeps a method that a connect listener has replaced", async () => {
    const pool = open({ max: 1 }, Class)
    const seen = []
    pool.on("connect", (client) => {
      const query = client.query.bind(client)
      client.query = (text, ...rest) => (seen.push(text), query(text, ...rest))
    })
    for (let round = 0; round < 4; round++)
      await Promise.all([1, 2, 3, 4].map((n) => pool.query("SELECT $1::int", [n])))
    expect(seen).toEqual(Array(16).fill("SELECT $1::int"))
  })

  it("fails one call of a named statement that a migration has outdated", async () => {
    const pool = open({ max: 1 }, Class)
    const read = () => pool.query({ name: "all", text: "SELECT * FROM changing" })
    await pool.query("DROP TABLE IF EXISTS changing; CREATE TABLE changing (a int)")
    await read()
    await pool.query("ALTER TABLE changing ADD b int")
    await expect(read()).rejects.toMatchObject({ code: "0A000" })
    for (let round = 0; round < 2; round++) expect((await read()).fields).toHaveLength(2)
  })

  it("lets a query have a longer timeout than the pool's", async () => {
    const pool = open({ query_timeout: 100 }, Class)
    await expect(pool.query(postgres.sleep(2))).rejects.toThrow(/^Query read timeout$/)
    const patient: any = { text: postgres.sleep(0.3), query_timeout: 20_000 }
    await expect(pool.query(patient)).resolves.toMatchObject({ rowCount: 1 })
  })

  it.each([
    { ssl: null, max: Infinity },
    { max: 2.5, min: 5 },
    { max: "3", min: "", idleTimeoutMillis: null, connectionTimeoutMillis: "" },
    { max: NaN, connectionTimeoutMillis: NaN, idleTimeoutMillis: NaN, query_timeout: NaN, maxUses: NaN }
  ])("takes %o", async (config) => expect(await value(open(config, Class), "SELECT 1 AS value")).toBe(1))

  it("works through a Proxy, and with a new password in its connection string", async () => {
    const pool = new Proxy(open({ connectionString: server.url.replace(PASSWORD, "old") }, Class), {})
    pool.options.connectionString = server.url
    const client = new Proxy(await Promise.resolve(pool.connect()), {})
    expect([await value(client, "SELECT 1 AS value"), pool.totalCount]).toEqual([1, 1])
    client.release()
    await pool.end()
  })

  it("fails one call for a value that cannot be sent", async () => {
    const pool = open({ max: 1 }, Class)
    const named = (value) => pool.query({ name: "echo", text: "SELECT $1::text AS value", values: [value] })
    for (let round = 0; round < 2; round++) {
      await expect(named({ n: 1n })).rejects.toThrow("BigInt")
      expect((await named("a")).rows).toEqual([{ value: "a" }])
    }
  })

  it("rejects calls of the wrong form, and goes on", async () => {
    const pool = open({ max: 1 }, Class)
    await expect(pool.query(null)).rejects.toThrow("null or undefined query")
    await expect(pool.query({})).rejects.toThrow("either text or a name")
    await expect(pool.query("SELECT $1", "a")).rejects.toThrow("must be an array")
    expect((await new Promise((resolve) => pool.query(resolve))).message).toContain("first parameter")
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
  })

  it("has the caller in an error's stack, and its own promise class", async () => {
    const theCaller = async () => [await open({}, Class).query("SELECT nonsense")]
    expect((await theCaller().catch((error) => error)).stack).toContain("theCaller")
    class Own extends Promise {}
    const result = open({ Promise: Own }, Class).query("SELECT 1")
    expect([result instanceof Own, (await result).rowCount]).toEqual([true, 1])
  })

  it("serves a chain of callbacks on one connection", async () => {
    const pool = open({}, Class)
    const chain = (left, done) => (left ? pool.query("SELECT 1", () => chain(left - 1, done)) : done())
    await new Promise((resolve) => chain(5, resolve))
    expect([pool.totalCount, pool.idleCount]).toEqual([1, 1])
  })

  it("is free again when a query's own timeout has passed", async () => {
    const pool = open({ max: 1, connectionTimeoutMillis: 10_000 }, Class)
    await expect(pool.query({ text: postgres.sleep(30), query_timeout: 50 })).rejects.toThrow("Query read timeout")
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
  })

  it("says that a wait has timed out in pg's words", async () => {
    const pool = open({ max: 1, connectionTimeoutMillis: 1_000 }, Class)
    const client = await pool.connect()
    await expect(pool.query("SELECT 1")).rejects.toThrow(/^timeout exceeded when trying to connect/)
    client.release()
  })

  it("gives each of its first failures to the caller, and connects as soon as it can", async () => {
    const port = await freePort()
    const refused = open({ connectionString: server.urlAt(port), min: 1, connectionTimeoutMillis: 0 }, Class)
    for (let round = 0; round < 3; round++) {
      await expect(refused.query("SELECT 1")).rejects.toMatchObject({ code: "ECONNREFUSED", port })
    }
    const database = `late_${Class === Pool}`
    const pool = open({ connectionString: server.url.replace(/app$/, database) }, Class)
    await expect(pool.query("SELECT 1")).rejects.toMatchObject({ code: "3D000" })
    await server.admin(`CREATE DATABASE ${database}`)
    expect(await value(pool, "SELECT current_database() AS value")).toBe(database)
  })

  it("takes a Client class, a password function, no-verify and log", async () => {
    const [asked, logged] = [[], []]
    class Client extends pg.Client {
      connect(callback) {
        super.connect((error) => callback(error))
      }
    }
    const password = ({ user, port }) => (asked.push([user, port]), PASSWORD)
    const log = (message) => logged.push(message)
    const pool = open({ ...fields(), Client, password, ssl: "no-verify", log }, Class)
    expect([await value(pool, postgres.usesTls), asked]).toEqual([true, [["app", server.port]]])
    expect(logged).toEqual(expect.arrayContaining(["new client connected", "dispatching query"]))
  })

  it("prefers the password of a connection string, and follows changes to password and max", async () => {
    expect(await value(open({ password: "wrong" }, Class), "SELECT 1 AS value")).toBe(1)
    const pool = open({ ...fields(), password: "expired", max: 1 }, Class)
    await expect(pool.query("SELECT 1")).rejects.toMatchObject({ code: "28P01" })
    Object.assign(pool.options, { password: PASSWORD, max: 2 })
    for (const client of await Promise.all([pool.connect(), pool.connect()])) client.release()
    expect(await value(open(pool.options, Class), "SELECT 1 AS value")).toBe(1)
  })

  it("reaches PgBouncer's admin console", async () => {
    const bouncer = await startPgBouncer(server, 2)
    onTestFinished(bouncer.remove)
    const pool = open({ connectionString: bouncer.url.replace(/app$/, "pgbouncer"), max: 1, validateAfter: 0 }, Class)
    for (let round = 0; round < 3; round++) {
      expect((await pool.query("SHOW DATABASES")).rows.map(({ name }) => name)).toEqual(["app", "pgbouncer"])
    }
    await pool.end()
  })

  it("serves under fake timers, with a connect listener", async () => {
    vi.useFakeTimers()
    onTestFinished(() => void vi.useRealTimers())
    const pool = open({ max: 1 }, Class).on("connect", (client) => void client.query("SET app.x = 'a'"))
    expect(await Promise.all([1, 2].map(() => value(pool, postgres.getVariable)))).toEqual(["a", "a"])
    await pool.end()
  })
})

describe("where Pool goes further", () => {
  it("what connect listeners and hooks set survives resets", async () => {
    const pool = open({ max: 1, onConnect: (client) => client.query("SET app.hook = 'a'") })
    const notices = []
    pool.on("connect", (client) => {
      client.on("notice", ({ message }) => notices.push(message))
      client.setTypeParser(20, Number)
      void client.query("SELECT 1").then(() => client.query("SELECT set_config('app.x', $1, false)", ["b"]))
    })
    const both = "SELECT current_setting('app.hook') || current_setting('app.x') AS value"
    expect(await value(pool, both)).toBe("ab")
    await pool.query("DO $$ BEGIN SET app.x = 'c'; RAISE NOTICE 'once'; END $$")
    expect([await value(pool, both), await value(pool, "SELECT 1::bigint AS value"), notices]).toEqual([
      "ab",
      1,
      ["once"]
    ])
  })

  it("rolls back, keeps the connection after an SQL error, and refuses a released client", async () => {
    const pool = open({ max: 1 })
    const id = await value(pool, postgres.sessionId)
    await pool.query("SELECT nonsense").catch(() => {})
    const client = await pool.connect()
    await client.query("BEGIN; INSERT INTO items VALUES (1)")
    client.release()
    await expect(client.query("COMMIT")).rejects.toMatchObject({ reason: "released" })
    await pool.query("INSERT INTO items VALUES (2)")
    expect([await stored(), await value(pool, postgres.sessionId)]).toEqual([[2], id])
  })

  it("replaces a client released with a cursor half read", async () => {
    const pool = open({ max: 1 })
    const client = await pool.connect()
    await client.query(new Cursor("SELECT generate_series(1, 1000)")).read(10)
    client.release()
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
  })

  it("does not take a cursor at rest for a silent socket", async () => {
    const client = await open({ silenceCheckInterval: 50 }).connect()
    const cursor = client.query(new Cursor("SELECT generate_series(1, 1000)"))
    await cursor.read(10)
    await new Promise((resolve) => setTimeout(resolve, 1_500))
    expect(await cursor.read(10)).toHaveLength(10)
    client.release()
  })

  it("a borrowed client that dies gives its slot back, and crashes nothing", async () => {
    const pool = open({ max: 1, maxWait: 0 })
    const client = await pool.connect()
    const id = await value(client, postgres.sessionId)
    await Promise.all([once(pool, "remove"), server.admin(postgres.kill(id))])
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
    client.release()
  })

  it("times out with the user's line, even from inside Kysely", async () => {
    const pool = open({ max: 1, connectionTimeoutMillis: 300 })
    const db = new Kysely({ dialect: new PostgresDialect({ pool }) })
    const line = here(1)
    const error = await db.transaction().execute(() => pool.query("SELECT 1").catch((error) => error))
    expect(error).toMatchObject({ _tag: "WaitTimeoutError", message: expect.stringContaining(line) })
  })

  it("keeps each caller's async context in its callback", async () => {
    const [pool, store] = [open({ max: 1 }), new AsyncLocalStorage()]
    const inCallback = (call) => (name) =>
      store.run(name, () => new Promise((resolve) => call(() => resolve(store.getStore()))))
    const viaQuery = inCallback((done) => pool.query("SELECT 1", done))
    const viaConnect = inCallback((done) => pool.connect((_, client) => (done(), client.release())))
    for (const call of [viaQuery, viaQuery, viaQuery, viaConnect]) {
      expect(await Promise.all(["a", "b", "c"].map(call))).toEqual(["a", "b", "c"])
    }
  })

  it("counts callers against maxWait, and frees their positions in the queue", async () => {
    const pool = open({ max: 1, maxWait: 1 })
    for (let round = 0; round < 3; round++) {
      const outcomes = await Promise.allSettled([1, 2, 3].map(() => pool.query("SELECT 1")))
      expect(outcomes.map(({ reason }) => reason?._tag)).toEqual([undefined, undefined, "WaitQueueFullError"])
    }
  })

  it("finishes the work that is under way at end, however long it takes", async () => {
    const pool = open()
    await Promise.all([pool.query("INSERT INTO items SELECT 1 FROM pg_sleep(6)"), pool.end()])
    expect(await stored()).toEqual([1])
  })

  it("warns of a lock or setting that a query builder gives back at once, and shows no value", async () => {
    const warnings = []
    const pool = open({ logger: { ...silent, warn: (line) => warnings.push(line) } })
    const db = new Kysely({ dialect: new PostgresDialect({ pool }) })
    const [lock, set] = ["SELECT pg_try_advisory_lock(1)", "SET app.x = secret"].map((text) => sql.raw(text))
    await db
      .connection()
      .execute(async (kept) => [await lock.execute(kept), await set.execute(kept), await sql`SELECT 1`.execute(kept)])
    for (const statement of [lock, set]) await statement.execute(db)
    await until(() => expect(warnings).toHaveLength(2))
    expect(warnings.join()).toMatch(/Pool.test.ts.*excludes nobody.*"SET app.x = \?" at .*no lasting effect/)
  })

  it("says why it cannot use a Client that is not pg's", async () => {
    class Client extends EventEmitter {}
    await expect(open({ Client }).connect()).rejects.toThrow("must extend pg's own Client")
  })

  it("query_timeout cancels on the server", async () => {
    await expect(open({ query_timeout: 100 }).query(postgres.sleep(30))).rejects.toMatchObject({ code: "57014" })
  })

  it("refuses a bad option at once, and shows no password", () => {
    expect(() => new Pool({ idleTimeoutMillis: -1 })).toThrow("Option idleTimeoutMillis is -1")
    expect(inspect(open({ password: PASSWORD }), { depth: 9 })).not.toContain(PASSWORD)
  })

  it.each(["idleTimeoutMillis: 50", "allowExitOnIdle: true, idleTimeoutMillis: 0"])(
    "lets a script exit without end: %s",
    async (option) => {
      const script = `import { Pool } from "./src/entries/pg.ts"
      const pool = new Pool({ connectionString: process.env.DATABASE_URL, ${option} })
      console.log((await pool.query("SELECT 'done' AS word FROM pg_sleep(0.2)")).rows[0].word)`
      expect((await runScript(script, version, { DATABASE_URL: server.url }, 18_000)).stdout).toBe("done\n")
    }
  )

  it.scopedLive("Pool.from shares one limit with Effect code, and end leaves the pool open", () =>
    Effect.gen(function* () {
      const shared = yield* PgPool.make({ url: server.url, maxSize: 1, waitTimeout: 200 })
      const pool = Pool.from(shared)
      const client = yield* Effect.promise(() => pool.connect())
      expect((yield* Effect.flip(shared.get))._tag).toBe("WaitTimeoutError")
      client.release()
      yield* shared.use(() =>
        Effect.promise(() => expect(pool.query("SELECT 1")).rejects.toMatchObject({ _tag: "WaitTimeoutError" }))
      )
      yield* Effect.promise(() => pool.end())
      expect((yield* shared.use(({ query }) => query("SELECT 1"))).rowCount).toBe(1)
    })
  )
})
