import { MysqlClient } from "@effect/sql-mysql2/MysqlClient"
import { Context, Effect, type Layer, type Scope } from "effect"
import { type ConfigError, layerUnwrap } from "#effect"
import type * as Client from "#effect/sql/mysql"
import { MysqlPool } from "./MysqlPool.js"
import { lazily } from "./pool/fibers.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { layerFromConfig } from "./pool/readOptions.js"
import type { MysqlConnection } from "./mysql/start.js"
import { connectionOn, type Transaction, transactionOn } from "./sql/transaction.js"

export type { TransactionOptions } from "./session/transactions/transaction.js"
export type { Options } from "#effect/sql/mysql"
export { withLane } from "./pool/withLane.js"
export { sandbox } from "./session/sandbox/tests.js"
export { unwrapPoolError } from "./sql/unwrapPoolError.js"

/** What `layer` provides. */
export type Services = MysqlClient | Client.SqlClient | MysqlPool

const client = lazily(() => import("#effect/sql/mysql"))

/**
 * Replaces `MysqlClient.make`.
 * @example const client = yield* MysqlSql.make({ url: "mysql://app@localhost/shop" })
 */
export const make = <R = never>(
  options: Client.Options<R>
): Effect.Effect<MysqlClient & Client.SqlClient, Client.SqlError, R | Scope.Scope | Client.Reactivity> =>
  Effect.map(
    Effect.flatMap(client, ({ make }) => make(options)),
    ({ sql }) => sql
  )

/**
 * Replaces `MysqlClient.layer`.
 * @example const SqlLive = MysqlSql.layer({ url: "mysql://app@localhost/shop", maxConnections: 10 })
 */
export const layer = <R = never>(
  options: Client.Options<R>
): Layer.Layer<Services, Client.SqlError, Exclude<R, Scope.Scope>> =>
  layerUnwrap(
    Effect.map(client, ({ layerOf, make }) =>
      layerOf(make(options), ({ sql, backend }) =>
        Context.add(Context.make(MysqlClient, sql), MysqlPool, backend.running.pool)
      )
    )
  )

/**
 * Replaces `MysqlClient.layerConfig`. Plain values may stand beside the `Config`s.
 * @example const SqlLive = MysqlSql.layerConfig({ url: urlConfig, waitTimeout: "2 seconds" })
 */
export const layerConfig = <R = never>(
  options: Configurable<Client.Options<R>>
): Layer.Layer<Services, Client.SqlError | ConfigError, Exclude<R, Scope.Scope>> => layerFromConfig(options, layer<R>)

/**
 * `withTransaction` with options. Inside another transaction it is a savepoint, and leaves retries to that one.
 * @example yield* MysqlSql.transaction(sql`UPDATE stock SET count = count - 1`, { isolation: "serializable", retries: 3 })
 */
export const transaction: Transaction<Client.SqlError, MysqlClient> = transactionOn(MysqlClient)

/**
 * The connection of the current transaction, so that other libraries can join it, or else a loan in the current `Scope`.
 * @example const { client } = yield* MysqlSql.connection
 */
export const connection: Effect.Effect<MysqlConnection, Client.SqlError, MysqlClient | Scope.Scope> =
  connectionOn(MysqlClient)
