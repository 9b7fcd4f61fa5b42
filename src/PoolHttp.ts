import { Array as Arr, type Cause, Effect } from "effect"
import { catchCause, errorsOf } from "#effect"
import type * as Http from "#effect/http"
import * as Answers from "./http/answers.js"
import { beginBody } from "./http/streamedBody.js"
import type { Observable } from "./pool/api.js"
import { type ConnectionPoolError, findConnectionPoolError } from "./pool/errors.js"
import { lazily } from "./pool/fibers.js"
import { keepWrappersForBody } from "./pool/wrappers.js"

type Pools = Observable | ReadonlyArray<Observable>

/** Who may see file names and statements. Anything but `true` gets a 403. */
export interface Authorization<E = never, R = never> {
  readonly authorize: (request: Http.Request) => boolean | Effect.Effect<boolean, E, R>
}

const platform = lazily(() => import("#effect/http"))

const respond = (answer: Effect.Effect<Answers.Answer>): Effect.Effect<Http.Response> =>
  Effect.flatMap(platform, (http) => Effect.map(answer, ({ body, ...options }) => http.text(body, options)))
const unavailable = respond(Effect.succeed(Answers.unavailable))

/** Defects count too: `Model` repositories, and many handlers, turn an `SqlError` into one. */
const onPoolError = <A, E, R, B, E2, R2>(
  self: Effect.Effect<A, E, R>,
  recover: Effect.Effect<B, E2, R2>
): Effect.Effect<A | B, Exclude<E, ConnectionPoolError> | E2, R | R2> =>
  catchCause(
    Effect.flatMap(platform, (http) => Effect.flatMap(keepWrappersForBody(self), (value) => beginBody(http, value))),
    (cause): Effect.Effect<B, Exclude<E, ConnectionPoolError> | E2, R2> =>
      errorsOf(cause).some((error) => findConnectionPoolError(error))
        ? recover
        : Effect.failCause(cause as Cause.Cause<Exclude<E, ConnectionPoolError>>)
  )

/**
 * Answers any pool error, also as the cause of another error, with a 503 that has `Retry-After` and no detail. Apply
 * it to the app or router: what `HttpServer.serve` takes as middleware runs after the 500 has been sent.
 * @example const app = PoolHttp.middleware(router)
 */
export const middleware = <E, R>(
  app: Effect.Effect<Http.Response, E, R>
): Effect.Effect<Http.Response, Exclude<E, ConnectionPoolError>, R> => onPoolError(app, unavailable)

/**
 * The same for an `HttpApi` handler. Declare `HttpApiError.ServiceUnavailable` as an error of the API.
 * @example const handler = () => PoolHttp.orUnavailable(pool.use(({ query }) => query("SELECT 1")))
 */
export const orUnavailable = <A, E, R>(
  handler: Effect.Effect<A, E, R>
): Effect.Effect<A, Exclude<E, ConnectionPoolError> | Http.ServiceUnavailable, Http.WithRequest<R>> =>
  onPoolError(
    handler,
    Effect.flatMap(platform, (http) => http.failUnavailable(Answers.RETRY_AFTER))
  )

/**
 * 200 while every pool can reach its server, however busy it is; otherwise 503. It borrows only from an empty pool that is not known to work.
 * @example const ready = PoolHttp.readiness([pool])
 */
export const readiness = (pools: Pools): Http.App => respond(Answers.readiness(Arr.ensure(pools)))

/**
 * The pool's `stats` as JSON.
 * @example const stats = PoolHttp.stats(pool)
 */
export const stats = (pool: Observable): Http.App => respond(Answers.json(pool.stats))

const guarded = <E, R>(
  options: Authorization<E, R>,
  answer: (request: Http.Request) => Effect.Effect<Http.Response>
): Http.App<E, R> => {
  Answers.requireAuthorize(options)
  return Effect.gen(function* () {
    const http = yield* platform
    const request = yield* http.Request
    const decision = options.authorize(request)
    const allowed: unknown = Effect.isEffect(decision) ? yield* decision : decision
    return allowed === true ? yield* answer(request) : http.empty({ status: 403 })
  })
}

/**
 * The pool's diagnosis as JSON.
 * @example const diagnosis = PoolHttp.diagnosis(pool, { authorize: (request) => request.headers["x-role"] === "admin" })
 */
export const diagnosis = <E = never, R = never>(pool: Observable, options: Authorization<E, R>): Http.App<E, R> =>
  guarded(options, () => respond(Answers.json(pool.diagnose)))

/**
 * A live page for one or more pools. It gets its data from its own URL, so one route and one check cover both.
 * @example const page = PoolHttp.statusPage([pool], { authorize: (request) => request.headers["x-role"] === "admin" })
 */
export const statusPage = <E = never, R = never>(pools: Pools, options: Authorization<E, R>): Http.App<E, R> =>
  guarded(options, (request) => respond(Answers.statusPage(Arr.ensure(pools), request.headers.accept)))
