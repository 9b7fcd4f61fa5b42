import { Effect } from "effect"
import { DELAY_AFTER_PERMANENT_FAILURE } from "../core/Backoff.js"
import { readStats } from "./inspect.js"
import type { Lender } from "./Lender.js"
import type { Parts } from "./parts.js"

export const PROBE_WAIT = 1_000
/** Anybody may send probes, and repeated bad logins can lock an account. */
export const PAUSE_AFTER = { permanent: DELAY_AFTER_PERMANENT_FAILURE, passing: 500 }

/** An empty pool has to try a connect, unless its last one succeeded. So a probe wakes no sleeping database. */
export const probeReadiness = (parts: Parts, use: Lender<unknown>["use"]): Effect.Effect<boolean> =>
  Effect.gen(function* () {
    const { state, monitor, background } = parts
    const isInDoubt = (): boolean =>
      state.open === 0 && !state.suspended && (monitor.totals.opened === 0 || state.backoff.failure !== undefined)
    if (!isInDoubt()) return readStats(parts).ready
    const { failure } = state.backoff
    if (failure && background.now() - failure.at < PAUSE_AFTER[failure.permanent ? "permanent" : "passing"])
      return false
    const isBusy = yield* Effect.match(
      use(undefined, () => Effect.void, PROBE_WAIT),
      {
        onSuccess: () => false,
        onFailure: (error) => error._tag === "WaitTimeoutError" && error.diagnosis.verdict === "budget-spent"
      }
    )
    return (isBusy || !isInDoubt()) && readStats(parts).ready
  })
