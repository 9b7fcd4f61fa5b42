import { describe, expect, it } from "@effect/vitest"
import { Deferred, Effect, Exit, Fiber, Stream, version } from "#support/effect"
import { Pool, PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { bouncerTo, useServer, valueOf } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const failureOf = (effect) =>
  Effect.map(Effect.exit(effect), (exit) => (Exit.isFailure(exit) ? String(exit.cause) : "none"))

describe.each([pgSql, mysqlSql])("a sandbox on $name", (db) => {
  const isPg = db === pgSql
  const server = useServer(
    db.start,
    `${isPg ? "SET ROLE app;" : ""} CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (0)`,
    isPg ? "SELECT 1" : "/*!80014 GRANT SESSION_VARIABLES_ADMIN ON *.* TO app */"
  )
  const { sandbox } = db.Pool
  const make = (options) => db.Pool.make({ url: server.url, minSize: 1, ...options })
  const add = (to, id) => to.query(`INSERT INTO items VALUES (${id})`)
  const ids = (from) =>
    Effect.map(from.query("SELECT id FROM items ORDER BY id"), ({ rows }) => rows.map(({ id }) => id))
  /** Runs `f` in a sandbox on a new pool, under `TestClock`, and checks that nothing of it lasts. */
  const test = (name, f, options) =>
    it.scoped(name, () =>
      Effect.gen(function* () {
        const pool = yield* make(options)
        yield* sandbox(Effect.gen(() => f(pool)))
        expect([yield* ids(server), yield* ids(pool)]).toEqual([[0], [0]])
      })
    )
  server.query = (text) => Effect.map(server.sql(text), (rows) => ({ rows }))

  test("keeps its writes to itself, and a failed statement spoils nothing", function* (pool) {
    yield* add(pool, 1)
    expect((yield* Effect.flip(add(pool, 1))).code).toBe(db.codes.duplicate)
    yield* add(pool, 2)
    expect([yield* ids(pool), yield* ids(server)]).toEqual([[0, 1, 2], [0]])
  })

  test("makes savepoints of transactions, at any isolation", function* (pool) {
    const failing = (id) => pool.transaction((it) => Effect.andThen(add(it, id), Effect.fail("no")))
    yield* pool.transaction((it) => Effect.andThen(add(it, 1), Effect.flip(failing(2))), { isolation: "serializable" })
    yield* Effect.flip(failing(3))
    const refused = yield* Effect.flip(pool.transaction((it) => add(it, 4), { readOnly: true }))
    expect(refused.code).toMatch(/25006|READ_ONLY/)
    yield* add(pool, 5)
    expect(yield* ids(pool)).toEqual([0, 1, 5])
  })

  test("lets concurrent transactions take turns", function* (pool) {
    const one = (id) => pool.transaction((it) => Effect.andThen(add(it, id), id % 2 ? ids(it) : Effect.fail("no")))
    const all = [1, 2, 3, 4, 5, 6].map((id) =>
      Effect.all([Effect.exit(one(id)), add(pool, 10 * id)], { concurrency: 2 })
    )
    yield* Effect.all(all, { concurrency: "unbounded" })
    expect(yield* ids(pool)).toEqual([0, 1, 3, 5, 10, 20, 30, 40, 50, 60])
  })

  test(
    "serves a borrow inside a borrow, and inside a transaction",
    function* (pool) {
      yield* pool.use(() => add(pool, 1))
      yield* pool.transaction((it) => Effect.andThen(add(it, 2), add(pool, 3)))
      yield* Effect.flip(pool.transaction((it) => Effect.all([ids(it), add(pool, 4), add(it, 5), add(it, 5)])))
      expect(yield* ids(pool)).toEqual([0, 1, 2, 3, 4])
    },
    { maxSize: 1 }
  )

  test("gives each loan its own settings, and nothing of an earlier one", function* (pool) {
    yield* pool.use((outer) =>
      Effect.gen(function* () {
        yield* outer.query(db.setVariable("outer"))
        yield* outer.query("CREATE TEMPORARY TABLE scratch (id int)")
        const inner = (it) => Effect.tap(valueOf(it, db.getVariable), it.query(db.setVariable("inner")))
        expect([yield* pool.use(inner), yield* valueOf(outer, db.getVariable)]).toEqual([null, "outer"])
        yield* outer.query("SELECT * FROM scratch")
      })
    )
    expect(yield* valueOf(pool, db.getVariable)).toBe(null)
    expect((yield* Effect.flip(pool.query("SELECT * FROM scratch"))).code).toMatch(/42P01|NO_SUCH_TABLE/)
  })

  test("says why it cannot run what would commit", function* (pool) {
    yield* add(pool, 1)
    const texts = isPg
      ? [
          "CREATE INDEX CONCURRENTLY ON items (id)",
          "VACUUM",
          "DO $$ BEGIN COMMIT; END $$",
          "SELECT 1; COMMIT; SELECT 2",
          "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END; COMMIT"
        ]
      : [
          "CREATE TABLE other (id int)",
          "TRUNCATE items",
          "XA START 'x'",
          "SET `autocommit` = 0",
          "COMMIT /*!50000 AND CHAIN */",
          "SAVEPOINT a; SELECT 1"
        ]
    for (const text of texts)
      expect((yield* Effect.flip(pool.use((it) => it.query(text)))).message, text).toContain("sandbox")
    expect(yield* ids(pool)).toEqual([0, 1])
  })

  test("rolls back the transaction of an interrupted fiber, and goes on", function* (pool) {
    const begun = yield* Deferred.make()
    const work = (it) => Effect.all([add(it, 1), Deferred.succeed(begun, 1), it.query(db.sleep(30))])
    const fiber = yield* Effect.fork(pool.transaction(work))
    yield* Effect.andThen(Deferred.await(begun), server.sql(db.sleep(0.1)))
    yield* Fiber.interrupt(fiber)
    expect(yield* ids(pool)).toEqual([0])
  })

  it.scoped("runs side by side with others on one pool", () =>
    Effect.gen(function* () {
      const pool = yield* make({ maxSize: 3 })
      const one = (id) => sandbox(Effect.andThen(add(pool, id), ids(pool)))
      const all = [1, 2, 3, 4, 5, 6, 7]
      expect(yield* Effect.forEach(all, one, { concurrency: "unbounded" })).toEqual(all.map((id) => [0, id]))
    })
  )

  it.scoped("is rolled back when its test fails or is interrupted, and refuses work that outlives it", () =>
    Effect.gen(function* () {
      const [pool, written, ended] = [yield* make({ maxSize: 1 }), yield* Deferred.make(), yield* Deferred.make()]
      yield* Effect.flip(sandbox(Effect.andThen(add(pool, 1), Effect.fail("no"))))
      const slow = Effect.all([add(pool, 1), Deferred.succeed(written, 1), pool.query(db.sleep(30))])
      const fiber = yield* Effect.fork(sandbox(slow))
      yield* Effect.andThen(Deferred.await(written), Fiber.interrupt(fiber))
      const late = yield* sandbox(Effect.forkScoped(Effect.flip(Effect.andThen(Deferred.await(ended), add(pool, 2)))))
      const kept = yield* sandbox(Effect.tap(pool.get, (it) => add(it, 3)))
      yield* Deferred.succeed(ended, 1)
      for (const error of [yield* Fiber.join(late), yield* Effect.flip(add(kept, 4))])
        expect(error.message).toContain("outlived its test")
      expect(yield* ids(pool)).toEqual([0])
    })
  )

  it.scoped("fails rather than undo a write that would have lasted", () =>
    Effect.gen(function* () {
      const pool = yield* make()
      const program = Effect.flip(pool.transaction((it) => Effect.all([add(it, 1), add(pool, 2), Effect.fail("no")])))
      expect(yield* failureOf(sandbox(program))).toContain("that write would be undone too")
      expect(yield* failureOf(sandbox(sandbox(ids(pool))))).toContain("inside another")
      expect(yield* ids(pool)).toEqual([0])
    })
  )

  it.effect("covers the SQL client, whose layer may be built inside it", () =>
    Effect.gen(function* () {
      const program = Effect.gen(function* () {
        const { sql } = yield* connect(db.ours, server.url)
        const events = []
        const after = version === 4 ? sql.afterCommit(Effect.sync(() => events.push("committed"))) : Effect.void
        yield* sql.withTransaction(Effect.andThen(sql`INSERT INTO items VALUES (${1})`, after))
        yield* Effect.flip(
          sql.withTransaction(Effect.all([sql`INSERT INTO items VALUES (2)`, sql`INSERT INTO items VALUES (1)`]))
        )
        expect(events).toEqual(version === 4 ? ["committed"] : [])
        const count = Stream.runCount(Stream.mapEffect(sql.unsafe(db.series(300)).stream, () => sql`SELECT 1`))
        expect((yield* Effect.all([count, count, count], { concurrency: 2 })).map(Number)).toEqual([300, 300, 300])
        return yield* sql`SELECT id FROM items ORDER BY id`
      })
      expect(yield* db.ours.sandbox(Effect.scoped(program))).toEqual([{ id: 0 }, { id: 1 }])
      expect(yield* ids(server)).toEqual([0])
    })
  )

  if (!isPg) {
    it.scoped("says so when a table without transactions has kept a write", () =>
      Effect.gen(function* () {
        yield* server.during("CREATE TABLE plain (id int) ENGINE = MyISAM", "DROP TABLE plain")
        const pool = yield* make()
        expect(yield* failureOf(sandbox(pool.query("INSERT INTO plain VALUES (1)")))).toContain("MyISAM")
      })
    )
    return
  }

  test("checks deferred constraints at each commit, and only there", function* (pool) {
    yield* pool.query("CREATE TABLE notes (item int REFERENCES items DEFERRABLE INITIALLY DEFERRED)")
    const note = (to, id) => to.query(`INSERT INTO notes VALUES (${id})`)
    for (const id of [1, 2]) yield* pool.transaction((it) => Effect.andThen(note(it, id), add(it, id)))
    const failures = [pool.transaction((it) => Effect.andThen(add(it, 3), note(it, 9))), note(pool, 9)]
    for (const failing of failures) expect((yield* Effect.flip(failing)).code).toBe("23503")
    expect(yield* ids(pool)).toEqual([0, 1, 2])
  })

  test(
    "keeps what onConnect has set, and applies withSettings as outside",
    function* (pool) {
      const read = valueOf(pool, db.getVariable)
      const local = pool.use((it) =>
        Effect.andThen(it.query("BEGIN; SET LOCAL app.x = 'local'; COMMIT"), valueOf(it, db.getVariable))
      )
      const seen = yield* Effect.all([PgPool.withSettings(read, { "app.x": "tenant" }), read, local])
      expect(seen).toEqual(["tenant", "set up", "set up"])
    },
    { onConnect: (it) => it.query(db.setVariable("set up")) }
  )

  test("takes in the Promise code that shares its pool", function* (pool) {
    yield* Effect.promise(() => Promise.resolve().then(() => Pool.from(pool).query("INSERT INTO items VALUES (1)")))
    expect(yield* ids(pool)).toEqual([0, 1])
  })

  it.scopedLive("works behind PgBouncer, and reads its own writes inside readOnly", () =>
    Effect.gen(function* () {
      const { url } = yield* bouncerTo(server, 2)
      const { sql } = yield* connect(PgSql, url, { replicas: [server.url] })
      const program = Effect.all([
        sql.withTransaction(sql`INSERT INTO items VALUES (1)`),
        Effect.flip(PgSql.readOnly(sql`INSERT INTO items VALUES (2)`)),
        PgSql.readOnly(sql`SELECT id FROM items ORDER BY id`)
      ])
      expect((yield* sandbox(program))[2]).toEqual([{ id: 0 }, { id: 1 }])
      expect(yield* ids(server)).toEqual([0])
    })
  )
})
