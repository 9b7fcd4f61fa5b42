import * as HttpApiError from "@effect/platform/HttpApiError"
import * as HttpApp from "@effect/platform/HttpApp"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import { Cause, Chunk, Effect, Predicate } from "effect"
import { type ConnectionPoolError, isConnectionPoolError } from "../pool/errors.js"
import { beginBody } from "./streamedBody.js"

const RETRY_AFTER = { "retry-after": "1" }
/** Query builders wrap the driver's error in their own, and the chain of causes could be a cycle. */
const DEEPEST_CAUSE = 5

const comesFromPool = (error: unknown, depth = 0): boolean =>
  isConnectionPoolError(error) ||
  (depth < DEEPEST_CAUSE && Predicate.hasProperty(error, "cause") && comesFromPool(error.cause, depth + 1))

/** Defects count too: `Model` repositories, and many handlers, turn an `SqlError` into one. */
const onPoolError = <A, E, R, B, E2>(
  self: Effect.Effect<A, E, R>,
  recover: Effect.Effect<B, E2>
): Effect.Effect<A | B, Exclude<E, ConnectionPoolError> | E2, R> =>
  Effect.catchAllCause(
    Effect.flatMap(self, beginBody),
    (cause): Effect.Effect<B, Exclude<E, ConnectionPoolError> | E2> => {
      const errors = Chunk.appendAll(Cause.failures(cause), Cause.defects(cause))
      return Chunk.some(errors, (error) => comesFromPool(error))
        ? recover
        : Effect.failCause(cause as Cause.Cause<Exclude<E, ConnectionPoolError>>)
    }
  )

export const unavailable: HttpServerResponse.HttpServerResponse = HttpServerResponse.text("Service Unavailable", {
  status: 503,
  headers: RETRY_AFTER
})

/**
 * Answers any pool error, also as the cause of another error, with a 503 that has `Retry-After` and no detail. Apply
 * it to the app or router: what `HttpServer.serve` takes as middleware runs after the 500 has been sent.
 */
export const middleware = <E, R>(app: HttpApp.Default<E, R>): HttpApp.Default<Exclude<E, ConnectionPoolError>, R> =>
  onPoolError(app, Effect.succeed(unavailable))

/** The same for an `HttpApi` handler. Declare `HttpApiError.ServiceUnavailable` as an error of the API. */
export const orUnavailable = <A, E, R>(
  handler: Effect.Effect<A, E, R>
): Effect.Effect<A, Exclude<E, ConnectionPoolError> | HttpApiError.ServiceUnavailable, R> =>
  onPoolError(
    handler,
    Effect.zipRight(
      HttpApp.appendPreResponseHandler((_, response) =>
        Effect.succeed(response.status === 503 ? HttpServerResponse.setHeaders(response, RETRY_AFTER) : response)
      ),
      Effect.failSync(() => new HttpApiError.ServiceUnavailable())
    )
  )
