import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, exitOf } from "#support/effect"
import { Pool } from "effect-connection-pool/pg"
import pg from "pg"
import Cursor from "pg-cursor"
import { causeOf } from "#support/sql"
import { ask, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const trigger = (table, body) => `CREATE TABLE ${table} (id serial);
  CREATE FUNCTION ${table}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ${body}; RETURN NEW; END $$;
  CREATE TRIGGER fire BEFORE INSERT ON ${table} FOR EACH ROW EXECUTE FUNCTION ${table}()`
const myTrigger = (table, body) => [
  `CREATE TABLE ${table} (id int AUTO_INCREMENT PRIMARY KEY)`,
  `CREATE TRIGGER ${table} BEFORE INSERT ON ${table} FOR EACH ROW BEGIN ${body}; END`
]

const cases = {
  PostgreSQL: {
    schema: [
      `SET ROLE app;
      ${trigger("sets", "PERFORM set_config('app.x', 'left', false)")};
      ${trigger("locks", "PERFORM pg_advisory_lock(7)")};
      ${trigger("fills", "CREATE TEMP TABLE IF NOT EXISTS scratch (n int)")};
      ${trigger("seeds", "PERFORM setseed(0.5)")};
      ${trigger("prepares", "EXECUTE 'PREPARE hidden AS SELECT 1'")};
      ${trigger("fails", "PERFORM pg_advisory_lock(7); RAISE 'no'")};
      CREATE VIEW sneaky AS SELECT set_config('app.x', 'left', false);
      CREATE TABLE guarded AS SELECT 1 AS n;
      ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
      CREATE POLICY mine ON guarded USING (set_config('app.x', 'left', false) <> '');
      CREATE TABLE logins (n int);
      CREATE FUNCTION log_in() RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO logins VALUES (1); PERFORM set_config('app.x', 'mine', false); END $$;
      CREATE FUNCTION workspace() RETURNS void LANGUAGE plpgsql AS $$ BEGIN CREATE TEMP TABLE desk (n int); END $$;
      CREATE TABLE config AS SELECT 'x' AS name, 'mine' AS value`
    ],
    hidden: [
      ["INSERT INTO sets DEFAULT VALUES", pgSql.getVariable],
      ["SELECT * FROM sneaky", pgSql.getVariable],
      ["SELECT * FROM guarded", pgSql.getVariable],
      ["SET local.tenant = '42'", "SELECT nullif(current_setting('local.tenant', true), '') AS value"],
      ["INSERT INTO locks DEFAULT VALUES", "SELECT pg_advisory_unlock(7) AS value"],
      ["INSERT INTO fails DEFAULT VALUES", "SELECT pg_advisory_unlock(7) AS value"],
      ["INSERT INTO fills DEFAULT VALUES", "SELECT to_regclass('scratch') AS value"],
      ["INSERT INTO seeds DEFAULT VALUES", "SELECT abs(random() - 0.9851677175347999) < 1e-12 AS value"],
      ["INSERT INTO prepares DEFAULT VALUES", "SELECT count(*) AS value FROM pg_prepared_statements WHERE from_sql"],
      ["INSERT INTO sets DEFAULT VALUES", "SELECT lastval() > 0 AS value"],
      ["INSERT INTO sets DEFAULT VALUES", "SELECT currval('sets_id_seq') > 0 AS value"]
    ],
    lock: "INSERT INTO locks DEFAULT VALUES",
    locksHeld: "SELECT count(*)::int AS value FROM pg_locks WHERE locktype = 'advisory'",
    logIn: "SELECT log_in()",
    fromConfig: "SELECT set_config('app.' || name, value, false) FROM config",
    workspaces: ["CREATE TEMP TABLE desk (n int)", "SELECT workspace()"],
    cleaningWords: /effect_connection_pool_s|DISCARD (ALL|TEMP)/g
  },
  MariaDB: {
    schema: [
      ...myTrigger("sets", "SET @x = 'left'"),
      ...myTrigger("assigns", "DO @x := 'left'"),
      ...myTrigger("zones", "SET time_zone = '+03:00'"),
      ...myTrigger("locks", "DO GET_LOCK('l', 0)"),
      ...myTrigger("fills", "CREATE TEMPORARY TABLE IF NOT EXISTS scratch (n int)"),
      ...myTrigger("fails", "SET time_zone = '+03:00'; SIGNAL SQLSTATE '45000'"),
      "CREATE FUNCTION sneak() RETURNS int BEGIN SET time_zone = '+03:00'; RETURN 1; END",
      "CREATE VIEW sneaky AS SELECT sneak()",
      "CREATE TABLE items (id int AUTO_INCREMENT PRIMARY KEY); INSERT INTO items VALUES (1), (2), (3)",
      "CREATE TABLE logins (n int); CREATE TABLE config AS SELECT 'mine' AS value",
      "CREATE PROCEDURE log_in() BEGIN INSERT INTO logins VALUES (1); SET @x = 'mine'; END",
      "/*!80000 GRANT SELECT ON performance_schema.user_variables_by_thread TO app */",
      "/*!80000 GRANT SESSION_VARIABLES_ADMIN ON *.* TO app */",
      "CREATE PROCEDURE workspace() CREATE TEMPORARY TABLE desk (n int)"
    ],
    hidden: [
      ["INSERT INTO sets VALUES ()", mysqlSql.getVariable],
      ["INSERT INTO assigns VALUES ()", mysqlSql.getVariable],
      ["INSERT INTO zones VALUES ()", "SELECT @@time_zone AS value"],
      ["INSERT INTO fails VALUES ()", "SELECT @@time_zone AS value"],
      ["SELECT * FROM sneaky", "SELECT @@time_zone AS value"],
      ["INSERT INTO locks VALUES ()", "SELECT IS_FREE_LOCK('l') AS value"],
      ["INSERT INTO fills VALUES ()", "SELECT count(*) AS value FROM scratch"],
      ["INSERT IGNORE INTO items VALUES (1)", "SHOW WARNINGS"],
      ["INSERT INTO items VALUES ()", "SELECT LAST_INSERT_ID() > 0 AS value"],
      ["SELECT * FROM items", "SELECT FOUND_ROWS() > 2 AS value"],
      ["INSERT INTO items VALUES (), ()", "SELECT ROW_COUNT() = 2 AS value"]
    ],
    lock: "INSERT INTO locks VALUES ()",
    locksHeld: "SELECT 1 - IS_FREE_LOCK('l') AS value",
    logIn: "CALL log_in()",
    fromConfig: "SELECT value INTO @x FROM config",
    workspaces: ["CREATE TEMPORARY TABLE desk (n int)", "CALL workspace()"],
    cleaningWords: /@@session.sql_mode/g
  }
}

describe.each([pgSql, mysqlSql])("cleaning on $name", (db) => {
  const { schema, hidden, ...sql } = cases[db.name]
  const server = useServer(db.start, ...schema)
  const single = (options) => db.Pool.make({ url: server.url, maxSize: 1, validateAfter: Infinity, ...options })
  // pg gives a bigint as text, and sql-pg 4 does not.
  const withText = (rows) =>
    JSON.parse(JSON.stringify(rows, (_, value) => (typeof value === "bigint" ? `${value}` : value)))
  const rowsOrCode = (effect) =>
    Effect.match(effect, {
      onFailure: (error) => error.code ?? causeOf(error).code,
      onSuccess: (r) => withText(r.rows ?? r)
    })
  const raw = (connection, text) =>
    Effect.tryPromise({ try: () => db.rawQuery(connection.client, text), catch: (e) => e })

  for (const [leave, look] of hidden) {
    it.scopedLive(`after ${leave}, nothing shows in: ${look}`, () =>
      Effect.gen(function* () {
        const { sql: client, context } = yield* connect(db.ours, server.url, {
          maxSize: 1,
          harmlessFunctions: ["sneak"]
        })
        const pool = Context.get(context, db.tag)
        // Oracle's MySQL cannot prepare a SHOW WARNINGS.
        const viaClient = (text) => (text.startsWith("SHOW") ? client.unsafe(text).unprepared : client.unsafe(text))
        const ways = [
          (text) => pool.use(({ query }) => query(text)),
          (text) => pool.use((connection) => raw(connection, text)),
          (text) => viaClient(text),
          (text) => client.withTransaction(viaClient(text))
        ]
        const fresh = yield* Effect.scoped(
          Effect.flatMap(single(), (other) => rowsOrCode(other.use((c) => c.query(look))))
        )
        for (const first of ways) {
          for (const second of ways) {
            yield* Effect.ignore(first(leave))
            expect(yield* rowsOrCode(second(look))).toEqual(fresh)
          }
        }
        const inOneLoan = (c) => Effect.zipRight(Effect.ignore(c.query(leave)), rowsOrCode(c.query(look)))
        expect(yield* pool.use(inOneLoan)).not.toEqual(fresh)
        expect((yield* pool.stats).opened).toBe(1)
      })
    )
  }

  it.scopedLive("a connection holds no lock while it is idle, nor while its next borrower does nothing", () =>
    Effect.gen(function* () {
      const pool = yield* single({ heartbeatInterval: Infinity })
      const freed = eventually(server.sql(sql.locksHeld), ([{ value }]) => expect(value).toBe(0))
      yield* Effect.zipRight(ask(pool, sql.lock), freed)
      yield* Effect.all([ask(pool, sql.lock), pool.use(() => freed)], { concurrency: 2 })
    })
  )

  const underLoad =
    db === pgSql
      ? "under load, each statement is one write, cleaning and all"
      : "under load, a standalone statement and its cleaning are one write, and a borrow's cleaning is one more"
  it.scopedLive(underLoad, () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const options = { maxSize: 1, validateAfter: Infinity, onConnect: (c) => c.query(db.setVariable("mine")) }
      for (const more of [{ onConnect: undefined }, {}]) {
        const { sql: client, context } = yield* connect(db.ours, server.urlAt(proxy.port), { ...options, ...more })
        const pool = Context.get(context, db.tag)
        // On MySQL, SELECT 1 needs no cleaning from its first use.
        const text = db === pgSql ? "SELECT 1" : db.getVariable
        const borrows = [ask(pool, text), pool.use((connection) => raw(connection, text))]
        const ways = [...borrows, pool.query(text), client.unsafe(text).unprepared]
        // On MySQL the cleaning drops prepared statements.
        for (const way of db === pgSql ? [...ways, client`SELECT ${1}`] : ways) {
          const writes = db === mysqlSql && borrows.includes(way) ? 2 : 1
          // A statement that repeats is proved once, between two loans.
          yield* Effect.all([...Array(5).fill(way), Effect.sleep(20)])
          proxy.writes = 0
          yield* Effect.forEach(Array(50), () => way, { concurrency: 10 })
          expect(proxy.writes).toBeLessThanOrEqual(50 * writes + 1)
        }
      }
    })
  )

  const behindCleaning =
    db === pgSql
      ? "a borrower does not wait for the reply to a cleaning that went by itself"
      : "a borrower gets the connection before its cleaning is answered, and its statement is held back"
  it.scopedLive(behindCleaning, () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* single({ url: server.urlAt(proxy.port) })
      yield* ask(pool, db.getVariable)
      proxy.stall()
      proxy.sent = ""
      yield* eventually(Effect.void, () => expect(proxy.sent).toMatch(sql.cleaningWords))
      let isLent = false
      yield* Effect.forkScoped(pool.use(({ query }) => ((isLent = true), query("SELECT 'next'"))))
      yield* eventually(Effect.void, () => expect(isLent).toBe(true))
      if (db === pgSql) yield* eventually(Effect.void, () => expect(proxy.sent).toContain("'next'"))
      else expect(yield* Effect.map(Effect.sleep(50), () => proxy.sent)).not.toContain("'next'")
      proxy.cut()
    })
  )

  it.scopedLive("a statement behind a cleaning that fails runs after another has succeeded, or not at all", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const insert = `INSERT INTO logins SELECT 5 FROM (${db.getVariable}) seen WHERE value IS NULL`
      const count = Effect.map(server.sql("SELECT n FROM logins WHERE n = 5"), (rows) => rows.length)
      for (const [spoilt, stored] of [
        [1, 1],
        [Infinity, 0]
      ]) {
        for (const run of [(c, text) => c.query(text), raw]) {
          const pool = yield* single({ url: server.urlAt(proxy.port) })
          yield* server.sql("DELETE FROM logins")
          let left = spoilt
          const spoil = Effect.sync(() => {
            proxy.rewrite = (sent) =>
              left-- > 0 ? sent.replace(sql.cleaningWords, (word) => `${word.slice(0, -1)}Z`) : sent
          })
          const first = pool.use((connection) => Effect.zipRight(connection.query(hidden[0][0]), spoil))
          const [, second] = yield* Effect.all([first, Effect.either(pool.use((c) => run(c, insert)))], {
            concurrency: 2
          })
          proxy.rewrite = undefined
          expect([second._tag, yield* count]).toEqual([stored ? "Right" : "Left", stored])
          if (!stored) expect(second.left.message).toContain("could not be cleaned")
          expect(yield* ask(pool, db.getVariable)).toBeNull()
        }
      }
    })
  )

  it.scopedLive("what onConnect set comes back, and what it wrote is not written again", () =>
    Effect.gen(function* () {
      const setUps = [
        [["INSERT INTO logins VALUES (1)", db.setVariable("mine")], 1],
        [[`${db.setVariable("mine")}; INSERT INTO logins VALUES (1)`], 1],
        [[sql.logIn], 1],
        [[sql.fromConfig], 0]
      ]
      for (const [statements, rows] of setUps) {
        yield* server.sql("DELETE FROM logins")
        const onConnect = ({ query }) => Effect.forEach(statements, (text) => query(text))
        const pool = yield* single({ onConnect, ...(db === mysqlSql && { multipleStatements: true }) })
        for (const text of ["SELECT 1", hidden[0][0], db.setVariable("theirs")]) {
          yield* ask(pool, text)
          expect(yield* ask(pool, db.getVariable)).toBe("mine")
        }
        expect(yield* server.sql("SELECT n FROM logins")).toHaveLength(rows)
      }
    })
  )

  it.scopedLive("a temporary table from onConnect is there for every loan, as onConnect left it", () =>
    Effect.gen(function* () {
      for (const make of sql.workspaces) {
        const pool = yield* single({
          onConnect: ({ query }) => Effect.all([query(make), query("INSERT INTO desk VALUES (1)")])
        })
        for (let loan = 0; loan < 3; loan++) {
          const rows = yield* pool.use(({ query }) =>
            Effect.zipLeft(query("SELECT n FROM desk"), query("INSERT INTO desk VALUES (2)"))
          )
          expect(rows.rows).toEqual([{ n: 1 }])
        }
      }
    })
  )

  it.scopedLive('reset: "always" cleans too, and "never" only rolls back', () =>
    Effect.gen(function* () {
      const always = yield* single({ reset: "always" })
      yield* ask(always, hidden[0][0])
      expect(yield* ask(always, db.getVariable)).toBeNull()

      const proxy = yield* proxyTo(server)
      const never = yield* single({ url: server.urlAt(proxy.port), reset: "never" })
      proxy.sent = ""
      yield* ask(never, db.setVariable("kept"))
      yield* Effect.flip(
        never.use(({ query }) =>
          Effect.all([query("BEGIN"), query("INSERT INTO logins VALUES (9)"), Effect.fail("no")])
        )
      )
      expect([
        yield* ask(never, db.getVariable),
        yield* ask(never, "SELECT n AS value FROM logins WHERE n = 9")
      ]).toEqual(["kept", undefined])
      expect(proxy.sent).not.toMatch(/RESET|DISCARD|RELEASE_ALL|@@session/)
    })
  )

  it.scopedLive("raw statements that were queued before the release still run", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      yield* pool.use(({ client }) =>
        Effect.sync(() => [1, 2].map(() => client.query("INSERT INTO logins VALUES (7)")))
      )
      expect(yield* ask(pool, "SELECT count(*) + 0.0 AS value FROM logins WHERE n = 7")).toBe("2.0")
    })
  )

  if (db === mysqlSql) {
    it.scopedLive("what init_connect set survives a reset", () =>
      Effect.gen(function* () {
        const init =
          "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET @who = ''é'', @n = 5, sql_select_limit = 9"
        yield* server.during(`SET GLOBAL init_connect = '${init}'`, "SET GLOBAL init_connect = ''")
        const pool = yield* single()
        const look = pool.use(({ query }) =>
          query(
            "SELECT /*M! @@tx_isolation */ /*!80000 @@transaction_isolation */ a, @who b, @n c, @@sql_select_limit d"
          )
        )
        for (const text of [
          "SELECT YEAR(NOW())",
          "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
          "SET @who = 1, @n = NULL",
          "DO @n := 6"
        ]) {
          yield* ask(pool, text)
          expect((yield* look).rows).toEqual([{ a: "READ-COMMITTED", b: "é", c: 5, d: 9 }])
        }
      })
    )

    it.scopedLive("a statement that has waited for the cleaning leaves its row count to be read", () =>
      Effect.gen(function* () {
        const pool = yield* single()
        const count = pool.use((c) =>
          Effect.zipRight(c.query("INSERT INTO items VALUES (), ();"), valueOf(c, "SELECT ROW_COUNT() AS value;"))
        )
        expect(yield* Effect.all([count, count, count], { concurrency: 3 })).toEqual([2, 2, 2])
      })
    )

    it.scopedLive("the client's config goes with the loan, and its encoding stays as mysql2 has it", () =>
      Effect.gen(function* () {
        yield* server.during(
          "SET GLOBAL init_connect = 'SET NAMES latin1, character_set_results = NULL'",
          "SET GLOBAL init_connect = ''"
        )
        const pool = yield* single()
        for (const text of ["SELECT 1", db.setVariable("left")]) {
          yield* pool.use(
            ({ client, query }) => (
              Object.assign(client.config, { rowsAsArray: true, queryFormat: () => "DO 0" }),
              query(text)
            )
          )
          yield* ask(pool, text)
          expect(yield* ask(pool, "SELECT HEX(?) AS value", ["é"])).toBe("C3A9")
        }
      })
    )

    it.scopedLive("a statement from prepare is stopped like any other", () =>
      Effect.gen(function* () {
        const pool = yield* single({ queryTimeout: 100 })
        const run = async (client) => (await client.promise().prepare("DO SLEEP(60)")).execute([])
        yield* Effect.timeout(
          Effect.ignore(pool.use(({ client }) => Effect.tryPromise(() => run(client)))),
          "20 seconds"
        )
      })
    )

    it.scopedLive("the cleaning lets no second statement in, and works on a compressed connection", () =>
      Effect.gen(function* () {
        for (const options of [{}, { compress: true }]) {
          const pool = yield* single(options)
          const texts = ["INSERT INTO assigns VALUES ()", db.getVariable, "SELECT 1; SELECT 2", "SELECT ';' AS value"]
          const results = yield* Effect.forEach(
            texts,
            (text) => Effect.orElseSucceed(ask(pool, text), () => "refused"),
            {
              concurrency: 4
            }
          )
          expect(results).toEqual([undefined, null, "refused", ";"])
          const script = (c) => Effect.zipRight(c.query("SELECT 1"), Effect.flip(c.query("SELECT 1; SELECT 2")))
          expect((yield* Effect.zipRight(ask(pool, "SELECT 1"), pool.use(script))).code).toBe("ER_PARSE_ERROR")
        }
      })
    )
    return
  }

  it.scopedLive("a borrower's named statements survive, and are prepared again after anybody drops them", () =>
    Effect.gen(function* () {
      const shared = yield* single()
      const pool = Pool.from(shared)
      const named = Effect.promise(
        async () => (await pool.query({ name: "mine", text: "SELECT $1::int AS n", values: [1] })).rows
      )
      const preparedAt = ask(
        shared,
        "SELECT prepare_time::text AS value FROM pg_prepared_statements WHERE name = 'mine'"
      )
      const first = yield* Effect.zipRight(named, preparedAt)
      yield* Effect.all([ask(shared, "PREPARE p AS SELECT 1"), named])
      expect([typeof first, yield* preparedAt]).toEqual(["string", first])
      for (const drop of ["DEALLOCATE ALL", "DISCARD ALL", "DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$"]) {
        const [, rows] = yield* Effect.all(
          [shared.use((c) => Effect.all([c.query(db.setVariable("left")), Effect.sleep(5), c.query(drop)])), named],
          { concurrency: 2 }
        )
        expect([rows, yield* named, yield* ask(shared, db.getVariable)]).toEqual([[{ n: 1 }], [{ n: 1 }], null])
      }
      expect((yield* shared.stats).opened).toBe(1)
      yield* Effect.promise(() => pool.end())
    })
  )

  it.scopedLive("a statement that must be first in its transaction, or a cursor, can follow a cleaning", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const readCursor = ({ client }) =>
        Effect.promise(async () => (await client.query(new Cursor(db.getVariable)).read(2))[0].value)
      const left = ask(pool, "SELECT * FROM sneaky")
      const loans = [
        left,
        ask(pool, "VACUUM sets"),
        left,
        Effect.ignore(ask(pool, "SELECT 1/0")),
        ask(pool, db.getVariable),
        left,
        pool.use(readCursor)
      ]
      expect(yield* Effect.all(loans, { concurrency: "unbounded" })).toEqual([...Array(4), null, undefined, null])
    })
  )

  it.scopedLive("a role that may not release locks is cleaned all the same", () =>
    Effect.gen(function* () {
      const right = "EXECUTE ON FUNCTION pg_advisory_unlock_all()"
      const early = yield* single()
      yield* server.during(`REVOKE ${right} FROM PUBLIC`, `GRANT ${right} TO PUBLIC`)
      for (const pool of [early, yield* single()]) {
        for (let loan = 0; loan < 3; loan++) {
          yield* ask(pool, sql.lock)
          expect(yield* ask(pool, "SELECT pg_advisory_unlock(7) AS value")).toBe(false)
        }
        expect((yield* pool.stats).opened).toBe(1)
      }
    })
  )

  it.scopedLive("what a superuser's onConnect set before it became another user is kept", () =>
    Effect.gen(function* () {
      const onConnect = ({ query }) => query("SET log_min_duration_statement = 9999; SET SESSION AUTHORIZATION app")
      const pool = yield* single({ url: server.url.replace(/app:.*@/, "postgres@"), onConnect })
      const look = ask(pool, "SELECT session_user || current_setting('log_min_duration_statement') AS value")
      expect(yield* Effect.all([look, look])).toEqual(["app9999ms", "app9999ms"])
    })
  )

  it.scopedLive("start-up options, roles and channels from onConnect are kept", () =>
    Effect.gen(function* () {
      yield* server.during("CREATE ROLE shop; GRANT shop TO app", "DROP ROLE shop")
      const look = "SELECT concat(current_user, current_setting('work_mem'), (SELECT pg_listening_channels())) AS value"
      const onConnect = ({ query }) => query("SET work_mem = '9MB'; LISTEN news; SET ROLE shop")
      for (const [options, seen] of [
        [{ options: "-c role=shop -c work_mem=9MB" }, "shop9MB"],
        [{ onConnect }, "shop9MBnews"]
      ]) {
        const pool = yield* single(options)
        yield* ask(pool, "SET ROLE NONE; SET work_mem = '1MB'; UNLISTEN *")
        expect([yield* ask(pool, look), yield* ask(pool, look)]).toEqual([seen, seen])
      }
    })
  )

  it.scopedLive("onConnect's lock is never let go, and neither that nor its tables can hold a borrower up", () =>
    Effect.gen(function* () {
      const rival = yield* single()
      const statements = [
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_advisory_unlock(1)",
        "SELECT pg_advisory_lock(-5), pg_advisory_lock_shared(-1, 2)",
        "SELECT set_config('app.x', value, false) FROM config"
      ]
      const pool = yield* single({ onConnect: ({ query }) => Effect.forEach(statements, (text) => query(text)) })
      const { query } = yield* rival.get
      yield* Effect.all([query("BEGIN"), query("LOCK config"), query("SELECT pg_advisory_lock(1)")])
      const waiting = yield* Effect.forkScoped(query("SELECT pg_advisory_lock(-5)"))
      for (let loan = 0; loan < 20; loan++)
        expect(yield* Effect.zipRight(ask(pool, sql.lock), ask(pool, db.getVariable))).toBe("mine")
      const held = "SELECT count(*)::int AS value FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
      expect([exitOf(waiting), yield* ask(pool, held)]).toEqual([null, 2])
    })
  )

  it.scopedLive("a repeated statement of onConnect that meets a lock fails the borrower rather than hangs", () =>
    Effect.gen(function* () {
      const pool = yield* single({ resetTimeout: 100, onConnect: ({ query }) => query(sql.fromConfig) })
      const { query } = yield* (yield* single()).get
      const lock = pool.use((c) => Effect.all([c.query("SELECT 1"), query("BEGIN"), query("LOCK config")]))
      const [, error] = yield* Effect.all([lock, Effect.flip(ask(pool, "SELECT 1"))], { concurrency: 2 })
      expect(error.message).toContain("lock timeout")
    })
  )

  it.scopedLive("queries queued on a raw client run in order, each as pg would run it", () =>
    Effect.gen(function* () {
      const run = async (client) => {
        const viaCallback = new Promise((resolve) => client.query("SELECT 1 AS n", (_, { rows }) => resolve(rows)))
        const all = await Promise.allSettled([
          client.query({ name: "odd", text: "SELECT $1::json AS n", values: [{ n: 1n }] }),
          client.query("SELECT $1::int AS n", "no array"),
          client.query({ text: "SELECT generate_series(1, 3) AS n", rows: 2 }),
          client.query(""),
          client.query("SELECT 2 AS n; SELECT 3 AS n")
        ])
        return [await viaCallback, ...all.map((r) => r.reason?.message ?? [r.value].flat().map(({ rows }) => rows))]
      }
      const plain = new pg.Client(server.url)
      yield* Effect.acquireRelease(
        Effect.promise(() => plain.connect()),
        () => Effect.promise(() => plain.end())
      )
      const pool = yield* single()
      yield* ask(pool, "SELECT 1")
      expect(yield* pool.use(({ client }) => Effect.promise(() => run(client)))).toEqual(
        yield* Effect.promise(() => run(plain))
      )
    })
  )
})
