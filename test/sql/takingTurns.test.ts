import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Schema } from "#support/effect"
import { lookupOf } from "#support/sql"
import { useServer } from "../support/live.js"
import { connect, pgSql } from "../support/sqlClients.js"

describe("nested transactions take turns", () => {
  const server = useServer(pgSql.start, "CREATE TABLE items (id int PRIMARY KEY); GRANT ALL ON items TO app")
  const stored = Effect.map(server.sql("SELECT id FROM items ORDER BY id"), (rows) => rows.map(({ id }) => id))
  const open = Effect.andThen(
    server.sql("DELETE FROM items"),
    Effect.suspend(() => connect(pgSql.ours, server.url, { maxSize: 1 }))
  )

  it.scopedLive("also when one is the client's and the other the pool's", () =>
    Effect.gen(function* () {
      const { sql, context } = yield* open
      const failing = sql.withTransaction(
        Effect.all([sql`INSERT INTO items VALUES (1)`, Effect.sleep(50), Effect.fail("mine")])
      )
      const other = Context.get(context, pgSql.tag).transaction(({ query }) => query("INSERT INTO items VALUES (2)"))
      yield* sql.withTransaction(Effect.all([Effect.flip(failing), Effect.delay(other, 10)], { concurrency: 2 }))
      expect(yield* stored).toEqual([2])
    })
  )

  it.scopedLive("but a resolver's does not wait for the one that has made the request", () =>
    Effect.gen(function* () {
      const { sql } = yield* open
      const add = yield* lookupOf({
        Id: Schema.Number,
        Result: Schema.Struct({ id: Schema.Number }),
        ResultId: ({ id }) => id,
        execute: ([id]) => sql.withTransaction(sql`INSERT INTO items VALUES (${id}) RETURNING id`)
      })
      const batched = Effect.all([sql.withTransaction(add(1)), Effect.void], { concurrency: 2, batching: true })
      yield* Effect.timeout(sql.withTransaction(batched), "5 seconds")
      expect(yield* stored).toEqual([1])
    })
  )
})
