import { Effect, type Layer, type Scope } from "effect"
import type pg from "pg"
import { type ConfigError, layerScoped, makeTag, type Tag } from "#effect"
import { checkNames, databaseNames, takenBy } from "./options/names.js"
import type { ConnectionPool } from "./pool/api.js"
import type { ConnectError, ConnectionPoolError, PoolConfigError } from "./pool/errors.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { checkOptions, layerFromConfig } from "./pool/readOptions.js"
import { type PgConnection, type PgOptions, startPg } from "./postgres/start.js"
import type { QueryError } from "./session/QueryError.js"
import type { TransactionOptions } from "./session/transactions/transaction.js"

export type { GivenSettings as Settings } from "./session/settings/requestSettings.js"
export { withLane } from "./pool/withLane.js"
export { sandbox } from "./session/sandbox/tests.js"
export { withSettings } from "./session/settings/withSettings.js"
export type { TransactionOptions, PgConnection as Connection, PgOptions as Options }

/** A pool of PostgreSQL connections. */
export interface PgPool extends ConnectionPool<PgConnection> {
  /**
   * Runs one statement by itself. When callers are waiting anyway, quick reads are batched on one connection.
   * @example const { rows } = yield* pool.query("SELECT name FROM users WHERE id = $1", [7])
   */
  readonly query: <Row extends pg.QueryResultRow = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<pg.QueryResult<Row>, QueryError | ConnectionPoolError>
  /**
   * Runs `f` in a transaction, which commits if it succeeds. Inside another on this pool it is a savepoint.
   * @example yield* pool.transaction(({ query }) => query("DELETE FROM carts"), { isolation: "serializable", retries: 3 })
   */
  readonly transaction: <A, E, R>(
    f: (connection: PgConnection) => Effect.Effect<A, E, R>,
    options?: TransactionOptions
  ) => Effect.Effect<A, E | QueryError | ConnectionPoolError, R>
}

export const PgPool: Tag<PgPool, PgPool> = makeTag("effect-connection-pool/PgPool")

/**
 * Makes a pool that lasts until the scope closes. With no options it follows the `PG*` variables.
 * @example const pool = yield* PgPool.make({ url: "postgres://app@localhost/shop" })
 */
export const make = <R = never>(
  options: PgOptions<R> = {}
): Effect.Effect<PgPool, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.andThen(
    checkOptions({}, () => checkNames(options, databaseNames, takenBy.PgPool)),
    Effect.map(startPg(options), ({ pool }) => pool)
  )

/**
 * Provides `PgPool`.
 * @example const DbLive = PgPool.layer({ host: "localhost", database: "shop", maxSize: 20 })
 */
export const layer = <R = never>(
  options: PgOptions<R> = {}
): Layer.Layer<PgPool, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> => layerScoped(PgPool, make(options))

/**
 * Like `layer`, where any option may be a `Config`.
 * @example const DbLive = PgPool.layerConfig({ url: urlConfig, maxSize: 20 })
 */
export const layerConfig = <R = never>(
  options: Configurable<PgOptions<R>>
): Layer.Layer<PgPool, ConnectError | PoolConfigError | ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)
