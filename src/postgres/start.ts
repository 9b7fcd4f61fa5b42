import { Effect, type Scope } from "effect"
import type pg from "pg"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import type { DatabaseOptions } from "../session/DatabaseOptions.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { QueryError } from "../session/QueryError.js"
import type { Session } from "../session/Session.js"
import { type DatabasePool, startDatabasePool, type Tuning } from "../session/startDatabasePool.js"
import type { PgWire } from "./PgWire.js"
import { type PgExtras, type PgFields, type PgPlan, planPg } from "./connect/plan.js"

/** A borrowed connection. Its members refuse work once the loan has ended. */
export interface PgConnection {
  /** Interrupting it cancels the statement on the server. Of several statements, it gives the last one's result. */
  readonly query: <Row extends pg.QueryResultRow = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<pg.QueryResult<Row>, QueryError>
  /** pg's own client, for libraries that need it. */
  readonly client: pg.Client
  /** Fails when the session dies, or the loan ends. Race it with work that relies on a lock. */
  readonly lost: Effect.Effect<never, QueryError>
}

export interface PgOptions<R = never> extends DatabaseOptions<PgConnection, R>, PgFields {}

export type LentPg = LentConnection<PgWire>
export type PgSession = Session<PgWire>
export type RunningPg = DatabasePool<PgWire, PgPlan>

/** Leads from a public pool back to its inner parts. */
export const runningPools = new WeakMap<object, RunningPg>()

export const startPg = <R>(
  options: PgOptions<R> & PgExtras,
  tuning?: Tuning
): Effect.Effect<RunningPg, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.map(startDatabasePool<PgWire, PgPlan, R, typeof options>(options, planPg, tuning), (running) => {
    runningPools.set(running.pool, running)
    return running
  })
