import { getEventListeners, once } from "node:events"
import { setTimeout as pause } from "node:timers/promises"
import { describe, expect, it, onTestFinished } from "vitest"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle as drizzleMysql } from "drizzle-orm/mysql2"
import { drizzle } from "drizzle-orm/node-postgres"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { Kysely, MysqlDialect, PostgresDialect, sql } from "kysely"
import knex from "knex"
import pg from "pg"
import { from as copyFrom } from "pg-copy-streams"
import QueryStream from "pg-query-stream"
import { mariadb, postgres } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { silent, until } from "../support/promisePools.js"
import { startProxy } from "../support/proxy.js"

const drivers = [
  {
    ...postgres,
    make: (url, { size, ...options }) => new Pool({ connectionString: url, max: size, logger: silent, ...options }),
    borrow: (pool) => pool.connect(),
    config: (text, signal) => ({ text, signal }),
    rows: ({ rows }) => rows,
    dialect: (pool) => new PostgresDialect({ pool }),
    drizzle,
    connectEvent: "connect",
    stream: (client, text) => client.query(new QueryStream(text))
  },
  {
    ...mariadb,
    make: (uri, { size, ...options }) =>
      createPool({ uri, connectionLimit: size, logger: silent, ...options }).promise(),
    borrow: (pool) => pool.getConnection(),
    config: (sql, signal) => ({ sql, signal }),
    rows: ([rows]) => rows,
    dialect: ({ pool }) => new MysqlDialect({ pool }),
    drizzle: drizzleMysql,
    connectEvent: "connection",
    stream: ({ connection }, text) => connection.query(text).stream()
  }
]

const failure = (promise) =>
  promise.then(
    () => "it succeeded",
    (error) => error
  )

describe.each(drivers)("an abort on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int PRIMARY KEY); GRANT ALL ON items TO app")
  const SLOW = db.sleep(30)
  const open = (options, url = server.url) => {
    const pool = db.make(url, { size: 1, ...options })
    onTestFinished(() => pool.end().then(() => server.admin("DELETE FROM items")))
    const controller = new AbortController()
    const reason = new Error("the client has left")
    const { signal } = controller
    return { pool, view: pool.withSignal(signal), signal, reason, abort: (why = reason) => controller.abort(why) }
  }
  const running = async () => (await server.admin(db.sessions)).filter((it) => it.running?.includes("(30)")).length
  const untilRunning = (count) => until(async () => expect(await running()).toBe(count))
  const stored = async () => (await server.admin("SELECT id FROM items")).map(({ id }) => id)
  const sessionOf = async (pool) => db.rows(await pool.query(db.sessionId))[0].value

  it("leaves the queue, and a call that is aborted already never joins it", async () => {
    const { pool, view, abort, reason } = open()
    const holder = await db.borrow(pool)
    const calls = [view.query("INSERT INTO items VALUES (1)"), db.borrow(view)].map(failure)
    const other = pool.query("INSERT INTO items VALUES (2)")
    expect((await pool.stats()).pending).toBe(3)
    abort()
    expect((await pool.stats()).pending).toBe(1)
    for (const call of [...calls, failure(view.query("SELECT 1"))]) expect(await call).toBe(reason)
    holder.release()
    await other
    expect(await stored()).toEqual([2])
  })

  for (const way of ["a view", "the query's config"])
    it(`stops the statement on the server, and keeps its connection, through ${way}`, async () => {
      const { pool, view, signal, abort, reason } = open()
      const before = await sessionOf(pool)
      const slow = failure(way === "a view" ? view.query(SLOW) : pool.query(db.config(SLOW, signal)))
      const next = pool.query(db.sleep(0.3))
      await untilRunning(1)
      abort()
      expect(await slow).toBe(reason)
      expect(Number(db.rows(await next)[0].value)).toBe(0)
      expect([await running(), await sessionOf(pool)]).toEqual([0, before])
    })

  it("rejects with a reason that is no object, wherever the call is", async () => {
    const { view, abort } = open({ size: 2 })
    const client = await db.borrow(view)
    const calls = [view.query(SLOW), client.query(SLOW), client.query("SELECT 1"), db.borrow(view)].map(failure)
    await untilRunning(2)
    abort("gone")
    expect(await Promise.all([...calls, failure(client.query("SELECT 1"))])).toEqual(Array(5).fill("gone"))
  })

  const builders = {
    Kysely: (view, body) =>
      new Kysely({ dialect: db.dialect(view) })
        .transaction()
        .execute((tx) => body((text) => sql.raw(text).execute(tx))),
    Drizzle: (view, body) => db.drizzle(view).transaction((tx) => body((text) => tx.execute(drizzleSql.raw(text))))
  }
  for (const [name, transaction] of Object.entries(builders))
    it(`rolls back a transaction of ${name}'s`, async () => {
      const { pool, view, abort, reason } = open()
      const work = failure(transaction(view, (run) => run("INSERT INTO items VALUES (1)").then(() => run(SLOW))))
      await untilRunning(1)
      abort()
      const error = await work
      expect(name === "Drizzle" ? error.cause : error).toBe(reason)
      await pool.query("INSERT INTO items VALUES (1)")
      expect(await running()).toBe(0)
    })

  it("takes the connection from a borrower that is doing something else, who can then touch no other's", async () => {
    const { pool, view, abort, reason } = open()
    const client = await db.borrow(view)
    await client.query("BEGIN")
    await client.query("INSERT INTO items VALUES (1)")
    abort()
    const next = await db.borrow(pool)
    await next.query("BEGIN")
    await next.query("INSERT INTO items VALUES (2)")
    expect(await failure(client.query("COMMIT"))).toBe(reason)
    await client.query("ROLLBACK")
    client.release()
    await next.query("COMMIT")
    expect([(await pool.stats()).active, await stored()]).toEqual([1, [2]])
    next.release()
  })

  it("lets a COMMIT that has been sent end, and drops one that has not", async () => {
    const proxy = await startProxy(server.port)
    onTestFinished(proxy.close)
    proxy.delay = 20
    for (const isSent of [false, true]) {
      const { view, abort, reason, pool } = open({}, server.urlAt(proxy.port))
      const client = await db.borrow(view)
      await client.query("BEGIN")
      const insert = failure(client.query("INSERT INTO items VALUES (1)"))
      if (isSent) await insert.then(() => pause(5))
      const commit = failure(client.query("COMMIT"))
      abort()
      expect(await commit).toBe(isSent ? "it succeeded" : reason)
      await pool.query("SELECT 1")
      expect(await stored()).toEqual(isSent ? [1] : [])
    }
  })

  it("rejects a write only if nothing is stored, whenever it comes", async () => {
    const { pool } = open({ size: 3 })
    const outcomes = await Promise.all(
      Array.from({ length: 60 }, async (_, id) => {
        await pause(10 * id)
        const controller = new AbortController()
        const text = `INSERT INTO items SELECT ${id} FROM (${db.sleep(0.001 * (id % 20))}) t`
        const write = failure(pool.withSignal(controller.signal).query(text))
        await pause(id % 7)
        controller.abort("stop")
        return write
      })
    )
    expect(new Set(outcomes)).toEqual(new Set(["stop", "it succeeded"]))
    const succeeded = [...outcomes.keys()].filter((id) => outcomes[id] !== "stop")
    expect(new Set(await stored())).toEqual(new Set(succeeded))
  })

  it("of one call on a borrowed client leaves its other calls alone", async () => {
    const { pool, signal, abort, reason } = open()
    const client = await db.borrow(pool)
    const calls = [
      db.config(SLOW, signal),
      db.config("INSERT INTO items VALUES (1)", signal),
      "INSERT INTO items VALUES (2)"
    ]
    const outcomes = calls.map((call) => failure(client.query(call)))
    await untilRunning(1)
    abort()
    expect(await Promise.all(outcomes)).toEqual([reason, reason, "it succeeded"])
    expect(await failure(client.query(calls[1]))).toBe(reason)
    client.release()
    expect(await stored()).toEqual([2])
  })

  it("answers a read at once on a socket that has stalled", async () => {
    const proxy = await startProxy(server.port)
    const { view, abort, reason } = open({ closeTimeout: 0 }, server.urlAt(proxy.port))
    onTestFinished(proxy.close)
    const slow = failure(view.query(SLOW))
    await untilRunning(1)
    proxy.stall()
    abort()
    expect(await Promise.race([slow, new Promise(setImmediate)])).toBe(reason)
    await untilRunning(0)
  })

  it("ends a stream", async () => {
    const { pool, view, abort, reason } = open()
    const client = await db.borrow(view)
    const read = failure(db.stream(client, SLOW).toArray())
    await untilRunning(1)
    abort()
    expect(await read).toBe(reason)
    client.release()
    await pool.query("SELECT 1")
    await untilRunning(0)
  })

  /** The abort comes when the write has been sent, and the server has answered it by the time that a cancel is there. */
  const lateAbort = async () => {
    const proxy = await startProxy(server.port)
    onTestFinished(proxy.close)
    proxy.delay = 20
    const made = open({}, server.urlAt(proxy.port))
    return { ...made, client: await db.borrow(made.view) }
  }

  if (db.name === "PostgreSQL") {
    it("stores no COPY that it fails, and fails none that is stored", async () => {
      for (const isComplete of [false, true]) {
        const { client, abort, reason, pool } = await lateAbort()
        const copy = client.query(copyFrom("COPY items FROM STDIN"))
        const outcome = failure(once(copy, "finish"))
        await new Promise((resolve) => copy.write("1\n", resolve))
        if (isComplete) copy.end()
        abort()
        expect(await outcome).toBe(isComplete ? "it succeeded" : reason)
        await pool.query("SELECT 1")
        expect(await stored()).toEqual(isComplete ? [1] : [])
      }
    })

    it("gives its reason to a query object, and to Knex's stream with a slow reader", async () => {
      const { view, abort, reason } = open({ size: 2 })
      const failed = once((await view.connect()).query(new pg.Query(SLOW)), "error")
      await untilRunning(1)
      const rows = knex({ client: "pg", connectionPool: view }).raw("SELECT generate_series(1, 100000)").stream()
      const read = async () => {
        for await (const row of rows) await pause(20, row).then(() => abort())
      }
      expect([await failure(read()), await failed]).toEqual([reason, [reason]])
    })

    it("gives its reason to a Knex stream that is only starting", async () => {
      const { view, abort, reason } = open()
      const rows = knex({ client: "pg", connectionPool: view })
        .on("query", () => abort())
        .raw("SELECT 1")
        .stream()
      expect(await failure(rows.toArray())).toBe(reason)
    })
  } else {
    it("tells a write that has no callback its real outcome", async () => {
      const { client, abort } = await lateAbort()
      const write = client.connection.query("INSERT INTO items VALUES (1)")
      abort()
      expect([await failure(once(write, "end")), await stored()]).toEqual(["it succeeded", [1]])
    })

    it("gives its reason to a prepared statement, and to a write that has no callback", async () => {
      const { view, abort, reason } = open({ size: 2 })
      const [first, second] = [await db.borrow(view), await db.borrow(view)]
      const prepared = await first.prepare(SLOW)
      const write = second.connection.query(`INSERT INTO items ${SLOW} UNION ALL ${SLOW}`)
      const outcomes = [failure(prepared.execute([])), failure(once(write, "end"))]
      await untilRunning(2)
      abort()
      expect([...(await Promise.all(outcomes)), await failure(prepared.execute([]))]).toEqual([reason, reason, reason])
    })
  }

  it("does not wait for a connect listener, whose connection then serves the next caller", async () => {
    const { pool, view, abort, reason } = open()
    let finish
    pool.on(db.connectEvent, () => new Promise((resolve) => (finish = resolve)))
    const call = failure(view.query("SELECT 1"))
    await until(() => expect(finish).toBeDefined())
    abort()
    expect(await call).toBe(reason)
    finish()
    await pool.query("SELECT 1")
    expect(await pool.stats()).toMatchObject({ opened: 1, active: 0 })
  })

  it("that never comes leaves no listener, and there is never more than one", async () => {
    const { pool, view, signal } = open({ size: 2, maxWait: 70 })
    const borrowing = async () => {
      const client = await db.borrow(view)
      await failure(client.query("SELECT nothing"))
      await db.stream(client, "SELECT 1").toArray()
      await client.query("SELECT 1").finally(() => client.release())
    }
    const ways = [borrowing, () => view.query("SELECT 1"), () => pool.query(db.config("SELECT 1", signal))]
    for (let round = 0; round < 2; round++) {
      const calls = Array.from({ length: 90 }, (_, n) => failure(ways[n % 3]()))
      expect(getEventListeners(signal, "abort")).toHaveLength(1)
      expect((await Promise.all(calls)).filter((it) => it === "it succeeded")).toHaveLength(72)
      await until(() => expect(getEventListeners(signal, "abort")).toEqual([]))
    }
  })

  it("of any view in a chain counts, and a view has its lane, and ends alone", async () => {
    const { pool, view, abort, reason } = open({ size: 3, lanes: { reports: { max: 1 } } })
    const reports = view.withLane("reports").withSignal(new AbortController().signal)
    const calls = [reports.query(SLOW), reports.query(SLOW)].map(failure)
    await untilRunning(1)
    expect(await pool.diagnose()).toMatchObject({ lanes: [{ lane: "reports", held: 1, pending: 1 }] })
    abort()
    expect(await Promise.all(calls)).toEqual([reason, reason])
    const web = pool.withLane("web")
    await web.end()
    await expect(web.query("SELECT 1")).rejects.toThrow(/closed|after calling end/)
    await pool.query("SELECT 1")
    expect(() => pool.withSignal(new AbortController())).toThrow("withSignal needs an AbortSignal")
    await expect(async () => pool.query(db.config("SELECT 1", new AbortController()))).rejects.toThrow(
      "needs an AbortSignal"
    )
  })
})
