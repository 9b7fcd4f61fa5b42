import { once } from "node:events"
import { createServer } from "node:http"
import { pipeline } from "node:stream/promises"
import { Effect, Layer, Schema } from "effect"
import { HttpEffect, HttpRouter, HttpServer } from "effect/http"
import { HttpApi, HttpApiBuilder, HttpApiEndpoint, HttpApiError, HttpApiGroup, HttpApiSchema } from "effect/http-api"

export { HttpServerResponse } from "effect/http"
export const { toWebHandler } = HttpEffect

/** @effect/platform-node 4 needs Node 22, so this serves a web handler. */
const listen = (app) =>
  Effect.gen(function* () {
    const { handler, dispose } = HttpRouter.toWebHandler(app, { disableLogger: true })
    const server = createServer(async ({ url, headers }, out) => {
      const response = await handler(new Request(`http://127.0.0.1${url}`, { headers }))
      out.writeHead(response.status, Object.fromEntries(response.headers))
      await pipeline(response.body ?? [], out).catch(() => out.destroy())
    })
    yield* Effect.addFinalizer(() => Effect.promise(() => (server.close().closeAllConnections(), dispose())))
    yield* Effect.promise(() => once(server.listen(0, "127.0.0.1"), "listening"))
    return `http://127.0.0.1:${server.address().port}`
  })

export const serve = (routes, wrap = (app) => app) => {
  const all = HttpRouter.addAll(Object.entries(routes).map(([path, app]) => HttpRouter.route("GET", path, app)))
  return listen(Layer.merge(all, HttpRouter.middleware(wrap, { global: true })))
}

export const serveApi = (handler, success = Schema.Unknown) => {
  const list = HttpApiEndpoint.get("list", "/users", {
    success,
    error: HttpApiError.ServiceUnavailableNoContent
  })
  const api = HttpApi.make("api").add(HttpApiGroup.make("users").add(list))
  const handlers = HttpApiBuilder.group(api, "users", (all) => all.handle("list", handler))
  return listen(Layer.provide(HttpApiBuilder.layer(api), [handlers, HttpServer.layerServices]))
}

export const serveStreamingApi = (handler) => serveApi(handler, HttpApiSchema.StreamUint8Array())
