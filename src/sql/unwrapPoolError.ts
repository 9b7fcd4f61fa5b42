import { Effect, Predicate } from "effect"
import { type ConnectionPoolError, findConnectionPoolError } from "../pool/errors.js"

/** An error of the user's own is left as it is, even if it has a pool error inside. */
const carriers = ["SqlError", "EffectDrizzleQueryError"]

/**
 * Brings a pool error out of the `SqlError`, or the error of Drizzle's, that carries it.
 * @example yield* PgSql.unwrapPoolError(sql`SELECT 1`).pipe(Effect.catchTag("WaitTimeoutError", () => Effect.succeed("busy")))
 */
export const unwrapPoolError = <A, E, R>(self: Effect.Effect<A, E, R>): Effect.Effect<A, E | ConnectionPoolError, R> =>
  Effect.mapError(
    self,
    (error) => (carriers.some((tag) => Predicate.isTagged(error, tag)) && findConnectionPoolError(error)) || error
  )
