import type * as HttpApp from "@effect/platform/HttpApp"
import * as HttpServerRequest from "@effect/platform/HttpServerRequest"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import { Array as Arr, Effect } from "effect"
import { badOption } from "../options/rules.js"
import type { Observable } from "../pool/api.js"
import { page, pagePolicy } from "./page.js"
import { unavailable } from "./unavailable.js"

type Pools = Observable | ReadonlyArray<Observable>
type Response = HttpServerResponse.HttpServerResponse

/** Who may see file names and statements. Anything but `true` gets a 403. */
export interface Authorization<E = never, R = never> {
  readonly authorize: (request: HttpServerRequest.HttpServerRequest) => boolean | Effect.Effect<boolean, E, R>
}

const headers = { "cache-control": "no-store", "x-content-type-options": "nosniff" }
const json = (body: unknown): Response => HttpServerResponse.unsafeJson(body, { headers })

const guarded = <E, R>(
  options: Authorization<E, R> | undefined,
  respond: (request: HttpServerRequest.HttpServerRequest) => Effect.Effect<Response>
): HttpApp.Default<E, R> => {
  if (typeof options?.authorize !== "function") {
    throw badOption("authorize", "is missing. This route shows file names and statements, so say who may see it.")
  }
  return Effect.gen(function* () {
    const request = yield* HttpServerRequest.HttpServerRequest
    const decision = options.authorize(request)
    const allowed: unknown = Effect.isEffect(decision) ? yield* decision : decision
    return allowed === true ? yield* respond(request) : HttpServerResponse.empty({ status: 403 })
  })
}

/** 200 while every pool can reach its server, however busy it is; otherwise 503. It borrows nothing. */
export const readiness = (pools: Pools): HttpApp.Default =>
  Effect.map(
    Effect.forEach(Arr.ensure(pools), (pool) => pool.stats),
    (all) => (all.every(({ ready }) => ready) ? HttpServerResponse.text("ready", { headers }) : unavailable)
  )

/** The pool's `stats` as JSON. */
export const stats = (pool: Observable): HttpApp.Default => Effect.map(pool.stats, json)

/** The pool's diagnosis as JSON. */
export const diagnosis = <E = never, R = never>(
  pool: Observable,
  options: Authorization<E, R>
): HttpApp.Default<E, R> => guarded(options, () => Effect.map(pool.diagnose, json))

/** A live page for one or more pools. It gets its data from its own URL, so one route and one check cover both. */
export const statusPage = <E = never, R = never>(pools: Pools, options: Authorization<E, R>): HttpApp.Default<E, R> =>
  guarded(options, (request) =>
    request.headers.accept === "application/json"
      ? Effect.map(
          Effect.forEach(Arr.ensure(pools), (pool) => Effect.all({ stats: pool.stats, diagnosis: pool.diagnose })),
          json
        )
      : Effect.succeed(
          HttpServerResponse.text(page, {
            contentType: "text/html; charset=utf-8",
            headers: { ...headers, "content-security-policy": pagePolicy }
          })
        )
  )
