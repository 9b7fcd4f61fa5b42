import { readFileSync } from "node:fs"
import { inspect } from "node:util"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Effect, Redacted } from "#support/effect"
import { freePort, makeCertificate } from "../support/daemon.js"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer } from "../support/live.js"
import { withLogs } from "../support/logs.js"
import { PASSWORD } from "../support/postgres.js"

describe.each([postgres, mariadb])("connecting to $name", (db) => {
  const schema = (name) => [
    "CREATE TABLE home (value text)",
    `INSERT INTO home VALUES ('${name}')`,
    "GRANT ALL ON home TO app"
  ]
  const server = useServer(db.start, ...schema("first"))
  const second = useServer(db.start, ...schema("second"))
  const home = (pool) => ask(pool, "SELECT value FROM home")
  const write = (pool) => ask(pool, "UPDATE home SET value = value")
  const demote = (which) => which.during(db.readOnly(true), db.readOnly(false))
  const full = (pool) => eventually(pool.stats, (stats) => expect(stats.idle).toBe(stats.maxSize))

  it.scopedLive("of several hosts it finds the writable one, past one that is down, silent or read-only", () =>
    Effect.gen(function* () {
      const silent = Object.assign(yield* proxyTo(server), { silent: true })
      yield* demote(server)
      const url = server.urlAt(yield* Effect.promise(freePort), silent.port, server.port, second.port)
      const pool = yield* db.Pool.make({ url, minSize: 0 })
      expect(yield* home(pool)).toBe("second")
      yield* eventually(Effect.void, () => expect(silent.openSockets()).toBe(0))
      const both = server.urlAt(second.port, server.port)
      expect(yield* home(yield* db.Pool.make({ url: `${both}?target_session_attrs=read-only`, maxSize: 1 }))).toBe(
        "first"
      )
    })
  )

  it.scopedLive("when no host will do, the error says why for each", () =>
    Effect.gen(function* () {
      yield* demote(server)
      const error = yield* Effect.flip(
        db.Pool.make({ url: server.urlAt(yield* Effect.promise(freePort), server.port) })
      )
      expect(error.message).toMatch(/ECONNREFUSED.*is not read-write/)
    })
  )

  it.scopedLive("a refused write retires every connection to the demoted primary, and is not retried", () =>
    Effect.gen(function* () {
      // It is silent at first, or it would get the connects that the first host is slow to answer.
      const standIn = Object.assign(yield* proxyTo(second), { silent: true })
      const pool = yield* db.Pool.make({ url: server.urlAt(server.port, standIn.port), validateAfter: Infinity })
      yield* full(pool)
      standIn.silent = false
      expect(yield* home(pool)).toBe("first")
      yield* demote(server)
      expect((yield* Effect.flip(write(pool))).reason).toBe("rejected")
      yield* eventually(pool.stats, (stats) => expect(stats).toMatchObject({ closed: 10, idle: 10 }))
      yield* write(pool)
      expect(yield* home(pool)).toBe("second")
    })
  )

  it.scopedLive("a ping finds the demotion before any caller does", () =>
    Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: server.urlAt(server.port, second.port), maxSize: 2 })
      yield* Effect.all([full(pool), demote(server), Effect.sleep(600), write(pool)])
      expect(yield* home(pool)).toBe("second")
    })
  )

  it.scopedLive("neither a read-only server nor a read-only transaction makes the pool churn", () =>
    Effect.gen(function* () {
      const writable = yield* db.Pool.make({ url: second.url, maxSize: 1 })
      yield* Effect.flip(
        writable.use((c) => Effect.all([c.query("START TRANSACTION READ ONLY"), c.query("DELETE FROM home")]))
      )
      yield* demote(server)
      const readOnly = yield* db.Pool.make({ url: server.url, maxSize: 1, validateAfter: 0 })
      yield* Effect.repeatN(Effect.flip(write(readOnly)), 5)
      for (const pool of [writable, readOnly]) expect((yield* Effect.zipRight(home(pool), pool.stats)).opened).toBe(1)
    })
  )

  it.live("a wrong password gives ConnectError at once, with one login, and is shown nowhere", () =>
    withLogs(function* (logs) {
      const proxy = yield* proxyTo(server)
      // Without TLS, Oracle's MySQL cannot otherwise be sent a password that it has not seen before.
      const query = db === mariadb ? "?allowPublicKeyRetrieval=true" : ""
      const url = server.urlAt(proxy.port).replace(PASSWORD, "wrong-hunter2") + query
      const lazy = yield* db.Pool.make({ url, minSize: 0, waitTimeout: Infinity })
      const errors = yield* Effect.forEach(Array(50), () => Effect.flip(home(lazy)), { concurrency: 10 })
      errors.push(yield* Effect.flip(db.Pool.make({ url })))
      for (const error of errors)
        expect(error).toMatchObject({ _tag: "ConnectError", cause: { code: db.codes.wrongPassword } })
      expect(proxy.accepted).toBe(2)
      const shown = errors.map((error) => [
        inspect(error.cause, { depth: 9, showHidden: true }),
        JSON.stringify(error),
        Cause.pretty(Cause.fail(error))
      ])
      expect([shown, logs].join()).not.toContain("hunter2")
    })
  )

  it.scopedLive("the password is fetched for each connect, and may have any character", () =>
    Effect.gen(function* () {
      let password = PASSWORD
      const pool = yield* db.Pool.make({
        url: server.url,
        maxSize: 1,
        password: Effect.sync(() => Redacted.make(password))
      })
      password = "p@ss:/?#% wörd"
      yield* server.during(db.setPassword(password), db.setPassword(PASSWORD))
      yield* pool.invalidateAll
      expect(yield* home(pool)).toBe("first")
      const url = server.url.replace(PASSWORD, encodeURIComponent(password))
      expect(yield* home(yield* db.Pool.make({ url, maxSize: 1 }))).toBe("first")
    })
  )

  it.live("at the server's connection limit it serves with what it has, backs off, and says so", () =>
    withLogs(function* (logs) {
      yield* eventually(server.sql(db.sessions), (rows) => expect(rows).toEqual([]))
      yield* server.during(db.limitConnections(4), db.limitConnections(undefined))
      const pool = yield* db.Pool.make({ url: server.url })
      yield* Effect.forEach(Array(100), () => ask(pool, db.sleep(0.02)), { concurrency: 20 })
      const stats = yield* pool.stats
      expect(stats).toMatchObject({ timeouts: 0, ready: true })
      expect(stats.total).toBeLessThanOrEqual(4)
      expect(stats.connectFailures).toBeLessThan(15)
      expect(logs).toEqual([
        expect.stringMatching(/could not connect.*(too many connections|max_connections_per_hour)/)
      ])
    })
  )

  it.scopedLive("a private CA beside a URL with sslmode is used, and a wrong one or none is refused", () =>
    Effect.gen(function* () {
      const url = `${server.url}?sslmode=require`
      const untrusted = yield* Effect.promise(() => makeCertificate(server.folder, "untrusted"))
      const trusting = [
        { url, ssl: { ca: readFileSync(server.caFile, "utf8") } },
        { url: `${server.url}?sslmode=verify-full&sslrootcert=${server.caFile}` },
        { url: `${server.url}?sslmode=no-verify` }
      ]
      for (const options of trusting) {
        const pool = yield* db.Pool.make({ ...options, maxSize: 1 })
        expect(Number(yield* ask(pool, db.usesTls))).toBe(1)
        yield* Effect.ignore(Effect.timeout(ask(pool, db.sleep(30)), 100))
        expect((yield* Effect.zipRight(home(pool), pool.stats)).opened).toBe(1)
      }
      for (const ssl of [{ ca: readFileSync(untrusted.cert, "utf8") }, undefined]) {
        const error = yield* Effect.flip(home(yield* db.Pool.make({ url, ssl, minSize: 0 })))
        expect(error).toMatchObject({ _tag: "ConnectError", message: expect.stringMatching(/certificate.*ssl\.ca/) })
      }
    })
  )

  it.scopedLive("a Unix socket, by field or in the URL", () =>
    Effect.gen(function* () {
      const byField = { host: server.socket, port: server.port, user: "app", password: PASSWORD, database: "app" }
      const inUrl = { url: server.url.replace("127.0.0.1", encodeURIComponent(server.socket)) }
      const asParameter = {
        url: `${server.url.replace(/127.0.0.1:\d+/, "")}?host=${server.socket}&port=${server.port}`
      }
      for (const options of [byField, inUrl, asParameter]) {
        const pool = yield* db.Pool.make({ ...options, maxSize: 1 })
        yield* Effect.ignore(Effect.timeout(ask(pool, db.sleep(30)), 100))
        expect([yield* home(pool), (yield* pool.stats).opened]).toEqual(["first", 1])
      }
    })
  )

  it.live("it warns at start-up when the instances cannot all fit", () =>
    withLogs(function* (logs) {
      yield* db.Pool.make({ url: server.url, maxSize: 2, instances: 40 })
      expect(logs).toEqual([])
      yield* db.Pool.make({ url: server.url, maxSize: 4, instances: 40 })
      expect(logs).toEqual([expect.stringMatching(/is 160 connections.*leaves (97|151)\. Lower maxSize to [23]/)])
    })
  )
})
