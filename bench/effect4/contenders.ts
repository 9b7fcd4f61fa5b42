import { MysqlClient } from "@effect/sql-mysql2"
import { PgClient } from "@effect/sql-pg"
import { Context, Effect, Layer, Pool as EffectPool, Redacted, Stream } from "effect"
import { ConnectionPool } from "effect-connection-pool/v4"
import { MysqlSql } from "effect-connection-pool/v4/sql-mysql2"
import { PgSql } from "effect-connection-pool/v4/sql-pg"
import { SqlClient } from "effect/sql"
import { anyId, type Contender, reading, SIZE, type Work } from "../Work.js"

const oneTurn = Effect.callback<void>((resume) => void setImmediate(resume, Effect.void))
const holder =
  ({ hold }: Work, served: () => void) =>
  () => (served(), hold ? oneTurn : Effect.void)

const ours =
  (captureSites: boolean): Contender =>
  (work) =>
    Effect.map(
      ConnectionPool.make({ acquire: Effect.sync(() => ({})), captureSites }),
      (pool) => (served) => pool.use(holder(work, served))
    )

const sqlClient =
  (
    layer: (options: { url: Redacted.Redacted; maxConnections: number }) => Layer.Layer<SqlClient.SqlClient, unknown>
  ): Contender =>
  ({ url, transaction, stream }) =>
    Effect.map(Layer.build(layer({ url: Redacted.make(url!), maxConnections: SIZE })), (context) => {
      const sql = Context.get(context, SqlClient.SqlClient)
      const read = (id = anyId()) => sql`SELECT id, name FROM users WHERE id = ${id}`
      const readAndWrite = (id = anyId()) =>
        sql.withTransaction(Effect.andThen(read(id), sql`UPDATE users SET name = name WHERE id = ${id}`))
      const readAll = () => Stream.runDrain(sql`SELECT id, name FROM users`.stream)
      return reading(stream ? readAll : transaction ? readAndWrite : read)
    })

export const contenders: Record<string, Contender> = {
  ours: ours(true),
  "ours, no sites": ours(false),
  "Effect Pool": (work) =>
    Effect.map(
      EffectPool.make({ acquire: Effect.sync(() => ({})), size: SIZE }),
      (pool) => (served) => EffectPool.use(pool, holder(work, served))
    ),
  PgSql: sqlClient(PgSql.layer),
  "@effect/sql-pg": sqlClient(PgClient.layer),
  "@effect/sql-pg, multiplex": sqlClient((options) => PgClient.layer({ ...options, multiplex: true })),
  MysqlSql: sqlClient(MysqlSql.layer),
  "@effect/sql-mysql2": sqlClient(MysqlClient.layer)
}
