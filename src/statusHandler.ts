import type { IncomingMessage, ServerResponse } from "node:http"
import { Array as Arr, Effect } from "effect"
import { property } from "./diagnostics/words.js"
import { type Answer, json, plain, readiness, requireAuthorize, statusPage } from "./http/answers.js"
import type { Observable } from "./pool/api.js"
import { PoolConfigError } from "./pool/errors.js"

type AnyPool = Observable | { readonly observable: Observable }

/** Node's request, Express's and Fastify's all have these. */
export type StatusRequest = Pick<IncomingMessage, "url" | "method" | "headers">

export interface StatusOptions<Request> {
  /** Who may see anything but readiness. Anything but `true` gets a 403. */
  readonly authorize: (request: Request) => boolean | Promise<boolean>
}

const observableOf = (pool: AnyPool): Observable => {
  const observable = property(pool, "observable") ?? pool
  if (Effect.isEffect(property(observable, "stats"))) return observable as Observable
  const message =
    "Option pools has something that is not a pool of this library. Check where its Pool is imported from."
  throw new PoolConfigError({ option: "pools", message })
}

/**
 * Serves the status page wherever it is mounted, and `ready`, `stats` and `diagnosis` below that.
 * @example const handler = statusHandler(pool, { authorize: (request) => request.headers["x-role"] === "admin" })
 */
export const statusHandler = <Request extends StatusRequest = IncomingMessage>(
  pools: AnyPool | ReadonlyArray<AnyPool>,
  options: StatusOptions<Request>
): ((request: Request, response: ServerResponse, next?: (error: unknown) => void) => void) => {
  requireAuthorize(options)
  const all = Arr.ensure(pools).map(observableOf)
  const each = (field: "stats" | "diagnose"): Effect.Effect<Answer> =>
    json(Array.isArray(pools) ? Effect.forEach(all, (pool): Effect.Effect<unknown> => pool[field]) : all[0]![field])

  const answer = async (request: Request): Promise<Answer> => {
    if (request.method !== "GET" && request.method !== "HEAD") return plain(405, "", { allow: "GET, HEAD" })
    // Express takes the mount's path off the URL and the others do not, so only its end tells.
    const route = /^[^?]*\/(ready|stats|diagnosis)\/?(\?|$)/.exec(request.url ?? "")?.[1]
    if (route === "ready") return Effect.runPromise(readiness(all))
    if (((await options.authorize(request)) as unknown) !== true) return plain(403, "")
    return Effect.runPromise(
      route ? each(route === "stats" ? route : "diagnose") : statusPage(all, request.headers.accept)
    )
  }

  return (request, response, next) => {
    const send = ({ status, headers, contentType, body }: Answer): void => {
      if (!response.headersSent) response.writeHead(status, { ...headers, "content-type": contentType }).end(body)
    }
    answer(request).then(send, (error) => (next ? next(error) : send(plain(500, "The authorize function failed."))))
  }
}
