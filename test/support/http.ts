import { createServer } from "node:http"
import { HttpServer } from "@effect/platform"
import { NodeHttpServer } from "@effect/platform-node"
import { Context, Effect, Layer } from "effect"

/** Runs a server layer on loopback until the test ends, and gives its address. */
export const listen = (serving) =>
  Effect.map(
    Layer.build(Layer.provideMerge(serving, NodeHttpServer.layer(createServer, { host: "127.0.0.1", port: 0 }))),
    (context) => `http://127.0.0.1:${Context.get(context, HttpServer.HttpServer).address.port}`
  )

export const get = (url, headers) =>
  Effect.promise(async () => {
    const response = await fetch(url, { headers: { connection: "close", ...headers } })
    return { status: response.status, retryAfter: response.headers.get("retry-after"), body: await response.text() }
  })
