import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Stream } from "#support/effect"
import { PgSql } from "effect-connection-pool/sql-pg"
import { causeOf, payloadsOf } from "#support/sql"
import { eventually, proxyTo, useServer } from "../support/live.js"
import { withLogs } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

describe("listen and notify", () => {
  const server = useServer(startPostgres)
  const record = (stream) =>
    Effect.gen(function* () {
      const seen = []
      const fiber = yield* Effect.forkScoped(
        Stream.runForEach(stream, (event) => Effect.sync(() => seen.push(event.payload ?? event._tag ?? event)))
      )
      return { fiber, seen, until: (...expected) => eventually(Effect.void, () => expect(seen).toEqual(expected)) }
    })
  const sessions = Effect.map(server.sql("SELECT 1 FROM pg_stat_activity WHERE usename = 'app'"), (rows) => rows.length)

  it.scopedLive("channels share one connection outside the pool, which closes with the last listener", () =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(PgSql, server.url, { maxSize: 1 })
      const listen = (channel) => record(Stream.provideContext(PgSql.notifications(channel), context))
      const [a, twin, b] = [yield* listen("a"), yield* listen("a"), yield* listen('b"; --')]
      yield* Effect.forEach([a, twin, b], (listener) => listener.until("Listening"))
      yield* Fiber.interrupt(twin.fiber)
      yield* Effect.ignore(sql.withTransaction(Effect.zipRight(sql.notify("a", "undone"), Effect.fail("no"))))
      yield* Effect.all([
        sql.notify("a", "it's"),
        sql.notify('b"; --', ""),
        a.until("Listening", "it's"),
        b.until("Listening", "")
      ])
      expect(yield* sessions).toBe(2)
      yield* Fiber.interruptAll([a.fiber, b.fiber])
      yield* eventually(sessions, (count) => expect(count).toBe(1))
    })
  )

  it.live("it reconnects after a restart, and tells of the gap", () =>
    withLogs(function* (logs) {
      // The outage outlasts waitTimeout, which still leaves the first connect time on a busy machine.
      const { sql, context } = yield* connect(PgSql, server.url, { maxSize: 1, waitTimeout: 2_000 })
      const plain = yield* record(payloadsOf(sql, "news"))
      const events = yield* record(Stream.provideContext(PgSql.notifications("news"), context))
      yield* events.until("Listening")
      // The stock `listen` does not say when it has begun, but a notification that arrives does.
      yield* eventually(server.sql("NOTIFY news, 'before'"), () => expect(plain.seen).toContain("before"))
      yield* server.sql("NOTIFY news, 'last'")
      for (const { seen } of [plain, events]) yield* eventually(Effect.void, () => expect(seen.at(-1)).toBe("last"))
      for (const { seen } of [plain, events]) seen.length = 0
      yield* Effect.all([
        Effect.promise(server.stop),
        Effect.sleep(2_500),
        Effect.promise(server.start),
        events.until("Gap")
      ])
      yield* Effect.all([server.sql("NOTIFY news, 'back'"), events.until("Gap", "back"), plain.until("back")])
      expect(logs).toContainEqual(expect.stringContaining("may have been missed"))
    })
  )

  it.scopedLive("listeners on one channel share a LISTEN, also after a lost connection", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { context } = yield* connect(PgSql, `${server.urlAt(proxy.port)}?sslmode=disable`, { maxSize: 1 })
      proxy.sent = ""
      const listen = record(Stream.provideContext(PgSql.notifications("news"), context))
      const listeners = yield* Effect.replicateEffect(listen, 20)
      yield* Effect.forEach(listeners, ({ until }) => until("Listening"))
      proxy.cut()
      yield* Effect.forEach(listeners, ({ until }) => until("Listening", "Gap"))
      yield* server.sql("NOTIFY news, 'all'")
      yield* Effect.forEach(listeners, ({ until }) => until("Listening", "Gap", "all"))
      expect(proxy.sent.match(/LISTEN "news"/g)).toHaveLength(2)
    })
  )

  it.scopedLive("it notices a silent socket", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { context } = yield* connect(PgSql, server.urlAt(proxy.port), { maxSize: 1, heartbeatInterval: 200 })
      const events = yield* record(Stream.provideContext(PgSql.notifications("news"), context))
      yield* events.until("Listening")
      proxy.stall()
      yield* events.until("Listening", "Gap")
    })
  )

  it.scopedLive("a listen that cannot start fails", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(PgSql, server.url, { maxSize: 1 })
      expect(causeOf(yield* Effect.flip(Stream.runDrain(payloadsOf(sql, "")))).code).toBe("42601")
      const lazy = yield* connect(PgSql, server.url, { minSize: 0, password: "wrong" })
      expect(causeOf(yield* Effect.flip(Stream.runDrain(payloadsOf(lazy.sql, "news"))))._tag).toBe("ConnectError")
    })
  )
})
