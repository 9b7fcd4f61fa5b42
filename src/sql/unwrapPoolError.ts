import { Effect, Predicate } from "effect"
import { type ConnectionPoolError, findConnectionPoolError } from "../pool/errors.js"

/**
 * Brings a pool error out of the `SqlError` that carries it.
 * @example yield* PgSql.unwrapPoolError(sql`SELECT 1`).pipe(Effect.catchTag("WaitTimeoutError", () => Effect.succeed("busy")))
 */
export const unwrapPoolError = <A, E, R>(self: Effect.Effect<A, E, R>): Effect.Effect<A, E | ConnectionPoolError, R> =>
  Effect.mapError(self, (error) => (Predicate.isTagged(error, "SqlError") && findConnectionPoolError(error)) || error)
