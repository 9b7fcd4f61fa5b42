import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Stream } from "#support/effect"
import { PoolHttp } from "effect-connection-pool/http"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { HttpServerResponse, serve, serveApi, toWebHandler } from "#support/http"
import { eventually, proxyTo, useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const get = (url, headers) =>
  Effect.promise(async () => {
    const response = await fetch(url, { headers: { connection: "close", ...headers } })
    return { status: response.status, retryAfter: response.headers.get("retry-after"), body: await response.text() }
  })

describe("PoolHttp", () => {
  const server = useServer(startPostgres)
  const fullPool = (url = server.url) =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(PgSql, url, { maxSize: 1, waitTimeout: 20, failFast: true })
      const pool = Context.get(context, PgPool.PgPool)
      yield* pool.get
      return { sql, pool }
    })

  it.scopedLive("middleware gives a bare 503 for any pool error, and leaves other errors alone", () =>
    Effect.gen(function* () {
      const { sql, pool } = yield* fullPool()
      const closed = yield* Effect.scoped(PgPool.make({ url: server.url, minSize: 0 }))
      const busy = {
        "/pool": pool.get,
        "/sql": sql`SELECT 1`,
        "/defect": Effect.orDie(sql`SELECT 1`),
        "/closed": closed.get
      }
      const url = yield* serve({ ...busy, "/other": Effect.fail("broken") }, PoolHttp.middleware)
      for (const path of Object.keys(busy))
        expect(yield* get(url + path)).toEqual({ status: 503, retryAfter: "1", body: "Service Unavailable" })
      expect([(yield* get(`${url}/other`)).status, (yield* get(`${url}/missing`)).status]).toEqual([500, 404])
    })
  )

  it.scopedLive("a holder has its route, with no tracer set up", () =>
    Effect.gen(function* () {
      const pool = yield* PgPool.make({ url: server.url })
      const route = Effect.flatMap(
        pool.use(() => pool.diagnose),
        ({ holders }) => HttpServerResponse.json(holders[0].route)
      )
      const url = yield* serve({ "/orders/:id": route })
      expect((yield* get(`${url}/orders/7`)).body).toBe('"GET /orders/:id"')
    })
  )

  it.scopedLive("a streamed body gets a 503 on a full pool, and one that fails later never looks complete", () =>
    Effect.gen(function* () {
      const { sql: full } = yield* fullPool()
      const { sql } = yield* connect(PgSql, server.url, { maxSize: 1 })
      const respond = (rows) =>
        Effect.succeed(HttpServerResponse.stream(Stream.encodeText(Stream.map(rows, ({ n }) => `${n},`))))
      const routes = {
        "/full": respond(full`SELECT 1 AS n`.stream),
        "/whole": respond(sql`SELECT generate_series(1, 300) AS n`.stream),
        "/empty": respond(sql`SELECT 1 AS n WHERE false`.stream),
        "/fails": respond(sql`SELECT 1 / (500 - n) AS n FROM generate_series(1, 500) n`.stream),
        "/heading": respond(Stream.concat(Stream.make({ n: "n" }), full`SELECT 1 AS n`.stream))
      }
      const url = yield* serve(routes, PoolHttp.middleware)
      expect(yield* get(`${url}/full`)).toEqual({ status: 503, retryAfter: "1", body: "Service Unavailable" })
      for (const path of ["/fails", "/heading"])
        yield* Effect.promise(() => expect(fetch(url + path).then((response) => response.text())).rejects.toThrow())
      expect((yield* get(`${url}/whole`)).body).toBe(Array.from({ length: 300 }, (_, n) => `${n + 1},`).join(""))
      expect(yield* get(`${url}/empty`)).toMatchObject({ status: 200, body: "" })

      const web = (path) => toWebHandler(PoolHttp.middleware(routes[path]))(new Request(url))
      expect((yield* Effect.promise(() => web("/full"))).status).toBe(503)
      expect(yield* Effect.promise(async () => (await web("/whole")).text())).toMatch(/^1,.*,300,$/)
      yield* Effect.promise(async () => expect((await web("/fails")).text()).rejects.toThrow())
    })
  )

  it.scopedLive("orUnavailable does the same for HttpApi", () =>
    Effect.gen(function* () {
      const { sql } = yield* fullPool()
      const url = yield* serveApi(() => PoolHttp.orUnavailable(sql`SELECT 1`))
      expect(yield* get(`${url}/users`)).toEqual({ status: 503, retryAfter: "1", body: "" })
    })
  )

  it.scopedLive("readiness passes on a full pool and fails without a server; stats are JSON", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { pool } = yield* fullPool(server.urlAt(proxy.port))
      const url = yield* serve({ "/ready": PoolHttp.readiness([pool]), "/stats": PoolHttp.stats(pool) })
      yield* Effect.forkScoped(pool.use(() => Effect.void, { waitTimeout: "1 minute" }))
      expect((yield* get(`${url}/ready`)).status).toBe(200)
      expect(JSON.parse((yield* get(`${url}/stats`)).body)).toMatchObject({ active: 1, pending: 1, borrows: 1 })
      proxy.close()
      yield* eventually(get(`${url}/ready`), ({ status }) => expect(status).toBe(503))
    })
  )

  it.scopedLive("the diagnosis and the page need authorisation", () =>
    Effect.gen(function* () {
      const { pool } = yield* fullPool()
      for (const route of [PoolHttp.diagnosis, PoolHttp.statusPage]) {
        expect(() => route(pool)).toThrow("authorize")
        const url = yield* serve({
          "/": route(pool, { authorize: (request) => Effect.succeed(request.headers["x-key"] === "open") }),
          "/promise": route(pool, { authorize: async () => false })
        })
        for (const path of ["/", "/promise"])
          expect(yield* get(url + path, { accept: "application/json" })).toMatchObject({ status: 403, body: "" })
        expect((yield* get(url, { "x-key": "open", accept: "application/json" })).body).toContain("PoolHttp.test.ts")
      }
    })
  )
})
