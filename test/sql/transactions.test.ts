import { Readable } from "node:stream"
import { pipeline } from "node:stream/promises"
import { describe, expect, it } from "@effect/vitest"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { Context, Deferred, Effect, Exit, Fiber } from "#support/effect"
import { PgSql } from "effect-connection-pool/sql-pg"
import copy from "pg-copy-streams"
import { eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { here } from "../support/logs.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

describe.each([pgSql, mysqlSql])("$name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int PRIMARY KEY, count int); GRANT ALL ON items TO app")
  const isPg = db === pgSql
  const stored = Effect.map(server.sql("SELECT id FROM items ORDER BY id"), (rows) => rows.map(({ id }) => id))
  const clients = (options) =>
    Effect.gen(function* () {
      yield* server.sql("DELETE FROM items")
      const client = yield* connect(db.ours, server.url, options)
      return { ...client, pool: Context.get(client.context, db.tag) }
    })

  /** Both APIs as one: `transact(f, options)` gives `f` a way to run a statement for its rows. */
  const apis = {
    "pool.transaction":
      ({ pool }) =>
      (f, options) =>
        pool.transaction(({ query }) => f((text) => Effect.map(query(text), ({ rows }) => rows)), options),
    "the client's transaction":
      ({ sql, provide }) =>
      (f, options) =>
        provide(Effect.suspend(() => f((text) => sql.unsafe(text))).pipe(db.ours.transaction(options)))
  }

  describe.each(Object.keys(apis))("%s", (name) => {
    const open = (options) => Effect.map(clients(options), apis[name])
    const add = (id) => (run) => run(`INSERT INTO items VALUES (${id}, 0)`)
    const failAfter = (f) => (run) => Effect.andThen(f(run), Effect.fail("mine"))

    it.scopedLive("commits a success, and rolls back a failure, a defect and an interruption", () =>
      Effect.gen(function* () {
        const transact = yield* open({ maxSize: 1 })
        expect(yield* transact((run) => Effect.as(add(1)(run), "done"))).toBe("done")
        expect(yield* Effect.flip(transact(failAfter(add(2))))).toBe("mine")
        yield* Effect.exit(transact((run) => Effect.andThen(add(3)(run), Effect.die("boom"))))
        yield* Effect.exit(
          Effect.timeout(
            transact((run) => Effect.andThen(add(4)(run), run(db.sleep(30)))),
            200
          )
        )
        yield* transact(add(5))
        expect(yield* stored).toEqual([1, 5])
      })
    )

    it.scopedLive("has its isolation and is read-only, for that transaction alone", () =>
      Effect.gen(function* () {
        const transact = yield* open({ maxSize: 1 })
        const seesCommit = (id) => (run) =>
          Effect.gen(function* () {
            const before = yield* run("SELECT id FROM items")
            yield* server.sql(`INSERT INTO items VALUES (${id}, 0)`)
            return (yield* run("SELECT id FROM items")).length > before.length
          })
        expect(yield* transact(seesCommit(1), { isolation: "read committed" })).toBe(true)
        expect(yield* transact(seesCommit(2), { isolation: "repeatable read" })).toBe(false)
        expect(yield* transact(seesCommit(3))).toBe(isPg)
        expect((yield* Effect.flip(transact(add(4), { readOnly: true }))).message).toMatch(/read.only/i)
        yield* transact(add(5))
        const hostile = yield* Effect.exit(transact(add(6), { isolation: "serializable; DROP TABLE items" }))
        expect([String(hostile.cause), yield* stored]).toEqual([
          expect.stringContaining("Option isolation"),
          [1, 2, 3, 5]
        ])
      })
    )

    it.scopedLive("nests as savepoints, side by side too, on terms that it can give", () =>
      Effect.gen(function* () {
        const transact = yield* open({ maxSize: 1 })
        const inner = [add(2), failAfter(add(3)), add(1), (run) => Effect.andThen(add(4)(run), transact(add(5)))]
        const refusals = yield* transact((run) =>
          Effect.gen(function* () {
            yield* add(1)(run)
            yield* Effect.forEach(inner, (f) => Effect.exit(transact(f)), { concurrency: "unbounded" })
            yield* transact(add(6), { isolation: "read committed" })
            const all = [{ isolation: "serializable" }, { readOnly: true }].map((terms) =>
              Effect.flip(transact(add(7), terms))
            )
            return yield* Effect.tap(Effect.all(all), add(8)(run))
          })
        )
        expect(refusals.map(({ message }) => message).join()).toMatch(
          /cannot be serializable inside one that is re.*read.only/s
        )
        yield* transact(() => transact(add(9), { isolation: "serializable" }), { isolation: "serializable" })
        expect(yield* stored).toEqual([1, 2, 4, 5, 6, 8, 9])
      })
    )

    it.scopedLive("does not commit when a nested one's rollback has undone a write beside it", () =>
      Effect.gen(function* () {
        const transact = yield* open({ maxSize: 1 })
        const beside = (statement, end) => (run) =>
          Effect.gen(function* () {
            const [begun, done] = [yield* Deferred.make(), yield* Deferred.make()]
            const steps = (run) => Effect.all([add(1)(run), Deferred.succeed(begun, 0), Deferred.await(done), end])
            const nested = yield* Effect.fork(transact(steps))
            yield* Effect.all([Deferred.await(begun), run(statement), Deferred.succeed(done, 0)])
            yield* end === Effect.never ? Fiber.interrupt(nested) : Fiber.await(nested)
          })
        const insert = "INSERT INTO items VALUES (2, 0)"
        for (const end of [Effect.fail("mine"), Effect.never]) {
          const { cause } = yield* Effect.exit(transact(beside(insert, end)))
          expect([String(cause), yield* stored]).toEqual([expect.stringContaining("was not committed"), []])
        }
        // These commit, since no write is lost: a read, a write that is rolled back anyway, and one beside a success.
        yield* transact(beside("SELECT id FROM items", Effect.fail("mine")))
        yield* transact(() => Effect.exit(transact(failAfter(beside(insert, Effect.fail("mine"))))))
        yield* transact(beside(insert, Effect.void))
        expect(yield* stored).toEqual([1, 2])
      })
    )

    it.scopedLive("is run again after a conflict, as often as it may, and after nothing else", () =>
      Effect.gen(function* () {
        const transact = yield* open({ maxSize: 4 })
        yield* transact(add(1))
        let runs = 0
        const increment = (run) =>
          Effect.gen(function* () {
            runs++
            const [{ count }] = yield* run("SELECT count FROM items")
            yield* Effect.sleep(20)
            yield* transact(() => Effect.orDie(run(`UPDATE items SET count = ${count + 1}`)), { retries: 5 })
          })
        const rivals = (retries) =>
          Effect.replicateEffect(Effect.exit(transact(increment, { isolation: "serializable", retries })), 4, {
            concurrency: 4
          })
        expect((yield* rivals(50)).every(Exit.isSuccess)).toBe(true)
        expect([yield* server.sql("SELECT count FROM items"), runs > 4]).toEqual([[{ count: 4 }], true])
        runs = 0
        yield* rivals(0)
        for (const f of [add(1), failAfter(add(2))])
          yield* Effect.flip(transact((run) => (runs++, f(run)), { retries: 3 }))
        const conflict = Effect.fail(new Error("wrapped", { cause: { code: "40001" } }))
        yield* Effect.flip(transact(() => (runs++, conflict), { retries: 2 }))
        expect(runs).toBe(4 + 2 + 3)
      })
    )

    it.scopedLive("is known by the caller's line", () =>
      Effect.gen(function* () {
        const { pool, provide } = yield* clients()
        const line = here(name.startsWith("pool") ? 2 : 3)
        const holding = name.startsWith("pool")
          ? pool.transaction(() => pool.diagnose)
          : db.ours.transaction(pool.diagnose)
        expect((yield* provide(holding)).holders[0].site).toContain(line)
      })
    )
  })

  it.scopedLive("a pool's transaction joins the client's, as its connection does, which otherwise is a loan", () =>
    Effect.gen(function* () {
      const { sql, pool, provide } = yield* clients({ maxSize: 1 })
      const joining = Effect.gen(function* () {
        yield* (yield* db.ours.connection).query("INSERT INTO items VALUES (1, 0)")
        yield* pool.transaction(({ query }) => query("INSERT INTO items VALUES (2, 0)"))
        return yield* Effect.fail(yield* sql`SELECT id FROM items`)
      })
      expect(yield* Effect.flip(provide(sql.withTransaction(joining)))).toHaveLength(2)
      const line = here(2)
      const alone = Effect.gen(function* () {
        const connection = yield* db.ours.connection
        return [connection, yield* pool.diagnose]
      })
      const [connection, { holders }] = yield* provide(Effect.scoped(alone))
      expect([holders[0].site, yield* stored]).toEqual([expect.stringContaining(line), []])
      expect((yield* Effect.flip(connection.lost)).reason).toBe("released")
    })
  )

  it.scopedLive("lost stops a holder whose session is ended, or whose socket goes silent", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), minSize: 0, silenceCheckInterval: 200 })
      const lead = (harm) =>
        pool.use((connection) =>
          Effect.gen(function* () {
            const id = yield* valueOf(connection, db.sessionId)
            const watching = yield* Effect.fork(Effect.flip(connection.lost))
            expect(yield* Effect.raceFirst(Fiber.join(watching), Effect.delay(Effect.succeed("leading"), 600))).toBe(
              "leading"
            )
            yield* harm(id)
            return (yield* Fiber.join(watching)).reason
          })
        )
      expect(yield* lead((id) => server.sql(db.kill(id)))).toBe("connection-lost")
      expect(yield* lead(() => Effect.sync(() => proxy.stall()))).toBe("connection-lost")
    })
  )

  if (!isPg) return

  it.scopedLive("a COPY and a Drizzle query are part of the transaction", () =>
    Effect.gen(function* () {
      const { provide } = yield* clients({ maxSize: 1 })
      const load = (id) =>
        Effect.flatMap(PgSql.connection, ({ client }) =>
          Effect.promise(async () => {
            await pipeline(Readable.from([`${id}\t0\n`]), client.query(copy.from("COPY items FROM STDIN")))
            await drizzle(client).execute(drizzleSql`INSERT INTO items VALUES (${id + 1}, 0)`)
          })
        )
      yield* Effect.flip(provide(PgSql.transaction(Effect.andThen(load(1), Effect.fail("undo")))))
      yield* provide(PgSql.transaction(load(3)))
      const reading = Effect.flatMap(PgSql.connection, ({ client }) =>
        Effect.promise(() => client.query("DELETE FROM items").catch(({ code }) => code))
      )
      expect(yield* provide(PgSql.readOnly(Effect.scoped(reading)))).toBe("25006")
      yield* eventually(stored, (ids) => expect(ids).toEqual([3, 4]))
    })
  )
})
