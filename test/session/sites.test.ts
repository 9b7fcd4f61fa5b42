// The pool's clock stands still here, so its allowance for recording lines stays spent.
import { describe, expect, it } from "@effect/vitest"
import { Effect, nanosMethod } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { eventually, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"

const SLOW = "SELECT pg_sleep(30)"

describe("a database pool with thousands of calls a second", () => {
  const server = useServer(startPostgres)
  const busyLine = here(4)
  const flooded = Effect.gen(function* () {
    const clock = Object.create(yield* Effect.clock, { [nanosMethod]: { value: () => 0n } })
    const pool = yield* Effect.withClock(PgPool.make({ url: server.url, maxSize: 1, closeTimeout: 0 }), clock)
    for (let call = 0; call < 6_000; call++) pool.query(SLOW)
    return pool
  })
  const holderOf = (pool) =>
    Effect.map(
      eventually(pool.diagnose, ({ holders }) => expect(holders).toHaveLength(1)),
      ({ holders }) => holders[0].site
    )

  it.scopedLive("does not give a skipped statement the line of another with the same text", () =>
    Effect.gen(function* () {
      const pool = yield* flooded
      yield* Effect.forkScoped(pool.query(SLOW))
      const site = yield* holderOf(pool)
      expect(site).toMatch(/^an unrecorded line \(the same statement was seen at .+\)$/)
      expect(site).toContain(busyLine)
    })
  )

  it.scopedLive("records a rare statement", () =>
    Effect.gen(function* () {
      const pool = yield* flooded
      yield* Effect.forkScoped(pool.query(`${SLOW} AS rare`))
      expect(yield* holderOf(pool)).toMatch(new RegExp(`^/.*${here(-1)}`))
    })
  )

  it.scopedLive("records a borrow from Promise code, or else shows its latest statement", () =>
    Effect.gen(function* () {
      const pool = yield* flooded
      const promised = Pool.from(pool)
      const borrows = [promised.connect(), promised.connect(), promised.connect()]
      const line = here(-1)
      const sites = []
      for (const borrow of borrows) {
        const client = yield* Effect.promise(() => borrow)
        yield* Effect.promise(() => client.query("SELECT 1"))
        sites.push(yield* holderOf(pool))
        client.release()
      }
      expect(sites[0]).toContain(line)
      expect(sites[2]).toBe('an unrecorded line with the statement "SELECT ?"')
    })
  )
})
