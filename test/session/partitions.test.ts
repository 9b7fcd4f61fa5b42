import { describe, expect, it } from "@effect/vitest"
import { Effect, exitOf, Fiber } from "#support/effect"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { startPgpool, startPostgres } from "../support/postgres.js"

const full = (pool) => eventually(pool.stats, (stats) => expect(stats.idle).toBe(stats.minSize))
const failure = (effect) => Effect.flip(Effect.timeout(effect, "30 seconds"))
const started = (start) =>
  Effect.acquireRelease(Effect.promise(start), (server) => Effect.promise(() => server.remove()))

describe.concurrent.each([postgres, mariadb])("partitions and slow links on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int PRIMARY KEY)", "GRANT ALL ON items TO app")
  const behindProxy = (options) =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* Effect.tap(db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1, ...options }), full)
      return { proxy, pool }
    })
  const partition = (proxy) => Effect.sync(() => ((proxy.silent = true), proxy.stall()))
  const lengthOf = (pool, bytes) => ask(pool, `SELECT LENGTH(${db.parameter(1)}) AS value`, ["x".repeat(bytes)])

  it.scopedLive("when the first host goes silent, its queries fail and the second serves", () =>
    Effect.gen(function* () {
      const [first, second] = [yield* proxyTo(server), yield* proxyTo(server)]
      // Or it would get the connects that the first is slow to answer, as on a busy machine.
      second.silent = true
      const pool = yield* Effect.tap(db.Pool.make({ url: server.urlAt(first.port, second.port) }), full)
      const sleep = db.sleep(47)
      const doomed = yield* Effect.replicateEffect(Effect.fork(failure(ask(pool, sleep))), 10)
      yield* eventually(server.sql(db.sessions), (rows) =>
        expect(rows.filter((row) => row.running === sleep)).toHaveLength(10)
      )
      const { accepted } = second
      second.silent = false
      yield* partition(first)
      expect((yield* Fiber.joinAll(doomed)).map((error) => error.reason)).toEqual(Array(10).fill("connection-lost"))
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
      expect(second.accepted).toBeGreaterThan(accepted)
    })
  )

  it.scopedLive("a server that refuses the probe is alive, and its slow query runs on", () =>
    Effect.gen(function* () {
      const { proxy, pool } = yield* behindProxy({ silenceCheckInterval: 500 })
      proxy.rewrite = (sent) => (sent.includes("app\0") ? sent.replace("app\0", "bad\0") : sent)
      expect(yield* ask(pool, db.sleep(9))).toBe(0)
      expect(proxy.accepted).toBeGreaterThan(2)
    })
  )

  it.scopedLive("a way that is shut to new connections only costs no query", () =>
    Effect.gen(function* () {
      const { proxy, pool } = yield* behindProxy({ maxSize: 2, silenceCheckInterval: 500 })
      proxy.silent = true
      expect(yield* ask(pool, db.sleep(14))).toBe(0)
      expect(proxy.accepted).toBeGreaterThan(2)
    })
  )

  it.scopedLive("a large value on a silent socket fails", () =>
    Effect.gen(function* () {
      const { proxy, pool } = yield* behindProxy({ validateAfter: Infinity })
      proxy.stall()
      expect((yield* failure(lengthOf(pool, 100e3))).reason).toBe("connection-lost")
    })
  )

  it.scopedLive(
    "a value too large for the buffers of a silent socket ends at queryTimeout, and the pool recovers",
    () =>
      Effect.gen(function* () {
        const { proxy, pool } = yield* behindProxy({
          validateAfter: Infinity,
          queryTimeout: 2_000,
          waitTimeout: 30_000
        })
        proxy.stall()
        expect((yield* failure(lengthOf(pool, 10e6))).reason).toBe("timeout")
        expect(yield* lengthOf(pool, 1)).toBe(1)
      })
  )

  for (const [bytes, rate] of [
    [1.5e6, 100e3],
    [500e3, 20e3]
  ]) {
    it.scopedLive(`an upload at ${rate} bytes a second finishes, also behind a cleaning`, () =>
      Effect.gen(function* () {
        const { proxy, pool } = yield* behindProxy()
        proxy.uploadRate = rate
        expect(yield* Effect.zipRight(lengthOf(pool, 1), lengthOf(pool, bytes))).toBe(bytes)
      })
    )
  }

  it.scopedLive("a slow query runs on behind a balancer whose servers report one address", () =>
    Effect.gen(function* () {
      const other = yield* started(db.start)
      const socketOf = ({ socket, port }) => (db === postgres ? `${socket}/.s.PGSQL.${port}` : socket)
      const proxy = yield* proxyTo({ port: socketOf(server) })
      const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1, silenceCheckInterval: 500 })
      proxy.targetPort = socketOf(other)
      expect(yield* ask(pool, db.sleep(14))).toBe(0)
      expect(proxy.accepted).toBeGreaterThan(2)
    })
  )

  if (db === postgres) {
    const pgpool = Effect.gen(function* () {
      const replica = yield* started(() => startPostgres({ primary: server }))
      return { replica, url: (yield* started(() => startPgpool(server, replica))).url }
    })

    it.scopedLive("slow queries run on behind a Pgpool-II that has no room for the probe", () =>
      Effect.gen(function* () {
        // If a slow ping cost a connection, the probe could take the room that its replacement needs.
        const options = { maxSize: 4, silenceCheckInterval: 500, validateAfter: Infinity, pingTimeout: "30 seconds" }
        const pool = yield* db.Pool.make({ url: (yield* pgpool).url, ...options })
        const calls = Effect.replicateEffect(ask(pool, db.sleep(13)), 4, { concurrency: 4 })
        expect(yield* Effect.zipRight(full(pool), calls)).toEqual([0, 0, 0, 0])
      })
    )

    it.scopedLive(
      "behind Pgpool-II statements go where they would from pg, a cancel arrives, and loans are clean",
      () =>
        Effect.gen(function* () {
          const { url, replica } = yield* pgpool
          const pool = yield* db.Pool.make({ url, maxSize: 1, silenceCheckInterval: 500 })
          const loan = (...texts) => pool.use((c) => Effect.forEach(texts, (sql) => valueOf(c, sql)))
          expect(yield* ask(pool, "SELECT inet_server_port() AS value FROM pg_sleep(5)")).toBe(replica.port)
          for (let round = 0; round < 2; round++) {
            expect((yield* loan("PREPARE p AS SELECT 1 AS value", "EXECUTE p"))[1]).toBe(1)
            const setting = "SELECT set_config('app.x', 'left', false) AS value"
            expect(yield* loan(db.getVariable, setting, db.getVariable)).toEqual([null, "left", "left"])
            expect(yield* ask(pool, "INSERT INTO items VALUES (1); DELETE FROM items; SELECT 2 AS value")).toBe(2)
            expect(yield* ask(pool, "SELECT $1::int AS value", [3])).toBe(3)
          }
          expect((yield* pool.stats).opened).toBe(1)
          yield* Effect.ignore(Effect.timeout(ask(pool, db.sleep(46)), 500))
          yield* eventually(
            Effect.promise(() => replica.admin(db.sessions)),
            (rows) => expect(rows.map((row) => row.running)).not.toContain(db.sleep(46))
          )
        })
    )

    it.scopedLive("a cleaning that waits for a lock holds up no caller", () =>
      Effect.gen(function* () {
        const pool = yield* Effect.tap(db.Pool.make({ url: server.url, maxSize: 2 }), full)
        const locked = yield* pool.use((c) =>
          Effect.gen(function* () {
            const schema = yield* valueOf(
              c,
              "CREATE TEMP TABLE t (); SELECT pg_my_temp_schema()::regnamespace AS value"
            )
            const sql = `COMMENT ON TABLE ${String(schema)}.t IS NULL; SELECT pg_sleep(4)`
            const fiber = yield* Effect.forkScoped(server.sql(sql))
            const sleepers = server.sql(
              `SELECT FROM pg_stat_activity WHERE query = '${sql}' AND wait_event = 'PgSleep'`
            )
            return yield* Effect.as(
              eventually(sleepers, (rows) => expect(rows).toHaveLength(1)),
              fiber
            )
          })
        )
        yield* ask(pool, "SELECT 1")
        expect(exitOf(locked)).toBe(null)
        yield* Fiber.join(locked)
      })
    )
  }
})
