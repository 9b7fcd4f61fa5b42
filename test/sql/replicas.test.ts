import { describe, expect } from "@effect/vitest"
import { Effect, Stream } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { ask, eventually, proxyTo, test, useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

describe("read replicas", () => {
  const primary = useServer(
    startPostgres,
    "SET ROLE app; CREATE TABLE counter AS SELECT 0 AS n; CREATE SEQUENCE numbers"
  )
  const replica = useServer(() => startPostgres({ primary }))
  const second = useServer(() => startPostgres({ primary }))
  const paused = replica.during("SELECT pg_wal_replay_pause(), pg_sleep(0.1)", "SELECT pg_wal_replay_resume()")

  const client = (options) =>
    Effect.gen(function* () {
      const made = yield* connect(PgSql, primary.url, { maxSize: 2, replicas: [replica.url], ...options })
      const { sql } = made
      const look = sql`SELECT n, current_setting('port')::int AS port FROM counter`
      const read = (options) => Effect.map(PgSql.readOnly(look, options), ([row]) => row)
      const set = (n) => sql`UPDATE counter SET n = ${n}`
      const untilOnReplica = (n) => eventually(read(), (row) => expect(row).toEqual({ n, port: replica.port }))
      yield* set(0)
      if (!options?.down) yield* eventually(read(), (row) => expect(row.port).not.toBe(primary.port))
      return { ...made, look, read, set, untilOnReplica }
    })

  test("statements, transactions and streams in readOnly go to the replica, and all else to the primary", function* () {
    const { sql, look } = yield* client()
    const ports = (effect) => Effect.map(effect, (rows) => [...rows][0].port)
    const inside = [look, sql.withTransaction(sql.withTransaction(look)), Stream.runCollect(look.stream)]
    expect(yield* Effect.forEach(inside, (effect) => ports(effect.pipe(PgSql.readOnly)))).toEqual(
      Array(3).fill(replica.port)
    )
    expect(yield* Effect.forEach(inside, ports)).toEqual(Array(3).fill(primary.port))
    expect(yield* Effect.forEach(inside, (effect) => ports(sql.withTransaction(PgSql.readOnly(effect))))).toEqual(
      Array(3).fill(primary.port)
    )
  })

  test("with replay paused, a read still sees this client's writes, however they were made", function* () {
    const { sql, read, set, provide, untilOnReplica } = yield* client()
    const writes = [
      set,
      (n) => sql.withTransaction(Effect.zipRight(sql`SET LOCAL synchronous_commit = off`, set(n))),
      (n) =>
        provide(
          Effect.flatMap(PgPool.PgPool, (pool) =>
            pool.use(({ client }) => Effect.promise(() => client.query(`UPDATE counter SET n = ${n}`)))
          )
        )
    ]
    for (const [index, write] of writes.entries()) {
      yield* Effect.scoped(
        Effect.gen(function* () {
          yield* paused
          expect(yield* read()).toEqual({ n: index, port: replica.port })
          yield* write(index + 1)
          expect(yield* read()).toEqual({ n: index + 1, port: primary.port })
          expect(yield* read({ stale: true })).toEqual({ n: index, port: replica.port })
        })
      )
      yield* untilOnReplica(index + 1)
    }
  })

  test("under concurrent writes, no read is older than the reader's last write", function* () {
    const { sql, read } = yield* client({ maxSize: 4 })
    const round = Effect.gen(function* () {
      const [{ n }] = yield* sql`UPDATE counter SET n = n + 1 RETURNING n`
      expect((yield* read()).n).toBeGreaterThanOrEqual(n)
    })
    yield* Effect.forEach(Array(400), () => round, { concurrency: 8 })
  })

  test("a token carries the guarantee to another client", function* () {
    const [writer, reader] = [yield* client(), yield* client()]
    yield* Effect.zipRight(paused, writer.set(7))
    const after = yield* writer.provide(PgSql.writeToken)
    expect(yield* reader.read()).toEqual({ n: 0, port: replica.port })
    expect(yield* reader.read({ after })).toEqual({ n: 7, port: primary.port })
    expect((yield* Effect.flip(reader.read({ after: "'; --" }))).message).toContain("not a token")
  })

  test("a write inside readOnly fails the same way wherever it lands", function* () {
    const { sql, set, read } = yield* client()
    const attempts = [
      set(9),
      sql`SELECT nextval('numbers')`,
      sql.withTransaction(set(9)),
      Stream.runDrain(sql`DELETE FROM counter RETURNING n`.stream)
    ]
    const errors = (wrap) =>
      Effect.forEach(attempts, (attempt) =>
        Effect.map(Effect.flip(wrap(PgSql.readOnly(attempt))), ({ cause }) => [cause.code, cause.message])
      )
    const onReplica = yield* errors((effect) => effect)
    expect(onReplica.map(([code]) => code)).toEqual(Array(4).fill("25006"))
    yield* Effect.zipRight(paused, set(1))
    expect(yield* errors((effect) => effect)).toEqual(onReplica)
    expect(yield* errors(sql.withTransaction)).toEqual(onReplica)
    yield* sql.withTransaction(Effect.all([read(), set(2), read(), set(3)], { concurrency: 4 }))
    expect((yield* read()).n).toBe(3)
  })

  test("a read on the primary that outlives its loan fails rather than hangs", function* () {
    const { sql } = yield* client({ replicas: [], down: true })
    const start = Effect.flatMap(PgSql.readOnly(sql.reserve), (connection) =>
      Effect.tap(Effect.forkDaemon(connection.executeRaw("SELECT pg_sleep(30)", [])), Effect.sleep(100))
    )
    expect((yield* Effect.flip(yield* Effect.scoped(start))).cause.reason).toBe("released")
  })

  test("the least busy replica is chosen", function* () {
    const { sql, read } = yield* client({ replicas: [{ port: replica.port }, second.url] })
    const ports = Effect.map(
      Effect.forEach(Array(6), () => read({ stale: true })),
      (rows) => new Set(rows.map(({ port }) => port))
    )
    expect(yield* ports).toEqual(new Set([replica.port, second.port]))
    const busy = yield* PgSql.readOnly(sql.reserve, { stale: true })
    const [[busyPort]] = yield* busy.executeValues("SELECT current_setting('port')::int", [])
    expect(yield* ports).toEqual(new Set([replica.port + second.port - busyPort]))
  })

  test("a dead replica is skipped, also at start-up, and used again when it returns", function* () {
    const early = yield* client()
    const late = yield* Effect.acquireUseRelease(
      Effect.promise(replica.stop),
      () =>
        Effect.gen(function* () {
          const late = yield* client({ down: true })
          for (const { read, provide } of [early, late]) {
            expect((yield* read({ stale: true })).port).toBe(primary.port)
            const [pool] = yield* provide(PgSql.replicaPools)
            expect(yield* pool.stats).toMatchObject({ name: "default-replica-1", timeouts: 0 })
          }
          return late
        }),
      () => Effect.promise(replica.start)
    )
    yield* Effect.all([early.untilOnReplica(0), late.untilOnReplica(0)])
  })

  test("a replica that has gone silent is passed over", function* () {
    const proxy = yield* proxyTo(replica)
    const { read } = yield* client({ replicas: [replica.urlAt(proxy.port)] })
    proxy.silent = true
    proxy.stall()
    yield* Effect.sleep(600)
    expect([(yield* read()).port, (yield* read()).port]).toEqual([primary.port, primary.port])
  })

  // Last, because it ends the primary.
  test("a pool that lists both follows a promotion", function* () {
    const pool = yield* PgPool.make({ url: primary.urlAt(replica.port, primary.port), waitTimeout: "30 seconds" })
    const write = ask(pool, "UPDATE counter SET n = n RETURNING current_setting('port')::int AS value")
    expect(yield* write).toBe(primary.port)
    yield* Effect.promise(primary.stop)
    const waiting = yield* Effect.fork(write)
    yield* replica.sql("SELECT pg_promote()")
    expect(yield* waiting).toBe(replica.port)
  })
})
