// What only Effect 4's clients have. Each test asks the stock client the same, and expects the same answer.
import { connect as dial } from "node:net"
import { Duplex } from "node:stream"
import { inspect } from "node:util"
import { PgTypes } from "@effect/sql-pg"
import { Cause, Context, Effect, Fiber, Queue, Redacted, Result, Schedule, Stream, Tracer } from "#support/effect"
import { Statement } from "effect/sql"
import { TestClock } from "effect/testing"
import { MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { describe, expect, it } from "@effect/vitest"
import { SqlClient } from "#support/sql"
import { Faults } from "effect-connection-pool/testing"
import { makeWithDefaults } from "../../v4/node_modules/drizzle-orm/effect-postgres/index.js"
import { freePort } from "../support/daemon.js"
import { bouncerTo, eventually, proxyTo, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { PASSWORD } from "../support/postgres.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const outcome = (effect) =>
  Effect.match(effect, {
    onSuccess: (value) => ({ value }),
    onFailure: ({ _tag, reason, isRetryable }) => ({
      error: [_tag, reason._tag, isRetryable, reason.constraint].join(" ").trim()
    })
  })

/** Runs `program` on both clients, checks that the results are the same, and gives that result. */
const comparer = (db, server) => (program, options) =>
  Effect.gen(function* () {
    const through = (module) =>
      Effect.scoped(outcome(Effect.flatMap(connect(module, server.url, options), ({ sql }) => program(sql))))
    const expected = yield* through(db.stock)
    expect(yield* through(db.ours)).toStrictEqual(expected)
    return expected.error ?? expected.value
  })

const schema = [
  "CREATE TABLE parents (id int PRIMARY KEY, name varchar(9) NOT NULL, CONSTRAINT one_name UNIQUE (name))",
  "CREATE TABLE children (parent int, FOREIGN KEY (parent) REFERENCES parents (id))",
  "INSERT INTO parents VALUES (1, 'a')"
]

describe.each([pgSql, mysqlSql])("on $name", (db) => {
  const server = useServer(db.start, ...schema, "GRANT ALL ON parents TO app", "GRANT ALL ON children TO app")
  const same = comparer(db, server)
  const isPg = db === pgSql
  const add = (sql, id) => sql`INSERT INTO parents VALUES (${id}, ${`n${id}`})`
  const taken = (sql) =>
    Effect.tap(sql`SELECT id FROM parents WHERE id > 1`.values, sql`DELETE FROM parents WHERE id > 1`)

  it.scopedLive("the client has the same members", () =>
    Effect.gen(function* () {
      const members = (sql) =>
        Object.fromEntries([...Object.keys(sql), "reserve"].map((name) => [name, typeof sql[name]]))
      expect(yield* same((sql) => Effect.succeed([members(sql), sql.driver]))).toContainEqual(
        expect.objectContaining({ batch: "function", afterCommit: "function", reserve: "object" })
      )
    })
  )

  it.scopedLive("errors have the same reasons", () =>
    Effect.gen(function* () {
      const raise = (state, number) =>
        isPg ? `DO $$ BEGIN RAISE SQLSTATE '${state}'; END $$` : `SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = ${number}`
      const texts = [
        "INSERT INTO parents VALUES (2, 'a')",
        "INSERT INTO children VALUES (7)",
        "SELEKT",
        isPg ? "SELECT * FROM pg_authid" : "SELECT * FROM mysql.user",
        ...Object.entries({
          "40P01": 1213,
          "55P03": 1205,
          57014: 3024,
          "08006": 1040,
          28000: 1045,
          22012: 1365,
          40001: 1
        }).map(([state, number]) => raise(state, number))
      ]
      const ways = (statement) => [statement.unprepared, Stream.runDrain(statement.stream)].map(outcome)
      const errors = yield* same((sql) => Effect.all(texts.flatMap((text) => ways(sql.unsafe(text)))))
      expect(errors[0].error).toMatch(/^SqlError UniqueViolation false (parents\.)?one_name$/)
      expect(new Set(errors.map(({ error }) => error)).size).toBe(isPg ? 11 : 10)
    })
  )

  if (isPg)
    it.scopedLive("unwrapPoolError sees through Drizzle's Effect driver", () =>
      Effect.gen(function* () {
        const faults = Faults.make()
        const drizzle = yield* (yield* connect(PgSql, server.url, { faults })).provide(makeWithDefaults())
        faults.next("full")
        expect((yield* Effect.flip(PgSql.unwrapPoolError(drizzle.execute("SELECT 1"))))._tag).toBe("WaitTimeoutError")
      })
    )

  it.scopedLive("so have a bad login and a lost connection", () =>
    Effect.gen(function* () {
      const one = (sql) => sql`SELECT 1`
      const url = (text, waitTimeout = 30_000) => ({ url: Redacted.make(text), ...(isPg && { waitTimeout }) })
      const wrong = server.url.replace(PASSWORD, "wrong") + (isPg ? "" : "?allowPublicKeyRetrieval=true")
      expect(yield* same(one, url(wrong))).toContain("AuthenticationError")
      expect(yield* same(one, url(`${server.url}_gone`))).toMatch(/Unknown|Authorization/)
      const proxy = yield* proxyTo(server)
      const sleepers = Effect.map(server.sql(db.sessions), (all) => all.filter(({ running }) => /sleep/i.test(running)))
      const isSleeping = eventually(sleepers, (all) => expect(all).toHaveLength(1))
      const cut = (sql) =>
        Effect.andThen(
          Effect.andThen(
            eventually(sleepers, (all) => expect(all).toEqual([])),
            one(sql)
          ),
          Effect.all(
            [
              isPg ? sql.withTransaction(sql.unsafe(db.sleep(3))) : sql.unsafe(db.sleep(3)),
              Effect.andThen(isSleeping, Effect.sync(proxy.cut))
            ],
            { concurrency: 2 }
          )
        )
      expect(yield* same(cut, url(server.urlAt(proxy.port)))).toMatch(isPg ? "ConnectionError" : "UnknownError")
      proxy.close()
      expect(yield* same(one, url(server.urlAt(proxy.port), 300))).toMatch(isPg ? "ConnectionError" : "UnknownError")
    })
  )

  it.scopedLive("options that the stock client overrules or lets pass are treated alike", () =>
    Effect.gen(function* () {
      const { hostname: host, port, pathname } = new URL(server.url)
      const fields = { url: undefined, host, port: +port, database: pathname.slice(1), username: "app" }
      const poolConfig = { supportBigNumbers: false, rowsAsArray: true }
      const options = isPg
        ? { idleTimeout: 0, minConnections: 12 }
        : { ...fields, password: Redacted.make(PASSWORD), poolConfig }
      const [{ n }] = yield* same((sql) => sql`SELECT 9007199254740993 AS n`, options)
      expect(String(n)).toBe("9007199254740993")
    })
  )

  it.scopedLive("a long step of TestClock costs a real pool no connection", () =>
    Effect.gen(function* () {
      const program = Effect.gen(function* () {
        const { sql, provide } = yield* connect(db.ours, server.url, { minConnections: 2, idleTimeout: "2 hours" })
        yield* Effect.all([sql`SELECT 1`, TestClock.adjust("1 hour"), sql`SELECT 1`])
        return yield* provide((isPg ? PgPool.PgPool : MysqlPool.MysqlPool).use((pool) => pool.stats))
      })
      expect(yield* Effect.provide(Effect.scoped(program), TestClock.layer())).toMatchObject({ connectFailures: 0 })
    })
  )

  it.scopedLive("a batch shares a session, and fails in the same way", () =>
    Effect.gen(function* () {
      const good = (sql) => sql.batch([add(sql, 2), sql.unsafe(db.setVariable("kept")), sql.unsafe(db.getVariable)])
      const bad = (sql) => outcome(sql.batch([add(sql, 3), add(sql, 1), add(sql, 4)]))
      const [results] = yield* same((sql) =>
        Effect.all([good(sql), bad(sql), taken(sql), sql.withTransaction(good(sql)), taken(sql), sql.batch([])])
      )
      expect(results).toEqual([[], [], [{ value: "kept" }]])
    })
  )

  it.scopedLive("afterCommit runs once the connection is back, and only after a commit", () =>
    Effect.gen(function* () {
      const program = (sql) => {
        const seen = []
        const note = (id) => sql.afterCommit(Effect.orDie(Effect.map(sql`SELECT 1`, () => void seen.push(id))))
        const undone = (id) => Effect.ignore(sql.withTransaction(Effect.andThen(note(id), Effect.fail("no"))))
        return Effect.as(
          Effect.all([undone(1), sql.withTransaction(Effect.all([note(2), undone(3), sql.withTransaction(note(4))]))]),
          seen
        )
      }
      expect(yield* same(program, { maxConnections: 1 })).toEqual([2, 4])
    })
  )

  it.scopedLive("afterCommit also runs when the caller is interrupted during the commit", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { sql } = yield* connect(db.ours, server.urlAt(proxy.port))
      let ran = false
      const interrupt = Effect.withFiber((fiber) => Effect.sync(() => setImmediate(() => fiber.interruptUnsafe())))
      const work = Effect.all([add(sql, 2), sql.afterCommit(Effect.sync(() => (ran = true))), interrupt])
      yield* Fiber.await(yield* Effect.fork(sql.withTransaction(work)))
      expect([ran, yield* taken(sql)]).toEqual([true, [[2]]])
    })
  )

  it.scopedLive("BeginTransaction chooses the statement that begins", () =>
    Effect.gen(function* () {
      const begin = isPg ? "BEGIN READ ONLY" : "SET TRANSACTION READ ONLY"
      const program = (sql) =>
        Effect.all([
          outcome(Effect.provideService(sql.withTransaction(add(sql, 2)), SqlClient.BeginTransaction, begin)),
          add(sql, 3),
          taken(sql)
        ])
      expect(yield* same(program, { maxConnections: 1 })).toEqual([{ error: "SqlError UnknownError false" }, [], [[3]]])
    })
  )

  it.scopedLive("a fiber that outlives its transaction is refused", () =>
    Effect.gen(function* () {
      const late = (sql) =>
        Effect.flatMap(sql.withTransaction(Effect.forkDaemon(Effect.delay(add(sql, 2), 50))), Fiber.join)
      expect(yield* same(late)).toBe("SqlError UnknownError false")
    })
  )

  it.scopedLive("a borrow inside a transaction is a deadlock at once, and a batch is known by its line", () =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(db.ours, server.url, { maxSize: 1 })
      expect((yield* Effect.flip(db.ours.unwrapPoolError(sql.withTransaction(sql.reserve))))._tag).toBe("DeadlockError")
      const line = here(1)
      yield* Effect.forkScoped(sql.batch([sql.unsafe(db.sleep(30))]))
      yield* eventually(Context.get(context, db.tag).diagnose, ({ holders }) => expect(holders[0].site).toContain(line))
    })
  )

  it.scopedLive("a span tells how long its statement waited", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(db.ours, server.url, { maxSize: 1, failFast: true })
      const [native, spans] = [yield* Effect.tracer, []]
      const tracer = Tracer.make({ span: (options) => spans[spans.push(native.span(options)) - 1] })
      const traced = Effect.withTracer(
        Effect.provideService(sql`SELECT 1`, Statement.SpanPropagationEnabled, true),
        tracer
      )
      yield* Effect.all([sql.unsafe(db.sleep(0.2)), traced], { concurrency: 2 })
      expect(spans[0].attributes.get("db.client.connection.wait_time_ms")).toBeGreaterThan(150)
    })
  )
})

describe("MySQL values", () => {
  const columns = {
    tinyint: -1,
    smallint: 2,
    mediumint: 3,
    int: 4,
    bigint: 2n ** 62n,
    "bigint unsigned": "18446744073709551615",
    "decimal(30,5)": "1.25",
    float: 1.5,
    double: Math.PI,
    "bit(9)": 257,
    bool: true,
    year: 2026,
    time: "-25:00:01",
    date: "2026-02-03",
    "datetime(3)": new Date(1e12 + 1),
    timestamp: new Date(1e12),
    json: { a: [1] },
    "char(3)": "é",
    "text charset utf8mb4": "😀",
    blob: Buffer.of(0, 255),
    "enum('a')": "a",
    "set('a','b')": "a,b"
  }
  const table = `CREATE TABLE kinds (${Object.keys(columns)
    .map((type, index) => `c${index} ${type}`)
    .join()})`
  const same = comparer(mysqlSql, useServer(mysqlSql.start, table))

  for (const disablePreparedStatements of [false, true]) {
    it.scopedLive(`are the same both ways, with disablePreparedStatements ${disablePreparedStatements}`, () =>
      Effect.gen(function* () {
        const values = Object.values(columns).map((value) =>
          value.a && disablePreparedStatements ? JSON.stringify(value) : value
        )
        const program = (sql) => {
          const all = sql`SELECT * FROM kinds`
          const prepared = Effect.map(sql`SHOW STATUS LIKE 'Com_stmt_prepare'`, ([{ Value }]) => Value !== "0")
          const reads = [all, all.values, all.valuesUnprepared, Stream.runCollect(all.stream), prepared]
          return sql.withTransaction(
            Effect.all([sql`DELETE FROM kinds`, sql`INSERT INTO kinds VALUES ${sql.in(values)}`, ...reads])
          )
        }
        const results = yield* same(program, { disablePreparedStatements })
        expect([results[3][0].length, results.at(-1)]).toEqual([values.length, !disablePreparedStatements])
      })
    )
  }
})

describe("sql-pg 4", () => {
  const server = useServer(pgSql.start, "CREATE TYPE mood AS ENUM ('glad')", "CREATE DATABASE other")
  const same = comparer(pgSql, server)

  const range = (from, to) => [`[${from},${to})`, "empty", `(,${to}]`]
  const ranges = {
    int4: range(1, 5),
    int8: range(1, 2n ** 40n),
    num: range(1.5, 2.5),
    date: range("2020-01-01", "2020-02-01"),
    ts: range("2020-01-01", "2020-02-01"),
    tstz: range("2020-01-01", "2020-02-01")
  }
  const samples = {
    bool: ["t", "f"],
    bytea: ["\\x00ff80", ""],
    name: ["né"],
    char: ["c"],
    text: ["", "\uFEFF😀", "x".repeat(300_000)],
    int2: ["-32768"],
    int4: ["2147483647"],
    int8: ["-9223372036854775808"],
    oid: ["4294967295"],
    money: ["1.5"],
    float4: ["1.1", "NaN"],
    float8: ["-0", "Infinity", "1e-300"],
    numeric: ["1.2300", "NaN", "-1e30"],
    varchar: ["v"],
    bpchar: ["b "],
    json: ['{"a": [1]}', "null"],
    jsonb: ['{"__proto__": 1}', '"s"'],
    xml: ["<a/>"],
    uuid: ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    inet: ["::1", "10.0.0.1/8"],
    cidr: ["10.0.0.0/8"],
    date: ["2026-02-03", "infinity", "0044-03-15 BC"],
    time: ["23:59:59.999999"],
    timetz: ["01:02:03+05:30"],
    timestamp: ["2026-02-03 04:05:06.789", "-infinity"],
    timestamptz: ["1969-12-31 23:59:59.9+02"],
    interval: ["1 year -2 days 00:00:01.5"],
    macaddr: ["08:00:2b:01:02:03"],
    point: ["(1,2)"],
    bit: ["1"],
    varbit: ["101"],
    tsvector: ["a b"],
    regclass: ["pg_class"],
    pg_lsn: ["0/1"],
    mood: ["glad"],
    ...Object.fromEntries(Object.entries(ranges).map(([name, texts]) => [`${name}range`, texts])),
    ...Object.fromEntries(Object.entries(ranges).map(([name, [text]]) => [`${name}multirange`, [`{${text}}`, "{}"]]))
  }

  it.scopedLive("every built-in type has the same values both ways, alone and in arrays", () =>
    Effect.gen(function* () {
      const scalars = Object.keys(PgTypes.OID).filter((name) => !/Array$|record/.test(name))
      expect(Object.keys(samples)).toEqual(expect.arrayContaining(scalars))
      const roundTrip = (sql, type, text) =>
        Effect.gen(function* () {
          const cast = sql`${text}::text::${sql(type)}`
          const query = sql`SELECT ${cast} AS one, ARRAY[${cast}, NULL] AS many, NULL::${sql(type)} AS none`
          const read = yield* Effect.all([query, query.values, query.raw, Stream.runCollect(query.stream)].map(outcome))
          const { one, many } = read[0].value?.[0] ?? {}
          const typed = PgTypes.OID[type] && [
            PgTypes[type]?.(one),
            Result.getOrUndefined(PgTypes.array(many ?? null, PgTypes.OID[type]))
          ]
          const back = (value) => outcome(sql`SELECT (${value})::text AS text`)
          return { type, read, written: yield* Effect.forEach([one, many, ...(typed ?? [])], back) }
        })
      const all = Object.entries(samples).flatMap(([type, texts]) => texts.map((text) => [type, text]))
      const results = yield* same((sql) => Effect.forEach(all, (sample) => roundTrip(sql, ...sample)))
      expect(results.filter(({ read }) => read[0].value).length).toBeGreaterThan(60)
    })
  )

  it.scopedLive("a JavaScript value gets the same type, or is refused alike", () =>
    Effect.gen(function* () {
      const interval = { months: 1, days: 2, microseconds: 3n }
      const values = [
        null,
        undefined,
        true,
        0,
        -0,
        2 ** 31 - 1,
        2 ** 31,
        -(2 ** 31),
        -(2 ** 31) - 1,
        2 ** 53,
        1.5,
        NaN,
        1n,
        2n ** 63n,
        "",
        "\0",
        "\uD800",
        new Date(0),
        new Date(NaN),
        Buffer.from("b"),
        Uint8Array.of(1, 2).subarray(1),
        Int8Array.of(-1),
        Int16Array.of(1),
        interval,
        { ...interval, years: 1 },
        {},
        { a: 1 },
        new Map(),
        () => {},
        PgTypes.int2(70_000),
        PgTypes.jsonb([1]),
        [],
        [null],
        ['a"\\', null, "NULL", ","],
        [1, null, undefined],
        [1, 2 ** 31],
        [1, 1.5],
        [1, "a"],
        [[1]],
        [true],
        [1n],
        [new Date(0)],
        [PgTypes.text("a"), "b"],
        [PgTypes.jsonb([1])],
        [PgTypes.int2(null), 1],
        [Buffer.of(1)],
        [interval],
        [{}],
        Array(2)
      ]
      const send = (sql, value) => outcome(sql.unsafe("SELECT $1 AS value", [value]).raw)
      const results = yield* same((sql) => Effect.forEach(values, (value) => send(sql, value)))
      expect(new Set(results.map(({ value }) => value?.fields[0].dataTypeId)).size).toBeGreaterThan(12)
    })
  )

  it.scopedLive("odd results and statements", () =>
    Effect.gen(function* () {
      const texts = [
        'SELECT 1 AS "__proto__", 2 AS a, 3 AS a',
        "SELECT",
        "SELECT ROW(1, NULL, ROW(2.5)), ARRAY[ROW(true)]",
        "",
        "SELECT n, repeat('x', n * 7) FROM generate_series(1, 3000) n",
        "CREATE TEMP TABLE made AS SELECT 1 AS n",
        "INSERT INTO made VALUES (2) RETURNING n",
        "UPDATE made SET n = 3 WHERE false",
        "SELECT 1 / (3 - n) FROM generate_series(1, 5) n"
      ]
      const each = (connection) => Effect.forEach(texts, (text) => outcome(connection.executeRaw(text, [])))
      expect((yield* same((sql) => Effect.flatMap(sql.reserve, each)))[4].value.rowCount).toBe(3_000)
      expect(yield* same((sql) => sql.queryTextValues("SELECT now() > $1, NULL, 'é'", [new Date(0)]))).toMatchObject({
        values: [["t", null, "é"]]
      })
      for (const copy of ["COPY (SELECT 1) TO STDOUT", "COPY made FROM STDIN"]) {
        const program = (sql) => sql.withTransaction(Effect.andThen(sql.unsafe(texts[5]), sql.unsafe(copy)))
        expect(yield* same(program)).toContain("ConnectionError")
      }
    })
  )

  it.scopedLive("codecs of the user's own are used, and one that throws fails only its statement", () =>
    Effect.gen(function* () {
      const types = PgTypes.makeRegistry()
      const [{ oid }] = yield* server.sql("SELECT 'mood'::regtype::oid")
      types.register(oid, {
        encode: () => Result.succeed(Buffer.from("glad")),
        decode: (bytes) => Result.succeed({ mood: Buffer.from(bytes.slice().buffer).toString() })
      })
      types.register(PgTypes.OID.int2, { encode: () => null.oops, decode: () => null.oops })
      const program = (sql) =>
        Effect.all([outcome(sql`SELECT 1::int2`), outcome(sql`SELECT ${PgTypes.int2(1)}`), sql`SELECT 'glad'::mood`])
      expect((yield* same(program, { types, maxConnections: 1 }))[2]).toEqual([{ mood: { mood: "glad" } }])
    })
  )

  it.scopedLive("a short COPY to the client fails, and a stream may pause for longer than a transaction may idle", () =>
    Effect.gen(function* () {
      expect(yield* same((sql) => sql.withTransaction(sql`COPY (SELECT 1) TO STDOUT`))).toContain("SqlError")
      const startupParameters = { idle_in_transaction_session_timeout: "200" }
      const pausing = (sql) =>
        Stream.runCount(
          Stream.tap(sql`SELECT generate_series(1, 300) AS n`.stream, ({ n }) => Effect.sleep(n === 1 ? 500 : 0))
        )
      expect(yield* same(pausing, { startupParameters })).toBe(300)
    })
  )

  it.scopedLive("no value shows in the error about it", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(PgSql, server.url)
      for (const value of [
        PgTypes.uuid("secret"),
        PgTypes.date("secret"),
        PgTypes.inet("secret"),
        [PgTypes.numeric("secret")],
        "secret",
        ["secret"]
      ]) {
        const error = yield* Effect.flip(sql`SELECT (${value})::int`)
        expect(Cause.pretty(Cause.fail(error)) + inspect(error, { depth: 9 }) + JSON.stringify(error)).not.toContain(
          "secret"
        )
      }
    })
  )

  it.scopedLive("it works behind PgBouncer", () =>
    Effect.gen(function* () {
      const url = Redacted.make((yield* bouncerTo(server, 2)).url)
      const program = (sql) =>
        Effect.all([
          sql.batch([sql`SELECT ${1n}`, sql`SELECT ${"a"}`]),
          sql`SHOW TimeZone`,
          Stream.runCollect(sql`SELECT ${2.5}`.stream)
        ])
      expect((yield* same(program, { url, prepare: false, startupParameters: { TimeZone: "Asia/Tokyo" } }))[1]).toEqual(
        [{ TimeZone: "Asia/Tokyo" }]
      )
    })
  )

  it.scopedLive("options mean the same", () =>
    Effect.gen(function* () {
      const where = (sql) =>
        sql`SELECT current_database(), regexp_replace(current_setting('application_name'), '^(@effect|default.*@).*', 'its own'),
          current_setting('work_mem')`.values
      const url = (query) => Redacted.make(`${server.url}?${query}`)
      const socket = () => dial(server.port, "127.0.0.1")
      const duplex = () => ((it) => Duplex.from({ readable: it, writable: it }))(socket())
      const cases = [
        [{ database: "other", applicationName: "a", url: url("application_name=b") }, ["other", "a", "4MB"]],
        [{ startupParameters: { Work_Mem: "9MB", application_name: "c" } }, ["app", "c", "9MB"]],
        [
          { startupOptions: "-c work_mem=7MB", url: url("options=-cwork_mem%3D8MB"), keepAlive: "2 seconds" },
          ["app", "its own", "7MB"]
        ],
        ...[
          { url: Redacted.make(server.urlAt(1)), port: server.port },
          {
            url: Redacted.make(server.url.replace(PASSWORD, "wrong")),
            password: Effect.succeed(Redacted.make(PASSWORD))
          },
          { url: url("sslmode=require"), ssl: false },
          { url: Redacted.make(`${(yield* bouncerTo(server, 2)).url}?sslmode=prefer`), prepare: false },
          { url: Redacted.make(server.urlAt(1)), stream: socket },
          { url: Redacted.make(server.urlAt(1)), stream: duplex },
          { multiplex: true, preparedStatementCacheSize: 1, acquireTimeout: "5 seconds" }
        ].map((options) => [options, ["app", "its own", "4MB"]])
      ]
      for (const [options, expected] of cases) expect(yield* same(where, options)).toEqual([expected])
      for (const options of [
        { startupParameters: { user: "x" } },
        { keepAlive: 5 },
        { url: url("sslmode=require") },
        { path: "/nowhere", waitTimeout: 200 }
      ])
        expect(yield* same(where, options)).toContain("ConnectionError")
    })
  )

  it.scopedLive("onAcquire runs for each loan, with the caller's services", () =>
    Effect.gen(function* () {
      const Seen = Context.Reference("test/Seen", { defaultValue: () => [] })
      const onAcquire = Effect.flatMap(Seen, (seen) =>
        Effect.andThen(
          Effect.sync(() => seen.push("in")),
          Effect.addFinalizer(() => Effect.sync(() => seen.push("out")))
        )
      )
      const program = (sql) => {
        const [one, seen] = [sql`SELECT 1`, []]
        const all = [
          one,
          sql.withTransaction(Effect.all([one, one])),
          Stream.runDrain(one.stream),
          sql.notify("a", ""),
          sql.reserve,
          sql.listen("a")
        ]
        return Effect.as(Effect.provideService(Effect.forEach(all, Effect.scoped), Seen, seen), seen)
      }
      expect(yield* same(program, { onAcquire })).toHaveLength(12)
    })
  )

  it.scopedLive("connectRetrySchedule waits for a server that comes late", () =>
    Effect.gen(function* () {
      // A proxy plays the late server: the stock client gives up if it meets a server that is still starting.
      const port = yield* Effect.promise(freePort)
      const late = Effect.delay(proxyTo(server, "127.0.0.1", port), 400)
      const program = (sql) => Effect.as(Effect.all([sql`SELECT 1`, late], { concurrency: 2 }), "served")
      const options = {
        url: Redacted.make(server.urlAt(port)),
        connectRetrySchedule: Schedule.spaced(50),
        waitTimeout: 100
      }
      expect(yield* same(program, options)).toBe("served")
    })
  )

  it.scopedLive("listen gives a queue once it is listening, notify goes at once, and poolStats counts", () =>
    Effect.gen(function* () {
      const program = (sql) =>
        Effect.gen(function* () {
          const queue = yield* sql.listen("news")
          yield* Effect.ignore(sql.withTransaction(Effect.andThen(sql.notify("news", "sent"), Effect.fail("no"))))
          const { processId, ...heard } = yield* Queue.take(queue)
          const long = "é".repeat(32)
          return [heard, processId > 0, yield* outcome(sql.listen(long)), yield* outcome(sql.notify(long, ""))]
        })
      expect((yield* same(program))[0]).toEqual({ channel: "news", payload: "sent" })
      const held = (sql) =>
        Effect.andThen(
          sql.reserve,
          eventually(sql.poolStats, ({ used }) => expect(used).toBe(1))
        )
      expect(yield* same(held, { maxConnections: 3 })).toMatchObject({ used: 1, max: 3, pending: 0 })
    })
  )
})
