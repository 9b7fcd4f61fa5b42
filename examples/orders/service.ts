// Two shops in one database. No statement below names a tenant: row-level security sees to that.
import { SqlClient } from "@effect/sql"
import { Data, Effect, Stream } from "effect"
import { PgSql } from "effect-connection-pool/sql-pg"

export class SoldOut extends Data.TaggedError("SoldOut") {}

const inSchema = { search_path: "orders_example" }
export const forTenant = (tenant: string) =>
  PgSql.withSettings({ ...inSchema, "app.tenant": tenant, statement_timeout: "5s" })

/** It reads and then writes, which is safe only because it is serializable. */
export const checkout = (item: string) =>
  Effect.gen(function* () {
    const sql = yield* SqlClient.SqlClient
    const [stock] = yield* sql<{ count: number }>`SELECT count FROM stock WHERE item = ${item}`
    if (!stock?.count) return yield* new SoldOut()
    yield* sql`UPDATE stock SET count = ${stock.count - 1} WHERE item = ${item}`
    yield* sql`WITH made AS (INSERT INTO orders (item) VALUES (${item}) RETURNING id) INSERT INTO jobs (order_id) SELECT id FROM made`
  }).pipe(PgSql.transaction({ isolation: "serializable", retries: 20 }))

/** Takes any tenant's job, and acts as that tenant for part of the transaction. Gives false when there is none. */
export const shipNext = Effect.gen(function* () {
  const sql = yield* SqlClient.SqlClient
  const [job] = yield* sql<{ tenant: string; order_id: number }>`DELETE FROM jobs
    WHERE order_id = (SELECT order_id FROM jobs LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING *`
  if (job) yield* forTenant(job.tenant)(sql`UPDATE orders SET shipped = true WHERE id = ${job.order_id}`)
  return job !== undefined
}).pipe(PgSql.transaction(), PgSql.withSettings(inSchema))

export const exportOrders = Stream.unwrap(
  Effect.map(SqlClient.SqlClient, (sql) =>
    Stream.map(
      sql<{ item: string; shipped: boolean }>`SELECT * FROM orders`.stream,
      (row) => `${row.item},${row.shipped}`
    )
  )
)
