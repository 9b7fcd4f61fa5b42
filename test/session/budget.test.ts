import { once } from "node:events"
import { createServer } from "node:net"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, LayerMap } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { PgPool } from "effect-connection-pool/pg"
import { mariadb, postgres } from "../support/databases.js"
import { ask, bouncerTo, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"

describe("a server with max_connections of 30", () => {
  const server = useServer(() => startPostgres({ settings: ["max_connections=30"] }))
  const tenants = Array.from({ length: 300 }, (_, index) => `tenant_${index}`)

  it.scopedLive(
    "serves 300 tenant databases through a budget of 20",
    () =>
      Effect.gen(function* () {
        const create = (name) => server.sql(`CREATE DATABASE ${name} STRATEGY FILE_COPY`)
        yield* Effect.forEach(tenants, create, { concurrency: 4 })
        const budget = yield* ConnectionPool.makeBudget({ maxSize: 20 })
        const pools = yield* LayerMap.make(
          (name) => PgPool.layer({ url: server.url.replace(/app$/, name), name, budget, waitTimeout: "30 seconds" }),
          { idleTimeToLive: "1 minute" }
        )
        const which = Effect.flatMap(PgPool.PgPool, (pool) =>
          Effect.all([valueOf(pool, "SELECT current_database() AS value"), pool.stats])
        )
        const counts = []
        const count = "SELECT count(*)::int FROM pg_stat_activity WHERE usename = 'app'"
        // `server.sql` logs in for each call, which in a loop would keep a core busy.
        const admin = yield* PgPool.make({ url: server.url.replace(/app:.*@/, "postgres@"), maxSize: 1 })
        const sample = Effect.map(admin.query(count), ({ rows }) => counts.push(rows[0].count))
        yield* Effect.forkScoped(Effect.forever(Effect.delay(sample, 10)))
        const requests = [...tenants, ...tenants.toReversed()]
        const answers = yield* Effect.forEach(requests, (name) => Effect.provide(which, pools.get(name)), {
          concurrency: 60
        })
        expect(answers.map(([name, { connectFailures }]) => [name, connectFailures])).toEqual(
          requests.map((name) => [name, 0])
        )
        expect(Math.max(...counts)).toBeLessThanOrEqual(20)
        expect(Math.max(...counts)).toBeGreaterThan(5)
      }),
    300_000
  )
})

describe.each([postgres, mariadb])("a spent budget on $name", (db) => {
  const server = useServer(db.start)

  it.scopedLive("opens nothing beyond it to ask after a slow statement, nor to cancel one", () =>
    Effect.gen(function* () {
      // On MySQL one permit is kept for the login that cancels.
      const maxSize = db === postgres ? 2 : 3
      const budget = yield* ConnectionPool.makeBudget({ maxSize })
      const open = db.Pool.make({ url: server.url, budget, silenceCheckInterval: 100 })
      const [slow, other] = [yield* open, yield* open]
      const counts = []
      yield* Effect.forkScoped(
        Effect.forever(
          Effect.delay(
            Effect.map(server.sql(db.sessions), ({ length }) => counts.push(length)),
            10
          )
        )
      )
      yield* Effect.all([ask(slow, db.sleep(1.8)), ask(other, db.sleep(1.8))], { concurrency: 2 })
      expect(Math.max(...counts)).toBe(2)
      yield* Effect.exit(Effect.timeout(ask(slow, db.sleep(30)), 100))
      yield* eventually(server.sql(db.sessions), (all) =>
        expect(all.filter(({ running }) => running?.includes("30"))).toEqual([])
      )
      expect(Number(yield* ask(slow, "SELECT 1 AS value"))).toBe(1)
      expect(Math.max(...counts)).toBeLessThanOrEqual(maxSize)
    })
  )

  it.scopedLive("cancels within it, when several pools keep every connection busy", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const budget = yield* ConnectionPool.makeBudget({ maxSize: 4 })
      const pools = yield* Effect.replicateEffect(db.Pool.make({ url: server.urlAt(proxy.port), budget }), 3)
      const slow = Effect.all(
        [...pools, ...pools].map((pool) => ask(pool, db.sleep(30))),
        { concurrency: 6 }
      )
      const fiber = yield* Effect.fork(slow)
      const running = (count) =>
        eventually(server.sql(db.sessions), (all) =>
          expect(all.filter(({ running }) => running?.includes("30"))).toHaveLength(count)
        )
      yield* running(db === postgres ? 4 : 3)
      const open = []
      const sample = Effect.map(budget.stats, (stats) =>
        open.push(stats.open, db === postgres ? 0 : proxy.openSockets())
      )
      yield* Effect.forkScoped(Effect.forever(Effect.delay(sample, 1)))
      yield* Effect.zipRight(Fiber.interrupt(fiber), running(0))
      expect(Math.max(...open)).toBeLessThanOrEqual(4)
    })
  )

  it.scopedLive("stops a write that has timed out, even when every permit is taken", () =>
    Effect.gen(function* () {
      yield* server.sql("CREATE TABLE slow (id int); GRANT ALL ON slow TO app")
      const budget = yield* ConnectionPool.makeBudget({ maxSize: 1 })
      const pool = yield* db.Pool.make({ url: server.url, budget, queryTimeout: 100 })
      // Oracle's MySQL takes a KILL during a lone SLEEP for the end of that sleep, and lets the statement succeed.
      const insert = `INSERT INTO slow ${db.sleep(3)} UNION ALL ${db.sleep(3)}`
      expect((yield* Effect.flip(pool.query(insert))).reason).toBe("timeout")
      yield* eventually(server.sql(db.sessions), (all) => expect(all.filter(({ running }) => running)).toEqual([]))
      yield* eventually(budget.stats, ({ open }) => expect(open).toBeLessThanOrEqual(1))
      expect(yield* server.sql("SELECT * FROM slow")).toEqual([])
    })
  )

  it.scopedLive("takes permits back from tenants whose server never answers", () =>
    Effect.gen(function* () {
      const silent = createServer(() => {}).listen(0, "127.0.0.1")
      yield* Effect.acquireRelease(
        Effect.promise(() => once(silent, "listening")),
        () => Effect.sync(() => void silent.close())
      )
      const budget = yield* ConnectionPool.makeBudget({ maxSize: 2 })
      for (let count = 0; count < 3; count++) {
        const dead = yield* db.Pool.make({
          url: server.urlAt(silent.address().port),
          budget,
          connectTimeout: "1 minute"
        })
        yield* Effect.forkScoped(Effect.forever(Effect.exit(ask(dead, "SELECT 1"))))
      }
      const healthy = yield* db.Pool.make({ url: server.url, budget, waitTimeout: "10 seconds" })
      for (let round = 0; round < 2; round++)
        expect(Number(yield* Effect.delay(ask(healthy, "SELECT 1 AS value"), 300))).toBe(1)
    })
  )

  if (db === postgres) {
    it.scopedLive("keeps loans apart behind PgBouncer, which it has no permit to probe", () =>
      Effect.gen(function* () {
        const { url } = yield* bouncerTo(server, 1)
        const budget = yield* ConnectionPool.makeBudget({ maxSize: 1 })
        const pool = yield* PgPool.make({ url, budget })
        const own = yield* pool.use((it) =>
          Effect.andThen(it.query(db.setVariable("mine")), valueOf(it, db.getVariable))
        )
        expect([own, yield* ask(pool, db.getVariable)]).toEqual(["mine", null])
      })
    )
  }
})
