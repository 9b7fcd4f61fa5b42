// What the routes answer, whichever server sends it.
import { Effect } from "effect"
import { instanceName } from "../diagnostics/names.js"
import type { PoolReport } from "../diagnostics/PoolReport.js"
import { checkReady, type Observable, optionalPools } from "../pool/api.js"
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

const isReady = (pool: Observable & { readonly [checkReady]?: () => Effect.Effect<boolean> }): Effect.Effect<boolean> =>
  pool[checkReady]?.() ?? Effect.map(pool.stats, ({ ready }) => ready)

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
