import { inspect } from "node:util"
import { Reactivity, script, SqlClient } from "#support/sql"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Context, Effect, Layer, Redacted, Stream } from "#support/effect"
import { Pool } from "effect-connection-pool/pg"
import { ask, eventually, proxyTo, useServer } from "../support/live.js"
import { series } from "../support/mariadb.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const schemas = {
  PostgreSQL: [
    `SET ROLE app; CREATE TABLE jobs (id int PRIMARY KEY, claimed int);
    CREATE FUNCTION claim() RETURNS SETOF int LANGUAGE sql AS $$ UPDATE jobs SET claimed = 1 RETURNING id $$;
    CREATE FUNCTION complain(ids int[]) RETURNS void LANGUAGE plpgsql AS $$ BEGIN RAISE 'bad: %', ids; END $$;
    CREATE VIEW claims AS SELECT * FROM claim()`
  ],
  MariaDB: [
    "CREATE TABLE jobs (id int PRIMARY KEY, claimed int)",
    "CREATE FUNCTION claim(n int) RETURNS text BEGIN UPDATE jobs SET claimed = 1 WHERE id = n; RETURN REPEAT('x', 9000); END",
    `CREATE TABLE numbers (seq int PRIMARY KEY) ${series(3_000)}`,
    "CREATE VIEW claims AS SELECT claim(seq) FROM numbers"
  ]
}

describe.each([pgSql, mysqlSql])("what a statement means on $name", (db) => {
  const server = useServer(db.start, ...schemas[db.name])
  const isPg = db === pgSql
  const client = (options, url = server.url) =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(db.ours, url, { maxSize: 1, ...options })
      yield* Effect.all([sql`DROP TABLE IF EXISTS things`, sql`CREATE TABLE things (id int)`])
      return { sql, pool: Context.get(context, db.tag) }
    })
  const stored = Effect.map(server.sql("SELECT id FROM things"), (rows) => rows.map(({ id }) => id))

  it.scopedLive("a repeated statement takes the column's type of the moment", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const insert = (value) => sql`INSERT INTO things VALUES (${value})`
      yield* Effect.repeatN(insert("1"), 7)
      yield* server.sql(
        "DELETE FROM things",
        isPg ? "ALTER TABLE things ALTER id TYPE text" : "ALTER TABLE things MODIFY id text"
      )
      yield* insert("00501")
      expect(yield* stored).toEqual(["00501"])
    })
  )

  it.scopedLive("large statements are not kept, by the server or by us", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const kept = isPg
        ? Effect.map(
            sql`SELECT statement FROM pg_prepared_statements WHERE length(statement) > 1000`,
            (rows) => rows.length
          )
        : Effect.map(server.sql("SHOW GLOBAL STATUS LIKE 'Prepared_stmt_count'"), ([{ Value }]) => Number(Value))
      for (let n = 0; n < 20; n++) yield* Effect.repeatN(sql.unsafe(`SELECT ${n} /* ${"x".repeat(100_000)} */`), 2)
      yield* eventually(kept, (count) => expect(count).toBe(0))
    })
  )

  it.scopedLive("a stream that is left early keeps what its rows stand for", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const texts = ["SELECT * FROM claims", isPg ? "SELECT * FROM claim()" : "SELECT claim(seq) FROM numbers"]
      const endings = [
        (rows) => Stream.runDrain(Stream.take(rows, 5)),
        (rows) => Effect.flip(Stream.runForEach(rows, () => Effect.fail("no")))
      ]
      for (const text of texts) {
        for (const leave of endings) {
          yield* server.sql("DELETE FROM jobs", `INSERT INTO jobs SELECT s.*, 0 FROM (${db.series(3_000)}) s`)
          yield* leave(sql.unsafe(text).stream)
          expect(yield* server.sql("SELECT DISTINCT claimed FROM jobs")).toEqual([{ claimed: 1 }])
        }
      }
    })
  )

  it.scopedLive("a standalone statement may not take a session lock or open a transaction", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const lock = isPg ? "SELECT pg_catalog.pg_try_advisory_lock(42)" : "SELECT GET_LOCK('leader', 0)"
      const refusals = [
        [lock, "sql.reserve"],
        ["/* go */ BEGIN", "sql.withTransaction"],
        ["SELECT 1; START TRANSACTION", "sql.withTransaction"]
      ]
      if (!isPg) refusals.push(["LOCK TABLES things WRITE", "sql.reserve"])
      for (const [text, remedy] of refusals) {
        for (const run of [sql.unsafe(text), sql.unsafe(text).unprepared, Stream.runDrain(sql.unsafe(text).stream)])
          expect((yield* Effect.flip(run)).message).toContain(remedy)
      }
      yield* script(sql, "BEGIN; INSERT INTO things VALUES (1); COMMIT")
      yield* sql.unsafe(`SELECT '${isPg ? "pg_advisory_lock(1)" : "get_lock(1)"}'`)
      const [[taken]] = yield* Effect.scoped(
        Effect.flatMap(sql.reserve, (connection) => connection.executeValues(lock, []))
      )
      expect([Boolean(taken), yield* stored]).toEqual([true, [1]])
    })
  )

  it.scopedLive("a standalone SET is refused, naming onConnect and no value", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      for (const text of [db.setVariable("secret"), isPg ? "LISTEN news" : "SET time_zone = '+00:00'"]) {
        const { message } = yield* Effect.flip(sql.unsafe(text))
        expect([message.includes("onConnect"), message.includes("secret")]).toEqual([true, false])
        yield* sql.withTransaction(sql.unsafe(text))
      }
    })
  )

  for (const which of ["stock", "ours"]) {
    it.scopedLive(`reactive runs again when the app invalidates its key, with ${which}`, () =>
      Effect.gen(function* () {
        let runs = 0
        const program = Effect.gen(function* () {
          const sql = yield* SqlClient.SqlClient
          const counted = Effect.map(sql`SELECT 1`, () => ++runs)
          return yield* sql.reactive(["key"], counted).pipe(
            Stream.tap(() => Reactivity.invalidate(["key"])),
            Stream.take(2),
            Stream.runCollect
          )
        })
        const layers = Layer.merge(db[which].layer({ url: Redacted.make(server.url) }), Reactivity.layer)
        expect([...(yield* Effect.timeout(Effect.provide(program, layers), "20 seconds"))]).toEqual([1, 2])
      })
    )
  }

  it.scopedLive("an error about a very large statement is short, and shows no value", () =>
    Effect.gen(function* () {
      const { pool } = yield* client()
      const ids = Array.from({ length: 40_000 }, (_, n) => 7_000_000 + n)
      const rows = ids.map((id) => `(${id})`).join()
      const errors = yield* Effect.forEach(
        [
          isPg ? ["SELECT $1::int", [ids]] : ["INSERT INTO things VALUES (?)", [ids.join()]],
          isPg ? ["SELECT complain($1)", [ids]] : ["SELECT ? FROM", [ids]],
          [`INSERT INTO things VALUES ${rows}, ('secret')`]
        ],
        (statement) => Effect.flip(ask(pool, ...statement))
      )
      for (const { message } of errors)
        expect([message.length < 11_000, /70\d{5}|secret/.test(message)]).toEqual([true, false])
    })
  )

  if (!isPg) {
    it.scopedLive("a failed DDL statement says that it has committed the transaction", () =>
      Effect.gen(function* () {
        const { sql, pool } = yield* client()
        const ddl = sql`ALTER TABLE things ADD id int`
        const failing = sql.withTransaction(Effect.zipRight(sql`INSERT INTO things VALUES (1)`, ddl))
        const careless = sql.withTransaction(Effect.zipRight(sql`INSERT INTO things VALUES (2)`, Effect.ignore(ddl)))
        for (const transaction of [failing, careless]) {
          expect((yield* Effect.flip(transaction)).message).toMatch(
            /^(?!.*start it again).*earlier statements of this transaction are committed/
          )
        }
        expect([yield* stored, (yield* pool.stats).opened]).toEqual([[1, 2], 1])
      })
    )

    it.scopedLive("after a deadlock, COMMIT fails through the raw client too", () =>
      Effect.gen(function* () {
        const { pool } = yield* client({ maxSize: 2 })
        yield* server.sql("DELETE FROM jobs; INSERT INTO jobs VALUES (0, 0), (1, 0)")
        const locked = [0, 1].map(() => {
          const gate = {}
          return Object.assign(gate, { promise: new Promise((resolve) => (gate.resolve = resolve)) })
        })
        const careless = async (connection, me) => {
          await connection.beginTransaction()
          await connection.query("UPDATE jobs SET claimed = 1 WHERE id = ?", [me])
          locked[me].resolve()
          await locked[1 - me].promise
          await connection.execute("UPDATE jobs SET claimed = 1 WHERE id = ?", [1 - me]).catch(() => {})
          return connection.query("/* app */ COMMIT").then(
            () => "committed",
            ({ message }) => message
          )
        }
        const results = yield* Effect.forEach(
          [0, 1],
          (me) => pool.use(({ client }) => Effect.promise(() => careless(client.promise(), me))),
          { concurrency: 2 }
        )
        expect(results.toSorted((a, b) => a.localeCompare(b))).toEqual([
          "committed",
          expect.stringContaining("rolled this transaction back")
        ])
      })
    )
    return
  }

  it.scopedLive("a repeated statement reads 'now' afresh, and is planned for its own values", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const now = sql`SELECT 'now'::timestamptz::text AS now WHERE ${true}`
      expect(new Set((yield* Effect.replicateEffect(now, 8)).map(([row]) => row.now)).size).toBe(8)
      expect(yield* sql`SELECT name FROM pg_prepared_statements WHERE name NOT LIKE 'effect_connection_pool%'`).toEqual(
        []
      )
    })
  )

  it.scopedLive("COMMIT in a failed transaction is an error, by whatever path it comes", () =>
    Effect.gen(function* () {
      const { pool } = yield* client()
      const promised = Pool.from(pool)
      const attempt = async (client, commit) => {
        await client.query("BEGIN; INSERT INTO things VALUES (1)")
        await client.query("SELECT nonsense").catch(() => {})
        return client.query(commit).then(
          () => "committed",
          ({ code }) => code
        )
      }
      for (const commit of [
        "COMMIT",
        "/* a /* b */ */ end",
        "-- app\nCOMMIT WORK;",
        "COMMIT; SELECT 1",
        "PREPARE TRANSACTION 'x'"
      ]) {
        const own = (c) => Effect.all([c.query("BEGIN"), Effect.ignore(c.query("SELECT nonsense")), c.query(commit)])
        expect(yield* Effect.flip(pool.use(own))).toMatchObject({ reason: "rejected", code: "25P02" })
        expect(yield* pool.use(({ client }) => Effect.promise(() => attempt(client, commit)))).toBe("25P02")
        const client = yield* Effect.promise(() => promised.connect())
        expect(yield* Effect.promise(() => attempt(client, { text: commit }).finally(() => client.release()))).toBe(
          "25P02"
        )
      }
      for (const text of ["SELECT pg_advisory_lock(1)", "BEGIN"])
        yield* Effect.promise(() => expect(promised.query(text)).rejects.toThrow("pool.connect()"))
      expect(yield* stored).toEqual([])
      yield* Effect.promise(() => promised.end())
    })
  )

  it.scopedLive("a value that names an object is not in the error", () =>
    Effect.gen(function* () {
      const { pool } = yield* client()
      for (const cast of ["regclass", "text::regclass", "regtype", "text::regproc", "regrole", "text::regnamespace"]) {
        for (const value of ["TopSecret", '"Top Secret"', "Public . topSECRET"]) {
          const error = yield* Effect.flip(ask(pool, `SELECT $1::${cast}`, [value]))
          expect(Cause.pretty(Cause.fail(error)) + inspect(error.cause)).not.toMatch(/secret/i)
        }
      }
      expect((yield* Effect.flip(ask(pool, "SELECT $1 FROM missing", ["x"]))).message).toContain('relation "missing"')
    })
  )

  it.scopedLive("a stream's error speaks of its query, and shows no value in any spelling", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const queries = [
        sql`SELECT to_tsquery(${"secret a b"})`,
        sql`SELECT current_setting(upper(${"secret"}))`,
        sql`SELECT current_setting(${'{"a":"secret"}'}::json ->> 'a')`
      ]
      for (const query of queries) {
        for (const run of [query, Stream.runDrain(query.stream)])
          expect((yield* Effect.flip(run)).message).toMatch(/^(?!.*secret).*Statement: SELECT/i)
      }
    })
  )

  it.scopedLive("a stream that is stopped before its first row leaves its transaction whole", () =>
    Effect.gen(function* () {
      const { sql } = yield* client()
      const stopped = Stream.runDrain(Stream.interruptAfter(sql`SELECT pg_sleep(0.5)`.stream, 50))
      yield* sql.withTransaction(Effect.zipRight(sql`INSERT INTO things VALUES (1)`, stopped))
      expect(yield* stored).toEqual([1])
    })
  )

  it.scopedLive("BEGIN is sent with a transaction's first statement, and readOnly needs no write of its own", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { sql } = yield* client({ validateAfter: Infinity }, server.urlAt(proxy.port))
      const isolated = Effect.zipRight(
        sql`SET TRANSACTION ISOLATION LEVEL SERIALIZABLE`,
        sql`SHOW transaction_isolation`
      )
      expect(yield* sql.withTransaction(isolated)).toEqual([{ transaction_isolation: "serializable" }])
      for (const [work, writes] of [
        [sql.withTransaction(sql`SELECT ${1}`), 2],
        [db.ours.readOnly(sql`SELECT ${1}`), 1],
        [db.ours.readOnly(sql`SELECT 1`), 1]
      ]) {
        // A statement that repeats is proved once, between two loans.
        yield* Effect.all([...Array(5).fill(work), Effect.sleep(20)])
        proxy.writes = 0
        yield* Effect.forEach(Array(20), () => work, { concurrency: 5 })
        expect(proxy.writes).toBeLessThanOrEqual(20 * writes + 1)
      }
    })
  )
})
