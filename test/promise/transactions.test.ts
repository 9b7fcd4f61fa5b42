import { AsyncLocalStorage } from "node:async_hooks"
import { once } from "node:events"
import { outcomeOf } from "effect-connection-pool"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { Faults } from "effect-connection-pool/testing"
import pg from "pg"
import Cursor from "pg-cursor"
import { describe, expect, it, onTestFinished } from "vitest"
import { mariadb, postgres } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { silent, until } from "../support/promisePools.js"

const kinds = [
  {
    ...postgres,
    schema: "SET ROLE app; CREATE TABLE items (id int PRIMARY KEY, other int UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    make: (options) => new Pool(options),
    rows: ({ rows }) => rows
  },
  {
    ...mariadb,
    schema: "CREATE TABLE items (id int PRIMARY KEY)",
    make: (options) => createPool(options).promise(),
    rows: ([rows]) => rows
  }
]

describe.each(kinds)("pool.transaction on $name", (db) => {
  const server = useServer(db.start, db.schema)
  const open = (options) => {
    const pool = db.make({ url: server.url, logger: silent, maxSize: 2, ...options })
    onTestFinished(async () => {
      await pool.end()
      await server.admin("DELETE FROM items")
    })
    return pool
  }
  const add = (client, id) => client.query(`INSERT INTO items (id) VALUES (${id})`)
  const stored = async () => (await server.admin("SELECT id FROM items ORDER BY id")).map(({ id }) => id)

  it("commits and gives the value, or rolls back and gives what was thrown", async () => {
    const pool = open({ maxSize: 1 })
    expect(await pool.transaction(async (client) => (await add(client, 1), "done"))).toBe("done")
    expect(await pool.transaction(() => "nothing sent")).toBe("nothing sent")
    for (const thrown of [new Error("no"), "text", undefined])
      for (const retries of [0, 2]) {
        const failing = pool.transaction(async (client) => (await add(client, 2), Promise.reject(thrown)), { retries })
        await expect(failing).rejects.toBe(thrown)
      }
    expect([await stored(), (await pool.stats()).active]).toEqual([[1], 0])
  })

  it("refuses the statements of work that goes on after it has ended", async () => {
    const pool = open()
    let late
    const work = (client) => {
      late = add(client, 1).then(() => add(client, 2))
      late.catch(() => {})
      throw new Error("no")
    }
    await expect(pool.transaction(work)).rejects.toThrow("no")
    await expect(late).rejects.toMatchObject({ reason: "released" })
    expect(await stored()).toEqual([])
  })

  it("cannot be ended or released from inside, and takes savepoints", async () => {
    const work = async (client) => {
      await add(client, 1)
      for (const text of ["COMMIT", "BEGIN"]) await expect(client.query(text)).rejects.toThrow("inside a transaction")
      client.release()
      for (const method of db.Pool === postgres.Pool ? [] : ["reset", "changeUser"])
        await expect(method === "reset" ? client.reset() : client.changeUser({})).rejects.toThrow(
          "inside a transaction"
        )
      await client.query("SAVEPOINT a")
      await add(client, 2)
      await client.query("ROLLBACK TO SAVEPOINT a")
      expect(await stored()).toEqual([])
    }
    await open().transaction(work)
    expect(await stored()).toEqual([1])
  })

  it("is rolled back, and does not hang, if its function leaves a stream unread", async () => {
    const pool = open({ maxSize: 1 })
    const leaveOpen = async (client) => {
      await add(client, 1)
      if (db.Pool === postgres.Pool) return client.query(new Cursor("SELECT generate_series(1, 9)")).read(1)
      const rows = "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 500) SELECT * FROM n, n m"
      await once(client.connection.query(rows).stream(), "readable")
    }
    await expect(pool.transaction(leaveOpen)).rejects.toThrow("still open")
    await expect(pool.transaction((it) => leaveOpen(it).then(() => Promise.reject("mine")))).rejects.toBe("mine")
    await pool.transaction((client) => add(client, 1))
    expect(await stored()).toEqual([1])
  })

  it("has its isolation and access mode, and names a bad option", async () => {
    const pool = open()
    const seesOthers = (isolation, id) =>
      pool.transaction(
        async (client) => {
          const count = async () => db.rows(await client.query("SELECT id FROM items")).length
          const before = await count()
          await add(pool, id)
          return (await count()) > before
        },
        { isolation }
      )
    expect([await seesOthers("read committed", 1), await seesOthers("repeatable read", 2)]).toEqual([true, false])
    await expect(pool.transaction((client) => add(client, 3), { readOnly: true })).rejects.toThrow(/read.only/i)
    await expect(pool.transaction(() => {}, { isolationLevel: "serializable" })).rejects.toThrow(
      "an object with isolation"
    )
    await expect(pool.transaction(() => {}, "serializable")).rejects.toThrow("an object with isolation")
    await expect(pool.transaction({ retries: 1 })).rejects.toThrow("needs a function")
  })

  it("runs again after a real deadlock, in its caller's async context", async () => {
    const [pool, storage, seen] = [open(), new AsyncLocalStorage(), []]
    await server.admin("INSERT INTO items (id) VALUES (1), (2)")
    const lock = (client, id) => client.query(`SELECT id FROM items WHERE id = ${id} FOR UPDATE`)
    const work = (first, second) => async (client) => {
      await lock(client, first)
      seen.push([first, storage.getStore()])
      await until(() => expect(seen.length).toBeGreaterThan(1))
      await lock(client, second)
    }
    const run = (first, second) => storage.run(first, () => pool.transaction(work(first, second), { retries: 5 }))
    await Promise.all([run(1, 2), run(2, 1)])
    expect([seen.length > 2, seen.every(([first, store]) => first === store)]).toEqual([true, true])
  })

  it("gives up after its retries, and knows what became of a lost COMMIT", async () => {
    const faults = Faults.make()
    const pool = open({ faults })
    let runs = 0
    faults.always("conflict")
    const error = await pool.transaction((client) => add(client, ++runs), { retries: 2 }).catch((error) => error)
    expect([runs, outcomeOf(error), await stored()]).toEqual([3, "not-stored", []])
    faults.clear()
    faults.next("commit-reply-lost")
    const outcome = await pool.transaction((client) => add(client, 1)).then(() => "success", outcomeOf)
    expect([outcome, await stored()]).toEqual([db.Pool === postgres.Pool ? "success" : "unknown", [1]])
  })

  it("rolls back when its view's signal aborts, and in a sandbox", async () => {
    const [pool, controller] = [open(), new AbortController()]
    const work = async (client) => (await add(client, 1), controller.abort("left"))
    await expect(pool.withSignal(controller.signal).transaction(work)).rejects.toBe("left")
    await expect(pool.withSignal(controller.signal).transaction(work)).rejects.toBe("left")
    const sandbox = await pool.sandbox()
    await pool.transaction((client) => add(client, 2), { isolation: "serializable" })
    expect(db.rows(await pool.query("SELECT id FROM items"))).toEqual([{ id: 2 }])
    await sandbox.end()
    expect(await stored()).toEqual([])
  })

  it("is shown by its caller's line", async () => {
    const pool = open()
    const { holders } = await pool.transaction(() => pool.diagnose())
    expect(holders[0].site).toContain("transactions.test.ts")
  })

  it("suspend holds calls until resume, and invalidateAll replaces the connections", async () => {
    const pool = open({ maxSize: 1 })
    const session = async () => db.rows(await pool.query(db.sessionId))[0].value
    const first = await session()
    await pool.suspend()
    const waiting = session()
    await until(async () => expect(await pool.stats()).toMatchObject({ suspended: true, pending: 1 }))
    await pool.resume()
    expect(await waiting).toBe(first)
    await pool.invalidateAll()
    expect(await session()).not.toBe(first)
  })

  it("await using releases a client, and ends a pool", async () => {
    let kept
    {
      await using pool = db.Pool === postgres.Pool ? db.make({ url: server.url }) : createPool({ url: server.url })
      kept = pool.promise?.() ?? pool
      for (const releasesEarly of [false, true]) {
        await using client = await (kept.connect?.() ?? kept.getConnection())
        if (releasesEarly) client.release()
      }
      expect(await pool.stats()).toMatchObject({ active: 0, borrows: 2 })
    }
    await expect(kept.transaction(() => {})).rejects.toThrow(/after calling end|closed/)
  })

  if (db.Pool !== postgres.Pool) return

  it("fails with the driver's own error at COMMIT, and when a caught error has spoilt it", async () => {
    const pool = open()
    const violating = pool.transaction((client) => client.query("INSERT INTO items VALUES (1, 1), (2, 1)"))
    await expect(violating).rejects.toBeInstanceOf(pg.DatabaseError)
    const spoilt = pool.transaction(async (client) => (await add(client, 1), await add(client, 1).catch(() => {})))
    await expect(spoilt).rejects.toMatchObject({ code: "25P02" })
    expect(await stored()).toEqual([])
  })
})
