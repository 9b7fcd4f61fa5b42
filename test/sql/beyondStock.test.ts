import { inspect } from "node:util"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Context, Deferred, Duration, Effect, Exit, Fiber, Stream, version } from "#support/effect"
import { causeOf } from "#support/sql"
import { eventually, useServer } from "../support/live.js"
import { here, withLogs, withoutLongWaits } from "../support/logs.js"
import { PASSWORD } from "../support/postgres.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const failuresOf = (effect) =>
  Effect.map(
    Effect.flip(Effect.sandbox(effect)),
    (cause) => (expect(Cause.isDie(cause)).toBe(false), [...Cause.failures(cause)])
  )

describe.each([pgSql, mysqlSql])("our client on $name", (db) => {
  const schema = ["CREATE TABLE items (id int PRIMARY KEY, n int)", "GRANT ALL ON items TO app"]
  const server = useServer(db.start, ...schema)
  const other = useServer(db.start, ...schema)
  const client = (options, at = server) =>
    Effect.gen(function* () {
      yield* at.sql("DELETE FROM items")
      const made = yield* connect(db.ours, at.url, { maxConnections: 1, ...options })
      const add = (id) => made.sql`INSERT INTO items VALUES (${id}, 0)`
      return { ...made, add, pool: Context.get(made.context, db.tag) }
    })
  const stored = (at = server) =>
    Effect.map(at.sql("SELECT id FROM items ORDER BY id"), (rows) => rows.map(({ id }) => id))
  const killSelf = (sql) =>
    Effect.gen(function* () {
      const [{ value }] = yield* sql.unsafe(db.sessionId)
      yield* server.sql(db.kill(value))
      yield* eventually(server.sql(db.sessions), (rows) => expect(rows.map(({ id }) => id)).not.toContain(value))
    })

  it.scopedLive(
    "a transaction that waits can be interrupted, and times out with a pool error that can be caught by tag",
    () =>
      Effect.gen(function* () {
        const { sql, add, pool } = yield* client({ waitTimeout: 1_000 })
        yield* sql.reserve
        const waiting = yield* Effect.fork(sql.withTransaction(add(1)))
        yield* eventually(pool.stats, ({ pending }) => expect(pending).toBe(1))
        expect(Exit.isInterrupted(yield* Fiber.interrupt(waiting))).toBe(true)
        for (const work of [sql.withTransaction(add(1)), add(1), Stream.runDrain(sql`SELECT 1`.stream)]) {
          expect(causeOf(yield* Effect.flip(work))._tag).toBe("WaitTimeoutError")
        }
        expect(
          yield* add(1).pipe(
            db.ours.unwrapPoolError,
            Effect.catchTag("WaitTimeoutError", () => Effect.succeed(503))
          )
        ).toBe(503)
      })
  )

  it.scopedLive("a failed BEGIN, COMMIT or ROLLBACK is a typed error, and loses no connection", () =>
    Effect.gen(function* () {
      const { sql, add, pool } = yield* client()
      // The connection dies just as it is handed over.
      const loan = yield* Effect.fork(
        pool.use(({ client }) => Effect.as(Effect.sleep(20), client.connection?.stream ?? client.stream))
      )
      yield* Effect.yieldNow()
      loan.addObserver((exit) => exit.value.destroy())
      const [begin] = yield* failuresOf(sql.withTransaction(add(1)))
      const [commit] = yield* failuresOf(sql.withTransaction(Effect.zipRight(add(2), killSelf(sql))))
      const [own, rollback] = yield* failuresOf(
        sql.withTransaction(Effect.zipRight(killSelf(sql), Effect.fail("mine")))
      )
      // Effect 4's stock transaction has no way to report that its rollback failed.
      for (const error of version === 3 ? [begin, commit, rollback] : [begin, commit])
        expect([error._tag, causeOf(error).reason]).toEqual(["SqlError", "connection-lost"])
      yield* sql.withTransaction(add(3))
      expect([own, yield* stored(), (yield* pool.stats).idle]).toEqual(["mine", [3], 1])
    })
  )

  it.scopedLive("an interrupted transaction is rolled back, and its statement cancelled", () =>
    Effect.gen(function* () {
      const { sql, add, pool } = yield* client()
      yield* Effect.ignore(Effect.timeout(sql.withTransaction(Effect.zipRight(add(1), sql.unsafe(db.sleep(30)))), 100))
      const inner = Effect.ignore(
        Effect.timeout(sql.withTransaction(Effect.zipRight(add(3), sql.unsafe(db.sleep(30)))), 100)
      )
      yield* sql.withTransaction(Effect.all([add(2), inner, add(4)]))
      expect([yield* stored(), (yield* pool.stats).opened]).toEqual([[2, 4], 1])
    })
  )

  it.scopedLive("a transaction that the server rolled back does not report success", () =>
    Effect.gen(function* () {
      const { sql, add } = yield* client({ maxConnections: 2 })
      yield* Effect.all([add(1), add(2)])
      const locked = [yield* Deferred.make(), yield* Deferred.make()]
      const bump = (id) => sql`UPDATE items SET n = n + 1 WHERE id = ${id}`
      // The two deadlock, and the victim carries on as though nothing had happened.
      const careless = (me) =>
        Effect.all([
          bump(me + 1),
          Deferred.succeed(locked[me], true),
          Deferred.await(locked[1 - me]),
          Effect.ignore(bump(2 - me)),
          Effect.ignore(add(10 + me))
        ])
      const results = yield* Effect.forEach([0, 1], (me) => Effect.either(sql.withTransaction(careless(me))), {
        concurrency: 2
      })
      expect(results.flatMap((result) => result.left?._tag ?? [])).toEqual(["SqlError"])
      expect(yield* stored()).toEqual([1, 2, 10 + results.findIndex((result) => result._tag === "Right")])
      yield* Effect.forEach([20, 21], add, { concurrency: 2 })
    })
  )

  it.scopedLive("nested transactions side by side do not undo each other", () =>
    Effect.gen(function* () {
      const { sql, add } = yield* client()
      const failing = Effect.ignore(sql.withTransaction(Effect.all([add(1), Effect.sleep(30), Effect.fail("no")])))
      yield* sql.withTransaction(Effect.all([failing, sql.withTransaction(add(2))], { concurrency: 2 }))
      expect(yield* stored()).toEqual([2])
    })
  )

  it.scopedLive("a statement never runs on another client's transaction", () =>
    Effect.gen(function* () {
      const [a, b] = [yield* client(), yield* client({}, other)]
      const { sql: stock } = yield* connect(db.stock, other.url)
      yield* Effect.flip(
        a.sql.withTransaction(
          Effect.all([b.add(1), b.sql.withTransaction(Effect.all([a.add(2), b.add(3)])), Effect.fail("no")])
        )
      )
      yield* stock.withTransaction(
        Effect.all([a.add(4), a.sql.withTransaction(stock`INSERT INTO items VALUES (5, 0)`)])
      )
      const stray = a.sql.withTransaction(stock`INSERT INTO items VALUES (6, 0)`)
      // The stock client of Effect 3 would take any open transaction for its own.
      if (version === 3) expect((yield* failuresOf(stray))[0].message).toContain("wrong database")
      else yield* stray
      expect([yield* stored(), yield* stored(other)]).toEqual([[4], version === 3 ? [1, 3, 5] : [1, 3, 5, 6]])
    })
  )

  it.live("leak warnings name the user's line", () =>
    withLogs(function* (logs) {
      const { sql } = yield* client({ leakTimeout: 50, maxConnections: 4 })
      const lines = [here(2), here(3), here(4)]
      const slow = Effect.sleep(300)
      const direct = sql.withTransaction(slow)
      const piped = slow.pipe(sql.withTransaction)
      const reserved = Effect.scoped(Effect.zipRight(sql.reserve, slow))
      yield* Effect.all([direct, piped, reserved], { concurrency: 3 })
      for (const line of lines) expect(logs).toContainEqual(expect.stringMatching(`^WARN Possible leak.*${line}`))
    })
  )

  it.live("a stream abandoned half read leaves a clean connection, inside a transaction too", () =>
    withLogs(function* (logs) {
      const { sql, add, pool } = yield* client()
      const peek = Stream.runCollect(Stream.take(sql.unsafe(db.series(50_000_000)).stream, 300))
      expect((yield* peek).length).toBe(300)
      yield* sql.withTransaction(Effect.all([add(1), peek, add(2)]))
      yield* add(3)
      expect([yield* stored(), (yield* pool.stats).opened, withoutLongWaits(logs)]).toEqual([[1, 2, 3], 1, []])
    })
  )

  it.scopedLive("a stream whose connection is killed fails with a typed error", () =>
    Effect.gen(function* () {
      const { sql, add } = yield* client()
      const [{ value: id }] = yield* sql.unsafe(db.sessionId)
      const kill = yield* Effect.once(server.sql(db.kill(id)))
      const [error] = yield* failuresOf(Stream.runForEachChunk(sql.unsafe(db.series(50_000_000)).stream, () => kill))
      expect(causeOf(error).reason).toBe("connection-lost")
      yield* add(1)
    })
  )

  it.scopedLive("a transaction can write while it streams", () =>
    Effect.gen(function* () {
      const { sql, add } = yield* client()
      yield* sql.withTransaction(Stream.runForEach(sql.unsafe(db.series(300)).stream, (row) => add(row.row_number)))
      expect(yield* stored()).toHaveLength(300)
    })
  )

  it.scopedLive("a connectionTTL of zero is none, and poolConfig may have the address", () =>
    Effect.gen(function* () {
      const viaConfig = db === mysqlSql ? [{ url: undefined, poolConfig: { uri: server.url } }] : []
      for (const options of [{ connectionTTL: 0 }, { connectionTTL: Duration.zero }, ...viaConfig]) {
        const { add, pool } = yield* client(options)
        yield* Effect.all([add(1), Effect.sleep(20), add(2)])
        expect((yield* pool.stats).opened).toBe(1)
      }
    })
  )

  it.scopedLive("start-up failures are SqlErrors, and no password shows", () =>
    Effect.gen(function* () {
      const url = server.url.replace(PASSWORD, "wrong")
      expect(causeOf(yield* Effect.flip(connect(db.ours, url, { idleTimeout: "1 minute", failFast: true })))._tag).toBe(
        "ConnectError"
      )
      expect((yield* Effect.flip(connect(db.ours, url, { maxConnections: 0 }))).message).toContain("maxConnections")
      const { sql } = yield* client({ url: server.url, password: PASSWORD })
      expect(inspect([sql, yield* sql.reserve], { depth: 8 })).not.toContain(PASSWORD)
    })
  )
})
