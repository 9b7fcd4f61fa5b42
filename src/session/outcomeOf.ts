import { findAllInside, isConnectionPoolError } from "../pool/errors.js"
import { markOf, type Outcome } from "./outcomeMarks.js"
import { QueryError } from "./QueryError.js"
import { SettingsRefusal } from "./settings/requestSettings.js"

export type { Outcome }

const outcomeOfOne = (error: unknown): Outcome | undefined => {
  if (markOf(error)) return markOf(error)
  if (isConnectionPoolError(error) || error instanceof SettingsRefusal) return "not-stored"
  if (!(error instanceof QueryError)) return undefined
  if (error.mayBeStored) return "unknown"
  // The driver may have failed after the server had succeeded, as when it cannot parse a returned value.
  return error.reason === "rejected" ? (outcomeOfOne(error.cause) ?? "unknown") : "not-stored"
}

/**
 * Whether the statement or transaction that failed with this error is safe to repeat. It looks through any wrapper, and gives
 * `"unknown"` for an error that did not come from a pool of this library.
 * @example yield* Effect.retry(sql`DELETE FROM carts`, { times: 2, while: (error) => outcomeOf(error) === "not-stored" })
 */
export const outcomeOf = (error: unknown): Outcome => {
  const outcomes = findAllInside(error, (inner) => outcomeOfOne(inner) !== undefined).map(outcomeOfOne)
  return outcomes.length > 0 && !outcomes.includes("unknown") ? "not-stored" : "unknown"
}
