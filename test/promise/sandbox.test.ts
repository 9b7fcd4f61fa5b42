import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import fc from "fast-check"
import pg from "pg"
import Cursor from "pg-cursor"
import { describe, expect, it, onTestFinished } from "vitest"
import { mariadb, postgres } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { silent } from "../support/promisePools.js"

const kinds = [
  {
    ...postgres,
    schema: "SET ROLE app; CREATE TABLE items (id int PRIMARY KEY, other int UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    open: (url) => new Pool({ connectionString: url, logger: silent }),
    borrow: (pool) => pool.connect(),
    shown: (result) => [result].flat().map(({ command, rowCount, rows }) => [command, rowCount, rows]),
    texts: [
      "START TRANSACTION",
      "ROLLBACK AND CHAIN",
      "COMMIT AND CHAIN",
      'SAVEPOINT "A"',
      "END",
      "SET default_transaction_read_only = on",
      "RESET ALL",
      "SET LOCAL default_transaction_read_only = on",
      "SELECT 'C:\\' AS folder, 'done; end of story' AS value",
      "SET LOCAL idle_in_transaction_session_timeout = 60000",
      "SET LOCAL app.x = 'local'",
      "SELECT set_config('app.x', 'function', true) AS value",
      "UPDATE items SET other = 1",
      "BEGIN; INSERT INTO items VALUES (7); COMMIT",
      "BEGIN; SET LOCAL app.x = 'script'"
    ]
  },
  {
    ...mariadb,
    schema: "CREATE TABLE items (id int PRIMARY KEY, other int)",
    grants: "/*!80014 GRANT SESSION_VARIABLES_ADMIN ON *.* TO app */",
    open: (uri) => createPool({ uri, logger: silent }).promise(),
    borrow: (pool) => pool.getConnection(),
    shown: ([result]) => (Array.isArray(result) ? result : result.affectedRows),
    texts: [
      "START TRANSACTION READ ONLY",
      "SAVEPOINT a; -- again",
      "SELECT 'it\\'s done; start again' AS value",
      "SET SESSION TRANSACTION READ ONLY",
      "SET SESSION div_precision_increment = 2",
      "SELECT 1 / 3 AS value"
    ]
  }
]

describe.each(kinds)("pool.sandbox() on $name", (db) => {
  const server = useServer(db.start, db.schema, db.grants ?? "SELECT 1")
  const open = () => {
    const pool = db.open(server.url)
    onTestFinished(() => pool.end())
    return pool
  }
  const stored = () => server.admin("SELECT id FROM items")

  it("answers any run of loans as the pool does outside", async () => {
    const pool = open()
    const texts = [
      ..."BEGIN;BEGIN;COMMIT;COMMIT;ROLLBACK;SELECT * FROM items ORDER BY id;DELETE FROM items".split(";"),
      ...[1, 2, 3].map((id) => `INSERT INTO items (id) VALUES (${id})`),
      db.setVariable("a"),
      db.getVariable,
      db.getVariable,
      "SELECT nothing",
      ...db.texts,
      ...["SAVEPOINT", "ROLLBACK TO", "RELEASE SAVEPOINT"].map((command) => `${command} a`)
    ]
    const run = async (loans) => {
      const seen = []
      for (const loan of [...loans, ["SELECT * FROM items ORDER BY id"]]) {
        const client = await db.borrow(pool)
        for (const text of loan) seen.push([text, await client.query(text).then(db.shown, ({ code }) => code)])
        client.release()
      }
      return seen
    }
    const programs = fc.array(fc.array(fc.constantFrom(...texts), { maxLength: 12, size: "max" }), { maxLength: 3 })
    const property = fc.asyncProperty(programs, async (loans) => {
      // Oracle's MySQL and MariaDB disagree on whether a BEGIN inside a read-only transaction stays read-only.
      fc.pre(!loans.some((loan) => /START TRANSACTION READ ONLY.*BEGIN/.test(loan.join())))
      const sandbox = await pool.sandbox()
      const inside = await run(loans).finally(() => sandbox.end())
      expect(await stored()).toEqual([])
      const outside = await run(loans).finally(() => pool.query("DELETE FROM items"))
      expect(inside).toEqual(outside)
    })
    await fc.assert(property, { seed: 24, numRuns: Number(process.env.SANDBOX_RUNS ?? 100) })
  })

  it("covers views, refuses a second one, and fails the clients that outlive it", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    await pool.withLane("a").query("INSERT INTO items (id) VALUES (1)")
    await expect(pool.withSignal(AbortSignal.timeout(100)).query(db.sleep(30))).rejects.toThrow(/timeout/)
    await expect(pool.sandbox()).rejects.toThrow("in a sandbox already")
    const client = await db.borrow(pool)
    await client.query("BEGIN")
    await client.query("INSERT INTO items (id) VALUES (2)")
    await sandbox.end()
    await expect(client.query("COMMIT")).rejects.toThrow("outlived its test")
    client.release()
    expect(await stored()).toEqual([])
  })

  it("keeps a session's read-only default, and its savepoints, to its own loan", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    const [first, second] = [await db.borrow(pool), await db.borrow(pool)]
    const all = async (client, script) => {
      for (const text of script.split(";")) await client.query(text)
    }
    await all(first, "BEGIN; SAVEPOINT a; INSERT INTO items (id) VALUES (1)")
    await all(second, "BEGIN; SAVEPOINT a; RELEASE SAVEPOINT a; COMMIT")
    await all(first, "ROLLBACK TO a; COMMIT")
    await first.query(`SET SESSION ${db.name === "PostgreSQL" ? "CHARACTERISTICS AS" : ""} TRANSACTION READ ONLY`)
    await expect(first.query("INSERT INTO items (id) VALUES (1)")).rejects.toThrow(/read.only/i)
    await second.query("INSERT INTO items (id) VALUES (1)")
    for (const client of [first, second]) client.release()
    await sandbox.end()
  })

  it("does not bring back a setting that a rollback to a savepoint has undone", async () => {
    const pool = open()
    const run = async () => {
      const client = await db.borrow(pool)
      const [kept, undone] = [db.setVariable("kept"), db.setVariable("undone")]
      for (const text of ["BEGIN", kept, "SAVEPOINT a", undone, "ROLLBACK TO A", "COMMIT"]) await client.query(text)
      await pool.query("SELECT 1")
      return db.shown(await client.query(db.getVariable).finally(() => client.release()))
    }
    const [outside, sandbox] = [await run(), await pool.sandbox()]
    expect(await run().finally(sandbox.end)).toEqual(outside)
  })

  it("lets a failed transaction return to its own savepoint after another loan's turn, and to no other's", async () => {
    const pool = open()
    const run = async () => {
      const [one, other, seen] = [await db.borrow(pool), await db.borrow(pool), []]
      const send = async (client, ...texts) => {
        for (const text of texts) seen.push(await client.query(text).then(db.shown, ({ code }) => code))
      }
      await send(one, "BEGIN", "INSERT INTO items (id) VALUES (1)", "SAVEPOINT a", "SELECT nothing")
      await send(other, "BEGIN", "ROLLBACK TO a", "SELECT 1 AS value", "ROLLBACK", "SELECT 2 AS value")
      await send(one, "SELECT 3 AS value", "ROLLBACK TO a", "COMMIT", "DELETE FROM items")
      for (const client of [one, other]) client.release()
      return seen
    }
    const [outside, sandbox] = [await run(), await pool.sandbox()]
    expect(await run().finally(sandbox.end)).toEqual(outside)
  })

  if (db.Pool === postgres.Pool)
    it("takes each way to set a transaction's isolation", async () => {
      const pool = open()
      const sandbox = await pool.sandbox()
      for (const text of [
        "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "SET transaction_isolation='serializable'",
        "SET transaction_deferrable = on",
        "SET LOCAL transaction_isolation TO 'read committed'"
      ])
        expect((await pool.transaction((client) => client.query(text))).command).toBe("SET")
      for (const value of ["'foo'", "repeatable read"])
        await expect(
          pool.transaction((client) => client.query(`SET transaction_isolation = ${value}`))
        ).rejects.toThrow("syntax")
      await sandbox.end()
    })

  it("refuses a text whose effect it could not follow", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    const texts =
      db.Pool === postgres.Pool
        ? []
        : [
            "SELECT /*! @x := 5 */",
            "SELECT /*! GET_LOCK('a', 0) */",
            "START TRANSACTION WITH CONSISTENT SNAPSHOT READ WRITE"
          ]
    const client = await db.borrow(pool)
    for (const text of [
      ...texts,
      "BEGIN; SAVEPOINT a",
      "ROLLBACK SAVEPOINT a",
      "COMMIT garbage",
      "SET TRANSACTION foo",
      "START TRANSACTION , READ ONLY"
    ])
      await expect(client.query(text)).rejects.toThrow("cannot run in a sandbox")
    if (db.Pool !== postgres.Pool) {
      await client.query("SET TRANSACTION READ ONLY")
      await expect(client.query("SELECT 1")).rejects.toThrow("followed by BEGIN")
      await client.query("BEGIN")
      await expect(client.query("DELETE FROM items")).rejects.toThrow("READ ONLY")
    }
    client.release()
    await sandbox.end()
  })

  it("cleans up after a loan whose last statement has failed", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    const client = await db.borrow(pool)
    await client.query("CREATE TEMPORARY TABLE scratch (id int)")
    await client.query("SELECT nothing").catch(() => client.release())
    await expect(pool.query("SELECT * FROM scratch")).rejects.toThrow(/exist/)
    await sandbox.end()
  })

  it("says why two transactions that wait for each other cannot go on", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    const clients = [await db.borrow(pool), await db.borrow(pool)]
    for (const [id, client] of clients.entries()) {
      await client.query("BEGIN")
      await client.query(`INSERT INTO items (id) VALUES (${id})`)
    }
    await expect(clients[0].query("COMMIT")).rejects.toThrow("two transactions have written")
    for (const client of clients) client.release()
    await sandbox.end()
    expect(await stored()).toEqual([])
  })

  if (db.name !== "PostgreSQL") return

  it("runs cursors, and says so when one is in the way", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    const client = await pool.connect()
    const cursor = client.query(new Cursor("INSERT INTO items SELECT generate_series(1, 3) RETURNING id"))
    expect(await cursor.read(1)).toEqual([{ id: 1 }])
    await expect(pool.query("SELECT 1")).rejects.toThrow("is not being read")
    await cursor.close()
    client.release()
    expect((await pool.query("SELECT * FROM items")).rowCount).toBe(3)
    await sandbox.end()
  })

  it("has the server refuse a COMMIT that no text shows", async () => {
    const pool = open()
    const sandbox = await pool.sandbox()
    await pool.query("INSERT INTO items VALUES (1)")
    const client = await pool.connect()
    await client.query("CLOSE ALL")
    const hidden = Object.assign(new pg.Query("SELECT 1"), { submit: (connection) => connection.query("COMMIT") })
    const error = await new Promise((resolve) => client.query(hidden).on("error", resolve).on("end", resolve))
    client.release()
    expect(error.message).toContain("a sandbox is never committed")
    await expect(sandbox.end()).rejects.toThrow("rolled back its transaction")
    expect(await stored()).toEqual([])
  })
})
