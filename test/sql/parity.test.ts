// Every test here runs against the stock client and ours, with one set of expectations.
import { mkdtempSync, readFileSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { NodeContext } from "@effect/platform-node"
import { Migrator, Model, SqlClient, SqlResolver, SqlSchema, Statement } from "@effect/sql"
import { MysqlMigrator } from "@effect/sql-mysql2"
import { PgMigrator } from "@effect/sql-pg"
import { describe, expect } from "@effect/vitest"
import { Chunk, Config, ConfigProvider, Effect, Fiber, Option, Schema, Stream, String as Str, Tracer } from "effect"
import { eventually, test, useServer } from "../support/live.js"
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

    test("statements and their helpers", function* () {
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
      expect(yield* sql`SELECT 1 AS a; SELECT 2 AS b`.unprepared).toEqual([[{ a: 1 }], [{ b: 2 }]])
      expect(yield* sql`DELETE FROM people`.raw).toMatchObject(
        isPg ? { rowCount: 2, command: "DELETE" } : { affectedRows: 2 }
      )
      expect(sql.safe).toBe(sql)
    })

    test("a rejected statement has the driver's error as its cause", function* () {
      const { sql } = yield* people()
      const error = yield* Effect.flip(Effect.repeatN(add(sql, "twice"), 1))
      expect(error).toMatchObject({ _tag: "SqlError", cause: { code: db.codes.duplicate } })
      if (isPg)
        expect([error.cause.constraint, error.cause.detail]).toEqual([
          "people_first_name_key",
          expect.stringContaining("twice")
        ])
    })

    test("name transforms", function* () {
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

    test("nested transactions", function* () {
      const { sql } = yield* people()
      const failing = (name) => Effect.ignore(sql.withTransaction(Effect.zipRight(add(sql, name), Effect.fail("no"))))
      yield* failing("gone")
      yield* sql.withTransaction(
        Effect.all([add(sql, "a"), failing("undone"), sql.withTransaction(Effect.all([add(sql, "b"), failing("too")]))])
      )
      expect(yield* names(sql)).toEqual(["a", "b"])
    })

    test("reserve keeps one connection", function* () {
      const { sql } = yield* people()
      const connection = yield* sql.reserve
      yield* connection.executeUnprepared(db.setVariable("kept"), [], undefined)
      expect(yield* connection.executeValues(db.getVariable, [])).toEqual([["kept"]])
      expect(yield* sql.unsafe(db.getVariable)).toEqual([{ value: null }])
    })

    test("streams", function* () {
      const { sql } = yield* people(camelCase)
      for (const count of [1, 256, 1_000]) {
        const rows = Chunk.toArray(yield* Stream.runCollect(sql.unsafe(db.series(count)).stream))
        expect(rows).toEqual(Array.from({ length: count }, (_, index) => ({ rowNumber: index + 1 })))
      }
      const uncommitted = Effect.zipRight(
        add(sql, "a"),
        Stream.runCollect(sql`SELECT id FROM people WHERE id > ${0}`.stream)
      )
      expect([...(yield* sql.withTransaction(uncommitted))]).toEqual([{ id: 1 }])
      expect([...(yield* Stream.runCollect(sql`DELETE FROM people RETURNING id`.stream))]).toEqual([{ id: 1 }])
      expect((yield* Effect.flip(Stream.runDrain(sql`SELECT nonsense`.stream)))._tag).toBe("SqlError")
    })

    test("a statement transformer", function* () {
      const { sql } = yield* people()
      const wrap = (statement, sql) => Effect.succeed(sql`SELECT n + 1 AS n FROM (${statement}) AS inside`)
      expect(yield* Statement.withTransformer(sql`SELECT 1 AS n`, wrap)).toEqual([{ n: 2 }])
    })

    test("spans", function* () {
      const options = { host: "127.0.0.1", port: server.port, spanAttributes: { team: "a" } }
      const { sql } = yield* people({ ...options, database: "app" })
      const [native, spans] = [yield* Effect.tracer, []]
      const tracer = Tracer.make({
        context: (f) => f(),
        span: (...args) => spans[spans.push(native.span(...args)) - 1]
      })
      yield* Effect.withTracer(sql.withTransaction(add(sql, "private")), tracer)
      const [transaction, statement] = spans
      expect(spans.map(({ name }) => name)).toEqual(["sql.transaction", "sql.execute"])
      expect([statement.parent.value, transaction.events[0][0]]).toEqual([transaction, "db.transaction.commit"])
      expect(Object.fromEntries(statement.attributes)).toEqual({
        team: "a",
        "db.system.name": isPg ? "postgresql" : "mysql",
        "db.namespace": "app",
        "server.address": "127.0.0.1",
        "server.port": server.port,
        "db.operation.name": "execute",
        "db.query.text": `INSERT INTO people (first_name) VALUES (${db.parameter(1)})`
      })
    })

    test("SqlSchema, and SqlResolver inside a transaction", function* () {
      const { sql } = yield* people()
      const Result = Schema.Struct({ id: Schema.Number, first_name: Schema.String })
      const execute = (ids) => sql`SELECT * FROM people WHERE ${sql.in("id", [ids].flat())}`
      const byId = yield* SqlResolver.findById("ById", {
        Id: Schema.Number,
        Result,
        ResultId: ({ id }) => id,
        execute,
        withContext: true
      })
      const found = yield* sql.withTransaction(
        Effect.zipRight(add(sql, "a"), Effect.forEach([1, 2], byId.execute, { batching: true }))
      )
      expect(found.map(Option.getOrNull)).toEqual([{ id: 1, first_name: "a" }, null])
      expect(yield* SqlSchema.single({ Request: Schema.Number, Result, execute })(1)).toEqual({
        id: 1,
        first_name: "a"
      })
    })

    test("Model repositories", function* () {
      const { provide } = yield* people(camelCase)
      class Person extends Model.Class("Person")({ id: Model.Generated(Schema.Number), firstName: Schema.String }) {}
      const repository = yield* provide(
        Model.makeRepository(Person, { tableName: "people", idColumn: "id", spanPrefix: "People" })
      )
      const { id } = yield* repository.insert({ firstName: "a" })
      expect(yield* repository.update({ id, firstName: "b" })).toMatchObject({ id: 1, firstName: "b" })
      yield* repository.delete(id)
      expect(yield* repository.findById(id)).toEqual(Option.none())
    })

    test("the migrator, with its schema dump", function* () {
      const { provide } = yield* people()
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
      const migrate = (isPg ? PgMigrator : MysqlMigrator).run(options).pipe(provide, Effect.provide(NodeContext.layer))
      expect([yield* migrate, yield* migrate]).toEqual([[[1, "create"]], []])
      expect(readFileSync(join(schemaDirectory, "_schema.sql"), "utf8")).toContain(`made_${which}`)
    })

    test("layerConfig, with separate fields", function* () {
      const layer = db[which].layerConfig({
        host: Config.succeed("127.0.0.1"),
        port: Config.integer("PORT"),
        database: Config.succeed("app"),
        username: Config.succeed("app"),
        password: Config.redacted("PASSWORD"),
        connectionTTL: Config.duration("TTL"),
        transformResultNames: Config.succeed(Str.snakeToCamel)
      })
      const provider = ConfigProvider.fromJson({ PORT: server.port, PASSWORD, TTL: "5 minutes" })
      const program = Effect.flatMap(SqlClient.SqlClient, (sql) => sql`SELECT 1 AS the_one`)
      expect(yield* Effect.withConfigProvider(Effect.provide(program, layer), provider)).toEqual([{ theOne: 1 }])
    })

    if (!isPg) return
    test("json and updateValues", function* () {
      const { sql } = yield* people(camelCase)
      expect(
        yield* sql`SELECT ${sql.json({ aKey: [1] })}::jsonb AS j, ${sql.json({ aKey: 1 })}::jsonb::text AS t`
      ).toEqual([{ j: { aKey: [1] }, t: '{"a_key": 1}' }])
      yield* add(sql, "a")
      yield* sql`UPDATE people SET first_name = data.first_name FROM ${sql.updateValues([{ firstName: "b" }], "data")}`
      expect(yield* names(sql)).toEqual(["b"])
    })

    test("listen", function* () {
      const { sql } = yield* people()
      const heard = yield* Effect.fork(Stream.runHead(sql.listen('a "channel"')))
      yield* eventually(Effect.zipRight(sql`SELECT pg_notify(${'a "channel"'}, 'hello')`, Fiber.poll(heard)), (exit) =>
        expect(exit._tag).toBe("Some")
      )
      expect(yield* Fiber.join(heard)).toEqual(Option.some("hello"))
    })
  })
})
