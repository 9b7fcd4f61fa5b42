import { describe, expect, it } from "@effect/vitest"
import { Context, Deferred, Effect, Fiber, Stream } from "#support/effect"
import { proxyTo, useServer } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

describe.each([pgSql, mysqlSql])("beside a nested transaction on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int PRIMARY KEY); GRANT ALL ON items TO app")
  const stored = Effect.map(server.sql("SELECT id FROM items ORDER BY id"), (rows) => rows.map(({ id }) => id))
  const open = (url) =>
    Effect.gen(function* () {
      yield* server.sql("DELETE FROM items")
      const client = yield* connect(db.ours, url ?? server.url, { maxSize: 1 })
      return { ...client, pool: Context.get(client.context, db.tag) }
    })
  const count = (stream) => Effect.map(Stream.runCollect(stream), (rows) => [...rows].length)
  /** Starts a nested transaction that runs `first` and then waits. Running the returned effect makes it fail. */
  const doomed = (transact, first) =>
    Effect.gen(function* () {
      const [begun, done] = [yield* Deferred.make(), yield* Deferred.make()]
      const steps = Effect.all([first, Deferred.succeed(begun, 0), Deferred.await(done), Effect.fail("mine")])
      const fiber = yield* Effect.fork(transact(steps))
      yield* Deferred.await(begun)
      return Effect.andThen(Deferred.succeed(done, 0), Fiber.await(fiber))
    })
  /** Inserts through the raw client from outside any fiber, as a query builder does. */
  const later = (client, id) =>
    Effect.promise(() => Promise.resolve().then(() => db.rawQuery(client, `INSERT INTO items VALUES (${id})`)))

  it.scopedLive("a query builder's own transaction is refused, and leaves the outer one whole", () =>
    Effect.gen(function* () {
      const { pool, sql, provide } = yield* open()
      const helper = async (client) => {
        await db.rawQuery(client, "INSERT INTO items VALUES (1)")
        for (const text of ["BEGIN", "ROLLBACK", "COMMIT", "BEGIN; COMMIT"])
          await expect(db.rawQuery(client, text)).rejects.toThrow("inside a transaction already")
        await db.rawQuery(client, "INSERT INTO items VALUES (2)")
      }
      const own = ({ client }) => Effect.promise(() => helper(client))
      const joined = sql.withTransaction(Effect.scoped(Effect.flatMap(db.ours.connection, own)))
      yield* Effect.flip(pool.transaction((it) => Effect.andThen(own(it), Effect.fail("no"))))
      expect(yield* stored).toEqual([])
      yield* provide(joined)
      expect(yield* stored).toEqual([1, 2])
    })
  )

  it.scopedLive("a stream gives all its rows, whenever that one begins and fails", () =>
    Effect.gen(function* () {
      const { sql } = yield* open()
      const { stream } = sql.unsafe(db.series(500))
      const failing = sql`SELECT * FROM missing`
      const atFirstRow = (step) => Stream.tap(stream, ({ row_number: n }) => (Number(n) === 1 ? step : Effect.void))
      const programs = [
        Effect.flatMap(doomed(sql.withTransaction, Effect.void), (fail) => count(atFirstRow(fail))),
        count(atFirstRow(Effect.exit(sql.withTransaction(failing)))),
        // The next rows are asked for between the error and the rollback.
        count(
          atFirstRow(
            Effect.flatMap(
              doomed((steps) => Effect.forkScoped(sql.withTransaction(steps)), Effect.exit(failing)),
              (fail) => Effect.forkScoped(Effect.delay(fail, 100))
            )
          )
        ),
        Effect.map(
          Effect.all([Effect.exit(sql.withTransaction(failing)), count(stream)], { concurrency: 2 }),
          ([, rows]) => rows
        )
      ]
      for (const [id, program] of programs.entries())
        expect(yield* sql.withTransaction(Effect.tap(program, sql`INSERT INTO items VALUES (${id})`))).toBe(500)
      expect(yield* stored).toEqual([0, 1, 2, 3])
    })
  )

  it.scopedLive("a raw client's write is not undone in silence", () =>
    Effect.gen(function* () {
      const { pool } = yield* open()
      const beside = pool.transaction(({ client }) =>
        Effect.flatMap(
          doomed((steps) => pool.transaction(() => steps), Effect.void),
          (fail) => Effect.andThen(later(client, 1), fail)
        )
      )
      expect((yield* Effect.flip(beside)).message).toMatch(/was not committed.*raw client/)
      const own = pool.transaction(({ client }) => Effect.andThen(later(client, 2), Effect.fail("mine")))
      yield* pool.transaction(({ client }) => Effect.all([later(client, 3), Effect.flip(own), later(client, 4)]))
      expect(yield* stored).toEqual([3, 4])
    })
  )

  it.scopedLive("its successors, and streams, bring no new statement texts", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { sql, pool } = yield* open(server.urlAt(proxy.port))
      const read = count(sql.unsafe(db.series(3)).stream)
      const step = pool.transaction(() => pool.transaction(() => read))
      proxy.sent = ""
      expect(yield* sql.withTransaction(Effect.replicateEffect(step, 30))).toEqual(Array(30).fill(3))
      yield* Effect.replicateEffect(read, 30)
      const names = (pattern) => new Set(proxy.sent.match(pattern)).size
      expect(names(/SAVEPOINT [a-z_]+\d/g)).toBe(2)
      if (db === pgSql) expect(names(/DECLARE \w+/g)).toBeOneOf([1, 2])
    })
  )
})
