import { describe, expect, it } from "@effect/vitest"
import { Effect, Stream, version } from "#support/effect"
import { HttpServerResponse, serve, serveApi, serveStreamingApi } from "#support/http"
import { PoolHttp } from "effect-connection-pool/http"
import { PgSql } from "effect-connection-pool/sql-pg"
import { useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

describe("a stream inside withSettings and readOnly", () => {
  const server = useServer(startPostgres)
  const text = (url) => Effect.promise(async () => (await fetch(url, { headers: { connection: "close" } })).text())
  const asTenant = (tenant) => (self) => self.pipe(PgSql.readOnly(), PgSql.withSettings({ "app.tenant": tenant }))
  /** Two statements, so that one of them starts after the first chunk has been sent. */
  const open = Effect.map(
    Effect.suspend(() => connect(PgSql, server.url)),
    ({ sql }) => {
      const terms = sql`SELECT concat(current_setting('app.tenant', true), ' ', current_setting('transaction_read_only'), ';') AS terms`
      const rows = Stream.map(Stream.concat(terms.stream, terms.stream), (row) => row.terms)
      return { terms, rows, bytes: Stream.encodeText(rows) }
    }
  )

  it.scopedLive("keeps them, and its reader does not get them", () =>
    Effect.gen(function* () {
      const { rows, terms } = yield* open
      const all = (stream) => Effect.map(Stream.runCollect(stream), (items) => [...items].join(""))
      expect(yield* all(PgSql.readOnly(rows, { stale: true }))).toBe(" on; on;")
      const read = Stream.mapEffect(asTenant(7)(rows), (own) => Effect.map(terms, ([row]) => own + row.terms))
      expect(yield* all(read)).toBe("7 on; off;7 on; off;")
    })
  )

  it.scopedLive("keeps them as the body of a response, wherever the middleware is", () =>
    Effect.gen(function* () {
      const { bytes } = yield* open
      // One response serves all tenants.
      const handler = Effect.succeed(HttpServerResponse.stream(bytes))
      const routes = {
        "/inside": PoolHttp.middleware(asTenant(1)(handler)),
        "/outside": asTenant(2)(PoolHttp.middleware(handler)),
        "/both": asTenant(0)(PoolHttp.middleware(asTenant(3)(handler))),
        "/events": PoolHttp.middleware(
          asTenant(4)(Effect.succeed(HttpServerResponse.stream(bytes, { contentType: "text/event-stream" })))
        ),
        "/header": PoolHttp.middleware(Effect.map(asTenant(5)(handler), HttpServerResponse.setHeader("x-a", "b"))),
        "/without": asTenant(6)(handler)
      }
      const url = yield* serve({
        ...routes,
        "/after": PoolHttp.middleware(Effect.andThen(asTenant(9)(Effect.void), handler))
      })
      const bodies = yield* Effect.forEach(Object.keys(routes), (path) => text(url + path), { concurrency: 6 })
      expect(bodies).toEqual([1, 2, 3, 4, 5, 6].map((tenant) => `${tenant} on;`.repeat(2)))
      expect(yield* text(`${url}/after`)).toBe(" off; off;")
      const api = yield* serveApi(() => PoolHttp.orUnavailable(asTenant(7)(handler)))
      expect(yield* text(`${api}/users`)).toBe("7 on;7 on;")
    })
  )

  if (version === 3) return

  it.scopedLive("keeps them as the result of a streaming HttpApi endpoint", () =>
    Effect.gen(function* () {
      const handler = Effect.succeed((yield* open).bytes)
      for (const app of [PoolHttp.orUnavailable(asTenant(1)(handler)), asTenant(1)(PoolHttp.orUnavailable(handler))])
        expect(yield* text(`${yield* serveStreamingApi(() => app)}/users`)).toBe("1 on;1 on;")
    })
  )
})
