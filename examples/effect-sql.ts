// DATABASE_URL=postgres://... npx tsx examples/effect-sql.ts
import { SqlClient } from "@effect/sql"
import { Config, Console, Effect } from "effect"
import { PgSql } from "effect-connection-pool/sql-pg"

// Was: PgClient.layerConfig
const SqlLive = PgSql.layerConfig({
  url: Config.redacted("DATABASE_URL"),
  maxConnections: 1,
  waitTimeout: "200 millis"
})

const program = Effect.gen(function* () {
  const sql = yield* SqlClient.SqlClient
  const greet = (name: string) =>
    sql.withTransaction(sql<{ greeting: string }>`SELECT 'hello, ' || ${name} AS greeting`).pipe(
      Effect.map(([row]) => row?.greeting),
      PgSql.unwrapPoolError,
      Effect.catchTag("WaitTimeoutError", (error) => Effect.succeed(`busy: ${error.diagnosis.verdict}`))
    )
  yield* Console.log(yield* greet("world"))
  yield* sql.reserve
  yield* Console.log(yield* greet("again"))
})

await program.pipe(Effect.scoped, Effect.provide(SqlLive), Effect.runPromise)
