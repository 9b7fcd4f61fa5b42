import { describe, expect } from "@effect/vitest"
import { Context, Effect, Fiber, Stream } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { embeddedPostgres } from "../../examples/showcase/database.js"
import { postgres } from "../support/databases.js"
import { eventually, test, useServer } from "../support/live.js"
import { startPgBouncer, startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const thrice = (effect) => Effect.repeatN(effect, 2)

describe("prepared statements", () => {
  const server = useServer(startPostgres)
  const client = (options) =>
    Effect.gen(function* () {
      const { sql } = yield* connect(PgSql, server.url, { maxSize: 1, ...options })
      yield* sql`DROP TABLE IF EXISTS things; CREATE TABLE things (id int, day date); INSERT INTO things VALUES (1)`
      const prepared = Effect.map(sql`SELECT statement FROM pg_prepared_statements`.unprepared, (rows) =>
        rows.map((row) => row.statement)
      )
      return { sql, prepared, find: (id) => sql`SELECT * FROM things WHERE id = ${id}` }
    })

  test("a statement is prepared when it comes again, in a bounded cache that can be turned off", function* () {
    const { sql, prepared, find } = yield* client({ maxPreparedStatements: 3 })
    yield* find(1)
    expect(yield* prepared).toEqual([])
    yield* thrice(find(1))
    expect(yield* prepared).toEqual(["SELECT * FROM things WHERE id = $1"])
    for (let n = 0; n < 10; n++) expect(yield* thrice(sql.unsafe(`SELECT ${n} AS n`))).toEqual([{ n }])
    expect(yield* prepared).toHaveLength(3)
    const off = yield* client({ maxPreparedStatements: 0 })
    expect(yield* Effect.zipRight(thrice(off.find(1)), off.prepared)).toEqual([])
  })

  test("no error after a schema change, inside a transaction or out", function* () {
    const { sql, find } = yield* client()
    const changes = [
      ["ALTER TABLE things DROP day", 1, { id: 1 }],
      [
        "ALTER TABLE things ALTER id TYPE bigint; UPDATE things SET id = 9000000000",
        9_000_000_000,
        { id: "9000000000" }
      ],
      ["ALTER TABLE things ALTER id TYPE text USING 'one'", "one", { id: "one" }]
    ]
    let id = 1
    for (const [index, [change, nextId, row]] of changes.entries()) {
      yield* Effect.zipRight(thrice(find(id)), server.sql(change))
      id = nextId
      const later = sql.withTransaction(Effect.zipRight(sql`SELECT 1`, find(id)))
      const first = sql.withTransaction(Effect.zipLeft(find(id), sql`SAVEPOINT still_in_a_transaction`))
      expect([yield* later, yield* index % 2 ? first : find(id)]).toEqual([[row], [row]])
    }
    const midway = Effect.all([thrice(find(id)), sql`ALTER TABLE things ADD more int`, find(id)])
    expect((yield* sql.withTransaction(midway))[2]).toEqual([{ id, more: null }])
  })

  test("a widened column loses nothing to the parameter type that was inferred before", function* () {
    const { sql } = yield* client()
    const save = sql`UPDATE things SET day = ${"2026-01-02 03:04:05"} RETURNING day::text`
    yield* Effect.zipRight(thrice(save), server.sql("ALTER TABLE things ALTER day TYPE timestamp"))
    expect(yield* save).toEqual([{ day: "2026-01-02 03:04:05" }])
  })

  test("no error after a reset, a DEALLOCATE or a change of search_path", function* () {
    const { sql, find } = yield* client()
    yield* server.sql(
      "CREATE SCHEMA tenant AUTHORIZATION app; SET ROLE app; CREATE TABLE tenant.things AS SELECT 1 AS id, 'theirs' AS owner"
    )
    const text = "SELECT * FROM things WHERE id = $1"
    yield* Effect.scoped(
      Effect.gen(function* () {
        const connection = yield* sql.reserve
        const run = (text, values = []) => connection.execute(text, values, undefined)
        yield* Effect.all([
          thrice(run(text, [1])),
          run("DEALLOCATE ALL"),
          thrice(run(text, [1])),
          run("SET search_path = tenant")
        ])
        expect(yield* run(text, [1])).toEqual([{ id: 1, owner: "theirs" }])
      })
    )
    expect(yield* thrice(find(1))).toEqual([{ id: 1, day: null }])
  })

  test("a statement that failed while it ran is not run again", function* () {
    const { sql } = yield* client()
    yield* sql`CREATE SEQUENCE runs; CREATE VIEW counted AS SELECT nextval('runs') AS run`
    const divide = (by) => sql`SELECT 1 / (run * ${by}) FROM counted`
    yield* thrice(divide(1))
    expect((yield* Effect.flip(divide(0))).cause.code).toBe("22012")
    expect(yield* sql`SELECT last_value FROM runs`).toEqual([{ last_value: "4" }])
  })

  test("behind PgBouncer, several instances query, transact, stream and cancel", function* () {
    const bouncer = yield* Effect.acquireRelease(
      Effect.promise(() => startPgBouncer(server, 3)),
      ({ remove }) => Effect.promise(remove)
    )
    yield* server.sql("SET ROLE app; CREATE TABLE tally AS SELECT 0 AS n")
    const instances = yield* Effect.forEach(Array(4), () =>
      connect(PgSql, bouncer.url, { maxSize: 5, silenceCheckInterval: 100 })
    )
    const work = ({ sql }, n) =>
      Effect.gen(function* () {
        expect(yield* sql`SELECT ${n}::int AS n`).toEqual([{ n }])
        yield* sql.withTransaction(
          Effect.flatMap(sql`SELECT n FROM tally FOR UPDATE`, ([row]) => sql`UPDATE tally SET n = ${row.n + 1}`)
        )
        expect(yield* Stream.runCount(sql`SELECT generate_series(1, 200)`.stream)).toBe(200)
      })
    yield* Effect.forEach(Array(200), (_, n) => work(instances[n % 4], n), { concurrency: 20 })
    expect(yield* server.sql("SELECT n FROM tally")).toEqual([{ n: 200 }])

    const [{ sql, context }] = instances
    const active = Effect.map(server.sql(postgres.sessions), (rows) =>
      rows.flatMap(({ running }) => running ?? []).sort()
    )
    const [victim, bystander] = yield* Effect.forEach([30, 2], (seconds) =>
      Effect.fork(sql.unsafe(postgres.sleep(seconds)))
    )
    yield* eventually(active, (running) => expect(running).toHaveLength(2))
    yield* Fiber.interrupt(victim)
    yield* eventually(active, (running) => expect(running).not.toContain(postgres.sleep(30)))
    expect(yield* Fiber.join(bystander)).toEqual([{ value: 0 }])
    expect((yield* Context.get(context, PgPool.PgPool).stats).closed).toBe(0)
  })

  test("on PGlite, whose connections share one session", function* () {
    const { sql } = yield* connect(PgSql, yield* embeddedPostgres, { maxSize: 4 })
    const work = (n) =>
      Effect.zipRight(n % 25 === 0 ? sql`SET work_mem = '8MB'` : Effect.void, sql`SELECT ${n}::int AS n`)
    const rows = yield* Effect.forEach(Array(200), (_, n) => work(n), { concurrency: 8 })
    expect(rows).toEqual(Array.from({ length: 200 }, (_, n) => [{ n }]))
  })
})
