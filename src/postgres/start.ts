import { Effect, type Scope } from "effect"
import type pg from "pg"
import { checkOptions } from "../options/settings.js"
import type { Lease } from "../session/LentConnection.js"
import { type DatabasePool, startDriver } from "../session/startDatabasePool.js"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import { type PgExtras, type PgOptions, type PgPlan, planPg } from "./options.js"
import type { PgResult } from "./PgWire.js"

export type PgLease = Lease<pg.Client, PgResult>
export type PgSession = PgLease["session"]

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
    const running = { ...(yield* startDriver<pg.Client, PgResult, R>(options, plan, watchesWrites)), plan }
    runningPools.set(running.pool, running)
    return running
  })
