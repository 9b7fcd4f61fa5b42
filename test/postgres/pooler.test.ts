import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Fiber, Stream } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import Cursor from "pg-cursor"
import { embeddedPostgres } from "../../examples/showcase/database.js"
import { postgres } from "../support/databases.js"
import { ask, bouncerTo, eventually, proxyTo, useServer, valueOf } from "../support/live.js"
import { withLogs } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const SET = "SELECT set_config('app.x', 'left', false)"
const LOOK = `SELECT concat(current_setting('app.x', true),
  (SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())) AS value`

describe("behind a pooler", () => {
  const server = useServer(
    startPostgres,
    `SET ROLE app;
    CREATE TABLE items (id serial, n int UNIQUE DEFERRABLE INITIALLY DEFERRED, seen text); INSERT INTO items (n) VALUES (1);
    CREATE FUNCTION sneak() RETURNS trigger LANGUAGE plpgsql
      AS $$ BEGIN PERFORM set_config('app.x', 'left', false), pg_advisory_lock_shared(7); RETURN NEW; END $$;
    CREATE TRIGGER sneak BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION sneak();
    CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
      AS $$ BEGIN UPDATE items SET seen = current_setting('app.x') WHERE id = NEW.id; RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON items INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()`
  )
  /** A client that cleans nothing, and so sees whatever we leave. */
  const otherClient = ({ url }) =>
    Effect.map(
      Effect.acquireRelease(
        Effect.sync(() => new pg.Pool({ connectionString: url })),
        (pool) => Effect.promise(() => pool.end())
      ),
      (pool) => (text) => Effect.promise(async () => (await pool.query(text)).rows[0].value)
    )
  const loan = (pool, ...texts) => pool.use((c) => Effect.forEach(texts, (text) => Effect.either(valueOf(c, text))))

  it.scopedLive("no other client sees what a loan leaves, however it ends", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 3)
      const { sql, context } = yield* connect(PgSql, bouncer.url, { maxSize: 2 })
      const pool = Context.get(context, PgPool.PgPool)
      const look = yield* otherClient(bouncer)
      const [insert, failsAtCommit] = ["INSERT INTO items DEFAULT VALUES", "INSERT INTO items (n) VALUES (1)"]
      const writers = [
        loan(pool, "BEGIN", SET, "COMMIT"),
        loan(pool, `BEGIN; ${SET}; COMMIT`),
        loan(pool, "BEGIN", insert, "/* done */ COMMIT"),
        loan(pool, `BEGIN; ${insert}; COMMIT`),
        loan(pool, `${insert}; SELECT 1`),
        loan(pool, insert, failsAtCommit, `${insert} RETURNING 1 / 0`),
        loan(pool, "BEGIN", failsAtCommit, "COMMIT"),
        loan(pool, "SET app.x = 'left'", "SELECT nonsense", "VACUUM items"),
        pool
          .use(({ client }) => Effect.promise(() => client.query(new Cursor(`${insert} RETURNING id`)).read(2)))
          .pipe(Effect.zipRight(Effect.sleep(1))),
        sql.unsafe(insert),
        Effect.ignore(sql.unsafe(`BEGIN; ${insert}; COMMIT; SELECT 1 / 0`)),
        loan(pool, `DO $$ BEGIN ${insert}; COMMIT; RAISE 'no'; END $$`),
        Effect.ignore(sql.unsafe(`BEGIN; ${insert}; SELECT 1 / 0; COMMIT`)),
        sql.withTransaction(sql.unsafe(SET)),
        Effect.ignore(sql.withTransaction(Effect.zipRight(sql.unsafe(insert), Effect.fail("no")))),
        Stream.runDrain(sql.unsafe(`${SET} FROM items LIMIT 1`).stream)
      ]
      const seen = new Set()
      const reader = Effect.forever(Effect.map(look(LOOK), (value) => seen.add(value)))
      yield* Effect.race(Effect.all(Array(6).fill(reader), { concurrency: 6 }), Effect.repeatN(Effect.all(writers), 9))
      expect(seen).toEqual(new Set([""]))
      // A deferred trigger has run before the cleaning.
      expect(yield* server.sql("SELECT DISTINCT seen FROM items WHERE id > 1")).toEqual([{ seen: "left" }])
    })
  )

  it.scopedLive("a loan keeps what it has set or locked, and onConnect's settings hold for every statement", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 3)
      const onConnect = ({ query }) => query("SET app.x = 'mine'")
      const pool = yield* PgPool.make({ url: bouncer.url, maxSize: 2, onConnect, application_name: "shop" })
      const look = yield* otherClient(bouncer)
      const given = "SELECT current_setting('application_name') AS value"
      yield* pool.use((connection) =>
        Effect.gen(function* () {
          expect([yield* valueOf(connection, LOOK), yield* look(LOOK)]).toEqual(["mine", ""])
          yield* Effect.all([
            connection.query("SELECT pg_advisory_lock(1)"),
            Effect.ignore(connection.query("SELECT nonsense"))
          ])
          expect([
            yield* valueOf(connection, LOOK),
            yield* look("SELECT pg_try_advisory_xact_lock(1) AS value")
          ]).toEqual(["minea lock", false])
        })
      )
      expect([yield* ask(pool, LOOK), yield* ask(pool, given)]).toEqual(["mine", "shop"])
    })
  )

  it.live("what another client has left on a session is neither adopted nor spread, and is named", () =>
    withLogs(function* (logs) {
      yield* server.during("CREATE ROLE guest; GRANT guest TO app", "DROP ROLE guest")
      const bouncer = yield* bouncerTo(server, 3)
      const look = yield* otherClient(bouncer)
      const WHO = "SELECT current_user || ' ' || current_setting('search_path') AS value FROM pg_sleep(0.1)"
      yield* look("SELECT set_config('role', 'guest', false), set_config('search_path', 'theirs', false)")
      const pool = yield* PgPool.make({ url: bouncer.url, maxSize: 3 })
      for (const who of [valueOf(pool, WHO), (yield* otherClient(bouncer))(WHO)])
        expect(yield* Effect.replicateEffect(who, 3, { concurrency: 3 })).toEqual(Array(3).fill('app "$user", public'))
      expect(logs).toEqual([expect.stringMatching(/role\).*connect_query.*onConnect/)])
    })
  )

  it.scopedLive("a script has its settings, and its errors their position in its text", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 2)
      const pool = yield* PgPool.make({ url: bouncer.url, maxSize: 1 })
      const look = yield* otherClient(bouncer)
      const run = (text) => PgPool.withSettings(valueOf(pool, text), { "app.x": "tenant" })
      expect(yield* run(`BEGIN; COMMIT; ${LOOK}`)).toBe("tenant")
      for (const text of ["BEGIN; COMMIT; SELECT nonsense", "BEGIN; COMMIT; nonsense"]) {
        expect((yield* Effect.flip(run(text))).cause.position).toBe(String(text.indexOf("nonsense") + 1))
        expect([yield* look(LOOK), yield* ask(pool, LOOK)]).toEqual(["", ""])
      }
    })
  )

  it.scopedLive("a loan that keeps its session may pause for longer than a transaction may", () =>
    Effect.gen(function* () {
      const [{ found }] = yield* server.sql("SELECT current_setting('transaction_timeout', true) AS found")
      const limits = ["idle_in_transaction_session_timeout", ...(found ? ["transaction_timeout"] : [])]
      yield* server.during(
        limits.map((name) => `ALTER ROLE app SET ${name} = '300ms'`),
        "ALTER ROLE app RESET ALL"
      )
      const bouncer = yield* bouncerTo(server, 2, "transaction\nidle_transaction_timeout = 1")
      const pool = yield* PgPool.make({ url: bouncer.url, maxSize: 1 })
      const pausing = (c) => Effect.andThen(c.query(SET), Effect.delay(valueOf(c, LOOK), 2_000))
      expect([yield* pool.use(pausing), yield* ask(pool, LOOK), (yield* pool.stats).opened]).toEqual(["left", "", 1])
    })
  )

  it.scopedLive("waiting reads go on after a routine has dropped every prepared statement", () =>
    Effect.gen(function* () {
      const pool = yield* PgPool.make({ url: (yield* bouncerTo(server, 1)).url, maxSize: 1 })
      const numbers = Array.from({ length: 40 }, (_, n) => n)
      const reads = Effect.forEach(numbers, (n) => valueOf(pool, "SELECT $1::int AS value", [n]), { concurrency: 20 })
      for (let round = 0; round < 3; round++) {
        expect(yield* reads).toEqual(numbers)
        yield* pool.query("DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$")
      }
      expect((yield* pool.stats).opened).toBe(1)
    })
  )

  it.scopedLive("reads that wait for the pooler cost no connection, and cause no error event", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 1)
      const look = yield* otherClient(bouncer)
      const errors = []
      const pool = new Pool({ connectionString: bouncer.url, max: 2 }).on("error", (error) => errors.push(error))
      yield* Effect.addFinalizer(() => Effect.promise(() => pool.end()))
      const read = Effect.promise(() => pool.query("SELECT $1::int", [1]))
      const busy = Effect.replicateEffect(Effect.delay(look("SELECT pg_sleep(0.06)"), 100), 12)
      yield* Effect.race(Effect.replicateEffect(Effect.forever(read), 20, { concurrency: 20 }), busy)
      expect([errors, (yield* Effect.promise(() => pool.stats())).closed]).toEqual([[], 0])
    })
  )

  it.scopedLive(
    "a named statement can be sent again after it has failed, and the pool's own transaction is not shown",
    () =>
      Effect.gen(function* () {
        const pool = yield* PgPool.make({ url: (yield* bouncerTo(server, 1)).url, maxSize: 1 })
        const run = async (client) => {
          const named = () =>
            client.query({ name: "late", text: "TABLE late" }).then(
              ({ rowCount }) => rowCount,
              ({ code }) => code
            )
          const before = [await named(), await named()]
          await client.query("CREATE TEMP TABLE late AS SELECT 1")
          return [...before, await named(), client.getTransactionStatus?.() ?? "I"]
        }
        expect(yield* pool.use(({ client }) => Effect.promise(() => run(client)))).toEqual(["42P01", "42P01", 1, "I"])
      })
  )

  it.scopedLive("a statement is one write with one Sync, and gives the pooler its session back", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 1)
      const proxy = yield* proxyTo(bouncer)
      const pool = yield* PgPool.make({ url: server.urlAt(proxy.port), maxSize: 1, validateAfter: Infinity })
      const look = yield* otherClient(bouncer)
      Object.assign(proxy, { writes: 0, sent: "" })
      yield* pool.use(({ query }) => Effect.all([query("SELECT 1"), look(LOOK), query("SELECT $1", [1]), look(LOOK)]))
      yield* Effect.sleep(20)
      expect([proxy.writes, proxy.sent.split("S\0\0\0\x04").length - 1]).toEqual([2, 2])
    })
  )

  it.scopedLive("a statement that fails outside any transaction does not cost a loan its session", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 2)
      const pool = yield* PgPool.make({ url: bouncer.url, maxSize: 1 })
      const look = yield* otherClient(bouncer)
      const failing = ["VACUUM nonsense", "SAVEPOINT s", "BEGIN; COMMIT; SELECT nonsense"]
      const seen = yield* pool.use((c) =>
        Effect.zipRight(
          c.query("SET app.x = 'mine'"),
          Effect.forEach(failing, (text) =>
            Effect.zipRight(Effect.flip(c.query(text)), Effect.all([look(LOOK), valueOf(c, LOOK)]))
          )
        )
      )
      expect([...seen, yield* ask(pool, LOOK)]).toEqual([...Array(3).fill(["", "mine"]), ""])
    })
  )

  it.scopedLive("in session mode, a loan has its session throughout, and the next a clean one", () =>
    Effect.gen(function* () {
      const pool = yield* PgPool.make({
        url: (yield* bouncerTo(server, 3, "session")).url,
        maxSize: 1,
        application_name: "shop"
      })
      const results = yield* loan(pool, "INSERT INTO items DEFAULT VALUES", LOOK, "SELECT lastval() > 0 AS value")
      expect(results.map(({ right }) => right)).toEqual([undefined, "lefta lock", true])
      expect([yield* ask(pool, LOOK), yield* ask(pool, "SELECT current_setting('application_name') AS value")]).toEqual(
        ["", "shop"]
      )
    })
  )

  it.scopedLive("several instances query, transact, stream and cancel", () =>
    Effect.gen(function* () {
      const bouncer = yield* bouncerTo(server, 3)
      yield* server.sql("SET ROLE app; CREATE TABLE tally AS SELECT 0 AS n")
      const instances = yield* Effect.forEach(Array(4), () =>
        connect(PgSql, bouncer.url, { maxSize: 5, silenceCheckInterval: 100 })
      )
      const work = ({ sql }, n) =>
        Effect.gen(function* () {
          expect(yield* sql`SELECT ${n}::int AS n`).toEqual([{ n }])
          yield* sql.withTransaction(
            Effect.flatMap(sql`SELECT n FROM tally FOR UPDATE`, ([row]) => sql`UPDATE tally SET n = ${row.n + 1}`)
          )
          expect(yield* Stream.runCount(sql`SELECT generate_series(1, 200)`.stream)).toBe(200)
        })
      yield* Effect.forEach(Array(200), (_, n) => work(instances[n % 4], n), { concurrency: 20 })
      expect(yield* server.sql("SELECT n FROM tally")).toEqual([{ n: 200 }])

      const [{ sql, context }] = instances
      const active = Effect.map(server.sql(postgres.sessions), (rows) =>
        rows.flatMap(({ running }) => running ?? []).sort()
      )
      // A batch may have been late in the pooler's queue, and cancelling it may have cost a connection.
      const stats = Context.get(context, PgPool.PgPool).stats
      const { closed } = yield* eventually(stats, ({ checking }) => expect(checking).toBe(0))
      const [victim, bystander] = yield* Effect.forEach([30, 2], (seconds) =>
        Effect.fork(sql.unsafe(postgres.sleep(seconds)))
      )
      yield* eventually(active, (running) => expect(running).toHaveLength(2))
      yield* Fiber.interrupt(victim)
      yield* eventually(active, (running) => expect(running).not.toContain(postgres.sleep(30)))
      expect(yield* Fiber.join(bystander)).toEqual([{ value: 0 }])
      expect((yield* stats).closed).toBe(closed)
    })
  )

  it.scopedLive("on PGlite, whose connections share one session", () =>
    Effect.gen(function* () {
      const { sql } = yield* connect(PgSql, yield* embeddedPostgres, { maxSize: 4 })
      const work = (n) =>
        Effect.zipRight(
          n % 25 === 0 ? sql.withTransaction(sql`SET work_mem = '8MB'`) : Effect.void,
          sql`SELECT ${n}::int AS n`
        )
      const rows = yield* Effect.forEach(Array(200), (_, n) => work(n), { concurrency: 8 })
      expect(rows).toEqual(Array.from({ length: 200 }, (_, n) => [{ n }]))
    })
  )
})
