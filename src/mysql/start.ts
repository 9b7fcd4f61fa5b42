import type { Effect, Scope } from "effect"
import type mysql from "mysql2"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import type { DatabaseOptions } from "../session/DatabaseOptions.js"
import type { QueryError } from "../session/QueryError.js"
import { type DatabasePool, startDatabasePool, type Tuning } from "../session/startDatabasePool.js"
import type { MysqlWire } from "./MysqlWire.js"
import { type MysqlExtras, type MysqlFields, type MysqlPlan, planMysql } from "./connect/plan.js"
import type { QueryResult } from "./compat/results.js"

/** A borrowed connection. Its members refuse work once the loan has ended. */
export interface MysqlConnection {
  /** Fills in `?` as mysql2's `query` does. Interrupting it cancels the statement on the server. */
  readonly query: <Row = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<QueryResult<Row>, QueryError>
  /** mysql2's own callback-style connection, for libraries that need it. `client.promise()` works too. */
  readonly client: mysql.Connection
  /** Fails when the session dies, or the loan ends. Race it with work that relies on a lock. */
  readonly lost: Effect.Effect<never, QueryError>
}

export interface MysqlOptions<R = never> extends DatabaseOptions<MysqlConnection, R>, MysqlFields {}

export type RunningMysql = DatabasePool<MysqlWire, MysqlPlan>

export const startMysql = <R>(
  options: MysqlOptions<R> & MysqlExtras,
  tuning?: Tuning
): Effect.Effect<RunningMysql, ConnectError | PoolConfigError, R | Scope.Scope> =>
  startDatabasePool<MysqlWire, MysqlPlan, R, typeof options>(options, planMysql, tuning)
