import { inspect } from "node:util"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Config, Effect, Fiber, onLiveClock, onTestClock, withEnv } from "#support/effect"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { here, withLogs } from "../support/logs.js"
import { PASSWORD } from "../support/postgres.js"

const items = "CREATE TABLE items (id int PRIMARY KEY, label varchar(200) UNIQUE)"
const schemas = {
  PostgreSQL: [
    `CREATE ROLE other; GRANT other TO app; SET ROLE app; ${items};
     CREATE FUNCTION sneak() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.x', 'left', false) $$;
     CREATE VIEW sneaky AS SELECT sneak()`
  ],
  MariaDB: [
    items,
    "CREATE DATABASE IF NOT EXISTS other; GRANT ALL ON other.* TO app",
    "CREATE ROLE IF NOT EXISTS other; GRANT other TO app",
    "CREATE FUNCTION sneak() RETURNS text RETURN @x := 'left'",
    "CREATE VIEW sneaky AS SELECT sneak()"
  ]
}

/** What a borrower leaves behind, and a query whose answer shows it. */
const leftovers = {
  PostgreSQL: [
    ["SET ROLE other", "SELECT current_user AS value"],
    ["SET search_path = nowhere", "SELECT current_setting('search_path') AS value"],
    ["SELECT set_config('app.x', 'left', false)", postgres.getVariable],
    ["SELECT 1; /* and */ SET app.x = 'left'", postgres.getVariable],
    ["SELECT sneak()", postgres.getVariable],
    ["DO $$ BEGIN PERFORM sneak(); END $$", postgres.getVariable],
    ["UPDATE pg_settings SET setting = '77' WHERE name = 'work_mem'", "SELECT current_setting('work_mem') AS value"],
    ["SELECT pg_advisory_lock(1)", "SELECT count(*) AS value FROM pg_locks WHERE locktype = 'advisory'"],
    ["SELECT 1 INTO TEMP scratch", "SELECT to_regclass('scratch') AS value"],
    ["CREATE TEMP TABLE scratch AS SELECT 1", "SELECT to_regclass('scratch') AS value"],
    ["LISTEN news", "SELECT count(*) AS value FROM pg_listening_channels()"],
    ["DECLARE c CURSOR WITH HOLD FOR SELECT 1", "SELECT count(*) AS value FROM pg_cursors"],
    ["PREPARE p AS SELECT 1", "SELECT count(*) AS value FROM pg_prepared_statements"]
  ],
  MariaDB: [
    ["SET ROLE other", "SELECT CURRENT_ROLE() AS value"],
    ["USE other", "SELECT DATABASE() AS value"],
    ["SET sql_mode = 'ANSI'", "SELECT @@sql_mode AS value"],
    ["SET NAMES latin1", "SELECT @@collation_connection AS value"],
    ["SET autocommit = 0", "SELECT @@autocommit AS value"],
    ["SELECT @x := 'left'", mariadb.getVariable],
    ["SELECT 'left' INTO @x", mariadb.getVariable],
    ["SELECT 1 /*! , @x := 'left' */", mariadb.getVariable],
    ["SELECT sneak()", mariadb.getVariable],
    ["SELECT GET_LOCK('l', 0)", "SELECT IS_FREE_LOCK('l') AS value"],
    ["LOCK TABLES items READ", "SELECT count(*) AS value FROM sneaky"],
    ["CREATE TEMPORARY TABLE items AS SELECT -5 AS id", "SELECT count(*) AS value FROM items WHERE id = -5"],
    ["HANDLER items OPEN", "HANDLER items READ FIRST WHERE id < 0"]
  ]
}

describe.each([postgres, mariadb])("hand-over on $name", (db) => {
  const server = useServer(db.start, ...schemas[db.name])
  const single = (options) => db.Pool.make({ url: server.url, maxSize: 1, ...options })
  const insert = (connection, id, label = null) =>
    connection.query(`INSERT INTO items (id, label) VALUES (${db.parameter(1)}, ${db.parameter(2)})`, [id, label])
  const stored = (...ids) =>
    Effect.map(server.sql(`SELECT id FROM items WHERE id IN (${ids.join()})`), (rows) => rows.map(({ id }) => id))

  it.scopedLive("layerConfig gives a working pool", () =>
    Effect.gen(function* () {
      const layer = db.Pool.layerConfig({ url: Config.redacted("URL"), maxSize: Config.string("SIZE") })
      const program = Effect.flatMap(db.tag, (pool) =>
        Effect.all([ask(pool, `SELECT ${db.parameter(1)} AS value`, ["é'✓"]), pool.stats])
      )
      const inEnv = withEnv({ URL: ` ${server.url}\n`, SIZE: "2" })
      const [value, stats] = yield* inEnv(Effect.provide(program, layer))
      expect([value, stats.maxSize]).toEqual(["é'✓", 2])
    })
  )

  it.scopedLive("it works on TestClock, where no timer ever fires", () =>
    Effect.gen(function* () {
      const program = Effect.gen(function* () {
        const pool = yield* single()
        yield* ask(pool, db.setVariable("left"))
        const slow = yield* Effect.fork(ask(pool, db.sleep(30)))
        yield* onLiveClock(
          eventually(server.sql(db.sessions), (rows) => expect(rows.map((row) => row.running)).toContain(db.sleep(30)))
        )
        yield* Fiber.interrupt(slow)
        return yield* ask(pool, db.getVariable)
      })
      expect(yield* onTestClock(Effect.scoped(program))).toBeNull()
    })
  )

  it.scopedLive("a use that succeeds with its transaction open dies naming its line, and is rolled back", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const line = here(1)
      const careless = pool.use((connection) => Effect.zipRight(connection.query("BEGIN"), insert(connection, 1)))
      const cause = yield* Effect.flip(Effect.sandbox(careless))
      expect(Cause.isDie(cause) && Cause.squash(cause).message).toContain(line)
      yield* pool.use((connection) => insert(connection, 2))
      expect(yield* stored(1, 2)).toEqual([2])
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  it.live("an aborted transaction, and one left by get or by the raw client, is rolled back", () =>
    withLogs(function* (logs) {
      const pool = yield* single()
      yield* Effect.flip(pool.use((c) => Effect.all([c.query("BEGIN"), insert(c, 3), c.query("SELECT nonsense")])))
      yield* Effect.scoped(Effect.flatMap(pool.get, (c) => Effect.all([c.query("BEGIN"), insert(c, 4)])))
      const raw = async ({ client }) => {
        for (const sql of ["BEGIN", "INSERT INTO items (id) VALUES (5)", "SELECT nonsense"])
          await db.rawQuery(client, sql)
      }
      yield* Effect.flip(pool.use((connection) => Effect.tryPromise(() => raw(connection))))
      yield* pool.use((connection) => insert(connection, 6))
      expect(yield* stored(3, 4, 5, 6)).toEqual([6])
      expect((yield* pool.stats).opened).toBe(1)
      expect(logs).toEqual([expect.stringContaining("transaction still open")])
    })
  )

  it.scopedLive("a borrower interrupted during BEGIN leaves no transaction", () =>
    Effect.gen(function* () {
      const proxy = Object.assign(yield* proxyTo(server), { delay: 30 })
      const pool = yield* single({ url: server.urlAt(proxy.port) })
      proxy.sent = ""
      const fiber = yield* Effect.fork(pool.use((connection) => connection.query("BEGIN")))
      yield* eventually(Effect.void, () => expect(proxy.sent).toContain("BEGIN"))
      yield* Fiber.interrupt(fiber)
      yield* pool.use((connection) => insert(connection, 7))
      expect(yield* stored(7)).toEqual([7])
    })
  )

  for (const [leave, look] of leftovers[db.name]) {
    it.scopedLive(`the next borrower sees nothing of: ${leave}`, () =>
      Effect.gen(function* () {
        const pool = yield* single()
        const see = (connection) => Effect.orElseSucceed(valueOf(connection, look), () => "an error")
        const before = yield* pool.use(see)
        expect(yield* pool.use((connection) => Effect.zipRight(connection.query(leave), see(connection)))).not.toEqual(
          before
        )
        // Again without `see` in the same loan, since that could itself cause a reset; and through the raw client.
        for (const run of [(c) => c.query(leave), (c) => Effect.promise(() => db.rawQuery(c.client, leave))]) {
          yield* pool.use(run)
          expect(yield* pool.use(see)).toEqual(before)
        }
      })
    )
  }

  it.scopedLive("onConnect runs once, and what it set survives resets", () =>
    Effect.gen(function* () {
      let runs = 0
      const pool = yield* single({ onConnect: (connection) => (runs++, connection.query(db.setVariable("mine"))) })
      expect(yield* ask(pool, db.getVariable)).toBe("mine")
      yield* ask(pool, db.setVariable("theirs"))
      expect(yield* ask(pool, db.getVariable)).toBe("mine")
      expect(runs).toBe(1)
    })
  )

  it.scopedLive("an SQL error keeps its connection, its code and its cause, and shows no value", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const secret = `top'secret-${"x".repeat(100)}`
      yield* pool.use((connection) => insert(connection, 9, secret))
      const errors = yield* Effect.forEach(
        [
          (connection) => insert(connection, 10, secret),
          (connection) => insert(connection, secret),
          (connection) => connection.query("INSERT INTO items (id) VALUES ('top-secret')"),
          (connection) => connection.query("SELECT * FROM 'top-secret'"),
          (connection) => connection.query(`SELECT FROM WHERE ${db.parameter(1)}`, [secret])
        ],
        (statement) => Effect.flip(pool.use(statement))
      )
      expect(errors[0]).toMatchObject({ _tag: "QueryError", reason: "rejected", code: db.codes.duplicate })
      expect(errors[0].cause.code).toBe(db.codes.duplicate)
      expect(errors[0].message).toMatch(/label.*Statement: INSERT INTO items/)
      for (const error of errors) {
        const shown = [
          inspect(error.cause),
          JSON.stringify(error),
          Cause.pretty(Cause.fail(error), { renderErrorCause: true })
        ]
        expect(shown.join()).not.toMatch(/secret|xxxx/)
      }
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  it.scopedLive("a value that the driver cannot send is a typed error", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const refuse = () => {
        throw new Error("cannot be sent")
      }
      const error = yield* Effect.flip(
        ask(pool, `SELECT ${db.parameter(1)}`, [{ toPostgres: refuse, toSqlString: refuse }])
      )
      expect(error.reason).toBe("rejected")
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
    })
  )

  it.scopedLive("after release, nothing reaches the server or the next borrower", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* single({ url: server.urlAt(proxy.port), validateAfter: Infinity })
      const listener = () => {}
      const kept = yield* pool.use((connection) => {
        connection.client.on("notice", listener).removeAllListeners("error")
        connection.client.mark = "mine"
        return Effect.succeed({ connection, early: connection.query("SELECT 1"), query: connection.client.query })
      })
      const untouched = yield* pool.use(Effect.succeed)
      // An idle connection may be sent a cleaning, but never a borrower's text.
      proxy.sent = ""
      yield* pool.use((next) =>
        Effect.gen(function* () {
          for (const late of [kept.early, kept.connection.query("SELECT 1")])
            expect((yield* Effect.flip(late)).reason).toBe("released")
          for (const client of [kept.connection.client, untouched.client, { query: kept.query }]) {
            yield* Effect.promise(() =>
              expect(db.rawQuery(client, "SELECT 1")).rejects.toMatchObject({ reason: "released" })
            )
          }
          yield* pool.invalidate(kept.connection)
          expect([next.client.mark, next.client.listenerCount("notice")]).toEqual([undefined, 0])
          expect(next.session.wire.client.listenerCount("error")).toBeGreaterThan(0)
          expect(inspect([pool, next, next.client], { depth: 9, showHidden: true })).not.toContain(PASSWORD)
        })
      )
      expect(proxy.sent).not.toContain("SELECT 1")
      expect(yield* pool.stats).toMatchObject({ idle: 1, opened: 1 })
    })
  )

  it.scopedLive("a fiber that outlives its loan is failed, and its statement cancelled", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const fibers = yield* pool.use((connection) =>
        Effect.tap(
          Effect.forEach([30, 31], (seconds) => Effect.forkScoped(connection.query(db.sleep(seconds)))),
          Effect.sleep(50)
        )
      )
      for (const fiber of fibers) expect((yield* Effect.flip(Fiber.join(fiber))).reason).toBe("released")
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
    })
  )
})
