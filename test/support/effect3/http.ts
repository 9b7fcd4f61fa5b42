import { createServer } from "node:http"
import {
  HttpApi,
  HttpApiBuilder,
  HttpApiEndpoint,
  HttpApiError,
  HttpApiGroup,
  HttpApp,
  HttpRouter,
  HttpServer
} from "@effect/platform"
import { NodeHttpServer } from "@effect/platform-node"
import { Context, Effect, Layer, Schema } from "effect"

export { HttpServerResponse } from "@effect/platform"
export const { toWebHandler } = HttpApp

/** Runs a server layer on loopback until the test ends, and gives its address. */
const listen = (serving) =>
  Effect.map(
    Layer.build(Layer.provideMerge(serving, NodeHttpServer.layer(createServer, { host: "127.0.0.1", port: 0 }))),
    (context) => `http://127.0.0.1:${Context.get(context, HttpServer.HttpServer).address.port}`
  )

export const serve = (routes, wrap = (app) => app) => {
  const router = HttpRouter.fromIterable(
    Object.entries(routes).map(([path, app]) => HttpRouter.makeRoute("GET", path, app))
  )
  return listen(HttpServer.serve(wrap(router)))
}

/** An `HttpApi` with `handler` at /users. */
export const serveApi = (handler) => {
  const group = HttpApiGroup.make("users").add(HttpApiEndpoint.get("list", "/users").addSuccess(Schema.Unknown))
  const api = HttpApi.make("api").add(group).addError(HttpApiError.ServiceUnavailable)
  const handlers = HttpApiBuilder.group(api, "users", (all) => all.handle("list", handler))
  return listen(Layer.provide(HttpApiBuilder.serve(), Layer.provide(HttpApiBuilder.api(api), handlers)))
}
