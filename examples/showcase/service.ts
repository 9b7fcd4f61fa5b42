import { createServer } from "node:http"
import { type HttpApp, HttpServer } from "@effect/platform"
import { NodeHttpServer } from "@effect/platform-node"
import { Context, Effect, Layer, type Scope } from "effect"
import { PoolHttp } from "effect-connection-pool/http"

/** Serves `app` on a free loopback port, and gives a function that requests a path and gives the status. */
export const serve = <E>(app: HttpApp.Default<E, Scope.Scope>) =>
  Effect.gen(function* () {
    const server = NodeHttpServer.layer(createServer, { host: "127.0.0.1", port: 0 })
    const context = yield* Layer.build(Layer.provideMerge(HttpServer.serve(PoolHttp.middleware(app)), server))
    const address = HttpServer.formatAddress(Context.get(context, HttpServer.HttpServer).address)
    return (path: string) =>
      Effect.promise(async () => {
        const response = await fetch(address + path, { headers: { connection: "close" } })
        await response.text()
        return response.status
      })
  })
