import { MysqlClient } from "@effect/sql-mysql2/MysqlClient"
import { Context, Effect, type Layer, type Scope } from "effect"
import { type ConfigError, layerUnwrap } from "#effect"
import type * as Client from "#effect/sql/mysql"
import { MysqlPool } from "./MysqlPool.js"
import { lazily } from "./pool/fibers.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { layerFromConfig } from "./pool/readOptions.js"

export type { Options } from "#effect/sql/mysql"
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
