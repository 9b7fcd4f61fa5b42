import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, Scope } from "#support/effect"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer, valueOf } from "../support/live.js"

describe.each([postgres, mariadb])("faults on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int PRIMARY KEY)", "GRANT ALL ON items TO app")
  const poolOf = (options) =>
    Effect.tap(db.Pool.make({ url: server.url, ...options }), (pool) =>
      eventually(pool.stats, (stats) => expect(stats.idle).toBe(stats.minSize))
    )
  const running = (sql) => Effect.map(server.sql(db.sessions), (rows) => rows.filter((row) => row.running === sql))
  const untilRunning = (sql) => eventually(running(sql), (rows) => expect(rows).toHaveLength(1))
  const untilStopped = (sql) => eventually(running(sql), (rows) => expect(rows).toEqual([]))
  const burst = (pool) => Effect.forEach(Array(30), () => ask(pool, "SELECT 1 AS value"), { concurrency: "unbounded" })

  it.scopedLive("no caller notices when the server kills idle connections", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf()
      const ids = (yield* server.sql(db.sessions)).map(({ id }) => id)
      yield* server.sql(ids.map(db.kill).join(";"))
      yield* eventually(server.sql(db.sessions), (rows) =>
        expect(rows.filter(({ id }) => ids.includes(id))).toEqual([])
      )
      expect(yield* burst(pool)).toEqual(Array(30).fill(1))
      yield* eventually(pool.stats, (stats) => expect(stats).toMatchObject({ idle: 10, closed: 10 }))
    })
  )

  it.scopedLive("no caller notices the server's idle timeout", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ maxSize: 2, onConnect: (connection) => connection.query(db.idleTimeout) })
      yield* eventually(pool.stats, (stats) => expect(stats.closed).toBeGreaterThan(0))
      expect(yield* burst(pool)).toEqual(Array(30).fill(1))
    })
  )

  it.scopedLive("a killed borrower alone gets a typed error, during a query or between two", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ maxSize: 3 })
      const bystander = yield* Effect.fork(ask(pool, db.sleep(0.5)))
      const victim = yield* Effect.fork(pool.use((c) => Effect.zipRight(c.query("BEGIN"), c.query(db.sleep(30)))))
      yield* server.sql(db.kill((yield* untilRunning(db.sleep(30)))[0].id))
      const error = yield* Effect.flip(Fiber.join(victim))
      expect(error).toMatchObject({
        _tag: "QueryError",
        reason: "connection-lost",
        message: expect.stringContaining("Nothing of the statement, or of a transaction that it was in, was stored")
      })

      const between = pool.use((connection) =>
        Effect.gen(function* () {
          yield* connection.query("BEGIN")
          yield* server.sql(db.kill(yield* valueOf(connection, db.sessionId)))
          yield* eventually(pool.stats, (stats) => expect(stats.closed).toBe(2))
          yield* connection.query("COMMIT")
        })
      )
      expect((yield* Effect.flip(between)).message).toContain("was not sent")
      expect(yield* Fiber.join(bystander)).toBe(0)
    })
  )

  it.scopedLive("a cut socket fails its query, which is then stopped on the server", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* poolOf({ url: server.urlAt(proxy.port), maxSize: 1 })
      const victim = yield* Effect.fork(ask(pool, db.sleep(41)))
      yield* untilRunning(db.sleep(41))
      proxy.cut()
      expect((yield* Effect.flip(Fiber.join(victim))).reason).toBe("connection-lost")
      yield* untilStopped(db.sleep(41))
    })
  )

  it.scopedLive("a restart under load fails only the work in flight", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ waitTimeout: "1 minute" })
      const results = []
      const worker = Effect.forever(
        Effect.map(Effect.either(ask(pool, db.sleep(0.01))), (result) => results.push(result))
      )
      // On a busy machine PostgreSQL can answer all the short statements first, so one long one is surely in flight.
      if (db === postgres) {
        const long = Effect.map(Effect.either(ask(pool, db.sleep(42))), (result) => results.push(result))
        yield* Effect.zipRight(Effect.forkScoped(long), untilRunning(db.sleep(42)))
      }
      yield* Effect.forEach(Array(40), () => Effect.forkScoped(worker))
      yield* Effect.all([
        eventually(pool.stats, () => expect(results.length).toBeGreaterThan(100)),
        Effect.promise(server.stop),
        Effect.sleep(300),
        Effect.promise(server.start)
      ])
      const before = results.length
      yield* eventually(pool.stats, (stats) => expect([stats.total, results.length > before + 100]).toEqual([10, true]))
      const errors = results.flatMap((result) => result.left ?? [])
      expect(new Set(errors.map((error) => error.reason))).toEqual(new Set(["connection-lost"]))
      expect(errors.length).toBeLessThanOrEqual((yield* pool.stats).closed)
    })
  )

  it.scopedLive("interrupting a query on a full pool stops it on the server, and keeps the connection", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ maxSize: 1 })
      for (const run of [
        (c) => c.query(db.sleep(42)),
        (c) => Effect.tryPromise(() => db.rawQuery(c.client, db.sleep(42)))
      ]) {
        const victim = yield* Effect.fork(pool.use(run))
        yield* untilRunning(db.sleep(42))
        const next = yield* Effect.fork(ask(pool, db.sleep(0.2)))
        expect(Exit.isInterrupted(yield* Fiber.interrupt(victim))).toBe(true)
        expect(yield* Fiber.join(next)).toBe(0)
        expect(yield* running(db.sleep(42))).toEqual([])
      }
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  it.scopedLive("a cancel that arrives late never hits a later statement", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* poolOf({ url: server.urlAt(proxy.port), maxSize: 1 })
      // Only new sockets are delayed, so each cancel arrives long after its statement has ended.
      proxy.delay = 25
      const overtaken = (connection) => Effect.ignore(Effect.timeout(connection.query(db.sleep(0.015)), 5))
      for (let round = 0; round < 3; round++) {
        yield* pool.use(overtaken)
        expect(yield* ask(pool, db.sleep(0.4))).toBe(0)
        const raw = yield* pool.use((connection) =>
          Effect.zipRight(
            overtaken(connection),
            Effect.promise(() => db.rawQuery(connection.client, db.sleep(0.4)))
          )
        )
        expect((raw.rows ?? raw)[0].value).toBe(0)
      }
      expect(proxy.accepted).toBeGreaterThan(1)
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  it.scopedLive("a cancel that overtakes its statement is sent again", () =>
    Effect.gen(function* () {
      const proxy = Object.assign(yield* proxyTo(server), { delay: 80 })
      const pool = yield* poolOf({ url: server.urlAt(proxy.port), maxSize: 1, validateAfter: Infinity })
      proxy.delay = 0
      yield* Effect.ignore(Effect.timeout(ask(pool, db.sleep(43)), 5))
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
      expect([yield* running(db.sleep(43)), (yield* pool.stats).opened]).toEqual([[], 1])
    })
  )

  it.scopedLive("interrupting a statement that is queued on a connection spares the one that is running", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ maxSize: 1 })
      const both = (connection) =>
        Effect.all(
          [
            valueOf(connection, db.sleep(0.2)),
            Effect.ignore(Effect.timeout(connection.query("INSERT INTO items VALUES (1)"), 20))
          ],
          {
            concurrency: 2
          }
        )
      expect((yield* pool.use(both))[0]).toBe(0)
      expect(yield* ask(pool, "SELECT id AS value FROM items WHERE id = 1")).toBeUndefined()
    })
  )

  it.scopedLive("queryTimeout cancels on the server, even in an uninterruptible region", () =>
    Effect.gen(function* () {
      const pool = yield* poolOf({ maxSize: 1, queryTimeout: "300 millis" })
      expect((yield* Effect.flip(Effect.uninterruptible(ask(pool, db.sleep(44))))).reason).toBe("timeout")
      expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
      expect(yield* running(db.sleep(44))).toEqual([])
    })
  )

  it.scopedLive("closing the pool stops a stuck borrower's query, and leaves no session", () =>
    Effect.gen(function* () {
      const scope = yield* Scope.make()
      const pool = yield* Scope.extend(poolOf({ closeTimeout: 50 }), scope)
      const stuck = yield* Effect.fork(ask(pool, db.sleep(45)))
      yield* untilRunning(db.sleep(45))
      yield* Scope.close(scope, Exit.void)
      expect((yield* Effect.flip(Fiber.join(stuck))).reason).toBe("connection-lost")
      yield* eventually(server.sql(db.sessions), (rows) => expect(rows).toEqual([]))
    })
  )

  describe("silence", () => {
    const stallable = (options) =>
      Effect.gen(function* () {
        const proxy = yield* proxyTo(server)
        return { proxy, pool: yield* poolOf({ url: server.urlAt(proxy.port), ...options }) }
      })

    it.scopedLive(
      "an idle pool whose sockets have gone silent serves its next borrower",
      () =>
        Effect.gen(function* () {
          const { proxy, pool } = yield* stallable()
          proxy.stall()
          yield* Effect.sleep(600)
          expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "a query on a silent socket fails, and its session's locks are freed",
      () =>
        Effect.gen(function* () {
          const { proxy, pool } = yield* stallable({ maxSize: 1 })
          const doomed = pool.use((connection) =>
            Effect.gen(function* () {
              yield* Effect.all([connection.query("BEGIN"), connection.query("INSERT INTO items VALUES (2)")])
              proxy.stall()
              yield* connection.query("COMMIT")
            })
          )
          expect((yield* Effect.flip(Effect.timeout(doomed, "30 seconds"))).reason).toBe("connection-lost")
          yield* ask(pool, "INSERT INTO items VALUES (2)")
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "a transaction given up on a silent socket has its locks freed too",
      () =>
        Effect.gen(function* () {
          const { proxy, pool } = yield* stallable({ maxSize: 1 })
          const insert = "INSERT INTO items VALUES (3)"
          yield* Effect.flip(
            pool.use(({ query }) =>
              Effect.all([query("BEGIN"), query(insert), Effect.sync(proxy.stall), Effect.fail("no")])
            )
          )
          yield* pool.use(({ query }) => query(insert), { waitTimeout: "30 seconds" })
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "a raw query on a silent socket fails",
      () =>
        Effect.gen(function* () {
          const { proxy, pool } = yield* stallable({ maxSize: 1 })
          const doomed = pool.use(({ client }) =>
            Effect.tryPromise(() => (proxy.stall(), db.rawQuery(client, "SELECT 1")))
          )
          expect((yield* Effect.flip(Effect.timeout(doomed, "30 seconds"))).cause.message).toContain("never came")
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "a slow query on a live server runs on",
      () =>
        Effect.gen(function* () {
          const { proxy, pool } = yield* stallable({ maxSize: 1 })
          expect(yield* ask(pool, db.sleep(12.5))).toBe(0)
          expect(proxy.accepted).toBeGreaterThan(1)
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "a server that accepts and never answers gives ConnectError, and no socket is left",
      () =>
        Effect.gen(function* () {
          const proxy = Object.assign(yield* proxyTo(server), { silent: true })
          expect((yield* Effect.flip(db.Pool.make({ url: server.urlAt(proxy.port) })))._tag).toBe("ConnectError")
          yield* eventually(Effect.void, () => expect([proxy.accepted, proxy.openSockets()]).toEqual([1, 0]))
        }),
      { concurrent: true }
    )

    it.scopedLive(
      "later it gives WaitTimeoutError, and no socket is left",
      () =>
        Effect.gen(function* () {
          const scope = yield* Scope.make()
          const proxy = yield* proxyTo(server)
          const pool = yield* Scope.extend(poolOf({ url: server.urlAt(proxy.port), maxSize: 2 }), scope)
          proxy.silent = true
          proxy.cut()
          yield* eventually(pool.stats, (stats) => expect(stats.total).toBe(0))
          expect(yield* Effect.flip(ask(pool, "SELECT 1"))).toMatchObject({
            _tag: "WaitTimeoutError",
            diagnosis: { verdict: "unreachable" }
          })
          yield* Scope.close(scope, Exit.void)
          yield* eventually(Effect.void, () => expect(proxy.openSockets()).toBe(0))
        }),
      { concurrent: true }
    )
  })
})
