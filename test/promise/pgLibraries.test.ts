// The libraries that people run on pg.Pool, on that and on ours.
import { once } from "node:events"
import { Readable } from "node:stream"
import { text } from "node:stream/consumers"
import { pipeline } from "node:stream/promises"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, onTestFinished } from "vitest"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { integer, pgTable } from "drizzle-orm/pg-core"
import { Effect } from "#support/effect"
import { findConnectionPoolError } from "effect-connection-pool/pg"
import { CompiledQuery, Kysely, PostgresDialect, sql } from "kysely"
import copy from "pg-copy-streams"
import Cursor from "pg-cursor"
import pgPromise from "pg-promise"
import QueryStream from "pg-query-stream"
import { postgres } from "../support/databases.js"
import { pgPools, until, usePgPools, value } from "../support/promisePools.js"

const { server, open, stored } = usePgPools()
const series = (count) => `SELECT generate_series(1, ${count}) AS n`
const copyOut = (count) => copy.to(`COPY (${series(count)}) TO STDOUT`)

describe.each(pgPools)("%s", (_, Class) => {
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
      await pool.query("SET work_mem = '8MB'; SELECT 1")
    }
  })

  it("runs pg-promise, whose task rejects when its backend is ended", async () => {
    const reported = []
    const pgp = pgPromise({ noWarnings: true, schema: "pg_catalog", error: (error) => reported.push(error.code) })
    pgp.pg.Pool = Class
    const db = pgp({ connectionString: server.url, max: 1 })
    onTestFinished(() => db.$pool.end())
    const killed = db.task(async (task) => {
      const { value: id } = await task.one(postgres.sessionId)
      await Promise.all([task.any(postgres.sleep(30)), sleep(50).then(() => server.admin(postgres.kill(id)))])
    })
    await expect(killed).rejects.toMatchObject({ code: "57P01" })
    await db.tx((tx) => tx.batch([1, 2].map((id) => tx.none("INSERT INTO public.items VALUES ($1)", id))))
    expect([await stored(), await db.one("SHOW search_path")]).toEqual([[1, 2], { search_path: "pg_catalog" }])
    reported.length = 0
    await server.admin(postgres.kill((await db.one(postgres.sessionId)).value))
    await until(() => expect(reported[0]).toBe("57P01"))
  })

  it("streams a query that is given to pool.query", async () => {
    const stream = new QueryStream(series(250))
    const [, rows] = await Promise.all([Promise.resolve(open({}, Class).query(stream)), stream.toArray()])
    expect(rows).toHaveLength(250)
  })

  it("keeps the connection of a stream that is left early", async () => {
    const pool = open({ max: 1 }, Class)
    const id = await value(pool, postgres.sessionId)
    for (let round = 0; round < 3; round++) {
      const client = await pool.connect()
      for await (const { n } of client.query(new QueryStream(series(100_000)))) if (n === 5) break
      client.release()
    }
    expect(await value(pool, postgres.sessionId)).toBe(id)
  })

  it("copies in and out", async () => {
    const pool = open({ max: 1 }, Class)
    const client = await pool.connect()
    await pipeline(Readable.from(["1\n", "2\n"]), client.query(copy.from("COPY items FROM STDIN")))
    expect(await text(client.query(copy.to("COPY items TO STDOUT")))).toBe("1\n2\n")
    client.release()
    expect(await value(pool, "SELECT count(*)::int AS value FROM items")).toBe(2)
  })

  it("lets a slow reader finish a stream or COPY that was released early", async () => {
    const pool = open({ max: 2 }, Class)
    const countOf = async (source, size) => {
      const client = await pool.connect()
      const stream = client.query(source)
      client.release()
      let count = 0
      for await (const chunk of stream) {
        if (count === 0) await sleep(1_500)
        count += size(chunk)
      }
      return count
    }
    const lines = (chunk) => chunk.toString().split("\n").length - 1
    const counts = [countOf(new QueryStream(series(1_000)), () => 1), countOf(copyOut(500_000), lines)]
    expect(await Promise.all(counts)).toEqual([1_000, 500_000])
  })
})

describe("where Pool goes further", () => {
  it("goes on after a cursor that is closed unread", async () => {
    const pool = open({ max: 1 })
    for (let round = 0; round < 3; round++) {
      const client = await pool.connect()
      await client.query(new Cursor(series(1_000))).close()
      expect(await value(client, "SELECT 1 AS value")).toBe(1)
      client.release()
    }
  })

  it("goes on after a cursor that has failed is closed late", async () => {
    const client = await open({ max: 1 }).connect()
    const cursor = client.query(new Cursor("SELECT nonsense"))
    await expect(cursor.read(1)).rejects.toThrow("nonsense")
    await client.query("SELECT 1")
    await cursor.close()
    expect(await value(client, "SELECT 1 AS value")).toBe(1)
    client.release()
  })

  it.each(["left", "destroyed"])("quietly replaces a connection whose COPY is %s half way", async (how) => {
    const warnings = []
    const logger = { warn: (line) => warnings.push(line), info() {}, debug() {} }
    const pool = open({ max: 1, connectionTimeoutMillis: 15_000, logger })
    const client = await pool.connect()
    const stream = client.query(copyOut(5_000_000))
    await once(stream, "data")
    if (how === "left") stream.pause()
    else stream.destroy()
    client.release()
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
    // On a busy machine the new connection may be slow enough to be logged too.
    const others = warnings.filter((line) => !line.includes("has kept a caller waiting"))
    expect(others).toEqual([expect.stringContaining("left open at its release")])
  })

  it.each([
    ["a query stream", () => new QueryStream(series(1_000)), (stream) => stream.toArray()],
    ["COPY TO", () => copyOut(10), text],
    ["COPY FROM", () => copy.from("COPY items FROM STDIN"), (stream) => pipeline(Readable.from(["1\n"]), stream)],
    ["a cursor", () => new Cursor(series(10)), (cursor) => cursor.read(1).finally(() => cursor.close())]
  ])("tells the late user of %s that it has been given up", async (_, make, use) => {
    const pool = open({ max: 1, connectionTimeoutMillis: 15_000 })
    const client = await pool.connect()
    const stream = client.query(make())
    client.release()
    await pool.query("SELECT 1")
    await expect(use(stream)).rejects.toThrow(/connection|closed/)
  })

  it("names the statement of a holder that has no line, and its error is found in any wrapper", async () => {
    const pool = open({ max: 1, connectionTimeoutMillis: 1_000 })
    const db = drizzle(pool)
    const read = async () =>
      await db
        .select({ slept: drizzleSql`pg_sleep(2)` })
        .from(drizzleSql`pg_am`)
        .limit(1)
    await pool.query("SELECT 1")
    const [, { reason }] = await Promise.allSettled([read(), read()])
    const error = findConnectionPoolError(reason)
    expect(error.diagnosis.holders[0].site).toMatch(/^the statement "select pg_sleep\(\?\) from pg_am/)
    const wrappers = [
      Object.assign(new Error(), { driverError: reason }),
      new AggregateError([new Error(), reason]),
      await Effect.runPromise(Effect.die(reason)).catch((thrown) => thrown)
    ]
    for (const wrapper of wrappers) expect(findConnectionPoolError(wrapper)).toBe(error)
    const loop = new Error()
    for (const other of [Object.assign(loop, { cause: loop }), null, "text"]) {
      expect(findConnectionPoolError(other)).toBeUndefined()
    }
  })
})
