// DATABASE_URL=postgres://... npx tsx examples/orders/main.ts
// Two shops in one database. No statement below names a tenant: row-level security sees to that.
import { SqlClient } from "@effect/sql"
import { Config, Console, Data, Effect, Stream } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { PgSql } from "effect-connection-pool/sql-pg"
import { withSchema } from "./schema.js"

class SoldOut extends Data.TaggedError("SoldOut") {}

const inSchema = { search_path: "orders_example" }
const forTenant = (tenant: string) => PgSql.withSettings({ ...inSchema, "app.tenant": tenant, statement_timeout: "5s" })

/** It reads and then writes, which is safe only because it is serializable. */
const checkout = (item: string) =>
  Effect.gen(function* () {
    const sql = yield* SqlClient.SqlClient
    const [stock] = yield* sql<{ count: number }>`SELECT count FROM stock WHERE item = ${item}`
    if (!stock?.count) return yield* new SoldOut()
    yield* sql`UPDATE stock SET count = ${stock.count - 1} WHERE item = ${item}`
    yield* sql`WITH made AS (INSERT INTO orders (item) VALUES (${item}) RETURNING id) INSERT INTO jobs (order_id) SELECT id FROM made`
  }).pipe(PgSql.transaction({ isolation: "serializable", retries: 20 }))

/** Takes any tenant's job, and acts as that tenant for part of the transaction. Gives false when there is none. */
const shipNext = Effect.gen(function* () {
  const sql = yield* SqlClient.SqlClient
  const [job] = yield* sql<{ tenant: string; order_id: number }>`DELETE FROM jobs
    WHERE order_id = (SELECT order_id FROM jobs LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING *`
  if (job) yield* forTenant(job.tenant)(sql`UPDATE orders SET shipped = true WHERE id = ${job.order_id}`)
  return job !== undefined
}).pipe(PgSql.transaction(), PgSql.withSettings(inSchema))

const exportOrders = Stream.unwrap(
  Effect.map(SqlClient.SqlClient, (sql) =>
    Stream.map(
      sql<{ item: string; shipped: boolean }>`SELECT * FROM orders`.stream,
      (row) => `${row.item},${row.shipped}`
    )
  )
)

const program = Effect.gen(function* () {
  const url = yield* Config.redacted("DATABASE_URL")
  // However much work the jobs have, they take two of the five connections at most.
  const budget = yield* ConnectionPool.makeBudget({ maxSize: 5 })
  const worker = Effect.provide(
    Effect.replicateEffect(Effect.repeat(shipNext, { while: (found) => found }), 2, { concurrency: 2 }),
    PgSql.layer({ url, budget, name: "jobs", maxSize: 2 })
  )

  yield* Effect.gen(function* () {
    const sql = yield* SqlClient.SqlClient
    yield* withSchema
    const sell = (tenant: string, count: number) =>
      Effect.gen(function* () {
        yield* sql`INSERT INTO stock (item, count) VALUES ('lamp', ${count})`
        const attempt = checkout("lamp").pipe(
          Effect.as(1),
          Effect.catchTag("SoldOut", () => Effect.succeed(0))
        )
        const sold = yield* Effect.replicateEffect(attempt, 6, { concurrency: "unbounded" })
        yield* Console.log(`${tenant} sold ${sold.filter(Boolean).length} of its ${count} lamps to 6 buyers`)
      }).pipe(forTenant(tenant))
    yield* Effect.all([sell("north", 2), sell("south", 3)], { concurrency: 2 })
    yield* worker
    yield* Console.log(
      "north's export:",
      yield* Stream.mkString(Stream.intersperse(forTenant("north")(exportOrders), " "))
    )
  }).pipe(Effect.scoped, Effect.provide(PgSql.layer({ url, budget, name: "requests" })))
})

await Effect.runPromise(program)
