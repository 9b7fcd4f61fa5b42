// What the routes answer, whichever server sends it.
import { Effect } from "effect"
import { instanceName } from "../diagnostics/names.js"
import type { PoolReport } from "../diagnostics/PoolReport.js"
import { type ConnectionPool, type Observable, optionalPools } from "../pool/api.js"
import { PoolConfigError } from "../pool/errors.js"
import { page, pagePolicy } from "./page.js"

export interface Answer {
  readonly status: number
  readonly body: string
  readonly contentType: string
  readonly headers: Readonly<Record<string, string>>
}

export const RETRY_AFTER = { "retry-after": "1" }
const headers = { "cache-control": "no-store", "x-content-type-options": "nosniff" }

export const plain = (status: number, body: string, more?: Answer["headers"]): Answer => ({
  status,
  body,
  contentType: "text/plain",
  headers: { ...headers, ...more }
})

export const unavailable = plain(503, "Service Unavailable", RETRY_AFTER)

export const json = (data: Effect.Effect<unknown>): Effect.Effect<Answer> =>
  Effect.map(data, (value) => ({ ...plain(200, JSON.stringify(value)), contentType: "application/json" }))

const PROBE_WAIT = 1_000
/** For each pool, its count of failed connects when it was last seen to have a connection. */
const failuresWhenUp = new WeakMap<Observable, number>()

/** An empty pool has to try a connect, unless it has had one and no failure since. So a probe wakes no sleeping database. */
const isReady = (pool: Observable & Partial<Pick<ConnectionPool<unknown>, "use">>): Effect.Effect<boolean> =>
  Effect.gen(function* () {
    const { total, suspended, connectFailures } = yield* pool.stats
    if (total === 0 && !suspended && failuresWhenUp.get(pool) !== connectFailures && pool.use) {
      const isUp = yield* Effect.match(
        pool.use(() => Effect.void, { waitTimeout: PROBE_WAIT }),
        {
          onSuccess: () => true,
          onFailure: (error) => error._tag === "WaitTimeoutError" && error.diagnosis.verdict === "budget-spent"
        }
      )
      if (!isUp && (yield* pool.stats).total === 0) return false
    }
    const stats = yield* pool.stats
    if (stats.total > 0) failuresWhenUp.set(pool, stats.connectFailures)
    return stats.ready
  })

export const readiness = (pools: ReadonlyArray<Observable>): Effect.Effect<Answer> => {
  const needed = pools.filter((pool) => !optionalPools.has(pool))
  const answers = Effect.forEach(needed.length > 0 ? needed : pools, isReady, { concurrency: "unbounded" })
  return Effect.map(answers, (all) => (all.every(Boolean) ? plain(200, "ready") : unavailable))
}

const report = (pool: Observable): Effect.Effect<PoolReport> =>
  Effect.map(Effect.all({ stats: pool.stats, diagnosis: pool.diagnose, history: pool.history }), (parts) => {
    const latest = parts.history.samples.at(-1)!
    return { ...parts, instance: instanceName(), now: latest.at + latest.millis }
  })

/** The page, or the data that it asks its own URL for. */
export const statusPage = (pools: ReadonlyArray<Observable>, accept: unknown): Effect.Effect<Answer> =>
  accept === "application/json"
    ? json(Effect.forEach(pools, report))
    : Effect.succeed({
        ...plain(200, page, { "content-security-policy": pagePolicy }),
        contentType: "text/html; charset=utf-8"
      })

export const requireAuthorize = (options: { readonly authorize?: unknown } | undefined): void => {
  if (typeof options?.authorize === "function") return
  const message = "Option authorize is missing. This route shows file names and statements, so say who may see it."
  throw new PoolConfigError({ option: "authorize", message })
}
