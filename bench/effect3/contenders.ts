import { SqlClient } from "@effect/sql"
import { MysqlClient } from "@effect/sql-mysql2"
import { PgClient } from "@effect/sql-pg"
import { Context, Effect, Layer, Pool as EffectPool, Redacted } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { MysqlSql } from "effect-connection-pool/sql-mysql2"
import { PgSql } from "effect-connection-pool/sql-pg"
import genericPool from "generic-pool"
import { createPool as createLightningPool } from "lightning-pool"
import mysql from "mysql2/promise"
import pg from "pg"
import postgres from "postgres"
import { anyId, type Contender, reading, SIZE, WAIT, type Work } from "../Work.js"

const oneTurn = Effect.async<void>((resume) => void setImmediate(resume, Effect.void))
const holder =
  ({ hold }: Work, served: () => void) =>
  () => (served(), hold ? oneTurn : Effect.void)
const READ = "SELECT id, name FROM users WHERE id = $1"
const MYSQL_READ = READ.replace("$1", "?")

const ours =
  (captureSites: boolean): Contender =>
  (work) =>
    Effect.map(
      ConnectionPool.make({ acquire: Effect.sync(() => ({})), captureSites }),
      (pool) => (served) => pool.use(holder(work, served))
    )

const promisePool =
  (make: () => { acquire(): Promise<object>; release(resource: object): unknown }): Contender =>
  (work) =>
    Effect.map(
      Effect.sync(make),
      (pool) => (served) =>
        Effect.acquireUseRelease(
          Effect.tryPromise(() => pool.acquire()),
          holder(work, served),
          (resource) => Effect.sync(() => pool.release(resource))
        )
    )

const sqlClient =
  (
    layer: (options: { url: Redacted.Redacted; maxConnections: number }) => Layer.Layer<SqlClient.SqlClient, unknown>
  ): Contender =>
  ({ url, transaction }) =>
    Effect.map(Layer.build(layer({ url: Redacted.make(url!), maxConnections: SIZE })), (context) => {
      const sql = Context.get(context, SqlClient.SqlClient)
      const read = () => sql`SELECT id, name FROM users WHERE id = ${anyId()}`
      return reading(transaction ? () => sql.withTransaction(read()) : read)
    })

const pgPool =
  (Class: new (config: { connectionString: string }) => pg.Pool): Contender =>
  ({ url }) =>
    Effect.sync(() => {
      const options = { connectionString: url!, max: SIZE, connectionTimeoutMillis: WAIT, idleTimeoutMillis: 600_000 }
      const pool = new Class(options)
      return reading(() => Effect.tryPromise(() => pool.query(READ, [anyId()])))
    })

const limits = { max: SIZE, min: SIZE, acquireTimeoutMillis: WAIT }

export const contenders: Record<string, Contender> = {
  ours: ours(true),
  "ours, no sites": ours(false),
  "generic-pool": promisePool(() =>
    genericPool.createPool({ create: async () => ({}), destroy: async () => {} }, limits)
  ),
  "lightning-pool": promisePool(() =>
    createLightningPool(
      { create: () => ({}), destroy: () => {} },
      { ...limits, maxQueue: 1_000_000, validation: false }
    )
  ),
  "Effect Pool": (work) =>
    Effect.map(
      EffectPool.make({ acquire: Effect.sync(() => ({})), size: SIZE }),
      (pool) => (served) => Effect.scoped(Effect.flatMap(pool.get, holder(work, served)))
    ),
  "no pool": (work) =>
    Effect.succeed((served) => Effect.acquireUseRelease(Effect.void, holder(work, served), () => Effect.void)),

  PgPool: ({ url }) =>
    Effect.map(PgPool.make({ url }), (pool) =>
      reading(() => pool.use((connection) => connection.query(READ, [anyId()])))
    ),
  "pg.Pool": pgPool(pg.Pool),
  Pool: pgPool(Pool),
  PgSql: sqlClient(PgSql.layer),
  "@effect/sql-pg": sqlClient((options) =>
    PgClient.layer({ ...options, connectTimeout: WAIT, idleTimeout: "10 minutes" })
  ),
  "postgres.js": ({ url }) =>
    Effect.sync(() => {
      const sql = postgres(url!, { max: SIZE })
      return reading(() => Effect.tryPromise(() => sql`SELECT id, name FROM users WHERE id = ${anyId()}`))
    }),
  MysqlPool: ({ url }) =>
    Effect.map(MysqlPool.make({ url }), (pool) =>
      reading(() => pool.use((connection) => connection.query(MYSQL_READ, [anyId()])))
    ),
  "mysql2's pool": ({ url }) =>
    Effect.sync(() => {
      const pool = mysql.createPool({ uri: url!, connectionLimit: SIZE })
      return reading(() => Effect.tryPromise(() => pool.query(MYSQL_READ, [anyId()])))
    }),
  MysqlSql: sqlClient(MysqlSql.layer),
  "@effect/sql-mysql2": sqlClient(MysqlClient.layer)
}
