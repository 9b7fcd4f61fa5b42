// Callers that wait together, and so are batched, must each get what they would from a connection of their own.
import fc from "fast-check"
import { Context, Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import { describe, expect, it } from "@effect/vitest"
import { bouncerTo, useServer } from "../support/live.js"
import { guestRole, hidingSchema, warmUp, together } from "../support/batching.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const settings = { seed: Number(process.env.SEED ?? 9), numRuns: Number(process.env.PROGRAMS ?? 12) }
const server = useServer(startPostgres, guestRole, `SET ROLE app; ${hidingSchema}`)

const deed = fc.constantFrom("set", "local", "role", "lock", "listen", "hold", "fail", "deallocate", "nothing")
/** Each text, a harmless list of values for it, and random ones. */
const anyOrder = [
  ["SELECT @@@ $1::text AS did", ["nothing"], fc.tuple(deed)],
  ["SELECT act($1) AS did", ["nothing"], fc.tuple(fc.constantFrom("fail", "a", "b", "c"))],
  ["SELECT * FROM surroundings", [], fc.constant([])],
  ["SELECT 12 / $1::int AS n, $2::text AS t", [1, ""], fc.tuple(fc.nat(9), fc.constantFrom("é'", "", null, "00501"))],
  [
    "SELECT n, repeat('x', 500) AS pad FROM generate_series(1, $1::int) n",
    [1],
    fc.tuple(fc.constantFrom("0", "3", "200", "x"))
  ],
  ["SELECT '2020-01-01 00:00+00'::timestamptz::text AS time", [], fc.constant([])],
  ["SELECT (@@@ $1::text) <> '' AS wrote", ["nothing"], fc.tuple(fc.constantFrom("write", "draw", "nothing"))],
  ["INSERT INTO log VALUES ($1)", [0], fc.tuple(fc.nat(3))]
]
/** Adds a count, which is predictable only on one connection, where the order of writes is fixed. */
const inOrder = [...anyOrder, ["SELECT count(*)::int AS n FROM log", [], fc.constant([])]]

const codeOf = (error) => ({ error: error.code ?? error.cause?.code ?? error.reason?.cause?.code })
const afresh = server.sql("TRUNCATE log", "ALTER SEQUENCE tickets RESTART")
const stored = server.sql("SELECT array(SELECT n FROM log ORDER BY n), last_value, is_called FROM tickets")

const plainly = (calls) =>
  Effect.promise(async () => {
    const [client, results] = [new pg.Client(server.url), []]
    await client.connect()
    for (const { text, values } of calls) {
      results.push(await client.query(text, values).then(({ rows }) => rows, codeOf))
      await client.query("DISCARD ALL")
    }
    await client.end()
    return results
  })

describe.each(["PostgreSQL", "PgBouncer"])("concurrent callers on %s", (target) => {
  for (const maxSize of [1, 3]) {
    const statements = maxSize === 1 ? inOrder : anyOrder
    it.scoped(`agree with the plain driver, in a pool of ${maxSize}`, () =>
      Effect.gen(function* () {
        const { url } = target === "PgBouncer" ? yield* bouncerTo(server, 2) : server
        const call = fc.oneof(
          ...statements.map(([text, , values]) => fc.record({ text: fc.constant(text), values, way: fc.nat(2) }))
        )
        let batched = 0
        for (const calls of fc.sample(fc.array(call, { minLength: 20, maxLength: 50 }), settings)) {
          const expected = [yield* Effect.zipRight(afresh, plainly(calls)), yield* stored]
          // A new pool, since a read that has failed is left out of batches for a while.
          const actual = Effect.gen(function* () {
            const { sql, context } = yield* connect(PgSql, url, { maxSize })
            const pool = Context.get(context, PgPool.PgPool)
            const promised = Pool.from(pool)
            const ways = [
              (text, values) => Effect.map(pool.query(text, values), ({ rows }) => rows),
              (text, values) => sql.unsafe(text, values),
              (text, values) =>
                Effect.tryPromise({
                  try: async () => (await promised.query(text, values)).rows,
                  catch: (error) => error
                })
            ]
            const witness = Effect.map(ways[0]("SELECT concat(now(), pg_backend_pid()) AS at"), ([row]) => row)
            yield* warmUp(pool, witness, ...statements.map(([text, values]) => ways[2](text, values)))
            yield* afresh
            const callers = calls.map(({ way, text, values }) =>
              Effect.catchAll(ways[way](text, values), (error) => Effect.succeed(codeOf(error)))
            )
            const [first, , ...results] = yield* together(pool, [witness, witness, ...callers])
            if (first.batched) batched++
            return [results, yield* stored]
          })
          expect(yield* Effect.scoped(actual), JSON.stringify(calls)).toEqual(expected)
        }
        expect(batched).toBe(settings.numRuns)
      })
    )
  }
})
