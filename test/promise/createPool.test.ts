import { tracingChannel } from "node:diagnostics_channel"
import { once } from "node:events"
import { setTimeout as sleep } from "node:timers/promises"
import { inspect, promisify } from "node:util"
import { describe, expect, it, onTestFinished } from "vitest"
import { int, mysqlTable } from "drizzle-orm/mysql-core"
import { drizzle } from "drizzle-orm/mysql2"
import { createPool, findConnectionPoolError } from "effect-connection-pool/mysql2"
import { Kysely, MysqlDialect } from "kysely"
import mysql from "mysql2"
import { freePort } from "../support/daemon.js"
import { mariadb } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { series } from "../support/mariadb.js"
import { PASSWORD } from "../support/postgres.js"
import { silent, until } from "../support/promisePools.js"
import { startProxy } from "../support/proxy.js"

const server = useServer(mariadb.start, "CREATE TABLE items (id int PRIMARY KEY)")
const open = (options, create = createPool) => {
  const pool = create({ uri: server.url, ...(create === createPool && { logger: silent }), ...options })
  onTestFinished(async () => {
    // Before 3.27, mysql2's own pool fails at a second end.
    if (create === createPool || !pool._closed) await pool.promise().end()
    await server.admin("DELETE FROM items")
  })
  return pool
}
const stored = async () => (await server.admin("SELECT id FROM items ORDER BY id")).map(({ id }) => id)
const value = async (queryable, text, values) => (await queryable.query(text, values))[0][0].value
/** Before 3.22.2, mysql2's promise form rejects with a partial copy of the error. */
const errorOf = (queryable, text) => new Promise((resolve) => queryable.query(text, resolve))
const borrow = (pool) => promisify(pool.getConnection).call(pool)

describe.each([
  ["mysql2's pool", mysql.createPool],
  ["createPool", createPool]
])("what %s does", (_, create) => {
  it("takes callbacks, in every form", async () => {
    const pool = open({}, create)
    const calls = [
      (done) => pool.query("SELECT 1 AS n", done),
      (done) => pool.query("SELECT ? AS n", [1], done),
      (done) => pool.query("SELECT ? AS n", 1, done),
      (done) => pool.query({ sql: "SELECT ? AS n", values: [1] }, done),
      (done) => pool.query({ sql: "SELECT :n AS n", namedPlaceholders: true }, { n: 1 }, done),
      (done) => pool.execute("SELECT 1 AS n", done),
      (done) => pool.execute("SELECT ? + 0 AS n", [1], done),
      (done) => pool.getConnection((_, own) => own.query("SELECT 1 AS n", (...all) => (own.release(), done(...all))))
    ]
    for (const call of calls) {
      const answer = await new Promise((resolve) => call((...args) => resolve(args)))
      expect(answer).toMatchObject([null, [{ n: 1 }], [{ name: "n" }]])
    }
    expect([pool instanceof mysql.Pool, pool.format("?? = ?", ["a", "b'"])]).toEqual([true, "`a` = 'b\\''"])
  })

  it("takes a URL alone, and has a promise form with transactions", async () => {
    const pool = create(`${server.url}?connectionLimit=1&dateStrings=true`).promise()
    expect(await value(pool, "SELECT DATE('2020-01-02') AS value")).toBe("2020-01-02")
    const connection = await pool.getConnection()
    for (const [id, end] of ["commit", "rollback"].entries()) {
      await connection.beginTransaction()
      await connection.execute("INSERT INTO items VALUES (?)", [id])
      await connection[end]()
    }
    expect([await connection.ping(), await stored(), pool.pool.config.connectionLimit]).toEqual([true, [0], 1])
    pool.releaseConnection(connection)
    connection.release()
    expect((await pool.execute("DELETE FROM items"))[0].affectedRows).toBe(1)
    await pool.end()
    await expect(pool.query("SELECT 1")).rejects.toThrow("Pool is closed.")
  })

  it("gives the driver's errors, and goes on", async () => {
    const pool = open({ connectionLimit: 1 }, create).promise()
    for (const method of ["query", "execute"]) {
      await expect(pool[method]("SELECT nonsense")).rejects.toMatchObject({ code: "ER_BAD_FIELD_ERROR", errno: 1054 })
    }
    await expect(pool.execute("SELECT ?", [undefined])).rejects.toThrow("must not contain undefined")
    await expect(pool.query({ sql: mariadb.sleep(0.5), timeout: 50 })).rejects.toThrow("inactivity timeout")
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
  })

  it("prepares, and says of a lost connection what programs retry on", async () => {
    const connection = await open({}, create).promise().getConnection()
    expect((await (await connection.prepare("SELECT ? + 1 AS n")).execute([1]))[0]).toEqual([{ n: 2 }])
    const running = errorOf(connection.connection, mariadb.sleep(30))
    await sleep(50)
    await server.admin(mariadb.kill(connection.threadId))
    expect(await running).toMatchObject({ code: "PROTOCOL_CONNECTION_LOST", fatal: true })
    expect(await errorOf(connection.connection, "SELECT 1")).toMatchObject({ fatal: true })
  })

  it("has room for the next call of one that has failed, and takes a statement from a release listener", async () => {
    const pool = open({ connectionLimit: 1, waitForConnections: false }, create)
    for (let round = 0; round < 5; round++) {
      await expect(pool.promise().query("SELECT nonsense")).rejects.toMatchObject({ errno: 1054 })
    }
    pool.once("release", (connection) => connection.query("INSERT INTO items VALUES (1)"))
    await pool.promise().query("SELECT 1")
    await until(async () => expect(await stored()).toEqual([1]))
  })

  it.each([
    () => ({ password: "", connectTimeout: null, connectionLimit: 2.5, idleTimeout: "5000", queueLimit: NaN }),
    () => ({ uri: "", host: "127.0.0.1", port: server.port, user: "app", password: PASSWORD }),
    () => ({ uri: `${server.url}?connectionLimit=0` })
  ])("takes options as the environment gives them: %#", async (options) => {
    expect(await value(open(options(), create).promise(), "SELECT 1 AS value")).toBe(1)
  })

  it("follows what is assigned to its config, also through a Proxy", async () => {
    const pool = new Proxy(open({ password: "old" }, create), {})
    Object.assign(pool.config.connectionConfig, { password: PASSWORD, queryFormat: (sql) => sql.replace("$", "7") })
    expect(await value(pool.promise(), "SELECT $ AS value")).toBe(7)
  })

  it("gives a failure to connect at once", async () => {
    const failure = (options) => open(options, create).promise().query("SELECT 1")
    await expect(failure({ port: await freePort() })).rejects.toMatchObject({ code: "ECONNREFUSED" })
    await expect(failure({ password: "wrong", allowPublicKeyRetrieval: true })).rejects.toMatchObject({
      code: "ER_ACCESS_DENIED_ERROR"
    })
  })

  it("emits, and keeps what a connection listener has set", async () => {
    const pool = open({ connectionLimit: 1 }, create)
    const events = []
    for (const event of ["connection", "acquire", "release", "enqueue"]) pool.on(event, () => events.push(event))
    pool.on("connection", (connection) => connection.query("SET SESSION time_zone = '+03:00'"))
    const zone = () => value(pool.promise(), "SELECT @@time_zone AS value")
    expect([await zone(), await zone()]).toEqual(["+03:00", "+03:00"])
    const connection = await borrow(pool)
    const waiting = zone()
    expect(events).toEqual(["connection", "acquire", "release", "acquire", "release", "acquire", "enqueue"])
    connection.release()
    await waiting
  })

  it.each([
    [{ queueLimit: 1 }, "POOL_ENQUEUELIMIT", "Queue limit reached.", 2],
    [{ waitForConnections: false }, "POOL_CONNLIMIT", "No connections available.", 1]
  ])("refuses callers with %o", async (options, code, words, served) => {
    const pool = open({ connectionLimit: "1", ...options }, create).promise()
    const outcomes = await Promise.allSettled([1, 2, 3].map(() => pool.query("SELECT 1")))
    // mysql2's own pool has the codes from 3.27 on.
    const refusal = expect.objectContaining({
      ...(create === createPool && { code }),
      message: expect.stringContaining(words)
    })
    expect(outcomes.map(({ reason }) => reason)).toEqual([0, 1, 2].map((n) => (n < served ? undefined : refusal)))
  })

  it("has no limit at connectionLimit 0, and closes connections beyond maxIdle", async () => {
    await until(async () => expect(await server.admin(mariadb.sessions)).toEqual([]))
    const pool = open({ connectionLimit: 0 }, create)
    for (const held of await Promise.all(Array.from({ length: 12 }, () => borrow(pool)))) held.release()
    await pool.promise().end()
    const trimmed = open({ maxIdle: 1 }, create)
    for (const held of await Promise.all([1, 2, 3].map(() => borrow(trimmed)))) held.release()
    await until(async () => expect(await server.admin(mariadb.sessions)).toHaveLength(1))
  })

  it("replaces a connection that is destroyed or killed", async () => {
    const pool = open({ connectionLimit: 1 }, create)
    const first = await borrow(pool)
    first.destroy()
    const second = await borrow(pool)
    expect(second.threadId).not.toBe(first.threadId)
    await Promise.all([
      new Promise((resolve) => second.on("error", resolve)),
      server.admin(mariadb.kill(second.threadId))
    ])
    expect(await value(pool.promise(), "SELECT 1 AS value")).toBe(1)
  })

  it("tells the listeners of an idle connection that the server has ended it", async () => {
    const pool = open({ connectionLimit: 1 }, create)
    const errors = []
    pool.on("connection", (connection) => connection.on("error", (error) => errors.push(error)))
    await server.admin(mariadb.kill(await value(pool.promise(), mariadb.sessionId)))
    await until(() => expect(errors).toMatchObject([{ code: "PROTOCOL_CONNECTION_LOST", fatal: true }]))
    expect(await value(pool.promise(), "SELECT 1 AS value")).toBe(1)
    await pool.promise().end()
    expect(errors).toHaveLength(1)
  })

  it("with gracefulEnd, closes a connection at its end, after the statements that it was given", async () => {
    const pool = open({ connectionLimit: 1, gracefulEnd: true }, create)
    const connection = await borrow(pool)
    const { threadId } = connection
    for (const id of [1, 2]) connection.query("INSERT INTO items VALUES (?)", [id], () => {})
    await new Promise((resolve) => connection.end(resolve))
    expect(await stored()).toEqual([1, 2])
    expect(await value(pool.promise(), mariadb.sessionId)).not.toBe(threadId)
  })

  it("hands out instances of PoolConnection", async () => {
    const pool = open({}, create)
    const seen = []
    for (const event of ["connection", "acquire"]) pool.on(event, (connection) => seen.push(connection))
    const connection = await borrow(pool)
    expect([...seen, connection].map((each) => each instanceof mysql.PoolConnection)).toEqual([true, true, true])
    connection.release()
  })

  it.each(["query", "execute"])("gives up on a stalled socket at the timeout of %s", async (method) => {
    const proxy = await startProxy(server.port)
    const pool = open({ uri: server.urlAt(proxy.port), connectionLimit: 1 }, create).promise()
    const statement = { sql: "SELECT 1", timeout: 200 }
    const first = await pool.getConnection()
    await first[method](statement)
    proxy.stall()
    first.release()
    const second = await pool.getConnection()
    await expect(second[method](statement)).rejects.toMatchObject({ code: "PROTOCOL_SEQUENCE_TIMEOUT" })
    second.destroy()
    proxy.close()
  })

  it("streams rows, from the pool and from a connection that is released early", async () => {
    const pool = open({ connectionLimit: 1 }, create)
    const many = series(50_000)
    expect(await pool.query(many).stream().toArray()).toHaveLength(50_000)
    const connection = await borrow(pool)
    const stream = connection.query(many).stream()
    connection.release()
    await sleep(300)
    expect(await stream.toArray()).toHaveLength(50_000)
    for await (const { seq } of pool.query(many).stream()) if (seq === 3) break
    expect((await once(pool.query("SELECT nonsense"), "error"))[0].code).toBe("ER_BAD_FIELD_ERROR")
    expect(await value(pool.promise(), "SELECT 1 AS value")).toBe(1)
  })

  it("tells the diagnostics channels of each borrow, and of the user's statements alone", async () => {
    const heard = []
    for (const name of ["mysql2:pool:connect", "mysql2:query"]) {
      // The writer beside a binary log runs in this process too, with no database.
      const start = ({ query, database }) => database === "app" && heard.push(query ?? database)
      const { start: channel } = tracingChannel(name)
      channel.subscribe(start)
      onTestFinished(() => channel.unsubscribe(start))
    }
    await open({}, create).promise().query("SELECT 1")
    expect(heard).toEqual(["app", "SELECT 1"])
  })

  it("runs Kysely, with transactions and streams", async () => {
    const db = new Kysely({ dialect: new MysqlDialect({ pool: open({ connectionLimit: 2 }, create) }) })
    const add = (on, id) => on.insertInto("items").values({ id }).execute()
    const transact = (f) => db.transaction().setIsolationLevel("serializable").execute(f)
    await transact((trx) => Promise.all([1, 2, 3].map((id) => add(trx, id))))
    await expect(transact(async (trx) => [await add(trx, 4), await add(trx, 1)])).rejects.toMatchObject({ errno: 1062 })
    const [seen, all] = [[], db.selectFrom("items").selectAll().orderBy("id")]
    for await (const { id } of all.stream()) if (seen.push(id) === 2) break
    for await (const { id } of all.stream()) seen.push(id)
    expect(seen).toEqual([1, 2, 1, 2, 3])
    await db.destroy()
  })

  it.each(["callback", "promise"])("runs Drizzle on its %s form, with atomic transactions", async (form) => {
    const pool = open({ connectionLimit: 3 }, create)
    const [db, items] = [drizzle(form === "promise" ? pool.promise() : pool), mysqlTable("items", { id: int() })]
    const transfer = (id) =>
      db.transaction(async (tx) => {
        await tx.insert(items).values({ id })
        await tx
          .transaction(async (inner) => [await inner.insert(items).values({ id: id + 100 }), inner.rollback()])
          .catch(() => {})
        if (id % 2) tx.rollback()
      })
    await Promise.allSettled([1, 2, 3, 4, 5, 6].map(transfer))
    expect(await db.select().from(items).orderBy(items.id)).toEqual([{ id: 2 }, { id: 4 }, { id: 6 }])
  })
})

describe("where createPool goes further", () => {
  it("rolls back, cleans, and refuses a released connection and a transaction with no connection", async () => {
    const pool = open({ connectionLimit: 1 }).promise()
    const connection = await pool.getConnection()
    await connection.query(mariadb.setVariable("mine"))
    await connection.beginTransaction()
    await connection.query("INSERT INTO items VALUES (1)")
    connection.release()
    expect(await errorOf(connection.connection, "COMMIT")).toMatchObject({ reason: "released" })
    await expect(pool.query("START TRANSACTION")).rejects.toThrow("pool.getConnection()")
    expect([await value(pool, mariadb.getVariable), await stored()]).toEqual([null, []])
  })

  it("times out with the line of the holder, even from inside Kysely", async () => {
    const pool = open({ connectionLimit: 1, waitTimeout: 1_000 })
    const db = new Kysely({ dialect: new MysqlDialect({ pool }) })
    const line = here(1)
    const error = await db.transaction().execute(() => errorOf(pool, "SELECT 1").then(findConnectionPoolError))
    expect(error).toMatchObject({ _tag: "WaitTimeoutError", message: expect.stringContaining(line) })
  })

  it("warns of a statement that asks about one that had another loan", async () => {
    const warnings = []
    const pool = open({ logger: { ...silent, warn: (line) => warnings.push(line) } }).promise()
    await pool.query("SELECT LAST_INSERT_ID(5), @@version, @a := 1")
    await pool.query("SELECT LAST_INSERT_ID() AS id")
    await pool.query("SELECT FOUND_ROWS()")
    await pool.query("SHOW WARNINGS")
    await until(() => expect(warnings).toEqual(Array(3).fill(expect.stringContaining("sees no earlier statement"))))
  })

  it("serves the calls that were made before end", async () => {
    const pool = open({ connectionLimit: 1 }).promise()
    await Promise.all([...[1, 2, 3].map((id) => pool.query("INSERT INTO items VALUES (?)", [id])), pool.end()])
    expect(await stored()).toEqual([1, 2, 3])
    await pool.end()
  })

  it("refuses a bad option at once, and shows no password", async () => {
    expect(() => createPool({ connectionLimit: -1 })).toThrow("Option connectionLimit is -1")
    const pool = open({ password: PASSWORD })
    const connection = await borrow(pool)
    expect(inspect([pool, pool.promise(), connection], { depth: 9 })).not.toContain(PASSWORD)
    connection.release()
  })
})

describe("a connection listener", () => {
  it("whose statement fails with nobody to hear it fails the caller with that error", async () => {
    const pool = open().on("connection", (connection) => connection.query("SET time_zone = 'Nope/Nope'"))
    await expect(pool.promise().query("SELECT 1")).rejects.toMatchObject({ code: "ER_UNKNOWN_TIME_ZONE" })
  })

  it("that hears of its failure decides what follows", async () => {
    const codes = []
    const pool = open().on("connection", (connection) => {
      connection.query("SET time_zone = 'Nope/Nope'").once("error", ({ code }) => codes.push(code))
    })
    expect([await value(pool.promise(), "SELECT 1 AS value"), codes]).toEqual([1, ["ER_UNKNOWN_TIME_ZONE"]])
  })

  it("on the promise wrapper is awaited, and its rejection fails the caller", async () => {
    const pool = open().promise()
    pool.on("connection", async (connection) => {
      await sleep(30)
      await connection.promise().query("SET time_zone = '+03:00'")
    })
    expect(await value(pool, "SELECT @@time_zone AS value")).toBe("+03:00")
    const failing = open().promise()
    failing.on("connection", () => Promise.reject(new Error("no secret")))
    await expect(failing.query("SELECT 1")).rejects.toThrow("no secret")
  })
})

describe("a statement on the pool itself", () => {
  it("fails if it leaves its write in an open transaction", async () => {
    await server.admin("CREATE PROCEDURE opens() BEGIN START TRANSACTION; INSERT INTO items VALUES (1); END")
    const manual = open().on("connection", (connection) => connection.query("SET autocommit = 0"))
    for (const method of ["query", "execute"]) {
      await expect(manual.promise()[method]("INSERT INTO items VALUES (1)")).rejects.toThrow("left a transaction open")
      await expect(open().promise()[method]("CALL opens()")).rejects.toThrow("left a transaction open")
      expect((await manual.promise()[method]("SELECT id FROM items"))[0]).toEqual([])
    }
    const [error] = await once(manual.query("INSERT INTO items VALUES (1)"), "error")
    expect(error.message).toContain("left a transaction open")
  })

  it("warns of a SET in a comment, and not of reading a variable", async () => {
    const warnings = []
    const pool = open({ logger: { ...silent, warn: (message) => warnings.push(message) } })
    pool.on("connection", (connection) => connection.query("SET @tenant = 7"))
    expect(await value(pool.promise(), "SELECT @tenant AS value")).toBe(7)
    await pool.promise().query("/*!40103 SET TIME_ZONE='+02:00' */")
    await until(() => expect(warnings).toEqual([expect.stringContaining("has no lasting effect")]))
  })
})

it("a connection that the server closes for being idle emits one error", async () => {
  const errors = []
  const pool = open().on("connection", (connection) => {
    connection.on("error", (error) => errors.push(error)).query("SET wait_timeout = 1")
  })
  await pool.promise().query("SELECT 1")
  await sleep(1000)
  await until(() => expect(errors).not.toEqual([]))
  await pool.promise().query("SELECT 1")
  expect(errors).toHaveLength(1)
})
