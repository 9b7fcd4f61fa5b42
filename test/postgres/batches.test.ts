// These tests use TestClock, so the pool measures every read as quick and no batch as late, however busy the machine is.
import { AsyncLocalStorage } from "node:async_hooks"
import { Context, Effect, exitOf, Fiber, Tracer } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import { describe, expect, it, vi } from "@effect/vitest"
import { mariadb, postgres } from "../support/databases.js"
import { advance, settle, stallableClock } from "../support/fakePool.js"
import { bouncerTo, proxyTo, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { guestRole, hidingSchema, warmUp, queueUp, succeeded, together, until } from "../support/batching.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const server = useServer(startPostgres, guestRole, `SET ROLE app; ${hidingSchema}`)
const ACT = "SELECT @@@ $1::text AS did, batched FROM batching"
const LOOK = "SELECT * FROM surroundings, batching"

const attempt = (promise) => Effect.tryPromise({ try: promise, catch: (error) => error })
const codeOf = (error) => error.code ?? error.cause?.code ?? error.reason?.cause?.code ?? "refused"
const plainClient = (url) =>
  Effect.acquireRelease(
    Effect.promise(async () => {
      const client = new pg.Client(url)
      await client.connect()
      return client
    }),
    (client) => Effect.promise(() => client.end())
  )
const ask = (client, text) => Effect.promise(async () => (await client.query(text)).rows)

const ways = {
  "PgPool.query":
    ({ pool }) =>
    (text, values) =>
      Effect.map(pool.query(text, values), ({ rows }) => rows),
  PgSql:
    ({ sql }) =>
    (text, values) =>
      sql.unsafe(text, values),
  "Pool.query": ({ pool }) => {
    const promised = Pool.from(pool)
    return (text, values) => attempt(async () => (await promised.query(text, values)).rows)
  }
}

const open = (way, url, options) =>
  Effect.gen(function* () {
    const { sql, context } = yield* connect(PgSql, url, { maxSize: 1, minSize: options?.maxSize ?? 1, ...options })
    const pool = Context.get(context, PgPool.PgPool)
    yield* until(() => expect(Effect.runSync(pool.stats).idle).toBe(options?.maxSize ?? 1))
    const rows = ways[way]({ sql, pool })
    const row = (text, values) =>
      Effect.match(
        Effect.suspend(() => rows(text, values)),
        { onSuccess: ([first]) => first, onFailure: codeOf }
      )
    const [act, look] = [(how) => row(ACT, [how]), row(LOOK)]
    yield* warmUp(act("nothing"), look, look)
    return { sql, pool, rows, row, act, look }
  })

const plain = {
  tenant: null,
  who: "app",
  zone: expect.not.stringContaining("Tokyo"),
  path: '"$user", public',
  left_over: 0
}

describe.each(
  Object.keys(ways).flatMap((way) => [
    [way, "PostgreSQL"],
    [way, "PgBouncer"]
  ])
)("%s on %s", (way, target) => {
  const start = (options) =>
    Effect.flatMap(
      target === "PgBouncer" ? bouncerTo(server, options?.maxSize ?? 1) : Effect.succeed(server),
      ({ url }) => Effect.map(open(way, url, options), (opened) => ({ ...opened, url }))
    )

  it.scoped("waiting reads are batched, each has its own rows, and the pool counts callers", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start()
      const before = yield* pool.stats
      const names = Array.from({ length: 30 }, (_, index) => `read ${index}`)
      expect(yield* together(pool, names.map(act))).toEqual(names.map((did) => ({ did, batched: true })))
      expect(yield* pool.stats).toMatchObject({
        borrows: before.borrows + 30,
        releases: before.releases + 30,
        active: 0
      })
      expect(yield* act("alone")).toEqual({ did: "alone", batched: false })
    })
  )

  it.scoped("no read sees what a neighbour has set, and nothing outlasts the batch", () =>
    Effect.gen(function* () {
      const onConnect = ({ query }) => query("SET app.tenant = 'ours'")
      for (const [options, tenant] of [
        [{}, null],
        [{ onConnect }, "ours"]
      ]) {
        const { pool, act, look, url } = yield* start(options)
        const deeds = ["set", "local", "role", "lock", "listen", "hold"]
        const all = yield* together(pool, [...deeds.flatMap((how) => [act(how), look]), act("set")])
        expect(all.filter((_, index) => index % 2)).toEqual(deeds.map(() => ({ ...plain, tenant, batched: true })))
        if (target === "PgBouncer") {
          const otherClient = yield* plainClient(url)
          expect(yield* ask(otherClient, "SELECT * FROM surroundings")).toEqual([plain])
          expect(yield* ask(otherClient, "SELECT name FROM pg_prepared_statements")).toEqual([])
        }
        expect(yield* look).toEqual({ ...plain, tenant, batched: false })
        yield* until(async () =>
          expect(await server.admin("SELECT FROM pg_locks WHERE locktype = 'advisory'")).toEqual([])
        )
      }
    })
  )

  it.scoped("a read that turns out to write runs alone, once", () =>
    Effect.gen(function* () {
      yield* server.sql("TRUNCATE log", "ALTER SEQUENCE tickets RESTART")
      for (const [how, did] of [
        ["write", "write"],
        ["draw", "1"]
      ]) {
        const { pool, act, look } = yield* start()
        const [first, writer, last] = yield* together(pool, [look, act(how), look])
        expect([first.batched, writer, last.who]).toEqual([true, { did, batched: false }, "app"])
        yield* warmUp(act("nothing"))
        expect((yield* together(pool, [act("again"), act("again")]))[1].batched).toBe(false)
      }
      expect(yield* server.sql("SELECT * FROM log, (SELECT last_value FROM tickets) t")).toEqual([
        { n: 1, last_value: "1" }
      ])
    })
  )

  it.scoped("a neighbour's error, or a value that cannot be sent, is its own", () =>
    Effect.gen(function* () {
      const { pool, act, look, url } = yield* start()
      const unsendable = { toPostgres: () => null.oops }
      for (const [how, outcome] of [
        ["fail", "P0004"],
        [unsendable, "refused"],
        ["deallocate", expect.objectContaining({ did: "deallocate" })]
      ]) {
        yield* warmUp(act("nothing"), look)
        const all = yield* together(pool, [look, look, act(how), look, look])
        expect(all.splice(2, 1)).toEqual([outcome])
        expect(all).toEqual([
          { ...plain, batched: true },
          { ...plain, batched: true },
          expect.objectContaining(plain),
          expect.objectContaining(plain)
        ])
      }
      expect(yield* pool.stats).toMatchObject({ opened: 1 })
      if (target === "PgBouncer")
        expect(yield* ask(yield* plainClient(url), "SELECT name FROM pg_prepared_statements")).toEqual([])
    })
  )

  it.scoped("a late batch is broken up, and its slow statement then runs alone", () =>
    Effect.gen(function* () {
      const { pool, act, look } = yield* start({ maxSize: 2 })
      const rival = yield* plainClient(server.url)
      yield* ask(rival, "SELECT pg_advisory_lock(99)")
      const blocked = (count) =>
        until(async () => expect(await server.admin("SELECT FROM pg_locks WHERE NOT granted")).toHaveLength(count))
      const [slow, ...others] = yield* queueUp(pool, [act("block"), ...Array(7).fill(look)])
      yield* blocked(1)
      yield* until(() => expect(Effect.runSync(pool.stats).active).toBe(1))
      expect(succeeded(others.map(exitOf))).toBeLessThan(7)
      yield* advance(30)
      // Behind a pooler, the pool waits longer before it cancels a late batch.
      if (target === "PgBouncer") yield* Effect.andThen(advance(30), advance(500))
      for (const fiber of others) expect(yield* Fiber.join(fiber)).toMatchObject(plain)

      yield* until(() => expect(Effect.runSync(pool.stats)).toMatchObject({ active: 1, idle: 1, pending: 0 }))
      yield* blocked(1)
      yield* advance(200)
      yield* ask(rival, "SELECT pg_advisory_unlock_all()")
      expect(yield* Fiber.join(slow)).toEqual({ did: "block", batched: false })
      yield* warmUp(act("nothing"))
      const next = yield* together(
        pool,
        Array(4)
          .fill([look, act("nothing")])
          .flat()
      )
      expect([next[0].batched, next.filter(({ did, batched }) => did && batched)]).toEqual([true, []])
    })
  )
})

describe("a batch", () => {
  const start = (options, way = "PgPool.query") => open(way, server.url, options)
  const holdLock = Effect.tap(
    Effect.suspend(() => plainClient(server.url)),
    (rival) => ask(rival, "SELECT pg_advisory_lock(99)")
  )
  const untilBlocked = until(async () =>
    expect(await server.admin("SELECT FROM pg_locks WHERE NOT granted")).toHaveLength(1)
  )

  it.scoped("is one write, and plans each read for its own values", () =>
    Effect.gen(function* () {
      yield* server.sql(`SET ROLE app; CREATE TABLE numbers AS SELECT generate_series(1, 100) AS n`)
      const proxy = yield* proxyTo(server)
      const { pool, row } = yield* open("PgPool.query", server.urlAt(proxy.port))
      const read = (n) => row("SELECT n FROM numbers WHERE n = $1", [n])
      yield* warmUp(read(1))
      yield* together(pool, [read(1), read(2)])
      proxy.sent = ""
      const numbers = Array.from({ length: 11 }, (_, n) => n + 1)
      expect(yield* together(pool, numbers.map(read))).toEqual(numbers.map((n) => ({ n })))
      const [, batch] = proxy.sent.split("BEGIN READ ONLY")
      const beforeSync = batch.slice(0, batch.indexOf("S\0\0\0\x04"))
      expect([beforeSync.split("FROM numbers").length - 1, beforeSync.split("batch_settings").length - 1]).toEqual([
        11, 10
      ])
    })
  )

  it.scoped("is not made while a connection is idle", () =>
    Effect.gen(function* () {
      const { act } = yield* start({ maxSize: 4 })
      const all = yield* Effect.all(Array(4).fill(act("now")), { concurrency: 4 })
      expect(all).toEqual(Array(4).fill({ did: "now", batched: false }))
    })
  )

  it.scoped("is not made with the option off, or where cleaning between reads would not be enough", () =>
    Effect.gen(function* () {
      const onConnect = ({ query }) => query("CREATE TEMP TABLE scratch (n int)")
      for (const options of [
        { shareReads: false },
        { reset: "never" },
        { reset: "always" },
        { onConnect: ({ query }) => query("LISTEN news") },
        { onConnect },
        { maxUses: 1 }
      ]) {
        const { pool, look } = yield* start(options)
        expect(yield* together(pool, [look, look, look])).toEqual(
          Array(3).fill(expect.objectContaining({ batched: false }))
        )
      }
    })
  )

  it.scoped("takes no statement that could tell, or that has written unseen", () =>
    Effect.gen(function* () {
      yield* server.sql(`SET ROLE app; CREATE TABLE visits (n int);
      CREATE FUNCTION visit() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO visits VALUES (1); RETURN 1; EXCEPTION WHEN OTHERS THEN RETURN 0; END $$;
      CREATE VIEW audited AS SELECT visit()`)
      const { pool, row } = yield* start()
      const reads = [
        [row("SHOW transaction_read_only"), { transaction_read_only: "off" }],
        [row("SELECT current_setting($1) AS it", ["transaction_read_only"]), { it: "off" }],
        [row("SELECT 'now'::timestamptz = now() AS same"), { same: true }],
        [row("SELECT * FROM audited"), { visit: 1 }]
      ]
      for (const [read, expected] of reads) {
        yield* warmUp(read, read)
        expect(yield* together(pool, [read, read])).toEqual([expected, expected])
      }
    })
  )

  it.scoped("commits each read by itself, so every notification arrives once", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start()
      const [listener, heard] = [yield* plainClient(server.url), []]
      listener.on("notification", ({ payload }) => heard.push(payload))
      yield* ask(listener, "LISTEN news")
      yield* together(pool, ["notify", "notify", "fail", "notify"].map(act))
      const rival = yield* holdLock
      const [first, second, slow] = yield* queueUp(pool, ["notify", "notify", "block"].map(act))
      yield* Effect.all([untilBlocked, advance(25), Fiber.join(first), Fiber.join(second)])
      yield* Effect.all([ask(rival, "SELECT pg_advisory_unlock_all()"), Fiber.join(slow)])
      yield* server.sql("NOTIFY news, 'end'")
      yield* until(() => expect(heard).toEqual(["", "", "", "", "", "end"]))
    })
  )

  it.scoped("passes on no seed, and no user that a superuser's read has become", () =>
    Effect.gen(function* () {
      const url = server.url.replace(/app:.*@/, "postgres@")
      const { pool, act, look } = yield* open("PgPool.query", url)
      const draw = together(pool, [act("seed"), act("random"), act("login"), look])
      const [[, one, , seen], [, two]] = [yield* draw, yield* draw]
      expect([one.did === two.did, seen.who, seen.batched]).toEqual([false, "postgres", true])
    })
  )

  it.scoped("whose cancel is not answered in time lets its callers go all the same", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(server)
      const { pool, look } = yield* open("PgPool.query", server.urlAt(proxy.port), { maxSize: 2 })
      yield* pool.suspend
      const fibers = yield* Effect.forEach(Array(8), () => Effect.forkScoped(look))
      proxy.silent = true
      proxy.stall(1)
      yield* Effect.all([settle, pool.resume])
      yield* until(() => expect(succeeded(fibers.map(exitOf))).toBe(4))
      yield* Effect.all([advance(25), advance(25)])
      expect(yield* Effect.forEach(fibers, Fiber.join)).toEqual(Array(8).fill(expect.objectContaining(plain)))
      proxy.silent = false
      proxy.cut()
    })
  )

  it.scoped("on an only connection passes no write, and elsewhere keeps a transaction waiting for one batch", () =>
    Effect.gen(function* () {
      yield* server.sql("TRUNCATE log")
      const { pool, row } = yield* start()
      const count = Effect.map(row("SELECT count(*)::int AS n FROM log"), ({ n }) => n)
      yield* warmUp(count)
      const insert = row("INSERT INTO log VALUES (1)")
      expect(yield* together(pool, [count, count, insert, count, count])).toEqual([0, 0, undefined, 1, 1])

      const wider = yield* start({ maxSize: 2 })
      let served = 0
      const read = Effect.map(wider.look, () => served++)
      const [, servedBefore] = yield* together(wider.pool, [
        read,
        wider.pool.use(() => Effect.sync(() => served)),
        ...Array(200).fill(read)
      ])
      expect(servedBefore).toBe(0)
    })
  )

  it.scoped("goes on when one of its callers is interrupted, also the first", () =>
    Effect.gen(function* () {
      const { pool, act, look } = yield* start()
      const rival = yield* holdLock
      const [first, slow, third, last] = yield* queueUp(pool, [look, act("block"), look, look])
      yield* untilBlocked
      yield* Effect.forEach([first, third], Fiber.interrupt)
      yield* ask(rival, "SELECT pg_advisory_unlock_all()")
      expect([(yield* Fiber.join(slow)).batched, (yield* Fiber.join(last)).batched]).toEqual([true, true])
      const { borrows, releases, opened } = yield* pool.stats
      expect([borrows - releases, opened]).toEqual([0, 1])
    })
  )

  it.scoped("whose connection dies costs only the read that killed it", () =>
    Effect.gen(function* () {
      const { pool, act, look } = yield* start()
      expect(yield* together(pool, [look, act("die"), look])).toEqual([
        expect.objectContaining(plain),
        "57P01",
        expect.objectContaining(plain)
      ])
    })
  )

  it.scoped("leaves each caller its own queryTimeout", () =>
    Effect.gen(function* () {
      const { pool, act, look } = yield* start({ queryTimeout: 20 })
      yield* holdLock
      const [quick, slow] = yield* queueUp(pool, [look, Effect.flip(pool.query(ACT, ["block"])), act("nothing")])
      yield* untilBlocked
      yield* advance(20)
      expect(yield* Fiber.join(quick)).toMatchObject(plain)
      yield* until(() => expect(Effect.runSync(pool.stats)).toMatchObject({ active: 1, pending: 1 }))
      yield* untilBlocked
      expect(exitOf(slow)).toBeNull()
      yield* advance(20)
      expect(yield* Fiber.join(slow)).toMatchObject({ reason: "timeout" })
    })
  )

  it.scoped("counts against maxWait, and shows as its callers' lines in the diagnosis", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start({ maxWait: 2 })
      const rival = yield* holdLock
      const lines = [here(1), here(2)]
      const blocked = Effect.withSpan(pool.query(ACT, ["block"]), "checkout")
      const look = pool.query(LOOK)
      const fibers = yield* queueUp(pool, [blocked, look, look])
      yield* untilBlocked
      expect((yield* Effect.flip(look))._tag).toBe("WaitQueueFullError")
      const { holders } = yield* pool.diagnose
      expect(holders.toSorted((a, b) => a.count - b.count)).toMatchObject([
        { site: expect.stringContaining(lines[0]), count: 1, span: "checkout", statement: ACT, sharedBy: 3 },
        { site: expect.stringContaining(lines[1]), count: 2, span: undefined, statement: LOOK, sharedBy: 3 }
      ])
      yield* ask(rival, "SELECT pg_advisory_unlock_all()")
      yield* Effect.forEach(fibers, Fiber.join)
      expect((yield* act("after")).did).toBe("after")
    })
  )

  it.scoped("leaves each caller its own spans", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start({}, "PgSql")
      const [native, spans] = [yield* Effect.tracer, []]
      const tracer = Tracer.make({
        context: (f) => f(),
        span: (...args) => spans[spans.push(native.span(...args)) - 1]
      })
      const request = (name) => Effect.withTracer(Effect.withSpan(act(name), name), tracer)
      expect((yield* together(pool, ["a", "b"].map(request)))[1].batched).toBe(true)
      const rootOf = (span) => (span.parent._tag === "Some" ? rootOf(span.parent.value) : span.name)
      expect(spans.filter(({ name }) => name === "pool.wait").map(rootOf)).toEqual(["a", "b"])
      expect(spans.filter(({ attributes }) => attributes.get("db.query.text") === ACT).map(rootOf)).toEqual(["a", "b"])
    })
  )

  it.scoped("from Promise code keeps each caller's async context, parsers and result, and end waits for it", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const [promised, storage] = [Pool.from(pool), new AsyncLocalStorage()]
      const types = { getTypeParser: () => (text) => `<${text}>` }
      const calls = {
        plain: () => promised.query(ACT, ["plain"]),
        config: () => promised.query({ text: ACT, name: undefined, rowMode: "array", types }, ["config"]),
        callback: () =>
          new Promise((resolve) =>
            promised.query(ACT, ["callback"], (_, result) => resolve({ ...result, store: storage.getStore() }))
          )
      }
      const alone = yield* Effect.promise(calls.plain)
      const seen = []
      const query = Reflect.get(pg.Client.prototype, "query")
      const spy = vi.spyOn(pg.Client.prototype, "query").mockImplementation(function (...args) {
        seen.push(storage.getStore())
        return query.apply(this, args)
      })
      yield* Effect.addFinalizer(() => Effect.sync(() => spy.mockRestore()))
      yield* pool.suspend
      const results = Object.entries(calls).map(([name, call]) => storage.run(name, call))
      const ending = promised.end()
      yield* Effect.zipRight(settle, pool.resume)
      yield* Effect.promise(() => ending)
      expect((yield* pool.stats).active).toBe(0)
      const [first, second, third] = yield* Effect.promise(() => Promise.all(results))
      expect(seen).toEqual(Object.keys(calls))
      expect([second.rows, third.store]).toEqual([[["<config>", "<t>"]], "callback"])
      expect([first.constructor, first.fields === third.fields]).toEqual([alone.constructor, false])
      expect([third.fields, third.fields[0] === first.fields[0]]).toStrictEqual([alone.fields, false])
      expect(first).toMatchObject({
        command: "SELECT",
        rowCount: 1,
        fields: alone.fields,
        rows: [{ did: "plain", batched: true }]
      })
    })
  )

  it.scoped("works under instrumentation that copies each query to add a comment", () =>
    Effect.gen(function* () {
      const query = Reflect.get(pg.Client.prototype, "query")
      const spy = vi.spyOn(pg.Client.prototype, "query").mockImplementation(function (first, ...rest) {
        const commented =
          typeof first === "string" ? `${first} /* traced */` : { ...first, text: `${first.text} /* traced */` }
        return query.call(this, commented, ...rest)
      })
      yield* Effect.addFinalizer(() => Effect.sync(() => spy.mockRestore()))
      const { pool, row } = yield* start({}, "Pool.query")
      const read = row("SELECT current_query_text AS text, batched FROM batching, whoami")
      yield* warmUp(read)
      expect(yield* together(pool, [read, read])).toEqual(
        Array(2).fill({ text: expect.stringMatching(/traced ..$/), batched: true })
      )
    })
  )

  it.scoped("is made again at once after a stall of the process, which is not the read's doing", () =>
    Effect.gen(function* () {
      const { stallable, stall } = yield* stallableClock
      const { pool, act } = yield* stallable(start())
      const rival = yield* holdLock
      const [slow] = yield* queueUp(pool, [act("block")])
      yield* Effect.all([
        untilBlocked,
        stall(5_000),
        advance(20),
        ask(rival, "SELECT pg_advisory_unlock_all()"),
        Fiber.join(slow)
      ])
      yield* advance(1_000)
      expect(yield* together(pool, [act("a"), act("b")])).toMatchObject([{ batched: true }, { batched: true }])
    })
  )

  it.scopedLive("does not keep Pool.end waiting past closeTimeout for a read that runs alone", () =>
    Effect.gen(function* () {
      const promised = new Pool({ connectionString: server.url, max: 1, closeTimeout: 50 })
      const act = (how) => promised.query(ACT, [how]).catch(({ reason }) => reason ?? "ended")
      yield* Effect.zipRight(holdLock, warmUp(Effect.promise(() => act("nothing"))))
      const blocked = act("block")
      yield* Effect.zipRight(
        untilBlocked,
        Effect.promise(() => promised.end())
      )
      expect(yield* Effect.promise(() => blocked)).toMatch(/connection-lost|ended/)
    })
  )

  it.scoped("does not take a read of Promise code that has only ever failed", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const promised = Pool.from(pool)
      const read = (n) =>
        attempt(async () => (await promised.query("SELECT batched, 1 / $1::int FROM batching", [n])).rows[0].batched)
      yield* warmUp(Effect.flip(read(0)))
      expect(yield* together(pool, [read(1), read(1), read(1)])).toEqual([false, true, true])
    })
  )

  it.scoped("is not made for a Pool whose listeners expect a client for each call", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const promised = Pool.from(pool).on("acquire", (client) => void client.query("SET app.tenant = 'theirs'"))
      const look = attempt(async () => (await promised.query(LOOK)).rows[0])
      yield* warmUp(look)
      expect(yield* together(pool, [look, look])).toEqual(Array(2).fill({ ...plain, tenant: "theirs", batched: false }))
    })
  )
})

describe.each([postgres, mariadb])("pool.query on $name", (db) => {
  const own = useServer(db.start)

  it.scopedLive("gives the lent query's result, refuses what could not last, and is cancelled when interrupted", () =>
    Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: own.url, maxSize: 1 })
      const sum = db === postgres ? "SELECT $1::int + 1 AS n" : "SELECT ? + 1 AS n"
      const { rows, ...rest } = yield* pool.query(sum, [1])
      const { rows: _, ...lent } = yield* pool.use(({ query }) => query(sum, [1]))
      expect([rows, Object.keys(rest)]).toEqual([[{ n: 2 }], Object.keys(lent)])
      const errors = yield* Effect.forEach(["BEGIN", "SELEKT", 7], (text) => Effect.flip(pool.query(text)))
      expect(errors.map(({ _tag, reason }) => `${_tag} ${reason}`)).toEqual(Array(3).fill("QueryError rejected"))
      expect(errors[0].message).toContain("pool.transaction")
      yield* Effect.ignore(Effect.timeout(pool.query(db.sleep(100)), 100))
      expect([(yield* pool.query(sum, [2])).rows, (yield* pool.stats).opened]).toEqual([[{ n: 3 }], 1])
    })
  )
})

describe("with a replica", () => {
  const replica = useServer(() => startPostgres({ primary: server }))

  it.scoped("its reads are batched there, and still see this client's writes", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(replica)
      const { sql, provide } = yield* connect(PgSql, server.url, { maxSize: 1, replicas: [replica.urlAt(proxy.port)] })
      const [pool] = yield* provide(PgSql.replicaPools)
      const read = (options) => PgSql.readOnly(sql`SELECT count(*)::int AS n FROM log`, options)
      yield* warmUp(read({ stale: true }), read({ stale: true }))
      proxy.sent = ""
      const [[before]] = yield* together(pool, Array(5).fill(read({ stale: true })))
      expect(proxy.sent.split("BEGIN READ ONLY")).toHaveLength(2)

      yield* replica.during("SELECT pg_wal_replay_pause(), pg_sleep(0.1)", "SELECT pg_wal_replay_resume()")
      yield* sql`INSERT INTO log VALUES (1)`
      const [[{ n }]] = [yield* sql`SELECT count(*)::int AS n FROM log`]
      const all = yield* together(pool, [read({ stale: true }), read({ stale: true }), read(), read()])
      expect([before.n < n, all[0][0].n < n, all.slice(2)]).toEqual([true, true, [[{ n }], [{ n }]]])
    })
  )
})
