import type * as Reactivity from "@effect/experimental/Reactivity"
import * as MysqlClient from "@effect/sql-mysql2/MysqlClient"
import * as SqlClient from "@effect/sql/SqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { type ConfigError, Context, Effect, Layer, type Scope } from "effect"
import type mysql from "mysql2"
import { layerFromConfig } from "./pool/layerFromConfig.js"
import { checkOptions } from "./options/settings.js"
import { checkStandalone } from "./session/standalone.js"
import { startDatabasePool } from "./session/startDatabasePool.js"
import { MysqlPool } from "./MysqlPool.js"
import type { MysqlResult } from "./mysql/MysqlWire.js"
import { type MysqlOptions, planMysql } from "./mysql/options.js"
import type { ConnectionPool } from "./pool/api.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { type Backend, directRoute, remedies } from "./sql/Backend.js"
import { toSqlError } from "./sql/errors.js"
import { makeClient, withReactivity } from "./sql/makeClient.js"
import { readTtl, redacted, type StockOptions, stockSizes } from "./sql/stockOptions.js"
import { rowStream } from "./sql/mysql/rowStream.js"

export { unwrapPoolError } from "./sql/errors.js"

/** The options of `MysqlClient.layer`, and those of `MysqlPool`. Where both name one thing, the pool's wins. */
export interface Options<R = never> extends MysqlOptions<R>, StockOptions {
  readonly poolConfig?: mysql.PoolOptions | undefined
}

/** What `layer` provides. */
export type Services = MysqlClient.MysqlClient | SqlClient.SqlClient | MysqlPool

const toPoolOptions = <R>(options: Options<R>): MysqlOptions<R> => {
  const {
    username,
    poolConfig,
    spanAttributes: _,
    transformQueryNames: __,
    transformResultNames: ___,
    ...own
  } = options
  // The stock client ignores poolConfig beside a URL. Its fields, such as timezone, would change results.
  const { queueLimit, waitForConnections, idleTimeout: ____, ...fields } = (!own.url && poolConfig) || {}
  return {
    multipleStatements: true,
    supportBigNumbers: true,
    maxWait: waitForConnections === false ? 0 : queueLimit || undefined,
    ...fields,
    ...(username && { user: username }),
    ...own,
    ...stockSizes(options, own.idleTimeout ?? readTtl(options) ?? "1 minute")
  }
}

const make = <R>(
  options: Options<R>
): Effect.Effect<Context.Context<Services>, SqlError, R | Scope.Scope | Reactivity.Reactivity> =>
  Effect.gen(function* () {
    const poolOptions = yield* checkOptions(() => toPoolOptions(options))
    const plan = yield* checkOptions(() => planMysql(poolOptions))
    const running = yield* startDatabasePool<mysql.Connection, MysqlResult, R>(poolOptions, plan)
    const route = directRoute(running)
    const { host, port } = plan.target.endpoints[0]
    const { database, user } = plan.config

    const backend: Backend<mysql.Connection, MysqlResult> = {
      captureSites: running.engine.settings.captureSites,
      checkStandalone: (text, site) => checkStandalone(running.context, text, site, remedies),
      spanAttributes: Object.entries({
        ...options.spanAttributes,
        "db.system.name": "mysql",
        "server.address": host,
        "server.port": port,
        ...(database && { "db.namespace": database })
      }),
      routeFor: () => route,
      rows: ({ result }) => (Array.isArray(result) ? result : []),
      raw: ({ result }) => result,
      stream: rowStream
    }
    const password = redacted(poolOptions.password ?? plan.urlPassword)
    // No url: the migrator would parse it again, and cannot read every form that the pool can.
    const config = { ...options, url: undefined, poolConfig: undefined, host, port, database, username: user, password }
    const { transformQueryNames, transformResultNames } = options
    const client: MysqlClient.MysqlClient = yield* makeClient(
      backend,
      MysqlClient.makeCompiler(transformQueryNames),
      transformResultNames && Statement.defaultTransforms(transformResultNames).array,
      { [MysqlClient.TypeId]: MysqlClient.TypeId as MysqlClient.TypeId, config }
    )
    return Context.make(MysqlClient.MysqlClient, client).pipe(
      Context.add(SqlClient.SqlClient, client),
      Context.add(MysqlPool, running.pool as ConnectionPool<any>)
    )
  }).pipe(Effect.mapError(toSqlError))

/** Replaces `MysqlClient.layer`. */
export const layer = <R = never>(options: Options<R>): Layer.Layer<Services, SqlError, Exclude<R, Scope.Scope>> =>
  withReactivity<Services, SqlError, R>(Layer.scopedContext(make(options)))

/** Replaces `MysqlClient.layerConfig`. Plain values may stand beside the `Config`s. */
export const layerConfig = <R = never>(
  options: Configurable<Options<R>>
): Layer.Layer<Services, SqlError | ConfigError.ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)
