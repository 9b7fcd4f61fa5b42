import dns from "node:dns"
import { once } from "node:events"
import { connect, createServer } from "node:net"
import { describe, expect, it, vi } from "@effect/vitest"
import { Effect, Fiber } from "#support/effect"
import mysql from "mysql2/promise"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { withLogs, withoutLongWaits } from "../support/logs.js"

const CANCEL_REQUEST = 80877102

/** Closes a CancelRequest's socket at once, and passes the request on later, as some hosted proxies do. */
const hastyProxy = (server) =>
  Effect.acquireRelease(
    Effect.promise(async () => {
      const proxy = createServer({ noDelay: true }, (client) =>
        client
          .on("error", () => {})
          .once("data", (first) => {
            const upstream = connect({ port: server.port, host: "127.0.0.1", noDelay: true }).on("error", () => {})
            if (first.readInt32BE(4) !== CANCEL_REQUEST)
              return (upstream.write(first), client.pipe(upstream).pipe(client))
            proxy.cancels++
            client.end()
            setTimeout(() => upstream.end(first), 150)
          })
      )
      await once(proxy.listen(0, "127.0.0.1"), "listening")
      return Object.assign(proxy, { cancels: 0 })
    }),
    (proxy) => Effect.sync(() => proxy.close())
  )

describe.each([postgres, mariadb])("cancelling on $name", (db) => {
  const server = useServer(
    db.start,
    "CREATE TABLE items (n int); INSERT INTO items VALUES (0)",
    "GRANT ALL ON items TO app"
  )
  const sessionsRunning = (text) =>
    Effect.map(server.sql(db.sessions), (rows) => rows.filter(({ running }) => running === text))
  const until = (text, count) => eventually(sessionsRunning(text), (rows) => expect(rows).toHaveLength(count))
  const interrupt = (pool, text) =>
    Effect.flatMap(Effect.fork(ask(pool, text)), (fiber) => Effect.zipRight(until(text, 1), Fiber.interrupt(fiber)))
  const limitedTo = (count) =>
    Effect.zipRight(
      eventually(server.sql(db.sessions), (rows) => expect(rows).toEqual([])),
      server.during(db.limitConnections(count), db.limitConnections(undefined))
    )

  it.scopedLive("a cancel goes to the server that was reached, wherever its name leads by then", () =>
    Effect.gen(function* () {
      // The pool asks whether the name has several addresses, and then the socket looks it up.
      const answers = ["127.0.0.1", "127.0.0.1"]
      const lookup = vi.spyOn(dns, "lookup").mockImplementation((_, { all }, callback) => {
        const address = answers.shift() ?? "127.0.0.2"
        process.nextTick(callback, null, all ? [{ address, family: 4 }] : address, 4)
      })
      yield* Effect.addFinalizer(() => Effect.sync(() => lookup.mockRestore()))
      const url = `${server.url.replace("127.0.0.1", "localhost")}?sslmode=verify-full&sslrootcert=${server.caFile}`
      const pool = yield* db.Pool.make({ url, maxSize: 1 })
      yield* Effect.zipRight(interrupt(pool, db.sleep(31)), until(db.sleep(31), 0))
      expect([yield* ask(pool, "SELECT 1 AS value"), lookup.mock.calls.length]).toEqual([1, 2])
    })
  )

  it.live("at the connection limit, an interrupted write is still stopped", () =>
    withLogs(function* (logs) {
      yield* limitedTo(2)
      const pool = yield* db.Pool.make({ url: server.url, maxSize: 2 })
      yield* eventually(pool.stats, ({ idle }) => expect(idle).toBe(2))
      const update = `UPDATE items SET n = 1 + (${db.sleep(32)})`
      yield* Effect.zipRight(interrupt(pool, update), until(update, 0))
      expect([
        yield* ask(pool, "SELECT n AS value FROM items"),
        (yield* pool.stats).opened,
        withoutLongWaits(logs)
      ]).toEqual([0, 2, []])
    })
  )

  it.scopedLive("many cancels share one extra connection", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 5 })
      yield* eventually(pool.stats, ({ idle }) => expect(idle).toBe(5))
      const fibers = yield* Effect.replicateEffect(Effect.fork(ask(pool, db.sleep(33))), 5)
      yield* Effect.all([until(db.sleep(33), 5), Fiber.interruptAll(fibers), until(db.sleep(33), 0)])
      expect(proxy.accepted).toBe(6)
      yield* eventually(Effect.void, () => expect(proxy.openSockets()).toBe(5))
    })
  )

  if (db === postgres) {
    it.scopedLive("a cancel that a proxy passes on late never hits the next borrower", () =>
      Effect.gen(function* () {
        const proxy = yield* hastyProxy(server)
        const overtaken = (pool) =>
          Effect.gen(function* () {
            yield* Effect.ignore(Effect.timeout(ask(pool, db.sleep(0.12)), 10))
            expect(yield* ask(pool, db.sleep(0.5))).toBe(0)
          })
        const url = server.urlAt(proxy.address().port)
        yield* Effect.scoped(Effect.flatMap(db.Pool.make({ url, maxSize: 1 }), overtaken))
        // The server allows no second login, so only a CancelRequest can stop the statement.
        yield* limitedTo(1)
        yield* overtaken(yield* db.Pool.make({ url, maxSize: 1 }))
        expect(proxy.cancels).toBeGreaterThan(0)
      })
    )
    return
  }

  it.live("a cancel that fails is logged", () =>
    withLogs(function* (logs) {
      yield* limitedTo(1)
      const pool = yield* db.Pool.make({ url: server.url, maxSize: 1, waitTimeout: 100 })
      yield* interrupt(pool, db.sleep(3))
      yield* eventually(Effect.void, () =>
        expect(logs).toContainEqual(expect.stringMatching(/^WARN.*could not be cancelled.*max_connections_per_hour/))
      )
    })
  )

  it.scopedLive("after a restart, another client with our old id is left alone", () =>
    Effect.gen(function* () {
      // Through the Unix socket, every client has the same address.
      const proxy = yield* proxyTo({ port: server.socket })
      const pool = yield* db.Pool.make({ url: server.urlAt(proxy.port), maxSize: 1, silenceCheckInterval: Infinity })
      const connection = yield* pool.get
      const id = yield* valueOf(connection, db.sessionId)
      proxy.stall()
      const stalled = yield* Effect.fork(connection.query("SELECT 1"))
      yield* Effect.all([Effect.sleep(1_000), Effect.promise(server.stop), Effect.promise(server.start)])
      const otherClient = yield* Effect.promise(async () => {
        for (let attempt = 0; attempt < id; attempt++) {
          const other = await mysql.createConnection({ uri: server.url, socketPath: server.socket })
          if (other.threadId === id) return other
          await other.end()
        }
      })
      const sleeping = otherClient.query(db.sleep(1.5))
      yield* Fiber.interrupt(stalled)
      expect((yield* Effect.promise(() => sleeping))[0]).toEqual([{ value: 0 }])
      yield* Effect.promise(() => otherClient.end())
    })
  )
})
