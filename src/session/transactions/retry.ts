import { type Cause, Effect, Random } from "effect"
import { catchCause, errorsOf, hasInterrupts } from "#effect"
import { property } from "../../diagnostics/words.js"
import { findInside } from "../../pool/errors.js"
import { sleepInRealTime } from "../../pool/fibers.js"

const FIRST_PAUSE = 10
const LONGEST_PAUSE = 1_000
/** Serialization failures and deadlocks. MariaDB reports the last one under `innodb_snapshot_isolation`. */
const conflictCodes = new Set<unknown>(["40001", "40P01", "ER_LOCK_DEADLOCK", "ER_CHECKREAD"])

const isConflict = (cause: Cause.Cause<unknown>): boolean =>
  !hasInterrupts(cause) &&
  errorsOf(cause).some((error) => findInside(error, (it) => conflictCodes.has(property(it, "code"))))

/**
 * Runs a whole transaction again after a conflict. `attempt` includes its borrow, so no connection is held during a
 * pause. The pause is random, so that two transactions that have collided do not collide again. It takes real time,
 * since the other transaction does not follow a `TestClock`.
 */
export const retryConflicts = <A, E, R>(
  attempt: Effect.Effect<A, E, R>,
  retries: number,
  maxPause = FIRST_PAUSE
): Effect.Effect<A, E, R> => {
  if (retries === 0) return attempt
  const pause = Effect.flatMap(Random.next, (random) => sleepInRealTime(random * maxPause))
  return catchCause(attempt, (cause) =>
    isConflict(cause)
      ? Effect.flatMap(pause, () => retryConflicts(attempt, retries - 1, Math.min(2 * maxPause, LONGEST_PAUSE)))
      : Effect.failCause(cause)
  )
}
