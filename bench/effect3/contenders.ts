import { SqlClient } from "@effect/sql"
import { MysqlClient } from "@effect/sql-mysql2"
import { PgClient } from "@effect/sql-pg"
import { Context, Effect, Layer, Pool as EffectPool, Redacted, Stream } from "effect"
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
import type { Operation } from "../measure.js"
import { anyId, type Contender, MYSQL_READ, READ, reading, SIZE, WAIT, type Work } from "../Work.js"

const oneTurn = Effect.async<void>((resume) => void setImmediate(resume, Effect.void))
const holder =
  ({ hold }: Work, served: () => void) =>
  () => (served(), hold ? oneTurn : Effect.void)
const READS = Array.from({ length: 20 }, (_, index) => `${READ} AND id <> ${-1 - index}`)
const anyRead = (texts = 1): string => (texts === 1 ? READ : READS[Math.floor(Math.random() * texts)]!)
const WRITE = "UPDATE users SET name = name WHERE id = $1"
const SLOW = "SELECT pg_sleep(0.1)"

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
  ({ url, transaction, stream }) =>
    Effect.map(Layer.build(layer({ url: Redacted.make(url!), maxConnections: SIZE })), (context) => {
      const sql = Context.get(context, SqlClient.SqlClient)
      const read = (id = anyId()) => sql`SELECT id, name FROM users WHERE id = ${id}`
      const readAndWrite = (id = anyId()) =>
        sql.withTransaction(Effect.andThen(read(id), sql`UPDATE users SET name = name WHERE id = ${id}`))
      const readAll = () => Stream.runDrain(sql`SELECT id, name FROM users`.stream)
      return reading(stream ? readAll : transaction ? readAndWrite : read)
    })

type Query = (text: string, values?: Array<any>) => Effect.Effect<unknown, unknown>

/** Of a thousand calls, 800 read, 150 write, 49 do both in a transaction, and one takes 100 ms. */
const working = (
  { mix, texts }: Work,
  query: Query,
  transact: (f: (query: Query) => Effect.Effect<unknown, unknown>) => Effect.Effect<unknown, unknown>
): Operation =>
  reading(() => {
    const [draw, id] = [mix ? Math.random() * 1_000 : 0, anyId()]
    if (draw < 800) return query(anyRead(texts), [id])
    if (draw < 950) return query(WRITE, [id])
    return draw < 999 ? transact((query) => Effect.andThen(query(READ, [id]), query(WRITE, [id]))) : query(SLOW)
  })

const between = (query: Query, f: (query: Query) => Effect.Effect<unknown, unknown>): Effect.Effect<unknown, unknown> =>
  Effect.all([query("BEGIN"), f(query), query("COMMIT")], { discard: true })

const pgPool =
  (Class: new (config: { connectionString: string }) => pg.Pool): Contender =>
  (work) =>
    Effect.sync(() => {
      const options = { max: SIZE, connectionTimeoutMillis: WAIT, idleTimeoutMillis: 600_000 }
      const pool = new Class({ connectionString: work.url!, ...options })
      const on =
        (target: pg.Pool | pg.PoolClient): Query =>
        (text, values) =>
          Effect.tryPromise(() => target.query(text, values))
      return working(work, on(pool), (f) =>
        Effect.acquireUseRelease(
          Effect.tryPromise(() => pool.connect()),
          (client) => between(on(client), f),
          (client) => Effect.sync(() => client.release())
        )
      )
    })

const ourPgPool =
  (shareReads: boolean): Contender =>
  (work) =>
    Effect.map(PgPool.make({ url: work.url, shareReads }), (pool) =>
      working(work, pool.query, (f) => pool.use(({ query }) => between(query, f)))
    )

/** Each row is hidden from all tenants but its own. */
const forTenants = (read: (id: number, tenant: string) => Effect.Effect<ReadonlyArray<unknown>, unknown>): Operation =>
  reading(() => {
    const id = anyId()
    return Effect.filterOrDieMessage(read(id, String(id % 100)), (rows) => rows.length === 1, "the row is hidden")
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

  "PgPool.query": ourPgPool(true),
  "PgPool.query, unshared": ourPgPool(false),
  "PgPool.use": ({ url }) =>
    Effect.map(PgPool.make({ url }), (pool) =>
      reading(() => pool.use((connection) => connection.query(READ, [anyId()])))
    ),
  "pg.Pool": pgPool(pg.Pool),
  Pool: pgPool(Pool),
  PgSql: sqlClient(PgSql.layer),
  "@effect/sql-pg": sqlClient((options) =>
    PgClient.layer({ ...options, connectTimeout: WAIT, idleTimeout: "10 minutes" })
  ),
  "PgSql.withSettings": ({ url }) =>
    Effect.map(Layer.build(PgSql.layer({ url, maxSize: SIZE })), (context) => {
      const sql = Context.get(context, SqlClient.SqlClient)
      return forTenants((id, tenant) =>
        PgSql.withSettings(sql`SELECT * FROM tenants WHERE id = ${id}`, { "app.tenant": tenant })
      )
    }),
  "@effect/sql-pg, set_config": ({ url }) =>
    Effect.map(Layer.build(PgClient.layer({ url: Redacted.make(url!), maxConnections: SIZE })), (context) => {
      const sql = Context.get(context, SqlClient.SqlClient)
      return forTenants((id, tenant) =>
        sql.withTransaction(
          Effect.andThen(
            sql`SELECT set_config('app.tenant', ${tenant}, true)`,
            sql`SELECT * FROM tenants WHERE id = ${id}`
          )
        )
      )
    }),
  "postgres.js": (work) =>
    Effect.sync(() => {
      const sql = postgres(work.url!, { max: SIZE })
      // Prepared and pipelined, as its templates are.
      const on =
        (target: Pick<typeof sql, "unsafe">): Query =>
        (text, values) =>
          Effect.tryPromise(() => target.unsafe(text, values, { prepare: true }))
      return working(work, on(sql), (f) => Effect.tryPromise(() => sql.begin((own) => Effect.runPromise(f(on(own))))))
    }),
  "MysqlPool.query": ({ url }) =>
    Effect.map(MysqlPool.make({ url }), (pool) => reading(() => pool.query(MYSQL_READ, [anyId()]))),
  "MysqlPool.use": ({ url }) =>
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
