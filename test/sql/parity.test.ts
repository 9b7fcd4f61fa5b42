// Every test here runs against the stock client and ours, with one set of expectations.
import { execFileSync } from "node:child_process"
import { mkdtempSync, readFileSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import {
  causeOf,
  finderOf,
  findOne,
  Generated,
  makeRepository,
  Migrator,
  Model,
  nodeServices,
  payloadsOf,
  Reactivity,
  SqlClient,
  withTransformer
} from "#support/sql"
import { MysqlMigrator } from "@effect/sql-mysql2"
import { PgMigrator } from "@effect/sql-pg"
import { describe, expect, it } from "@effect/vitest"
import {
  Config,
  Effect,
  exitOf,
  Fiber,
  Option,
  Redacted,
  Schema,
  Stream,
  String as Str,
  Tracer,
  version,
  withEnv
} from "#support/effect"
import { notRun } from "../support/external.js"
import { eventually, useServer } from "../support/live.js"
import { PASSWORD } from "../support/postgres.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const camelCase = { transformQueryNames: Str.camelToSnake, transformResultNames: Str.snakeToCamel }

describe.each([pgSql, mysqlSql])("$name", (db) => {
  const server = useServer(db.start)
  const isPg = db === pgSql

  describe.each(["stock", "ours"])("%s client", (which) => {
    const people = (options) =>
      Effect.tap(connect(db[which], server.url, { maxConnections: 3, ...options }), ({ sql }) =>
        Effect.all([
          sql`DROP TABLE IF EXISTS people`,
          sql.unsafe(`CREATE TABLE people (id ${db.serial} PRIMARY KEY, first_name varchar(50) UNIQUE)`)
        ])
      )
    const names = (sql) => Effect.map(sql`SELECT first_name FROM people ORDER BY id`.values, (rows) => rows.flat())
    const add = (sql, name) => sql`INSERT INTO people (first_name) VALUES (${name})`

    it.scopedLive("make gives a client in the caller's scope", () =>
      Effect.gen(function* () {
        const sql = yield* Effect.provide(db[which].make({ url: Redacted.make(server.url) }), Reactivity.layer)
        expect(yield* sql.withTransaction(sql`SELECT 'a' AS letter`)).toEqual([{ letter: "a" }])
      })
    )

    it.scopedLive("statements and their helpers", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        expect(
          yield* sql`INSERT INTO ${sql("people")} ${sql.insert([{ first_name: "a'" }, { first_name: "b" }])}`
        ).toEqual([])
        yield* sql`UPDATE people SET ${sql.update({ id: 2, first_name: "c" }, ["id"])} WHERE id = ${2}`
        const query = sql`SELECT * FROM people WHERE ${sql.and([sql.in("id", [1, 2]), sql.or(["id > 0", "id < 0"])])} ${sql.csv("ORDER BY", ["id"])}`
        const rows = [
          { id: 1, first_name: "a'" },
          { id: 2, first_name: "c" }
        ]
        for (const form of [query, query, query, query.unprepared, query.withoutTransform])
          expect(yield* form).toEqual(rows)
        expect(yield* query.values).toEqual(rows.map(Object.values))
        expect(yield* sql.unsafe(`SELECT id FROM people WHERE id = ${db.parameter(1)}`, [2])).toEqual([{ id: 2 }])
        const script = Effect.orElseSucceed(sql`SELECT 1 AS a; SELECT 2 AS b`.unprepared, () => "refused")
        expect(yield* script).toEqual(isPg && version === 4 ? "refused" : [[{ a: 1 }], [{ b: 2 }]])
        expect(yield* sql`DELETE FROM people`.raw).toMatchObject(
          isPg ? { rowCount: 2, command: "DELETE" } : { affectedRows: 2 }
        )
        expect(sql.safe).toBe(sql)
      })
    )

    it.scopedLive("a rejected statement has the driver's error as its cause", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const error = yield* Effect.flip(Effect.repeatN(add(sql, "twice"), 1))
        expect([error._tag, causeOf(error).code]).toEqual(["SqlError", db.codes.duplicate])
        if (isPg)
          expect([causeOf(error).constraint, causeOf(error).detail]).toEqual([
            "people_first_name_key",
            expect.stringContaining("twice")
          ])
      })
    )

    it.scopedLive("name transforms", () =>
      Effect.gen(function* () {
        const { sql } = yield* people(camelCase)
        yield* sql`INSERT INTO people ${sql.insert({ firstName: "a" })}`
        expect(yield* sql`SELECT ${sql("firstName")} FROM people`).toEqual([{ firstName: "a" }])
        const plain = sql.withoutTransforms()
        const inside = Effect.zipRight(add(plain, "b"), plain`SELECT first_name FROM people WHERE id = 2`)
        expect(yield* Effect.flip(sql.withTransaction(Effect.flatMap(inside, Effect.fail)))).toEqual([
          { first_name: "b" }
        ])
        expect(yield* names(sql)).toEqual(["a"])
      })
    )

    it.scopedLive("nested transactions", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const failing = (name) => Effect.ignore(sql.withTransaction(Effect.zipRight(add(sql, name), Effect.fail("no"))))
        yield* failing("gone")
        yield* sql.withTransaction(
          Effect.all([
            add(sql, "a"),
            failing("undone"),
            sql.withTransaction(Effect.all([add(sql, "b"), failing("too")]))
          ])
        )
        expect(yield* names(sql)).toEqual(["a", "b"])
      })
    )

    it.scopedLive("reserve keeps one connection", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const connection = yield* sql.reserve
        yield* connection.executeUnprepared(db.setVariable("kept"), [], undefined)
        expect(yield* connection.executeValues(db.getVariable, [])).toEqual([["kept"]])
        expect(yield* sql.unsafe(db.getVariable)).toEqual([{ value: null }])
      })
    )

    it.scopedLive("streams", () =>
      Effect.gen(function* () {
        const { sql } = yield* people(camelCase)
        for (const count of [1, 256, 1_000]) {
          const rows = Array.from(yield* Stream.runCollect(sql.unsafe(db.series(count)).stream))
          expect(rows).toEqual(Array.from({ length: count }, (_, index) => ({ rowNumber: index + 1 })))
        }
        const uncommitted = Effect.zipRight(
          add(sql, "a"),
          Stream.runCollect(sql`SELECT id FROM people WHERE id > ${0}`.stream)
        )
        expect([...(yield* sql.withTransaction(uncommitted))]).toEqual([{ id: 1 }])
        // Oracle's MySQL has no write that returns rows.
        if (db === pgSql || server.isMariadb)
          expect([...(yield* Stream.runCollect(sql`DELETE FROM people RETURNING id`.stream))]).toEqual([{ id: 1 }])
        expect((yield* Effect.flip(Stream.runDrain(sql`SELECT nonsense`.stream)))._tag).toBe("SqlError")
      })
    )

    it.scopedLive("a statement transformer", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const wrap = (statement, sql) => Effect.succeed(sql`SELECT n + 1 AS n FROM (${statement}) AS inside`)
        expect(yield* withTransformer(sql`SELECT 1 AS n`, wrap)).toEqual([{ n: 2 }])
      })
    )

    it.scopedLive("spans end with the outcome, and follow what the fiber asks of them", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const native = yield* Effect.tracer
        const spanOf = (effect) => {
          const spans = []
          const tracer = Tracer.make({
            context: (f) => f(),
            span: (...args) => spans[spans.push(native.span(...args)) - 1]
          })
          return Effect.map(Effect.exit(Effect.withTracer(effect, tracer)), () =>
            spans.find(({ attributes }) => attributes.has("db.query.text"))
          )
        }
        const read = Effect.suspend(() => sql`SELECT 1`)
        const { status, kind } = yield* spanOf(read)
        expect([kind, status.exit._tag, status.endTime > status.startTime]).toEqual(["client", "Success", true])
        expect((yield* spanOf(sql`SELECT * FROM nowhere`)).status.exit._tag).toBe("Failure")
        expect((yield* spanOf(Effect.annotateSpans(read, "team", "a"))).attributes.get("team")).toBe("a")
        expect((yield* spanOf(Effect.linkSpans(read, yield* Effect.makeSpan("other")))).links).toHaveLength(1)
        expect((yield* spanOf(Effect.withTracerTiming(read, false))).status.startTime).toBe(0n)
        expect(yield* spanOf(Effect.withTracerEnabled(read, false))).toBeUndefined()
      })
    )

    it.scopedLive("spans", () =>
      Effect.gen(function* () {
        const options = { host: "127.0.0.1", port: server.port, spanAttributes: { team: "a" } }
        const { sql } = yield* people({ ...options, database: "app" })
        const [native, spans] = [yield* Effect.tracer, []]
        const tracer = Tracer.make({
          context: (f) => f(),
          span: (...args) => spans[spans.push(native.span(...args)) - 1]
        })
        yield* Effect.withTracer(sql.withTransaction(add(sql, "private")), tracer)
        const seen = spans.filter(({ name }) => !/connect|pool/.test(name))
        const [transaction, statement] = [seen[0], seen.find(({ attributes }) => attributes.has("db.query.text"))]
        expect([...seen.map(({ name }) => name), ...transaction.events.map(([name]) => name)]).toEqual(
          version === 3
            ? ["sql.transaction", "sql.execute", "db.transaction.commit"]
            : ["sql.transaction", "BEGIN app", "app", "COMMIT app"]
        )
        expect(statement.parent.value).toBe(transaction)
        expect(Object.fromEntries(statement.attributes)).toEqual({
          team: "a",
          "db.system.name": isPg ? "postgresql" : "mysql",
          "db.namespace": "app",
          "server.address": "127.0.0.1",
          "server.port": server.port,
          [version === 3 ? "db.operation.name" : "effect.sql.method"]: "execute",
          "db.query.text": `INSERT INTO people (first_name) VALUES (${db.parameter(1)})`
        })
      })
    )

    it.scopedLive("SqlSchema, and SqlResolver inside a transaction", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const Result = Schema.Struct({ id: Schema.Number, first_name: Schema.String })
        const execute = (ids) => sql`SELECT * FROM people WHERE ${sql.in("id", [ids].flat())}`
        const find = yield* finderOf({ Id: Schema.Number, Result, ResultId: ({ id }) => id, execute })
        const found = yield* sql.withTransaction(Effect.zipRight(add(sql, "a"), find([1, 2])))
        expect(found).toEqual([{ id: 1, first_name: "a" }, null])
        expect(yield* findOne({ Request: Schema.Number, Result, execute })(1)).toEqual({
          id: 1,
          first_name: "a"
        })
      })
    )

    it.scopedLive("Model repositories", () =>
      Effect.gen(function* () {
        const { provide } = yield* people(camelCase)
        class Person extends Model.Class("Person")({ id: Generated(Schema.Number), firstName: Schema.String }) {}
        const repository = yield* provide(
          makeRepository(Person, { tableName: "people", idColumn: "id", spanPrefix: "People" })
        )
        const { id } = yield* repository.insert({ firstName: "a" })
        expect(yield* repository.update({ id, firstName: "b" })).toMatchObject({ id: 1, firstName: "b" })
        yield* repository.delete(id)
        expect(yield* Effect.orElseSucceed(repository.findById(id), Option.none)).toEqual(Option.none())
      })
    )

    it.scopedLive("the migrator, with its schema dump", () =>
      Effect.gen(function* () {
        const { provide, sql } = yield* people()
        if (isPg) {
          const [{ server_version }] = yield* sql`SHOW server_version`
          const [dumpVersion] = execFileSync("pg_dump", ["--version"], { encoding: "utf8" }).match(/\d+/)
          if (Number(dumpVersion) < parseInt(server_version)) notRun("needs a pg_dump as new as the server")
        }
        const schemaDirectory = yield* Effect.acquireRelease(
          Effect.sync(() => mkdtempSync(join(tmpdir(), "schema-"))),
          (path) => Effect.sync(() => rmSync(path, { recursive: true }))
        )
        const create = Effect.flatMap(SqlClient.SqlClient, (sql) => sql`CREATE TABLE ${sql(`made_${which}`)} (id int)`)
        const options = {
          loader: Migrator.fromRecord({ "1_create": create }),
          table: `migrations_${which}`,
          schemaDirectory
        }
        const migrate = (isPg ? PgMigrator : MysqlMigrator).run(options).pipe(provide, Effect.provide(nodeServices))
        expect([yield* migrate, yield* migrate]).toEqual([[[1, "create"]], []])
        // The MySQL migrator of Effect 4 makes no dump.
        if (!isPg && version === 4) return
        expect(readFileSync(join(schemaDirectory, "_schema.sql"), "utf8")).toContain(`made_${which}`)
      })
    )

    it.scopedLive("layerConfig, with separate fields", () =>
      Effect.gen(function* () {
        const layer = db[which].layerConfig({
          host: Config.succeed("127.0.0.1"),
          port: Config.integer("PORT"),
          database: Config.succeed("app"),
          username: Config.succeed("app"),
          password: Config.redacted("PASSWORD"),
          connectionTTL: Config.duration("TTL"),
          transformResultNames: Config.succeed(Str.snakeToCamel)
        })
        const inEnv = withEnv({ PORT: String(server.port), PASSWORD, TTL: "5 minutes" })
        const program = Effect.flatMap(SqlClient.SqlClient, (sql) => sql`SELECT 1 AS the_one`)
        expect(yield* inEnv(Effect.provide(program, layer))).toEqual([{ theOne: 1 }])
      })
    )

    if (!isPg) return
    it.scopedLive("json and updateValues", () =>
      Effect.gen(function* () {
        const { sql } = yield* people(camelCase)
        expect(
          yield* sql`SELECT ${sql.json({ aKey: [1] })}::jsonb AS j, ${sql.json({ aKey: 1 })}::jsonb::text AS t`
        ).toEqual([{ j: { aKey: [1] }, t: '{"a_key": 1}' }])
        yield* add(sql, "a")
        yield* sql`UPDATE people SET first_name = data.first_name FROM ${sql.updateValues([{ firstName: "b" }], "data")}`
        expect(yield* names(sql)).toEqual(["b"])
      })
    )

    it.scopedLive("listen", () =>
      Effect.gen(function* () {
        const { sql } = yield* people()
        const heard = yield* Effect.fork(Stream.runHead(payloadsOf(sql, 'a "channel"')))
        yield* eventually(
          Effect.zipRight(
            sql`SELECT pg_notify(${'a "channel"'}, 'hello')`,
            Effect.sync(() => exitOf(heard))
          ),
          (exit) => expect(exit).not.toBeNull()
        )
        expect(yield* Fiber.join(heard)).toEqual(Option.some("hello"))
      })
    )
  })
})
