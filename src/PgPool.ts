import { type ConfigError, Context, Effect, Layer, type Scope } from "effect"
import { layerFromConfig } from "./pool/layerFromConfig.js"
import type { ConnectionPool } from "./pool/api.js"
import type { ConnectError, PoolConfigError } from "./pool/errors.js"
import type { Configurable } from "./pool/PoolOptions.js"
import type { PgConnection, PgOptions } from "./postgres/options.js"
import { startPg } from "./postgres/start.js"

export type { PgConnection as Connection, PgOptions as Options }

/** A pool of PostgreSQL connections. */
export interface PgPool extends ConnectionPool<PgConnection> {}

export const PgPool: Context.Tag<PgPool, PgPool> = Context.GenericTag("effect-connection-pool/PgPool")

/** Makes a pool that lasts until the scope closes. With no options it follows the `PG*` variables. */
export const make = <R = never>(
  options: PgOptions<R> = {}
): Effect.Effect<PgPool, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.map(startPg(options), ({ pool }) => pool as ConnectionPool<any>)

export const layer = <R = never>(
  options: PgOptions<R> = {}
): Layer.Layer<PgPool, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> => Layer.scoped(PgPool, make(options))

/** Like `layer`, where any option may be a `Config`. */
export const layerConfig = <R = never>(
  options: Configurable<PgOptions<R>>
): Layer.Layer<PgPool, ConnectError | PoolConfigError | ConfigError.ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)
