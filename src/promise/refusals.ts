// Where a drop-in fails with the driver's own error, that error is tied to the pool's, for `findConnectionPoolError` and `outcomeOf`.
import { ConnectError, inPlaceOf, PoolClosedError } from "../pool/errors.js"
import { markOutcome } from "../session/outcomeMarks.js"
import type { DatabasePool } from "../session/startDatabasePool.js"

export const asDriverError = (error: unknown): unknown =>
  error instanceof ConnectError ? markOutcome(inPlaceOf(error, error.cause), "not-stored") : error

/** For a call that was made after `end()`. */
export const afterEnd = ({ settings }: Pick<DatabasePool, "settings">, error: Error): Error =>
  markOutcome(inPlaceOf(new PoolClosedError({ pool: settings.name, message: error.message }), error), "not-stored")
