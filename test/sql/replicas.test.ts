import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Scope, Stream, version } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { causeOf, script } from "#support/sql"
import { ask, bouncerTo, eventually, proxyTo, useServer } from "../support/live.js"
import { withLogs } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

describe("read replicas", () => {
  const primary = useServer(
    startPostgres,
    `SET ROLE app; CREATE TABLE counter AS SELECT 0 AS n; CREATE SEQUENCE numbers;
    CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS $$ UPDATE counter SET n = n + 1 RETURNING n $$;
    CREATE VIEW bumped AS SELECT bump()`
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

  it.scopedLive("statements, transactions and streams in readOnly go to the replica, and all else to the primary", () =>
    Effect.gen(function* () {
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
  )

  it.scopedLive("each replica has the lanes' limits, and a read goes to one that has room for its lane", () =>
    Effect.gen(function* () {
      const options = { maxSize: 4, minSize: 4, replicas: [replica.url, second.url], lanes: { reports: { max: 1 } } }
      const { sql, provide, look } = yield* client(options)
      const pools = yield* provide(PgSql.replicaPools)
      const active = Effect.forEach(pools, (pool) => Effect.map(pool.stats, ({ active }) => active))
      yield* eventually(pools[1].stats, ({ idle }) => expect(idle).toBe(4))
      for (let n = 0; n < 3; n++) yield* pools[1].get
      const report = sql`SELECT pg_sleep(30)`.pipe(PgSql.readOnly({ stale: true }), PgSql.withLane("reports"))
      for (const expected of [1, 2]) {
        yield* Effect.forkScoped(report)
        yield* eventually(active, (counts) => expect(counts).toEqual([1, 2 + expected]))
      }
      yield* Effect.forkScoped(report)
      expect(yield* PgSql.readOnly(look, { stale: true })).toMatchObject([{ port: replica.port }])
      expect(yield* active).toEqual([1, 4])
    })
  )

  it.scopedLive("maxLag skips a replica that has fallen behind, and not one whose primary is idle", () =>
    Effect.gen(function* () {
      const { read, set, untilOnReplica } = yield* client()
      yield* Effect.andThen(set(1), untilOnReplica(1))
      const within = (maxLag) => read({ stale: true, maxLag })
      yield* Effect.sleep(300)
      yield* eventually(within(100), (row) => expect(row).toEqual({ n: 1, port: replica.port }))
      yield* Effect.andThen(paused, set(2))
      yield* Effect.sleep(300)
      expect([yield* within(200), yield* within("1 minute")]).toEqual([
        { n: 2, port: primary.port },
        { n: 1, port: replica.port }
      ])
      expect((yield* Effect.flip(within("soon"))).message).toContain("Option maxLag")
    })
  )

  it.scopedLive("with replay paused, a read still sees this client's writes, however they were made", () =>
    Effect.gen(function* () {
      const { sql, read, set, provide, untilOnReplica } = yield* client()
      const writes = [
        set,
        (n) => sql.withTransaction(Effect.zipRight(sql`SET LOCAL synchronous_commit = off`, set(n))),
        () => sql`SELECT * FROM bumped`,
        () => sql.withTransaction(sql`SELECT * FROM bumped WHERE ${true}`),
        () =>
          version === 3 ? sql`SELECT 1; SELECT * FROM bumped` : sql.batch([sql`SELECT 1`, sql`SELECT * FROM bumped`]),
        () => Stream.runDrain(sql`SELECT * FROM bumped`.stream),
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
            // Neither somebody else's write nor a read of our own is a reason to leave the replica.
            yield* Effect.all([primary.sql("SELECT txid_current()"), sql`SELECT jsonb_typeof('1')`])
            expect(yield* read()).toEqual({ n: index, port: replica.port })
            yield* write(index + 1)
            expect(yield* read()).toEqual({ n: index + 1, port: primary.port })
            expect(yield* read({ stale: true })).toEqual({ n: index, port: replica.port })
          })
        )
        yield* untilOnReplica(index + 1)
      }
    })
  )

  it.scopedLive("under concurrent writes, no read is older than the reader's last write", () =>
    Effect.gen(function* () {
      const { sql, read } = yield* client({ maxSize: 4 })
      const round = Effect.gen(function* () {
        const [{ n }] = yield* sql`UPDATE counter SET n = n + 1 RETURNING n`
        expect((yield* read()).n).toBeGreaterThanOrEqual(n)
      })
      yield* Effect.forEach(Array(400), () => round, { concurrency: 8 })
    })
  )

  it.scopedLive("a token carries the guarantee to another client", () =>
    Effect.gen(function* () {
      const [writer, reader] = [yield* client(), yield* client()]
      yield* Effect.zipRight(paused, writer.set(7))
      const after = yield* writer.provide(PgSql.writeToken)
      expect(yield* reader.read()).toEqual({ n: 0, port: replica.port })
      expect(yield* reader.read({ after })).toEqual({ n: 7, port: primary.port })
      expect((yield* Effect.flip(reader.read({ after: "'; --" }))).message).toContain("not a token")
    })
  )

  it.scopedLive("a write inside readOnly fails the same way wherever it lands", () =>
    Effect.gen(function* () {
      const { sql, set, read } = yield* client()
      const attempts = [
        set(9),
        sql`SELECT nextval('numbers')`,
        sql.withTransaction(set(9)),
        Stream.runDrain(sql`DELETE FROM counter RETURNING n`.stream)
      ]
      const errors = (wrap) =>
        Effect.forEach(attempts, (attempt) =>
          Effect.map(Effect.flip(wrap(PgSql.readOnly(attempt))), (error) => [
            causeOf(error).code,
            causeOf(error).message
          ])
        )
      const onReplica = yield* errors((effect) => effect)
      expect(onReplica.map(([code]) => code)).toEqual(Array(4).fill("25006"))
      yield* Effect.zipRight(paused, set(1))
      expect(yield* errors((effect) => effect)).toEqual(onReplica)
      expect(yield* errors(sql.withTransaction)).toEqual(onReplica)
      yield* sql.withTransaction(Effect.all([read(), set(2), read(), set(3)], { concurrency: 4 }))
      expect((yield* read()).n).toBe(3)
    })
  )

  it.scopedLive("a script cannot get out of readOnly", () =>
    Effect.gen(function* () {
      const { sql, read } = yield* client({ replicas: [], down: true })
      const write = "UPDATE counter SET n = 9"
      for (const text of [
        `BEGIN; COMMIT; ${write}`,
        `COMMIT; BEGIN; ${write}; COMMIT`,
        `BEGIN READ WRITE; ${write}; COMMIT`
      ])
        expect(causeOf(yield* Effect.flip(PgSql.readOnly(script(sql, text)))).code).toBe("25006")
      yield* sql`UPDATE counter SET n = n + 1`
      expect((yield* read()).n).toBe(1)
    })
  )

  it.scopedLive("a read on the primary that outlives its loan fails rather than hangs", () =>
    Effect.gen(function* () {
      const { sql } = yield* client({ replicas: [], down: true })
      const start = Effect.flatMap(PgSql.readOnly(sql.reserve), (connection) =>
        Effect.tap(Effect.forkDaemon(connection.executeRaw("SELECT pg_sleep(30)", [])), Effect.sleep(100))
      )
      expect(causeOf(yield* Effect.flip(Fiber.join(yield* Effect.scoped(start)))).reason).toBe("released")
    })
  )

  it.scopedLive("the least busy replica is chosen", () =>
    Effect.gen(function* () {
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
  )

  it.scopedLive("a dead replica is skipped, also at start-up, and used again when it returns", () =>
    Effect.gen(function* () {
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
  )

  it.scopedLive("a replica that has gone silent is passed over", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(replica)
      const { read } = yield* client({ replicas: [replica.urlAt(proxy.port)] })
      proxy.silent = true
      proxy.stall()
      yield* Effect.sleep(600)
      expect([(yield* read()).port, (yield* read()).port]).toEqual([primary.port, primary.port])
    })
  )

  it.scopedLive("a token that version 0.1.0 gave is still honoured", () =>
    Effect.gen(function* () {
      const { read, set, provide } = yield* client()
      const [{ lsn }] = yield* primary.sql("SELECT pg_current_wal_insert_lsn() AS lsn")
      for (const after of ["0/0", "0/16B3748", lsn])
        yield* eventually(read({ after }), ({ port }) => expect(port).toBe(replica.port))
      expect((yield* read({ after: "FF/16B3748" })).port).toBe(primary.port)
      expect(yield* Effect.zipRight(set(1), provide(PgSql.writeToken))).toMatch(/^[\dA-F]{1,8}\/[\dA-F]{1,8}$/)
    })
  )

  it.scopedLive("after a write, a read is served though the primary's pool is full", () =>
    Effect.gen(function* () {
      const { sql, read, set } = yield* client({ maxSize: 1, waitTimeout: "20 seconds" })
      const whole = yield* Effect.scope
      const reading = yield* Effect.scoped(
        Effect.gen(function* () {
          yield* Effect.all([paused, set(5), Scope.extend(sql.reserve, whole)])
          return yield* Effect.zipLeft(Effect.forkIn(read(), whole), Effect.sleep(200))
        })
      )
      expect(yield* Fiber.join(reading)).toEqual({ n: 5, port: replica.port })
    })
  )

  it.live("where the WAL functions are refused, reads go to the primary", () =>
    withLogs(function* (logs) {
      const right = "EXECUTE ON FUNCTION pg_current_wal_insert_lsn(), pg_last_wal_replay_lsn()"
      yield* primary.during(`REVOKE ${right} FROM PUBLIC`, `GRANT ${right} TO PUBLIC`)
      const { read, set, provide } = yield* client({ down: true })
      for (const n of [1, 2]) expect(yield* Effect.zipRight(set(n), read())).toEqual({ n, port: primary.port })
      const after = yield* provide(PgSql.writeToken)
      expect([(yield* read({ stale: true, after })).port, (yield* read({ stale: true })).port]).toEqual([
        primary.port,
        replica.port
      ])
      expect(logs).toEqual([expect.stringContaining("WAL position")])
    })
  )

  it.scopedLive("a replica that has everything is used when the primary stands just past a page header", () =>
    Effect.gen(function* () {
      const { set, read, provide } = yield* client()
      // The server may write WAL records of its own after the switch, so this repeats until it has not.
      const attempt = Effect.gen(function* () {
        yield* Effect.zipRight(set(6), primary.sql("SELECT pg_switch_wal()"))
        const token = yield* provide(PgSql.writeToken)
        const [{ lsn }] = yield* Effect.delay(replica.sql("SELECT pg_last_wal_replay_lsn() AS lsn"), 300)
        return { token, lsn, port: (yield* read()).port }
      })
      const { port } = yield* eventually(attempt, ({ token, lsn }) =>
        expect(token).toBe(lsn.replace(/000000$/, "000028"))
      )
      expect(port).toBe(replica.port)
    })
  )

  it.scopedLive("behind a pooler over two standbys, a read sees the write", () =>
    Effect.gen(function* () {
      // The pooler's sessions alternate between the two standbys.
      const balancer = yield* proxyTo(replica)
      Object.defineProperty(balancer, "targetPort", { get: () => (balancer.accepted % 2 ? second : replica).port })
      const bouncer = yield* bouncerTo(balancer, 4)
      const { read, set } = yield* client({ replicas: [bouncer.url], maxSize: 4 })
      yield* Effect.zipRight(paused, set(8))
      yield* eventually(second.sql("SELECT n FROM counter"), ([{ n }]) => expect(n).toBe(8))
      const ports = (rows) => new Set(rows.map(({ port }) => port))
      const burst = (options) => Effect.forEach(Array(200), () => read(options), { concurrency: 4 })
      yield* eventually(burst({ stale: true }), (rows) =>
        expect(ports(rows)).toEqual(new Set([replica.port, second.port]))
      )
      const rows = yield* burst()
      expect([new Set(rows.map(({ n }) => n)), ports(rows).has(second.port)]).toEqual([new Set([8]), true])
    })
  )

  it.scopedLive("a promoted replica takes no write, and no more reads", () =>
    Effect.gen(function* () {
      const { sql, read, set } = yield* client({ replicas: [second.url] })
      yield* second.sql("SELECT pg_promote()")
      for (const write of [set(9), sql.withTransaction(set(9))])
        expect(causeOf(yield* Effect.flip(PgSql.readOnly(write, { stale: true }))).code).toBe("25006")
      const reads = yield* Effect.forEach(Array(20), () => read({ stale: true }), { concurrency: 4 })
      expect(reads).toEqual(Array(20).fill({ n: 0, port: primary.port }))
      expect(yield* second.sql("SELECT n FROM counter")).toEqual([{ n: 0 }])
    })
  )

  // This test comes last, because it stops the primary.
  it.scopedLive("a pool that lists both follows a promotion", () =>
    Effect.gen(function* () {
      const pool = yield* PgPool.make({ url: primary.urlAt(replica.port, primary.port), waitTimeout: "30 seconds" })
      const write = ask(pool, "UPDATE counter SET n = n RETURNING current_setting('port')::int AS value")
      expect(yield* write).toBe(primary.port)
      yield* Effect.promise(primary.stop)
      const waiting = yield* Effect.fork(write)
      yield* replica.sql("SELECT pg_promote()")
      expect(yield* Fiber.join(waiting)).toBe(replica.port)
    })
  )
})
