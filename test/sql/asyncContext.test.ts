import { AsyncLocalStorage } from "node:async_hooks"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Stream } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { useServer } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

const store = new AsyncLocalStorage()
const requests = ["a", "b", "c", "d"]
const current = Effect.sync(() => store.getStore())

/** Runs one request for each name at once, and gives the stores that each has seen. */
const inEachStore = (handle) =>
  Effect.promise(() => Promise.all(requests.map((name) => store.run(name, () => Effect.runPromise(handle(name))))))
const ownStores = (count) => requests.map((name) => Array(count).fill(name))

it.scopedLive("a borrower that has waited goes on in its own async context", () =>
  Effect.gen(function* () {
    const pool = yield* ConnectionPool.make({ acquire: Effect.succeed({}), maxSize: 1 })
    const hold = Effect.delay(current, 5)
    const seen = yield* inEachStore(() =>
      Effect.all([pool.use(() => hold), Effect.scoped(Effect.andThen(pool.get, hold))])
    )
    expect(seen).toEqual(ownStores(2))
  })
)

describe.each([pgSql, mysqlSql])("$name", (db) => {
  const server = useServer(db.start)

  it.scopedLive("requests on one connection each keep their async context, in statements and between them", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(db.ours, server.url, { maxConnections: 1 })
      const read = Effect.andThen(sql`SELECT ${1} AS one`, current)
      const streamed = Effect.map(
        Stream.runCollect(Stream.mapEffect(sql.unsafe(db.series(2_000)).stream, () => current)),
        (stores) => [...new Set(stores)]
      )
      const together = sql.withTransaction(Effect.all([read, read], { concurrency: 2 }))
      const handle = () => Effect.all([read, read, read, read, together, streamed, current])
      expect((yield* inEachStore(handle)).map((seen) => seen.flat())).toEqual(ownStores(8))
    })
  )
})
