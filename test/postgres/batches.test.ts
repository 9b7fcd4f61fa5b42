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
import {
  guestRole,
  hidingSchema,
  joinAll,
  marked,
  warmUp,
  queueUp,
  succeeded,
  together,
  until
} from "../support/batching.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const server = useServer(startPostgres, guestRole, `SET ROLE app; ${hidingSchema}`)
const ACT = "SELECT act($1) AS did, concat(now(), pg_backend_pid()) AS at"
const LOOK =
  "SELECT current_user::text AS who, nullif(current_setting('app.tenant', true), '') AS tenant, concat(now(), pg_backend_pid()) AS at"
const HIDE = "SELECT @@@ $1::text AS did, concat(now(), pg_backend_pid()) AS at"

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
    yield* warmUp(pool, act("nothing"), look)
    return { sql, pool, rows, row, act, look }
  })

const plain = { tenant: null, who: "app" }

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
      expect(marked([yield* act("one"), yield* act("other")])).toMatchObject([{ batched: false }, { batched: false }])
    })
  )

  it.scoped("a read that can reach code which changes the session, writes or notifies is never batched", () =>
    Effect.gen(function* () {
      const onConnect = ({ query }) => query("SET app.tenant = 'ours'")
      const { pool, row, look, url } = yield* start({ onConnect })
      const hide = (how) => row(HIDE, [how])
      yield* warmUp(pool, hide("nothing"))
      yield* server.sql("TRUNCATE log")
      const deeds = ["set", "local", "role", "lock", "listen", "hold", "notify", "write", "deallocate"]
      const all = yield* together(
        pool,
        deeds.flatMap((how) => [hide(how), look, look])
      )
      const seen = { who: "app", tenant: "ours", batched: expect.any(Boolean) }
      expect(all).toEqual(deeds.flatMap((did) => [{ did, batched: false }, seen, seen]))
      expect(all.slice(1, 3)).toMatchObject([{ batched: true }, { batched: true }])
      expect(yield* server.sql("TABLE log")).toHaveLength(1)
      expect(yield* row("SELECT * FROM surroundings")).toMatchObject({ tenant: "ours", left_over: 0 })
      if (target !== "PgBouncer") return
      const otherClient = yield* plainClient(url)
      expect(yield* ask(otherClient, "SELECT * FROM surroundings")).toMatchObject([{ ...plain, left_over: 0 }])
      expect(yield* ask(otherClient, "SELECT name FROM pg_prepared_statements")).toEqual([])
    })
  )

  it.scoped("a neighbour's error, or a value that cannot be sent, is its own", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start()
      const unsendable = { toPostgres: () => null.oops }
      for (const [how, outcome] of [
        ["fail", "P0004"],
        ["\0", "22021"],
        [unsendable, "refused"]
      ]) {
        yield* warmUp(pool, act("nothing"))
        const all = yield* together(pool, ["a", "b", how, "c", "d"].map(act))
        expect(all.map((row) => row.did ?? row)).toEqual(["a", "b", outcome, "c", "d"])
      }
      expect(yield* pool.stats).toMatchObject({ opened: 1 })
    })
  )

  it.scoped("the callers of a late batch go on without it, and its slow statement then runs alone", () =>
    Effect.gen(function* () {
      const { pool, act, look } = yield* start({ maxSize: 3 })
      const rival = yield* plainClient(server.url)
      yield* ask(rival, "BEGIN; LOCK gate")
      const blocked = (count) =>
        until(async () => expect(await server.admin("SELECT FROM pg_locks WHERE NOT granted")).toHaveLength(count))
      const [slow, ...others] = yield* queueUp(pool, [act("block"), ...Array(8).fill(act("quick"))])
      yield* blocked(1)
      yield* until(() => expect(Effect.runSync(pool.stats).active).toBe(1))
      expect(succeeded(others.map(exitOf))).toBeLessThan(8)
      yield* advance(30)
      for (const fiber of others) expect(yield* Fiber.join(fiber)).toMatchObject({ did: "quick" })

      // Nobody waits for a connection, so the batch is not cancelled.
      yield* blocked(2)
      yield* Effect.forEach(Array(8), () => advance(100))
      yield* blocked(2)
      yield* ask(rival, "ROLLBACK")
      expect(yield* Fiber.join(slow)).toMatchObject({ did: "block" })
      yield* until(() => expect(Effect.runSync(pool.stats)).toMatchObject({ idle: 3, opened: 3 }))
      yield* warmUp(pool, act("nothing"))
      const next = yield* together(pool, [...Array(9).fill(look), ...Array(9).fill(act("nothing"))])
      expect([next[0].batched, next.filter(({ did, batched }) => did && batched)]).toEqual([true, []])
    })
  )

  it.scoped("a late batch is cancelled once it keeps the queue from moving", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start({ maxSize: 2 })
      yield* ask(yield* plainClient(server.url), "BEGIN; LOCK gate")
      const [, ...others] = yield* queueUp(pool, [act("block"), ...Array(7).fill(act("quick"))])
      yield* until(() => expect(succeeded(others.map(exitOf))).toBe(4))
      yield* Effect.andThen(advance(30), advance(60))
      // Behind a pooler, the pool waits longer before it cancels.
      if (target === "PgBouncer") yield* advance(500)
      for (const fiber of others) expect(yield* Fiber.join(fiber)).toMatchObject({ did: "quick" })
    })
  )
})

describe("a batch", () => {
  const start = (options, way = "PgPool.query") => open(way, server.url, options)
  const holdLock = Effect.tap(
    Effect.suspend(() => plainClient(server.url)),
    (rival) => ask(rival, "BEGIN; LOCK gate")
  )
  const untilBlocked = until(async () =>
    expect(await server.admin("SELECT FROM pg_locks WHERE NOT granted")).toHaveLength(1)
  )

  it.scoped("has nothing between its reads, and plans each for its own values unless it reads by key", () =>
    Effect.gen(function* () {
      yield* server.sql(`SET ROLE app; CREATE TABLE numbers AS SELECT n, n AS id FROM generate_series(1, 5000) n;
        ALTER TABLE numbers ADD PRIMARY KEY (id); ANALYZE numbers`)
      const proxy = yield* proxyTo(server)
      const { pool, row } = yield* open("PgPool.query", server.urlAt(proxy.port))
      const numbers = Array.from({ length: 11 }, (_, n) => n + 1)
      const count = (bytes) => proxy.sent.split(bytes).length - 1
      for (const [column, parses] of Object.entries({ n: 11, id: 0 })) {
        const read = (n) => row(`SELECT n FROM numbers WHERE ${column} = $1`, [n])
        yield* warmUp(pool, read(1))
        yield* Effect.replicateEffect(together(pool, [read(1), read(2)]), 2)
        proxy.sent = ""
        expect(yield* together(pool, numbers.map(read))).toEqual(numbers.map((n) => ({ n })))
        // Each Execute, each Sync, and each Parse. The twelfth statement is the guard.
        expect([count("E\0\0\0\t"), count("S\0\0\0\x04"), count("FROM numbers")]).toEqual([12, 1, parses])
      }
    })
  )

  it.scoped("is not made while a connection is idle", () =>
    Effect.gen(function* () {
      const { act } = yield* start({ maxSize: 4 })
      const all = yield* Effect.all(Array(4).fill(act("now")), { concurrency: 4 })
      expect(marked(all)).toEqual(Array(4).fill({ did: "now", batched: false }))
    })
  )

  it.scoped("is not made with the option off, or where nothing is proved", () =>
    Effect.gen(function* () {
      const onConnect = ({ query }) => query("SET default_transaction_isolation = serializable")
      for (const options of [
        { shareReads: false },
        { reset: "never" },
        { reset: "always" },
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

  it.scoped("gives each read its own settings, and looks to each like any other transaction", () =>
    Effect.gen(function* () {
      const { pool, row, look } = yield* start()
      const terms = [
        { "app.tenant": "a" },
        {},
        { "app.tenant": "b" },
        { role: "guest" },
        { role: "guest", "app.tenant": "c" }
      ]
      const reads = terms.map((settings) => PgPool.withSettings(look, settings))
      yield* warmUp(pool, ...reads)
      expect(yield* together(pool, [...reads, ...reads])).toEqual(
        [...terms, ...terms].map((it) => ({ who: it.role ?? "app", tenant: it["app.tenant"] ?? null, batched: true }))
      )
      const probe = row(
        "SELECT current_setting('transaction_read_only') AS it, 'now'::timestamptz = now() AS same, concat(now(), pg_backend_pid()) AS at"
      )
      yield* warmUp(pool, probe)
      expect(yield* together(pool, [probe, probe])).toEqual(Array(2).fill({ it: "off", same: true, batched: true }))
    })
  )

  it.scoped("that gets no answer lets its callers go", () =>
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
      yield* warmUp(pool, count)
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
      const { pool, act } = yield* start()
      const rival = yield* holdLock
      const [first, slow, third, last] = yield* queueUp(pool, ["a", "block", "c", "d"].map(act))
      yield* untilBlocked
      yield* Effect.forEach([first, third], Fiber.interrupt)
      yield* ask(rival, "ROLLBACK")
      expect(yield* joinAll([slow, last])).toMatchObject([{ batched: true }, { batched: true }])
      const { borrows, releases, opened } = yield* pool.stats
      expect([borrows - releases, opened]).toEqual([0, 1])
    })
  )

  it.scoped("whose connection dies costs no caller its read", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* start()
      const rival = yield* holdLock
      const fibers = yield* queueUp(pool, ["a", "block", "c"].map(act))
      yield* untilBlocked
      yield* server.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE NOT granted")
      yield* ask(rival, "ROLLBACK")
      expect(yield* joinAll(fibers)).toMatchObject([{ did: "a" }, { did: "block" }, { did: "c" }])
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
        {
          site: expect.stringContaining(lines[1]),
          count: 2,
          span: undefined,
          statement: expect.stringMatching(/^SELECT current_user/),
          sharedBy: 3
        }
      ])
      yield* ask(rival, "ROLLBACK")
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
      expect([second.rows, third.store]).toEqual([[["<config>", `<${first.rows[0].at}>`]], "callback"])
      expect([first.constructor, first.fields === third.fields]).toEqual([alone.constructor, false])
      expect([third.fields, third.fields[0] === first.fields[0]]).toStrictEqual([alone.fields, false])
      expect(first).toMatchObject({
        command: "SELECT",
        rowCount: 1,
        fields: alone.fields,
        rows: [{ did: "plain", at: third.rows[0].at }]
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
      const read = row("SELECT current_query() AS text, concat(now(), pg_backend_pid()) AS at")
      yield* warmUp(pool, read)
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
      yield* Effect.all([untilBlocked, stall(5_000), advance(20), ask(rival, "ROLLBACK"), Fiber.join(slow)])
      yield* advance(1_000)
      expect(yield* together(pool, [act("a"), act("b")])).toMatchObject([{ batched: true }, { batched: true }])
    })
  )

  it.scopedLive("does not keep Pool.end waiting past closeTimeout for a read that runs alone", () =>
    Effect.gen(function* () {
      const promised = new Pool({ connectionString: server.url, max: 1, closeTimeout: 50 })
      const act = (how) => promised.query(ACT, [how]).catch(({ reason }) => reason ?? "ended")
      yield* Effect.zipRight(
        holdLock,
        Effect.forEach(Array(5), () => Effect.promise(() => act("nothing")))
      )
      const blocked = act("block")
      yield* Effect.zipRight(
        untilBlocked,
        Effect.promise(() => promised.end())
      )
      expect(yield* Effect.promise(() => blocked)).toMatch(/connection-lost|ended/)
    })
  )

  it.scoped("takes the reads of one lane only, and none that has been aborted", () =>
    Effect.gen(function* () {
      const { pool, act } = yield* open("PgPool.query", server.url)
      const [promised, controller] = [Pool.from(pool), new AbortController()]
      const config = { text: ACT, values: ["nothing"], signal: controller.signal }
      const inLane = (lane) => PgPool.withLane(act("nothing"), lane)
      const aborted = Effect.flip(attempt(() => promised.withLane("b").query(config)))
      const withSignal = attempt(
        async () => (await promised.withLane("a").query({ ...config, signal: new AbortController().signal })).rows[0]
      )
      yield* attempt(() => promised.query("SELECT 1"))
      const abort = Effect.sync(() => controller.abort("gone"))
      const all = yield* together(pool, [inLane("a"), inLane("b"), aborted, withSignal, inLane("c"), abort])
      expect(all.map((row) => row?.batched ?? row)).toEqual([true, false, "gone", true, false, undefined])
    })
  )

  it.scoped("does not take a read of Promise code that has only ever failed", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const promised = Pool.from(pool)
      const read = (n) =>
        attempt(
          async () => (await promised.query("SELECT 1 / $1::int, concat(now(), pg_backend_pid()) AS at", [n])).rows[0]
        )
      yield* warmUp(pool, Effect.flip(read(0)))
      const batched = (yield* together(pool, Array(20).fill(read(1)))).map(({ batched }) => batched)
      expect([batched.slice(0, 3), batched.at(-1)]).toEqual([[false, false, false], true])
    })
  )

  it.scoped("is not made for a Pool whose listeners expect a client for each call", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const promised = Pool.from(pool).on("acquire", (client) => void client.query("SET app.tenant = 'theirs'"))
      const look = attempt(async () => (await promised.query(LOOK)).rows[0])
      yield* warmUp(pool, look)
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
      yield* warmUp(pool, read({ stale: true }))
      proxy.sent = ""
      const [[before]] = yield* together(pool, Array(5).fill(read({ stale: true })))
      expect(proxy.sent.split("transaction_read_only")).toHaveLength(2)

      yield* replica.during("SELECT pg_wal_replay_pause(), pg_sleep(0.1)", "SELECT pg_wal_replay_resume()")
      yield* sql`INSERT INTO log VALUES (1)`
      const [[{ n }]] = [yield* sql`SELECT count(*)::int AS n FROM log`]
      const all = yield* together(pool, [read({ stale: true }), read({ stale: true }), read(), read()])
      expect([before.n < n, all[0][0].n < n, all.slice(2)]).toEqual([true, true, [[{ n }], [{ n }]]])
    })
  )
})
