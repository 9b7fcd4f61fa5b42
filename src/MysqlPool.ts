import { type ConfigError, Context, Effect, Layer, type Scope } from "effect"
import type mysql from "mysql2"
import { layerFromConfig } from "./pool/layerFromConfig.js"
import { checkOptions } from "./options/settings.js"
import { startDatabasePool } from "./session/startDatabasePool.js"
import type { ConnectionPool } from "./pool/api.js"
import type { ConnectError, PoolConfigError } from "./pool/errors.js"
import type { Configurable } from "./pool/PoolOptions.js"
import type { MysqlResult } from "./mysql/MysqlWire.js"
import { type MysqlConnection, type MysqlOptions, planMysql } from "./mysql/options.js"

export type { QueryResult } from "./mysql/dialect.js"
export type { MysqlConnection as Connection, MysqlOptions as Options }

/** A pool of MySQL or MariaDB connections. */
export interface MysqlPool extends ConnectionPool<MysqlConnection> {}

export const MysqlPool: Context.Tag<MysqlPool, MysqlPool> = Context.GenericTag("effect-connection-pool/MysqlPool")

/** Makes a pool that lasts until the scope closes. */
export const make = <R = never>(
  options: MysqlOptions<R>
): Effect.Effect<MysqlPool, ConnectError | PoolConfigError, R | Scope.Scope> =>
  checkOptions(() => planMysql(options)).pipe(
    Effect.flatMap((plan) => startDatabasePool<mysql.Connection, MysqlResult, R>(options, plan)),
    Effect.map(({ pool }) => pool as ConnectionPool<any>)
  )

export const layer = <R = never>(
  options: MysqlOptions<R>
): Layer.Layer<MysqlPool, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> =>
  Layer.scoped(MysqlPool, make(options))

/** Like `layer`, where any option may be a `Config`. */
export const layerConfig = <R = never>(
  options: Configurable<MysqlOptions<R>>
): Layer.Layer<MysqlPool, ConnectError | PoolConfigError | ConfigError.ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)
