import { SqlError } from "@effect/sql/SqlError"
import { Effect, Predicate } from "effect"
import { type ConnectionPoolError, isConnectionPoolError, type PoolConfigError } from "../pool/errors.js"
import type { QueryError } from "../session/QueryError.js"

/** A rejected statement has the driver's error as its `cause`, as with the stock clients. */
export const toSqlError = (error: QueryError | ConnectionPoolError | PoolConfigError | SqlError): SqlError =>
  error._tag === "SqlError"
    ? error
    : new SqlError({
        message: error.message,
        cause: error._tag === "QueryError" && error.reason === "rejected" ? error.cause : error
      })

/** Brings a pool error out of the `SqlError` that carries it, for `Effect.catchTag("WaitTimeoutError", ...)`. */
export const unwrapPoolError = <A, E, R>(self: Effect.Effect<A, E, R>): Effect.Effect<A, E | ConnectionPoolError, R> =>
  Effect.catchAll(self, (error): Effect.Effect<never, E | ConnectionPoolError> => {
    const cause: unknown = Predicate.isTagged(error, "SqlError") && Predicate.hasProperty(error, "cause") && error.cause
    return Effect.fail(isConnectionPoolError(cause) ? cause : error)
  })
