import { text } from "node:stream/consumers"
import { inspect } from "node:util"
import { causeOf, lookupOf } from "#support/sql"
import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Schema, Stream } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import copy from "pg-copy-streams"
import { bouncerTo, useServer, valueOf } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const server = useServer(
  startPostgres,
  `CREATE ROLE shop; GRANT shop TO app;
  CREATE TABLE orders (id int, tenant text); INSERT INTO orders SELECT 1, n FROM generate_series(0, 9) n;
  CREATE TABLE rivals (id int); GRANT ALL ON orders, rivals TO shop, app;
  ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
  CREATE POLICY own ON orders TO shop USING (tenant = current_setting('app.tenant'));
  CREATE VIEW me AS SELECT current_user || ':' || coalesce(current_setting('app.tenant', true), '') AS value;
  GRANT SELECT ON me TO PUBLIC;
  CREATE SCHEMA bank AUTHORIZATION shop CREATE TABLE ledger (amount int);
  CREATE FUNCTION become(text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', $1, true) $$;
  CREATE PROCEDURE twice(INOUT value text) LANGUAGE plpgsql AS $$ BEGIN COMMIT; SELECT me.value INTO value FROM me; END $$`
)
const { withSettings } = PgPool
const tenant = (id) => ({ role: "shop", "app.tenant": id })
const ME = "SELECT value FROM me"
const me = (connection) => valueOf(connection, ME)
const raw = ({ client }, statement = ME) =>
  Effect.tryPromise({ try: async () => (await client.query(statement)).rows[0].value, catch: (error) => error })

describe.each(["directly", "behind PgBouncer", 'with reset: "never"'])("withSettings, %s", (how) => {
  const urlOf = how.includes("PgBouncer")
    ? Effect.map(bouncerTo(server, 2), ({ url }) => url)
    : Effect.sync(() => server.url)
  const reset = how.includes("never") ? "never" : "auto"
  const open = (options) => Effect.flatMap(urlOf, (url) => PgPool.make({ url, maxSize: 1, reset, ...options }))

  it.scopedLive("holds for every kind of statement and loan inside, and for nothing after", () =>
    Effect.gen(function* () {
      const pool = yield* open()
      const ways = [
        me(pool),
        valueOf(pool, `${ME} WHERE $1`, [true]),
        valueOf(pool, `SELECT 1; ${ME}`),
        pool.use(me),
        pool.use(raw),
        pool.use(({ client }) =>
          Effect.promise(async () => (await text(client.query(copy.to(`COPY (${ME}) TO STDOUT`)))).trim())
        ),
        Effect.scoped(Effect.flatMap(pool.get, me)),
        pool.transaction(me, { isolation: "serializable" }),
        pool.use((it) =>
          Effect.all([
            it.query("BEGIN"),
            it.query("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
            it.query("COMMIT AND CHAIN"),
            me(it),
            it.query("COMMIT")
          ]).pipe(Effect.map((all) => all[3]))
        ),
        ...(reset === "never" ? [] : [valueOf(pool, "CALL twice('')"), valueOf(pool, `BEGIN; COMMIT; ${ME}`)])
      ]
      for (const [index, way] of ways.entries()) {
        expect([index, yield* withSettings(way, tenant(index)), yield* me(pool)]).toEqual([
          index,
          `shop:${index}`,
          "app:"
        ])
      }
    })
  )

  it.scopedLive("nests, and works for exactly one part of a loan or transaction", () =>
    Effect.gen(function* () {
      const pool = yield* open()
      const parts = (it) => Effect.all([me(it), withSettings(me(it), { "App.Tenant": "b", role: "app" }), me(it)])
      const undone = (it) =>
        Effect.andThen(
          Effect.exit(
            withSettings(
              pool.transaction(() => Effect.fail("no")),
              tenant("c")
            )
          ),
          me(it)
        )
      const keptAfterRollback = (it) =>
        Effect.andThen(
          it.query("SAVEPOINT s"),
          withSettings(Effect.andThen(Effect.andThen(me(it), it.query("ROLLBACK TO s")), me(it)), tenant("d"))
        )
      for (const borrow of [pool.use, pool.transaction]) {
        expect(yield* withSettings(borrow(parts), tenant("a"))).toEqual(["shop:a", "app:b", "shop:a"])
        expect(yield* borrow(parts)).toEqual(["app:", "app:b", "app:"])
      }
      expect(yield* Effect.all([pool.transaction(undone), pool.transaction(keptAfterRollback)])).toEqual([
        "app:",
        "shop:d"
      ])
      if (reset === "never") return
      const afterCall = (it) => Effect.andThen(withSettings(it.query("CALL twice('')"), tenant("e")), me(it))
      expect(yield* pool.use(afterCall)).toBe("app:")
    })
  )

  it.scopedLive("takes no snapshot ahead of a LOCK, or else refuses it", () =>
    Effect.gen(function* () {
      const pool = yield* open({ maxSize: 2 })
      const withdraw = ({ query }) =>
        Effect.gen(function* () {
          yield* query("LOCK ledger")
          if ((yield* valueOf({ query }, "SELECT sum(amount)::int AS value FROM ledger")) === 0) return "none left"
          yield* Effect.delay(query("INSERT INTO ledger VALUES (-100)"), 100)
          return yield* me({ query })
        })
      const scoped = withSettings({ ...tenant(1), search_path: "bank, public" })
      const isolation = "repeatable read"
      const after = (texts, f) => (it) =>
        Effect.andThen(
          Effect.forEach(texts, (text) => it.query(text)),
          f(it)
        )
      const byHand = ["BEGIN", "SET LOCAL lock_timeout = '9s'", `SET TRANSACTION ISOLATION LEVEL ${isolation}`]
      const ways = [
        scoped(pool.transaction(withdraw, { isolation })),
        pool.transaction((it) => scoped(withdraw(it)), { isolation }),
        scoped(pool.transaction(() => pool.transaction(withdraw), { isolation })),
        scoped(pool.use(after(byHand, (it) => Effect.tap(withdraw(it), () => it.query("COMMIT")))))
      ]
      const late = (options) =>
        pool.transaction(
          after(["SAVEPOINT s"], (it) => scoped(withdraw(it))),
          options
        )
      for (const way of [...(reset === "never" ? [] : ways), late({})]) {
        yield* server.sql("DELETE FROM bank.ledger; INSERT INTO bank.ledger VALUES (100)")
        expect((yield* Effect.all([way, way], { concurrency: 2 })).sort()).toEqual(["none left", "shop:1"])
        expect(yield* me(pool)).toBe("app:")
      }
      for (const way of [late({ isolation }), ...(reset === "never" ? ways.slice(0, 3) : [])])
        expect((yield* Effect.flip(way)).message).toContain("snapshot ahead of this LOCK")
    })
  )

  it.scopedLive("commits nothing early, and leaves nothing to another client when the COMMIT fails", () =>
    Effect.gen(function* () {
      const url = yield* urlOf
      const pool = yield* PgPool.make({ url, maxSize: 1, reset })
      const run = (...texts) =>
        withSettings(
          pool.use(({ query }) => Effect.forEach(texts, (it) => query(it))),
          tenant(2)
        )
      yield* run("BEGIN", "INSERT INTO rivals VALUES (7)", "BEGIN", "RESET ALL", "LOCK rivals", "ROLLBACK")
      expect(yield* server.sql("SELECT FROM rivals WHERE id = 7")).toEqual([])
      if (reset === "never") return

      const otherClients = new pg.Pool({ connectionString: url })
      let seen
      const skewed = (it) =>
        Effect.gen(function* () {
          yield* it.query("SET LOCAL lock_timeout = '9s'")
          yield* it.query("INSERT INTO bank.ledger SELECT count(*) FROM bank.ledger")
          yield* server.sql(
            "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO bank.ledger SELECT count(*) FROM bank.ledger; COMMIT"
          )
          // Behind the pooler one of them waits, and gets this session the moment that it is free.
          seen = Promise.all([1, 2].map(async () => (await otherClients.query(`${ME}, pg_sleep(0.5)`)).rows[0].value))
          yield* Effect.sleep(200)
        })
      const failure = yield* Effect.flip(
        withSettings(pool.transaction(skewed, { isolation: "serializable" }), tenant(2))
      )
      expect(failure).toMatchObject({ code: "40001", message: expect.stringContaining("COMMIT") })
      expect(yield* Effect.promise(() => seen.finally(() => otherClients.end()))).toEqual(["app:", "app:"])
    })
  )

  it.scopedLive("refuses a statement that sets one of its settings, and outlasts a routine that does", () =>
    Effect.gen(function* () {
      const pool = yield* open()
      const attempts = [
        ["SET LOCAL ROLE app"],
        ["/* mine */ set App.Tenant to 8"],
        ["SELECT 1; SET SESSION app.tenant = 8"],
        ["SELECT set_config('app.tenant', '8', true)"],
        ["SELECT pg_catalog.set_config($1, $2, true)", ["app.tenant", "8"]]
      ]
      for (const borrow of [pool.use, pool.transaction]) {
        for (const attempt of attempts) {
          const { message } = yield* Effect.flip(
            withSettings(
              borrow(({ query }) => query(...attempt)),
              tenant(1)
            )
          )
          expect(message).toMatch(/has set "(role|app.tenant)".*inside another withSettings/)
        }
        const hidden = (it) => Effect.all([it.query("SET LOCAL app.other = 1"), it.query("SELECT become('8')"), me(it)])
        expect((yield* withSettings(borrow(hidden), tenant(1)))[2]).toBe("shop:1")
      }
      const unset = withSettings(pool.query("SELECT current_setting('app.tenant')"), { "app.tenant": undefined })
      expect((yield* Effect.flip(unset)).message).toContain('Setting "app.tenant" of withSettings is undefined')
    })
  )

  it.scopedLive("runs nothing when a setting cannot be applied, and shows no value", () =>
    Effect.gen(function* () {
      const pool = yield* open()
      const insert = "INSERT INTO rivals VALUES (1)"
      const ways = [
        pool.query(insert),
        pool.query(`BEGIN; ${insert}; COMMIT`),
        pool.transaction(({ query }) => query(insert)),
        pool.use((it) => raw(it, insert)),
        pool.use(({ client }) =>
          Effect.tryPromise({
            try: () => text(client.query(copy.to(`COPY (${insert} RETURNING id) TO STDOUT`))),
            catch: (error) => error
          })
        )
      ]
      const bad = [
        { role: "hush-hush" },
        { work_mem: "hush-hush" },
        { nonsense: 1 },
        { "app.tenant": undefined },
        { default_transaction_read_only: true },
        new Map(),
        undefined
      ]
      for (const settings of bad) {
        for (const way of ways) {
          const error = yield* Effect.flip(withSettings(way, settings))
          expect(error.message).toMatch(/withSettings|could not be applied/)
          expect(inspect(error, { depth: 9 })).not.toContain("hush")
        }
      }
      expect([yield* server.sql("SELECT FROM rivals"), yield* me(pool), (yield* pool.stats).opened]).toEqual([
        [],
        "app:",
        1
      ])
    })
  )

  it.scopedLive("keeps many tenants apart under load, in batches too, and leaves another client nothing", () =>
    Effect.gen(function* () {
      const url = yield* urlOf
      const pool = yield* PgPool.make({ url, maxSize: 2, reset })
      const otherClient = new pg.Pool({ connectionString: url, max: 1 })
      yield* Effect.addFinalizer(() => Effect.promise(() => otherClient.end()))
      const noon = "SELECT extract(epoch FROM '1970-01-01 12:00'::timestamptz)::int AS value"
      const request = (n) => {
        if (n % 50 === 1) return Effect.map(raw({ client: otherClient }), (seen) => [seen, "app:"])
        if (n % 50 === 2)
          return Effect.map(Effect.flip(withSettings(me(pool), { role: "nobody" })), ({ code }) => [code, "22023"])
        if (n % 7 === 0) return Effect.map(me(pool), (seen) => [seen, "app:"])
        if (n % 7 === 1)
          return Effect.map(withSettings(valueOf(pool, noon), { TimeZone: n % 3 }), (seen) => [
            seen,
            (12 - (n % 3)) * 3_600
          ])
        const own = valueOf(pool, "SELECT string_agg(tenant, ',') AS value FROM orders WHERE id = $1", [1])
        return Effect.map(withSettings(own, tenant(n % 10)), (seen) => [seen, String(n % 10)])
      }
      const pairs = yield* Effect.forEach(
        Array.from({ length: 1_500 }, (_, n) => n),
        request,
        { concurrency: 60 }
      )
      expect(pairs.filter(([seen, due]) => seen !== due)).toEqual([])
    })
  )
})

it.scopedLive("names and values stay text, and statement_timeout and search_path act on the statement", () =>
  Effect.gen(function* () {
    const pool = yield* PgPool.make({ url: server.url })
    const hostile = "'; DROP TABLE orders; --\\"
    expect(yield* withSettings(me(pool), { "app.tenant": hostile })).toBe(`app:${hostile}`)
    const failure = (statement, settings) =>
      Effect.map(Effect.flip(withSettings(pool.query(statement), settings)), ({ code }) => code)
    expect(yield* failure(ME, { [`app.${hostile}`]: 1 })).toBe("42602")
    expect(yield* failure("SELECT pg_sleep(30)", { statement_timeout: 50 })).toBe("57014")
    expect(yield* failure(ME, { search_path: "pg_catalog" })).toBe("42P01")
  })
)

it.scopedLive("reads with settings are batched, at no cost in round trips", () =>
  Effect.gen(function* () {
    const pool = yield* PgPool.make({ url: server.url, maxSize: 1 })
    const { socket } = yield* pool.use(({ session }) => Effect.succeed(session.wire))
    const read = withSettings(me(pool), tenant(1))
    yield* Effect.replicateEffect(read, 20)
    const write = socket.write.bind(socket)
    let writes = 0
    socket.write = (bytes) => (writes++, expect(bytes.includes("app.tenant")).toBe(true), write(bytes))
    const all = yield* Effect.replicateEffect(read, 200, { concurrency: "unbounded" })
    socket.write = write
    expect(new Set(all)).toEqual(new Set([yield* read]))
    expect(writes).toBeLessThan(100)
  })
)

it.scopedLive("a pool that is made for one tenant keeps nothing of it, and a raw client refuses to guess", () =>
  Effect.gen(function* () {
    const seen = []
    const onConnect = (it) => Effect.map(me(it), (value) => seen.push(value))
    const pool = yield* withSettings(PgPool.make({ url: server.url, maxSize: 1, onConnect }), tenant(1))
    expect([seen, yield* me(pool)]).toEqual([["app:"], "app:"])
    const later = (take) =>
      Effect.promise(async () => {
        const client = take()
        await new Promise((resolve) => setTimeout(resolve, 5))
        return client.query(ME).then(
          ({ rows }) => rows[0].value,
          ({ message }) => message
        )
      })
    const parts = (it) => {
      const { client } = it
      const ways = [raw({ client }), later(() => it.client), later(() => it.client), later(() => client)]
      return Effect.all(
        ways.map((way, index) => withSettings(way, tenant(index))),
        { concurrency: 4 }
      )
    }
    expect(yield* pool.transaction(parts)).toEqual([
      "shop:0",
      "shop:1",
      "shop:2",
      expect.stringContaining("cannot tell")
    ])
    const afterReset = (it) => Effect.andThen(it.query("RESET ALL"), me(it))
    expect(yield* withSettings(pool.transaction(afterReset), tenant(4))).toBe("shop:4")
  })
)

describe("PgSql", () => {
  const replica = useServer(() => startPostgres({ primary: server }))

  it.scopedLive("has them in statements, transactions, streams and its connection, and on a replica", () =>
    Effect.gen(function* () {
      const { sql, provide } = yield* connect(PgSql, server.url, { maxSize: 2, replicas: [replica.url] })
      const read = Effect.map(sql.unsafe(ME), ([{ value }]) => value)
      const joined = Effect.scoped(Effect.flatMap(PgSql.connection, raw))
      const onReplica = Effect.map(sql`SELECT value FROM me WHERE pg_is_in_recovery()`, ([{ value }]) => value)
      const scoped = PgSql.withSettings(tenant(3))
      const ways = [read, sql.withTransaction(read), joined, PgSql.readOnly(onReplica)].map(scoped)
      const inner = [read, joined].map((way) => sql.withTransaction(scoped(way)))
      expect(yield* provide(Effect.all([...ways, ...inner, read]))).toEqual([...Array(6).fill("shop:3"), "app:"])

      const rows = scoped(sql`SELECT tenant FROM orders, generate_series(1, 300)`.stream)
      const beside = Stream.runCollect(
        Stream.mapEffect(rows, (row) => Effect.map(read, (outside) => `${row.tenant} ${outside}`))
      )
      for (const way of [beside, sql.withTransaction(beside)])
        expect([...(yield* way)]).toEqual(Array(300).fill("3 app:"))
      const refusal = yield* Effect.flip(PgSql.withSettings(read, { role: "nobody" }))
      expect(causeOf(refusal).code).toBe("22023")
    })
  )

  it.scopedLive("never answers one tenant's request from another's batch or cache", () =>
    Effect.gen(function* () {
      const { sql, provide, context } = yield* connect(PgSql, server.url)
      const find = yield* lookupOf({
        Id: Schema.Number,
        Result: Schema.Struct({ id: Schema.Number, tenant: Schema.String }),
        ResultId: ({ id }) => id,
        execute: (ids) => sql`SELECT * FROM orders WHERE id IN ${sql.in(ids)}`
      })
      const found = Effect.forEach([1, 2, 3], (id) => withSettings(find(1), tenant(id)), {
        batching: true,
        concurrency: "unbounded"
      })
      expect((yield* provide(found)).map((row) => row?.tenant)).toEqual(["1", "2", "3"])
      const cached = (id) =>
        (Effect.withRequestCaching?.(true) ?? ((it) => it))(withSettings(Effect.andThen(find(1), find(1)), tenant(id)))
      expect((yield* provide(Effect.forEach([1, 2], cached))).map((row) => row.tenant)).toEqual(["1", "2"])
      expect(yield* me(Context.get(context, PgPool.PgPool))).toBe("app:")
    })
  )
})
