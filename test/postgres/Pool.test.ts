import { execFileSync } from "node:child_process"
import { once } from "node:events"
import { inspect } from "node:util"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { drizzle } from "drizzle-orm/node-postgres"
import { integer, pgTable } from "drizzle-orm/pg-core"
import { Effect, nodeFlags } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { CompiledQuery, Kysely, PostgresDialect, sql } from "kysely"
import pg from "pg"
import Cursor from "pg-cursor"
import { postgres } from "../support/databases.js"
import { test, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { PASSWORD, startPostgres } from "../support/postgres.js"

const server = useServer(startPostgres, "SET ROLE app; CREATE TABLE items (id int PRIMARY KEY)")
const open = (config, Class = Pool) => {
  const pool = new Class({ connectionString: server.url, ...config })
  onTestFinished(async () => {
    if (!pool.ending) await pool.end()
    await server.admin("TRUNCATE items")
  })
  return pool
}
const stored = async () => (await server.admin("SELECT id FROM items ORDER BY id")).map(({ id }) => id)
const value = async (queryable, text) => (await queryable.query(text)).rows[0].value
const until = (check) => vi.waitFor(check, { timeout: 20_000 })

describe.each([
  ["pg.Pool", pg.Pool],
  ["Pool", Pool]
])("what %s does", (_, Class) => {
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
    const fields = {
      connectionString: undefined,
      host: "127.0.0.1",
      port: server.port,
      user: "app",
      password: async () => PASSWORD
    }
    const pool = open({ ...fields, max: 1, maxUses: 2, idleTimeoutMillis: 300 }, Class)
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

  it("runs Kysely, with transactions, cursors and onCreateConnection", async () => {
    const onCreateConnection = (connection) => connection.executeQuery(CompiledQuery.raw("SET app.x = 'kysely'"))
    const db = new Kysely({
      dialect: new PostgresDialect({ pool: open({ max: 2 }, Class), cursor: Cursor, onCreateConnection })
    })
    const add = (on, id) => on.insertInto("items").values({ id }).execute()
    await db.transaction().execute((trx) => Promise.all([1, 2, 3].map((id) => add(trx, id))))
    await expect(db.transaction().execute(async (trx) => [await add(trx, 4), await add(trx, 1)])).rejects.toMatchObject(
      { code: "23505" }
    )
    const seen = []
    for await (const row of db.selectFrom("items").selectAll().orderBy("id").stream(1))
      if (seen.push(row.id) === 2) break
    for await (const row of db.selectFrom("items").selectAll().orderBy("id").stream(2)) seen.push(row.id)
    expect(seen).toEqual([1, 2, 1, 2, 3])
    expect((await sql.raw(postgres.getVariable).execute(db)).rows).toEqual([{ value: "kysely" }])
    await db.destroy()
  })

  it("runs Drizzle, with atomic transactions and named statements", async () => {
    const pool = open({ max: 3 }, Class)
    const [db, items] = [drizzle(pool), pgTable("items", { id: integer() })]
    const transfer = (id) =>
      db.transaction(async (tx) => {
        await tx.insert(items).values({ id })
        await tx
          .transaction(async (inner) => [await inner.insert(items).values({ id: id + 100 }), inner.rollback()])
          .catch(() => {})
        if (id % 2) tx.rollback()
      })
    await Promise.allSettled([1, 2, 3, 4, 5, 6].map(transfer))
    const all = db.select().from(items).orderBy(items.id).prepare("all_items")
    for (let round = 0; round < 4; round++) {
      expect(await all.execute()).toEqual([{ id: 2 }, { id: 4 }, { id: 6 }])
      await pool.query("SET work_mem = '8MB'")
    }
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

  it("query_timeout cancels on the server", async () => {
    await expect(open({ query_timeout: 100 }).query(postgres.sleep(30))).rejects.toMatchObject({ code: "57014" })
  })

  it("refuses a bad option at once, and shows no password", () => {
    expect(() => new Pool({ idleTimeoutMillis: -1 })).toThrow("idleTimeout")
    expect(inspect(open({ password: PASSWORD }), { depth: 9 })).not.toContain(PASSWORD)
  })

  it.each(["idleTimeoutMillis: 50", "allowExitOnIdle: true, idleTimeoutMillis: 0"])(
    "lets a script exit without end: %s",
    (option) => {
      const script = `import { Pool } from "./src/entries/pg.ts"
      const pool = new Pool({ connectionString: process.argv[1], ${option} })
      console.log((await pool.query("SELECT 'done' AS word FROM pg_sleep(0.2)")).rows[0].word)`
      const args = [...nodeFlags, "--input-type=module", "-e", script, server.url]
      expect(execFileSync(process.execPath, args, { timeout: 18_000 }).toString()).toBe("done\n")
    }
  )

  test("Pool.from shares one limit with Effect code, and end leaves the pool open", function* () {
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
})
