// Verdicts about locks and loops, over whole timelines, beside healthy traffic.
import { setTimeout as pause } from "node:timers/promises"
import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Fiber } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { createPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { statusHandler } from "effect-connection-pool/node"
import { mariadb, postgres } from "../support/databases.js"
import { ask, bouncerTo, eventually, proxyTo, useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { startMariadb } from "../support/mariadb.js"
import { startProxy } from "../support/proxy.js"
import { silent } from "../support/promisePools.js"
import { connect } from "../support/sqlClients.js"

const SCHEMA = `CREATE TABLE stock (id int PRIMARY KEY, n int, note varchar(20)); INSERT INTO stock VALUES (1, 0, ''), (2, 0, '');
  CREATE TABLE products (id int PRIMARY KEY); INSERT INTO products VALUES (1);
  GRANT ALL ON stock TO app; GRANT ALL ON products TO app`
const UPDATE = "UPDATE stock SET n = n + 1, note = 'secret' WHERE id = 1"
const REDACTED = "UPDATE stock SET n = n + ?, note = ? WHERE id = ?"
const READ = "SELECT id FROM products WHERE id = 1"

const start = (count, effect) => Effect.replicateEffect(Effect.forkScoped(Effect.exit(effect)), count)
const workers = (count, effect) => start(count, Effect.forever(Effect.exit(effect)))
const healthyTraffic = (pool) => workers(1, Effect.delay(ask(pool, READ), 20))

/** Reads the diagnosis until it has this verdict, and for a second more. Until then it may only have said that it cannot tell. */
const timeline = (pool, verdict, mayPrecede = /^(healthy|full)$/) =>
  Effect.gen(function* () {
    const earlier = []
    const look = Effect.tap(pool.diagnose, (diagnosis) => Effect.sync(() => earlier.push(diagnosis)))
    yield* eventually(look, (diagnosis) => expect(diagnosis.verdict, diagnosis.message).toBe(verdict))
    const later = yield* Effect.replicateEffect(Effect.delay(pool.diagnose, 50), 20)
    // On a busy machine the server's answer can be late, which the message then says.
    const isHonest = (it) =>
      it.verdict === verdict || mayPrecede.test(it.verdict) || /has not answered/.test(it.message)
    expect([...earlier, ...later].filter((it) => !isHonest(it)).map(({ message }) => message)).toEqual([])
    expect(JSON.stringify([earlier, later])).not.toMatch(/secret|raise maxSize/)
    return later.findLast((it) => it.verdict === verdict)
  })

const databases = [
  { ...postgres, grants: "ALTER TABLE stock OWNER TO app" },
  {
    ...mariadb,
    start: () =>
      startMariadb(["--performance-schema", "--performance-schema-instrument=wait/lock/metadata/sql/mdl=ON"]),
    grants: "GRANT PROCESS ON *.* TO app; GRANT SELECT ON performance_schema.* TO app"
  }
]

describe.each(databases)("lock-wait on $name", (db) => {
  const server = useServer(db.start, SCHEMA, db.grants)
  const open = (options) =>
    Effect.gen(function* () {
      const pool = yield* db.Pool.make({ url: server.url, maxSize: 4, waitTimeout: 1_000, closeTimeout: 0, ...options })
      const size = options?.maxSize ?? 4
      if (!options?.budget) yield* eventually(pool.stats, ({ idle }) => expect(idle).toBe(size))
      return pool
    })
  /** Runs `text` in a transaction that then stays open. */
  const holdLock = (transaction, text) =>
    Effect.suspend(() => {
      const latch = Effect.unsafeMakeLatch()
      const holder = transaction(({ query }) => Effect.all([query(text), latch.open, Effect.never]))
      return Effect.zipLeft(Effect.forkScoped(holder), latch.await)
    })

  it.scopedLive("names the line that makes a network call under a row's lock, until that ends", () =>
    Effect.gen(function* () {
      const pool = yield* open()
      yield* healthyTraffic(pool)
      const line = here(1)
      const holder = yield* holdLock((f) => pool.transaction(f), UPDATE)
      const victims = yield* workers(8, ask(pool, UPDATE))
      const { blocker, holders, lockChain, message } = yield* timeline(pool, "lock-wait", /^(healthy|full|held-idle)$/)
      expect(blocker).toMatchObject({ site: expect.stringContaining(line), statement: REDACTED })
      expect(blocker.idleMillis).toBeGreaterThan(900)
      expect(holders).toMatchObject([{ site: blocker.site }, { count: 3, waitsForLock: true }])
      expect(lockChain).toMatchObject([{ pid: blocker.pid }, { waitsFor: blocker.pid, count: 3 }])
      expect(message).toMatch(new RegExp(`The blocker is \\S*${line}.*idle.*Move network calls`))
      expect((yield* pool.history).incidents).toMatchObject([{ verdict: "lock-wait", blocker: { site: blocker.site } }])
      yield* Fiber.interruptAll([holder, ...victims])
      yield* eventually(pool.diagnose, (it) => expect(it.recovering).toBe(true))
    })
  )

  it.scopedLive("names the line whose INSERT is not committed yet", () =>
    Effect.gen(function* () {
      const [pool, insert] = [yield* open(), "INSERT INTO stock (id, n) VALUES (9999, 0)"]
      const line = here(1)
      yield* holdLock((f) => pool.transaction(f), insert)
      yield* workers(8, ask(pool, insert))
      const { blocker } = yield* timeline(pool, "lock-wait", /^(healthy|full|held-idle)$/)
      expect(blocker.site).toContain(line)
    })
  )

  it.scopedLive("finds the idle transaction behind a migration that reads queue behind", () =>
    Effect.gen(function* () {
      const [pool, migrations] = [yield* open(), yield* open({ maxSize: 1, name: "migrations" })]
      const line = here(1)
      yield* holdLock((f) => pool.transaction(f), "SELECT n FROM stock")
      yield* start(1, ask(migrations, "ALTER TABLE stock ADD extra int"))
      yield* eventually(server.sql(db.sessions), (all) => expect(JSON.stringify(all)).toContain("ALTER TABLE"))
      yield* Effect.zipRight(healthyTraffic(pool), workers(8, ask(pool, "SELECT n FROM stock WHERE id = 2")))
      const { blocker, lockChain, message } = yield* timeline(pool, "lock-wait", /^(healthy|full|held-idle)$/)
      expect(blocker.site).toContain(line)
      expect(lockChain).toMatchObject([
        { waitsFor: undefined },
        { waitsFor: blocker.pid, statement: "ALTER TABLE stock ADD extra int" },
        { waitsFor: lockChain[1].pid, count: 3 }
      ])
      expect(message).toContain('They queue behind "ALTER TABLE stock ADD extra int"')
    })
  )

  it.scopedLive("names the instance and pool of a blocker elsewhere", () =>
    Effect.gen(function* () {
      const pool = yield* open({ name: "shop" })
      const other = yield* Effect.acquireRelease(
        Effect.promise(() => db.connectAs(server.url, "jobs@web-2 (7-a3f0)")),
        (client) => Effect.promise(() => client.end())
      )
      yield* Effect.promise(() => other.query("BEGIN").then(() => other.query(UPDATE)))
      yield* workers(8, ask(pool, UPDATE))
      const { blocker, message, lockChain } = yield* timeline(pool, "lock-wait")
      expect(blocker).toMatchObject({ site: undefined, applicationName: "jobs@web-2 (7-a3f0)" })
      expect(message).toMatch(/The blocker is "jobs@web-2 \(7-a3f0\)".*that client's status page/)
      expect(message).not.toContain("locks.test.ts")

      const response = { writeHead: () => response, setHeader() {}, end: (body) => (response.body = body) }
      const request = { method: "GET", url: "/", headers: { accept: "application/json" } }
      statusHandler(pool, { authorize: () => true })(request, response)
      const [{ instance }] = JSON.parse(
        yield* eventually(
          Effect.sync(() => response.body),
          (it) => expect(it).toBeDefined()
        )
      )
      expect(lockChain[1].applicationName).toMatch(/^shop@/)
      expect(lockChain[1].applicationName.split(" ").at(-1)).toBe(instance.split(" ").at(-1))
    })
  )

  it.scopedLive("is the verdict for many short transactions on one row, and never advises growing", () =>
    Effect.gen(function* () {
      const pool = yield* open({ maxSize: 8, waitTimeout: "1 minute" })
      const line = here(1)
      const buy = pool.transaction(({ query }) => Effect.zipRight(query(UPDATE), query(db.sleep(0.003))))
      yield* Effect.zipRight(healthyTraffic(pool), workers(30, buy))
      const { holders, message } = yield* timeline(pool, "lock-wait", /^(healthy|full|held-idle)$/)
      expect([holders[0].site, message]).toEqual([
        expect.stringContaining(line),
        expect.not.stringContaining("status page")
      ])
    })
  )

  it.scopedLive(
    "is not the verdict for a slow statement, and the server is asked seldom, and never while nobody waits",
    () =>
      Effect.gen(function* () {
        const proxy = yield* proxyTo(server)
        const pool = yield* open({ url: server.urlAt(proxy.port) })
        proxy.sent = ""
        const questions = () => proxy.sent.split("who blocks whom").length - 1
        yield* Effect.zipRight(start(4, ask(pool, db.sleep(30))), Effect.sleep(500))
        expect([questions(), proxy.accepted]).toEqual([0, 4])
        const began = Date.now()
        yield* workers(4, ask(pool, READ))
        expect((yield* timeline(pool, "slow-queries")).message).toMatch(/Speed up that statement\.$/)
        expect(questions()).toBeLessThanOrEqual(1 + (Date.now() - began) / 2_000)
      })
  )

  it.scopedLive("is not guessed when the budget has no permit for the question", () =>
    Effect.gen(function* () {
      const budget = yield* ConnectionPool.makeBudget({ maxSize: db.name === "PostgreSQL" ? 3 : 4 })
      const pool = yield* open({ budget, maxSize: 3 })
      yield* holdLock((f) => pool.transaction(f), UPDATE)
      yield* workers(6, ask(pool, UPDATE))
      const unseen = /cannot see whether they wait for a lock.*budget has no permit.*The lock may be that of/
      yield* eventually(pool.diagnose, ({ message }) => expect(message).toMatch(unseen))
    })
  )
})

describe("on PostgreSQL", () => {
  const server = useServer(postgres.start, SCHEMA)
  const open = (options) => PgPool.make({ url: server.url, maxSize: 3, closeTimeout: 0, ...options })

  it.scopedLive("another user's statement is said to be hidden, and a pooler's sessions too", () =>
    Effect.gen(function* () {
      const client = yield* Effect.acquireRelease(
        Effect.promise(() => postgres.connectAs(server.url.replace(/app:.*@/, "postgres@"), "psql")),
        (client) => Effect.promise(() => client.end())
      )
      yield* Effect.promise(() => client.query(`BEGIN; ${UPDATE}`))
      const [direct, pooled] = [yield* open(), yield* open({ url: (yield* bouncerTo(server, 5)).url })]
      for (const pool of [direct, pooled]) yield* workers(6, ask(pool, UPDATE))
      const { blocker, message } = yield* timeline(direct, "lock-wait")
      expect([blocker, message]).toMatchObject([
        { applicationName: "psql", statement: undefined },
        expect.stringContaining("without GRANT pg_read_all_stats")
      ])
      const hidden = /cannot see whether they wait for a lock, because a pooler or proxy hides/
      yield* eventually(pooled.diagnose, ({ message }) => expect(message).toMatch(hidden))
    })
  )

  it.scopedLive("a session is named after its pool and process, unless the user has named it", () =>
    Effect.gen(function* () {
      const nameWith = (options) =>
        Effect.flatMap(open({ maxSize: 1, ...options }), (pool) =>
          ask(pool, "SELECT current_setting('application_name') AS value")
        )
      expect(yield* nameWith({ name: "é".repeat(99) })).toMatch(new RegExp(`^\\?{24}@.+ \\(${process.pid}-\\w{4}\\)$`))
      expect(yield* nameWith({})).not.toBe(yield* nameWith({}))
      for (const options of [
        { application_name: "mine" },
        { fallback_application_name: "mine" },
        { options: "-c application_name=mine" },
        { url: `${server.url}?application_name=mine` }
      ])
        expect(yield* nameWith(options)).toBe("mine")
    })
  )

  it.scopedLive("a holder's span is the user's, not the SQL client's", () =>
    Effect.gen(function* () {
      const { sql, context } = yield* connect(PgSql, server.url)
      const holders = Effect.map(Context.get(context, PgPool.PgPool).diagnose, ({ holders }) => holders)
      expect(yield* Effect.withSpan(sql.withTransaction(holders), "checkout")).toMatchObject([{ span: "checkout" }])
      yield* start(1, Effect.withSpan(sql`SELECT pg_sleep(30)`, "report"))
      yield* eventually(holders, (all) => expect(all).toMatchObject([{ span: "report" }]))
    })
  )

  describe("many-statements", () => {
    const ids = [...Array(3_000).keys()]
    const read = (id) => `SELECT id FROM products WHERE id = ${id}`
    const repeatedStatement = "SELECT id FROM products WHERE id = ?"
    // On a busy machine, the first loans can take long enough to look like any other cause.
    const expectLoop = (pool, line, what) =>
      eventually(pool.diagnose, ({ verdict, holders, message }) => {
        expect([verdict, holders[0]]).toMatchObject(["many-statements", { site: expect.stringContaining(line) }])
        expect(message).toMatch(
          new RegExp(`^One ${what} has made \\d{2,} quick \\w+, repeating "${repeatedStatement.replace("?", "\\?")}"`)
        )
        expect(holders[0].statements).toBeGreaterThanOrEqual(50)
      })

    it.scopedLive("in one loan", () =>
      Effect.gen(function* () {
        const pool = yield* open({ waitTimeout: "1 minute" })
        const line = here(1)
        const report = pool.use(({ query }) => Effect.forEach(ids, (id) => query(read(id))))
        yield* Effect.zipRight(healthyTraffic(pool), workers(5, report))
        yield* expectLoop(pool, line, "loan")
      })
    )

    for (const concurrency of [1, "unbounded"])
      it.scopedLive(`in one request's loop, with a concurrency of ${concurrency}`, () =>
        Effect.gen(function* () {
          const pool = yield* open({ waitTimeout: "1 minute" })
          const line = here(1)
          const each = (id) => Effect.withSpan(pool.query(read(id)), "getProduct")
          const request = Effect.withSpan(Effect.forEach(ids, each, { concurrency }), "http.server", { kind: "server" })
          yield* Effect.zipRight(healthyTraffic(pool), workers(concurrency === 1 ? 6 : 1, request))
          yield* expectLoop(pool, line, "request")
        })
      )

    it.scopedLive("is not the verdict for as many requests with one read each", () =>
      Effect.gen(function* () {
        const pool = yield* open({ waitTimeout: "1 minute" })
        yield* workers(300, Effect.withSpan(pool.query(READ), "http.server", { kind: "server" }))
        const readings = yield* Effect.replicateEffect(Effect.delay(pool.diagnose, 30), 30)
        expect(readings.map(({ verdict }) => verdict)).not.toContain("many-statements")
      })
    )
  })
})

describe.each([
  [postgres, (url) => new Pool({ connectionString: url, max: 2, logger: silent })],
  [mariadb, (uri) => createPool({ uri, connectionLimit: 2, logger: silent }).promise()]
])("Promise code on $name", (db, make) => {
  const server = useServer(db.start, SCHEMA)
  const verdictsUnder = async (request, callers, isEnough) => {
    // What counts as quick grows with the round trip at login. So this holds on a busy machine too.
    const proxy = Object.assign(await startProxy(server.port), { delay: 25 })
    const pool = make(server.urlAt(proxy.port))
    const clients = await Promise.all([1, 2].map(() => (db === mariadb ? pool.getConnection() : pool.connect())))
    proxy.hurry()
    for (const client of clients) client.release()
    const verdicts = []
    let isOver = false
    const load = Array.from({ length: callers }, async () => {
      while (!isOver) await pause(1).then(() => request(pool))
    })
    while (verdicts.length < 2_000 && !isEnough(verdicts))
      verdicts.push((await pause(10).then(() => pool.diagnose())).verdict)
    isOver = true
    await Promise.all(load).then(() => pool.end())
    proxy.close()
    return verdicts
  }
  const isFound = (verdicts) => verdicts.includes("many-statements")

  it("has many-statements for a loop and for Promise.all, and not for separate requests", async () => {
    const loop = async (pool) => {
      for (let n = 0; n < 1_000; n++) await pool.query(READ)
    }
    const all = (pool) => Promise.all(Array.from({ length: 1_000 }, () => pool.query(READ)))
    expect(await verdictsUnder(loop, 5, isFound)).toContain("many-statements")
    expect(await verdictsUnder(all, 1, isFound)).toContain("many-statements")
    const single = (pool) => pool.query(READ)
    expect(await verdictsUnder(single, 100, ({ length }) => length > 100)).not.toContain("many-statements")
  })

  if (db === mariadb)
    it("says which privilege it lacks to see row locks", async () => {
      const pool = make(server.url)
      await pool.resize({ maxSize: 4 })
      const holder = await pool.getConnection()
      await holder.query("BEGIN").then(() => holder.query(UPDATE))
      const victims = [1, 2, 3, 4].map(() => pool.query(UPDATE).catch(() => {}))
      const unseen = /cannot see waits for row locks, without GRANT/
      await Effect.runPromise(
        eventually(
          Effect.promise(() => pool.diagnose()),
          ({ message }) => expect(message).toMatch(unseen)
        )
      ).finally(() => holder.release())
      await Promise.all(victims).then(() => pool.end())
    })
})
