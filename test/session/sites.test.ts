// The pool's clock stands still here, so its allowance for recording lines stays spent.
import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, nanosMethod } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { eventually, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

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

  it.scopedLive("records a borrow from Promise code, or else the line of a rare statement in it", () =>
    Effect.gen(function* () {
      const pool = yield* flooded
      const promised = Pool.from(pool)
      const borrows = Array.from({ length: 40 }, () => promised.connect())
      const line = here(-1)
      const sites = []
      for (const borrow of borrows) {
        const client = yield* Effect.promise(() => borrow)
        if (sites.length === 30) yield* Effect.promise(() => client.query({ text: "SELECT 'rare'" }))
        yield* Effect.promise(() => client.query("SELECT 1"))
        sites.push(yield* holderOf(pool))
        client.release()
      }
      expect(sites[0]).toContain(line)
      expect(sites[30]).toMatch(new RegExp(`^/.*${here(-6)}.* \\(a statement of the loan\\)$`))
      // One in four is recorded, since a loan that runs nothing would have no line at all.
      expect(sites.slice(32, 36).filter((site) => site.startsWith("/"))).toEqual([expect.stringContaining(line)])
      expect(sites[39]).toMatch(/^an unrecorded line \(the same statement was seen at .+\)$/)
      expect(sites[39]).toContain(here(-9))
    })
  )

  it.scopedLive("shows a skipped transaction of an SQL client by its statement's line", () =>
    Effect.gen(function* () {
      const clock = Object.create(yield* Effect.clock, { [nanosMethod]: { value: () => 0n } })
      const { sql, context } = yield* Effect.withClock(
        connect(PgSql, server.url, { maxSize: 1, closeTimeout: 0 }),
        clock
      )
      const pool = Context.get(context, PgPool.PgPool)
      for (let call = 0; call < 6_000; call++) pool.query(SLOW)
      yield* pool.suspend
      yield* Effect.forkScoped(pool.use(() => Effect.void))
      yield* eventually(pool.stats, ({ pending }) => expect(pending).toBe(1))
      yield* Effect.forkScoped(sql.withTransaction(sql`SELECT pg_sleep(30)`))
      const line = here(-1)
      yield* pool.resume
      yield* eventually(holderOf(pool), (site) => expect(site).toMatch(new RegExp(`${line}.* \\(a statement of`)))
    })
  )
})
