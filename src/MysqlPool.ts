import { Effect, type Layer, type Scope } from "effect"
import { type ConfigError, layerScoped, makeTag, type Tag } from "#effect"
import type { QueryResult } from "./mysql/compat/results.js"
import { type MysqlConnection, type MysqlOptions, startMysql } from "./mysql/start.js"
import { checkNames, databaseNames, takenBy } from "./options/names.js"
import type { ConnectionPool } from "./pool/api.js"
import type { ConnectError, ConnectionPoolError, PoolConfigError } from "./pool/errors.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { checkOptions, layerFromConfig } from "./pool/readOptions.js"
import type { QueryError } from "./session/QueryError.js"
import type { TransactionOptions } from "./session/transactions/transaction.js"

export { withLane } from "./pool/withLane.js"
export { sandbox } from "./session/sandbox/tests.js"
export type { TransactionOptions, MysqlConnection as Connection, MysqlOptions as Options, QueryResult }

/** A pool of MySQL or MariaDB connections. */
export interface MysqlPool extends ConnectionPool<MysqlConnection> {
  /**
   * Runs one statement by itself.
   * @example const { rows } = yield* (yield* MysqlPool.MysqlPool).query("SELECT name FROM users WHERE id = ?", [7])
   */
  readonly query: <Row = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<QueryResult<Row>, QueryError | ConnectionPoolError>
  /**
   * Runs `f` in a transaction, which commits if it succeeds. Inside another on this pool it is a savepoint.
   * @example yield* pool.transaction(({ query }) => query("DELETE FROM carts"), { isolation: "serializable", retries: 3 })
   */
  readonly transaction: <A, E, R>(
    f: (connection: MysqlConnection) => Effect.Effect<A, E, R>,
    options?: TransactionOptions
  ) => Effect.Effect<A, E | QueryError | ConnectionPoolError, R>
}

export const MysqlPool: Tag<MysqlPool, MysqlPool> = makeTag("effect-connection-pool/MysqlPool")

/**
 * Makes a pool that lasts until the scope closes.
 * @example const shop = yield* MysqlPool.make({ url: "mysql://app@localhost/shop" })
 */
export const make = <R = never>(
  options: MysqlOptions<R>
): Effect.Effect<MysqlPool, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.andThen(
    checkOptions({}, () => checkNames(options, databaseNames, takenBy.MysqlPool)),
    Effect.map(startMysql(options), ({ pool }) => pool)
  )

/**
 * Provides `MysqlPool`.
 * @example const DbLive = MysqlPool.layer({ host: "localhost", user: "app", database: "shop" })
 */
export const layer = <R = never>(
  options: MysqlOptions<R>
): Layer.Layer<MysqlPool, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> =>
  layerScoped(MysqlPool, make(options))

/**
 * Like `layer`, where any option may be a `Config`.
 * @example const DbLive = MysqlPool.layerConfig({ url: urlConfig, maxSize: 20 })
 */
export const layerConfig = <R = never>(
  options: Configurable<MysqlOptions<R>>
): Layer.Layer<MysqlPool, ConnectError | PoolConfigError | ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)
