import { describe, expect } from "@effect/vitest"
import { Effect, Fiber } from "effect"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, test, useServer, valueOf } from "../support/live.js"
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

  test("when the first host goes silent, its queries fail and the second serves", function* () {
    const [first, second] = [yield* proxyTo(server), yield* proxyTo(server)]
    const pool = yield* Effect.tap(db.Pool.make({ url: server.urlAt(first.port, second.port) }), full)
    const sleep = db.sleep(1.01)
    const doomed = yield* Effect.replicateEffect(Effect.fork(failure(ask(pool, sleep))), 10)
    yield* eventually(server.sql(db.sessions), (rows) => expect(rows.map((row) => row.running)).toContain(sleep))
    yield* partition(first)
    expect((yield* Fiber.joinAll(doomed)).map((error) => error.reason)).toEqual(Array(10).fill("connection-lost"))
    expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
    expect(second.accepted).toBeGreaterThan(0)
  })

  test("a server that refuses the probe is alive, and its slow query runs on", function* () {
    const { proxy, pool } = yield* behindProxy({ silenceCheckInterval: 500 })
    proxy.rewrite = (sent) => (sent.includes("app\0") ? sent.replace("app\0", "bad\0") : sent)
    expect(yield* ask(pool, db.sleep(9))).toBe(0)
    expect(proxy.accepted).toBeGreaterThan(2)
  })

  test("a way that is shut to new connections only costs no query", function* () {
    const { proxy, pool } = yield* behindProxy({ maxSize: 2, silenceCheckInterval: 500 })
    proxy.silent = true
    expect(yield* ask(pool, db.sleep(14))).toBe(0)
    expect(proxy.accepted).toBeGreaterThan(2)
  })

  test("a large value on a silent socket fails", function* () {
    const { proxy, pool } = yield* behindProxy({ validateAfter: Infinity })
    proxy.stall()
    expect((yield* failure(lengthOf(pool, 10e6))).reason).toBe("connection-lost")
  })

  test("a slow upload finishes", function* () {
    const { proxy, pool } = yield* behindProxy()
    proxy.uploadRate = 100e3
    expect(yield* lengthOf(pool, 1.5e6)).toBe(1.5e6)
  })

  test("round trips of more than a second are served, on the same connections", function* () {
    const proxy = Object.assign(yield* proxyTo(server), { delay: 550 })
    const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1 })
    for (let call = 0; call < 3; call++) expect(yield* Effect.delay(ask(pool, "SELECT 1 AS value"), 1_500)).toBe(1)
    expect((yield* pool.stats).opened).toBe(1)
  })

  test("a slow query runs on behind a balancer whose servers report one address", function* () {
    const other = yield* started(db.start)
    const socketOf = ({ socket, port }) => (db === postgres ? `${socket}/.s.PGSQL.${port}` : socket)
    const proxy = yield* proxyTo({ port: socketOf(server) })
    const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1, silenceCheckInterval: 500 })
    proxy.targetPort = socketOf(other)
    expect(yield* ask(pool, db.sleep(5))).toBe(0)
    expect(proxy.accepted).toBeGreaterThan(2)
  })

  if (db === postgres) {
    test("behind Pgpool-II a slow query runs on, a cancel arrives, and loans are clean", function* () {
      const replica = yield* started(() => startPostgres({ primary: server }))
      const { url } = yield* started(() => startPgpool(server, replica))
      const pool = yield* db.Pool.make({ url, maxSize: 1, silenceCheckInterval: 500 })
      // What travels with a cleaning goes to the primary.
      const onReplica = (sql) => pool.use((c) => Effect.zipRight(c.query("SELECT 1"), valueOf(c, sql)))
      expect(yield* onReplica("SELECT inet_server_port() AS value FROM pg_sleep(5)")).toBe(replica.port)
      yield* Effect.ignore(Effect.timeout(onReplica(db.sleep(46)), 500))
      yield* ask(pool, db.setVariable("left"))
      expect(yield* ask(pool, db.getVariable)).toBe(null)
      const sessions = Effect.promise(() => Promise.all([server, replica].map(({ admin }) => admin(db.sessions))))
      yield* eventually(sessions, (rows) => expect(rows.flat().map((row) => row.running)).not.toContain(db.sleep(46)))
      const script = ask(pool, "INSERT INTO items VALUES (1); DELETE FROM items; SELECT 2 AS value")
      const calls = Array(10)
        .fill([script, ask(pool, "SELECT 1 AS value")])
        .flat()
      expect(yield* Effect.all(calls, { concurrency: 4 })).toEqual(Array(10).fill([2, 1]).flat())
    })
  }
})
