// A connect here takes most of the default connectTimeout, so these tests do not share a process with busy ones.
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { Pool } from "effect-connection-pool/pg"
import { mariadb, postgres } from "../support/databases.js"
import { ask, proxyTo, useServer } from "../support/live.js"

describe.concurrent.each([postgres, mariadb])("a distant $name", (db) => {
  const server = useServer(db.start)

  it.scopedLive("round trips of more than a second are served, on the same connections", () =>
    Effect.gen(function* () {
      const proxy = Object.assign(yield* proxyTo(server), { delay: 550 })
      const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1 })
      for (let call = 0; call < 3; call++) expect(yield* Effect.delay(ask(pool, "SELECT 1 AS value"), 1_500)).toBe(1)
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  if (db !== postgres) return

  it.scopedLive("Pool's first caller waits for a distant server", () =>
    Effect.gen(function* () {
      const proxy = Object.assign(yield* proxyTo(server), { delay: 550 })
      const pool = new Pool({ connectionString: server.urlAt(proxy.port), max: 1 })
      yield* Effect.addFinalizer(() => Effect.promise(() => pool.end()))
      expect((yield* Effect.promise(() => pool.query("SELECT 1 AS n"))).rows).toEqual([{ n: 1 }])
    })
  )
})
