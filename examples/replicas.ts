// DATABASE_URL=postgres://primary... REPLICA_URL=postgres://replica... npx tsx examples/replicas.ts
import { SqlClient } from "@effect/sql"
import { Config, Console, Effect } from "effect"
import { PgSql } from "effect-connection-pool/sql-pg"

const SqlLive = PgSql.layerConfig({ url: Config.redacted("DATABASE_URL"), replicas: [Config.redacted("REPLICA_URL")] })

const program = Effect.gen(function* () {
  const sql = yield* SqlClient.SqlClient
  const notes = sql(`example_notes_${Date.now()}`)
  yield* Effect.acquireRelease(sql`CREATE TABLE ${notes} AS SELECT 'just written' AS note`, () =>
    Effect.orDie(sql`DROP TABLE ${notes}`)
  )

  const read = PgSql.readOnly(sql`SELECT note, pg_is_in_recovery() AS on_replica FROM ${notes}`)
  // This one sees the write wherever it lands; the next finds that the replica has caught up.
  yield* Console.log(yield* read)
  yield* Console.log(yield* Effect.delay(read, "500 millis"))
})

await program.pipe(Effect.scoped, Effect.provide(SqlLive), Effect.runPromise)
