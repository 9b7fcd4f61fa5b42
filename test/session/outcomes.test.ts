// Each fault is made for real first. `Faults` must then give the same error, outcome and stored data.
import { once } from "node:events"
import { connect, createServer } from "node:net"
import { describe, expect, it, onTestFinished } from "@effect/vitest"
import { Cause, Effect, Exit } from "#support/effect"
import { outcomeOf } from "effect-connection-pool"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { Faults } from "effect-connection-pool/testing"
import { Kysely, MysqlDialect, PostgresDialect, sql } from "kysely"
import { useServer } from "../support/live.js"
import { silent, until } from "../support/promisePools.js"
import { connect as connectSql, mysqlSql, pgSql } from "../support/sqlClients.js"

/** Drops the connection that next sends `text`: before the server has that, or once it has answered. */
const startRelay = async (server) => {
  const relay = { text: undefined, when: "before", meanwhile: async () => {}, tellsServer: true }
  const sockets = []
  const listener = createServer((client) => {
    const upstream = connect(server.port, "127.0.0.1")
    let isDoomed = false
    const drop = async () => {
      await relay.meanwhile()
      client.end()
      if (relay.tellsServer) upstream.end()
    }
    sockets.push(
      client.on("error", () => {}),
      upstream.on("error", () => {})
    )
    client.on("close", () => isDoomed || upstream.end())
    upstream.on("close", () => isDoomed || client.end())
    client.on("data", (data) => {
      if (isDoomed) return
      isDoomed = relay.text !== undefined && relay.text.test(data.toString("latin1"))
      if (isDoomed) relay.text = undefined
      if (isDoomed && relay.when === "before") void drop()
      else upstream.write(data)
    })
    upstream.on("data", (data) => (isDoomed ? void (relay.when === "after" && drop()) : client.write(data)))
  })
  await once(listener.listen(0, "127.0.0.1"), "listening")
  const close = () => (listener.close(), sockets.forEach((socket) => socket.destroy()))
  onTestFinished(close)
  return Object.assign(relay, { url: server.urlAt(listener.address().port), close })
}

describe.each([pgSql, mysqlSql])("on $name", (db) => {
  const isPg = db === pgSql
  const server = useServer(db.start, `${isPg ? "SET ROLE app;" : ""} CREATE TABLE items (id int PRIMARY KEY)`)
  const INSERT = "INSERT INTO items VALUES (1)"
  const COMMIT = isPg ? /^Q.{4}commit\0|^P.{4}\0COMMIT\0/is : /commit/i
  const takeStored = async () => {
    const { length } = await server.admin("SELECT * FROM items")
    await server.admin("DELETE FROM items")
    return length
  }

  /** The entry points. Each has a write, and a transaction that calls `before` ahead of its COMMIT. */
  const effectUser = async (options) => {
    const run = async (effect) => {
      const exit = await Effect.runPromiseExit(effect)
      return Exit.isSuccess(exit) ? exit.value : Promise.reject(Cause.squash(exit.cause))
    }
    const use = (f) => run(Effect.scoped(Effect.flatMap(db.Pool.make({ minSize: 0, ...options }), (pool) => f(pool))))
    return {
      write: () => use((pool) => pool.query(INSERT)),
      transaction: (before) =>
        use((pool) =>
          pool.transaction((it) =>
            Effect.andThen(
              it.query(INSERT),
              Effect.promise(async () => before())
            )
          )
        )
    }
  }
  const kyselyUser = async ({ url, ...options }) => {
    const pool = isPg
      ? new Pool({ connectionString: url, logger: silent, ...options })
      : createPool({ uri: url, logger: silent, ...options })
    const kysely = new Kysely({ dialect: isPg ? new PostgresDialect({ pool }) : new MysqlDialect({ pool }) })
    onTestFinished(() => kysely.destroy())
    return {
      kysely,
      write: () => sql.raw(INSERT).execute(kysely),
      transaction: (before) => kysely.transaction().execute(async (it) => (await sql.raw(INSERT).execute(it), before()))
    }
  }
  const result = (work) =>
    work.then(
      () => "success",
      (error) => ({
        ...Object.fromEntries(["_tag", "reason", "code", "mayBeStored"].map((name) => [name, error[name]])),
        message: error.message.split(/\.|,/)[0].replace(/ to lend.*/, ""),
        outcome: outcomeOf(new Error("wrapped", { cause: error }))
      })
    )

  it.each([
    ["down", "unreachable", {}],
    ["full", expect.any(String), {}],
    ["full", undefined, { maxWait: 0 }]
  ])("%s gives the error of the real fault, with its fields", async (fault, verdict, options) => {
    const [relay, faults] = [await startRelay(server), Faults.make()]
    const fieldsOf = (error) => [Object.keys(error).sort(), error._tag, error.pool, error.cause?.code, outcomeOf(error)]
    const program = Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: relay.url, maxSize: 1, waitTimeout: 1_500, faults, ...options })
      faults.next(fault)
      const imitated = yield* Effect.flip(pool.query(INSERT))
      yield* fault === "full" ? pool.get : Effect.andThen(Effect.sync(relay.close), Effect.sleep(100))
      const real = yield* Effect.flip(pool.query(INSERT))
      expect(fieldsOf(imitated)).toEqual(fieldsOf(real))
      expect(real.diagnosis?.verdict).toEqual(verdict)
    })
    await Effect.runPromise(Effect.scoped(program))
    expect(await takeStored()).toBe(0)
  })

  it("a borrowed client emits the same events for a lost connection as for a real one", async () => {
    const [relay, faults] = [await startRelay(server), Faults.make()]
    const eventsAt = async (arm, isInSandbox) => {
      const options = { url: relay.url, logger: silent, faults }
      const pool = isPg ? new Pool(options) : createPool(options).promise()
      const sandbox = isInSandbox && (await pool.sandbox())
      const [client, events] = [await (isPg ? pool.connect() : pool.getConnection()), []]
      client.on("error", ({ message }) => events.push(message))
      client.on("end", () => events.push("end"))
      arm()
      await expect(client.query(INSERT)).rejects.toThrow(/Connection (lost|terminated)/)
      await until(() => expect(events).toContain("end"))
      if (sandbox) await sandbox.end()
      await pool.end()
      return events
    }
    const real = await eventsAt(() => (relay.text = /INSERT/))
    expect(await eventsAt(() => faults.next("connection-lost"))).toEqual(real)
    expect(await eventsAt(() => faults.next("connection-lost"), true)).toEqual(expect.arrayContaining(real))
  })

  if (!isPg)
    it("an execute with no callback hears once of a lost connection", async () => {
      const relay = await startRelay(server)
      const [pool, errors] = [createPool({ url: relay.url, logger: silent }), []]
      const { connection } = await pool.promise().getConnection()
      relay.text = /INSERT/
      connection.execute(INSERT).on("error", ({ code }) => errors.push(code))
      await pool.promise().end()
      expect(errors).toEqual(["PROTOCOL_CONNECTION_LOST"])
    })

  if (!isPg)
    it("the error of a query builder's ROLLBACK says that the lost COMMIT before it may be stored", async () => {
      const relay = await startRelay(server)
      const { transaction } = await kyselyUser({ url: relay.url })
      const error = await transaction(() => Object.assign(relay, { text: COMMIT, when: "after" })).catch((it) => it)
      expect([error.message, await takeStored()]).toEqual([expect.stringContaining("may have committed"), 1])
    })

  describe.each([
    ["Effect", effectUser],
    ["Kysely", kyselyUser]
  ])("through %s", (_, makeUser) => {
    const unknown = expect.objectContaining({ outcome: "unknown" })
    const notStored = expect.objectContaining({ outcome: "not-stored" })

    const [WRITE, FIRST] = [/INSERT INTO/, /begin\0?$|INSERT INTO/i]

    it.each([
      ["a write is lost", "write", WRITE, "before", "connection-lost", unknown, 0],
      ["the start of a transaction is lost", "transaction", FIRST, "before", "connection-lost", notStored, 0],
      ["a COMMIT is lost", "commit", COMMIT, "before", "connection-lost", isPg ? notStored : unknown, 0],
      ["the reply to COMMIT is lost", "commit", COMMIT, "after", "commit-reply-lost", isPg ? "success" : unknown, 1]
    ])("%s", async (_, what, text, when, fault, expected, stored) => {
      const attempt = async (options, arm) => {
        const user = await makeUser(options)
        if (what !== "commit") arm()
        const work = what === "write" ? user.write() : user.transaction(what === "commit" ? arm : () => {})
        return [await result(work), await takeStored()]
      }
      const [relay, faults] = [await startRelay(server), Faults.make()]
      const real = await attempt({ url: relay.url }, () => Object.assign(relay, { text, when }))
      expect(real).toEqual([expected, stored])
      expect(await attempt({ url: server.url, faults }, () => faults.next(fault))).toEqual(real)
    })

    it("a refused statement, a full pool and a server that is down have stored nothing", async () => {
      await server.admin(INSERT)
      expect(await result((await makeUser({ url: server.url })).write())).toEqual(notStored)
      await takeStored()
      const faults = Faults.make()
      for (const fault of ["down", "full"]) {
        faults.next(fault)
        const failure = await result((await makeUser({ url: server.url, faults })).write())
        expect(failure).toMatchObject({ _tag: "WaitTimeoutError", outcome: "not-stored" })
      }
      expect(await result((await makeUser({ url: server.urlAt(1), waitTimeout: 200 })).write())).toEqual(notStored)
      expect([await takeStored(), outcomeOf(new Error("of the program")), outcomeOf(undefined)]).toEqual([
        0,
        "unknown",
        "unknown"
      ])
    })

    it("a slow query times out as a real one does, and its write is cancelled", async () => {
      const faults = Faults.make()
      const lock = await db.connectAs(server.url, "blocker")
      await lock.query("BEGIN")
      await lock.query(INSERT)
      const real = await result((await makeUser({ url: server.url, queryTimeout: 200 })).write())
      await until(async () => expect(JSON.stringify(await server.admin(db.sessions))).not.toContain("INSERT"))
      await lock.end()
      faults.next({ slow: "20 seconds" })
      expect(await result((await makeUser({ url: server.url, queryTimeout: 200, faults })).write())).toEqual(real)
      expect([real, await takeStored()]).toEqual([unknown, 0])
    })

    if (!isPg) return

    it("a COMMIT that the server never hears of is found to be rolled back", async () => {
      const relay = await startRelay(server)
      const user = await makeUser({ url: relay.url })
      const work = user.transaction(() => Object.assign(relay, { text: COMMIT, tellsServer: false }))
      expect([await result(work), await takeStored()]).toEqual([notStored, 0])
    })

    it.each([
      ["is out of reach", async (relay) => relay.close()],
      ["has restarted", async () => (await server.stop(), await server.start())],
      [
        "has recovered from a crash",
        async () => {
          const [{ pid }] = await server.admin(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = 'background writer'"
          )
          process.kill(pid, "SIGKILL")
          const again = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'background writer'"
          await until(async () => expect((await server.admin(again))[0].pid).not.toBe(pid))
        }
      ]
    ])("the outcome is unknown if the server %s", async (_, meanwhile) => {
      const relay = await startRelay(server)
      const user = await makeUser({ url: relay.url })
      let happened
      const arm = () =>
        Object.assign(relay, { text: COMMIT, when: "after", meanwhile: () => (happened ??= meanwhile(relay)) })
      expect([await result(user.transaction(arm)), await takeStored()]).toEqual([unknown, 1])
    })
  })

  it("a conflict has the error of a real one, and stores nothing", async () => {
    const faults = Faults.make()
    const { kysely, transaction } = await kyselyUser({ url: server.url, faults })
    await server.admin("INSERT INTO items VALUES (10), (20)")
    const [read, written] = [meetingPlace(), meetingPlace()]
    const racers = [10, 20].map((id) =>
      kysely
        .transaction()
        .setIsolationLevel("serializable")
        .execute(async (it) => {
          await sql`SELECT * FROM items`.execute(it)
          await read()
          await sql`DELETE FROM items WHERE id = ${id}`.execute(it)
          if (isPg) await written()
        })
    )
    const { reason: real } = (await Promise.allSettled(racers)).find(({ status }) => status === "rejected")
    await takeStored()
    faults.next("conflict")
    const made = await transaction(() => {}).catch((error) => error)
    const shown = (error) => [
      error.constructor,
      error.message,
      error.code,
      error.errno,
      error.sqlState,
      error.hint,
      outcomeOf(error)
    ]
    expect([shown(made), await takeStored()]).toEqual([shown(real), 0])
  })

  it.scoped("faults strike inside a sandbox, only the one that planned them, and retries need no clock", () =>
    Effect.gen(function* () {
      const faults = Faults.make()
      const { sql, provide } = yield* connectSql(db.ours, server.url, { faults })
      const attempt = (fault, id) =>
        Effect.gen(function* () {
          let runs = 0
          faults.next(fault)
          const write = Effect.suspend(() => (runs++, sql`INSERT INTO items VALUES (${id})`))
          const exit = yield* Effect.exit(provide(db.ours.transaction(write, { retries: 1 })))
          return [Exit.isSuccess(exit) || outcomeOf(exit.cause), runs, (yield* sql`SELECT * FROM items`).length]
        }).pipe(db.ours.sandbox)
      const all = ["conflict", "commit-reply-lost", "connection-lost", "down", "full", { slow: 50 }]
      expect(yield* Effect.forEach(all, attempt, { concurrency: "unbounded" })).toEqual([
        [true, 2, 1],
        [isPg || "unknown", 1, 1],
        ["not-stored", Number(isPg), 0],
        ["not-stored", 0, 0],
        ["not-stored", 0, 0],
        [true, 1, 1]
      ])
      expect(yield* Effect.promise(takeStored)).toBe(0)
    })
  )

  it.scoped("a fault that is planned after an await ends with the sandbox", () =>
    Effect.gen(function* () {
      const faults = Faults.make()
      const pool = yield* db.Pool.make({ url: server.url, faults })
      const plan = Effect.promise(() => Promise.resolve().then(() => faults.always("full")))
      const refusal = yield* db.Pool.sandbox(Effect.andThen(plan, Effect.flip(pool.query("SELECT 1"))))
      expect([refusal._tag, (yield* pool.query("SELECT 1")).rows.length]).toEqual(["WaitTimeoutError", 1])
    })
  )

  if (!isPg) {
    it("a transaction that DDL has committed half way is not safe to repeat", async () => {
      const { kysely } = await kyselyUser({ url: server.url })
      const work = kysely.transaction().execute(async (it) => {
        for (const text of [INSERT, "DROP TABLE IF EXISTS nothing", INSERT]) await sql.raw(text).execute(it)
      })
      expect([(await result(work)).outcome, await takeStored()]).toEqual(["unknown", 1])
    })
  }

  it("a fault or an option that is not one is named", async () => {
    expect(() => Faults.make().next("conflcit")).toThrow(/"conflcit" is no fault. Use conflict/)
    await expect(kyselyUser({ url: server.url, faults: {} })).rejects.toThrow("Faults.make()")
  })
})

/** A place at which two callers wait for each other. */
const meetingPlace = () => {
  let first
  return () => new Promise((resolve) => (first ? (first(), resolve()) : (first = resolve)))
}
