// DATABASE_URL=postgres://... npx tsx examples/orders/main.ts
import { SqlClient } from "@effect/sql"
import { Config, Console, Effect, Stream } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { PgSql } from "effect-connection-pool/sql-pg"
import { withSchema } from "./schema.js"
import { checkout, exportOrders, forTenant, shipNext } from "./service.js"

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
