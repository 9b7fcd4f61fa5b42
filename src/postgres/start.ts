import { Effect, type Scope } from "effect"
import type pg from "pg"
import { checkOptions } from "../options/settings.js"
import type { LentConnection } from "../session/LentConnection.js"
import { type DatabasePool, startDatabasePool } from "../session/startDatabasePool.js"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import { type PgExtras, type PgOptions, type PgPlan, planPg } from "./options.js"
import type { PgResult } from "./PgWire.js"

export type LentPg = LentConnection<pg.Client, PgResult>
export type PgSession = LentPg["session"]

export interface RunningPg extends DatabasePool<pg.Client, PgResult> {
  readonly plan: PgPlan
}

/** Leads from a public pool back to its inner parts. */
export const runningPools = new WeakMap<object, RunningPg>()

export const startPg = <R>(
  options: PgOptions<R> & PgExtras,
  watchesWrites = false
): Effect.Effect<RunningPg, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const plan = yield* checkOptions(() => planPg(options))
    const running = { ...(yield* startDatabasePool<pg.Client, PgResult, R>(options, plan, watchesWrites)), plan }
    runningPools.set(running.pool, running)
    return running
  })
