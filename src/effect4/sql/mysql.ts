import * as MysqlClient from "@effect/sql-mysql2/MysqlClient"
import { Effect } from "effect"
import type { SqlClient } from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import * as Statement from "effect/sql/Statement"
import { property } from "../../diagnostics/words.js"
import type { LentConnection } from "../../session/LentConnection.js"
import { directRoute, type Route } from "../../session/Route.js"
import { type MysqlBackend, type MysqlSqlOptions, startMysqlBackend } from "../../sql/mysql/backend.js"
import { makeClient, type Making } from "./client.js"
import { type Backend4, type Batched, Connection } from "./Connection.js"
import { type Reasons, sqlErrors } from "./errors.js"

export type { Reactivity } from "effect/reactivity/Reactivity"
export { layerOf } from "./client.js"
export type { SqlClient, SqlError }

/** The options of `MysqlClient.layer`, and those of `MysqlPool`. Where both name one thing, the pool's wins. */
export interface Options<R = never> extends MysqlSqlOptions<R> {
  readonly disablePreparedStatements?: boolean | undefined
}

const reasons: Reasons = {
  codeOf: (error) => String(property(error, "errno")),
  patterns: {
    ConnectionError: /^(1040|1042|1043|1129|1130|1203)$/,
    AuthenticationError: /^1045$/,
    AuthorizationError: /^(1044|1142|1143|1227)$/,
    SqlSyntaxError: /^(1054|1064|1146)$/,
    UniqueViolation: /^1062$/,
    ConstraintError: /^(1022|1048|1169|1216|1217|1451|1452|1557)$/,
    DeadlockError: /^1213$/,
    LockTimeoutError: /^1205$/,
    StatementTimeoutError: /^3024$/
  },
  constraintOf: (error) => /for key '([^']+)'$/.exec(String(property(error, "message")))?.[1]
}

export const make = <R>({
  disablePreparedStatements,
  ...options
}: Options<R>): Making<MysqlClient.MysqlClient & SqlClient, MysqlBackend<SqlError>, R> =>
  Effect.gen(function* () {
    const { connectionLimit, idleTimeout } = (!options.url && options.poolConfig) || {}
    const sizes = {
      maxConnections: options.maxConnections ?? (connectionLimit || undefined),
      connectionTTL: options.connectionTTL ?? idleTimeout
    }
    // The stock client overrides these three, whatever the user has set.
    const poolConfig = { ...options.poolConfig, multipleStatements: true, supportBigNumbers: true, rowsAsArray: false }
    const backend = yield* startMysqlBackend({ ...options, ...sizes, poolConfig }, sqlErrors(reasons, undefined))
    const direct: Route = directRoute(backend.running)
    const unprepared: Route["run"] = (lent, statement) => lent.run({ ...statement, prepare: false })
    const adapted: Route = disablePreparedStatements ? { ...direct, run: unprepared } : direct
    const ours: Backend4 = {
      ...backend,
      routeFor: () => adapted,
      // One loan for all, so that each sees what those before it have left in the session.
      batch: (batch, route, site, lent) => {
        const runAll = (lent: LentConnection): Batched =>
          Effect.forEach(batch, ([text, values]) =>
            new Connection(ours, route, site, lent).execute(text, values, undefined)
          )
        return lent ? runAll(lent) : Effect.mapError(route.use(site, runAll), backend.toSqlError)
      }
    }
    const { transformQueryNames, transformResultNames } = options
    const parts = {
      driver: "mysql2",
      compiler: MysqlClient.makeCompiler(transformQueryNames),
      transformRows: transformResultNames && Statement.defaultTransforms(transformResultNames).array
    }
    const sql = yield* makeClient(ours, options, parts, () => ({
      [MysqlClient.TypeId]: MysqlClient.TypeId,
      config: { ...options, disablePreparedStatements, ...backend.address } as MysqlClient.MysqlClientConfig
    }))
    return { sql, backend }
  })
