// What is sent for statements that repeat. The tests use TestClock, so no read counts as slow on a busy machine.
import { Context, Effect, Fiber } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { readFileSync } from "node:fs"
import { join } from "node:path"
import { Kysely, PostgresDialect } from "kysely"
import { describe, expect, it } from "@effect/vitest"
import { together, until, warmUp } from "../support/batching.js"
import { advance } from "../support/fakePool.js"
import { bouncerTo, proxyTo, useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { queryOnce } from "../support/runningPostgres.js"
import { connect } from "../support/sqlClients.js"

const leak = "set_config('app.mark', 'behind', false)"
const schema = `SET ROLE app;
  CREATE TYPE mood AS ENUM ('good', 'bad');
  CREATE FUNCTION tenant() RETURNS text LANGUAGE sql STABLE AS $$ SELECT nullif(current_setting('app.tenant', true), '') $$;
  CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.updated_at := now(); RETURN NEW; END $$;
  CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, tenant text, mood mood, updated_at timestamptz);
  CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, total int CHECK (total >= 0));
  CREATE INDEX ON orders (customer);
  INSERT INTO customers (name) SELECT n FROM generate_series(1, 3000) n;
  INSERT INTO orders (customer, total) SELECT n, n FROM generate_series(1, 3000) n;
  CREATE TRIGGER touch BEFORE UPDATE ON customers FOR EACH ROW EXECUTE FUNCTION touch();
  ALTER TABLE customers ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
  CREATE POLICY own ON customers USING (tenant IS NOT DISTINCT FROM tenant());
  CREATE VIEW totals AS SELECT customer, sum(total) FROM orders GROUP BY 1;
  CREATE FUNCTION frozen() RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RETURN current_setting('app.tenant'); END $$;

  CREATE FUNCTION leak(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN PERFORM ${leak}; RETURN $1; END $$;
  CREATE FUNCTION leak(int, int) RETURNS int LANGUAGE sql AS 'SELECT leak($2)';
  CREATE FUNCTION leaking() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM ${leak}; RETURN coalesce(NEW, OLD); END $$;
  CREATE FUNCTION parsed() RETURNS text BEGIN ATOMIC SELECT ${leak}; END;
  CREATE FUNCTION by_default(n int DEFAULT leak(1)) RETURNS int LANGUAGE sql AS 'SELECT 1 + $1';
  CREATE FUNCTION by_command() RETURNS void LANGUAGE plpgsql AS $$ BEGIN IF true THEN SET app.mark = 'behind'; END IF; END $$;
  CREATE FUNCTION by_text() RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SE' || 'T app.mark = behind'; END $$;
  CREATE VIEW by_view AS SELECT * FROM (SELECT ${leak}) t;
  CREATE FUNCTION by_name() RETURNS text LANGUAGE sql AS 'SELECT * FROM by_view';
  CREATE OPERATOR <+> (LEFTARG = int, RIGHTARG = int, FUNCTION = leak);
  CREATE AGGREGATE gather(int) (SFUNC = leak, STYPE = int);
  CREATE DOMAIN checked AS int CHECK (leak(VALUE) > 0);
  CREATE TYPE colour AS ENUM ('red');
  CREATE FUNCTION shade(colour) RETURNS text LANGUAGE sql AS $$ SELECT ${leak} $$;
  CREATE CAST (colour AS text) WITH FUNCTION shade;
  CREATE TABLE paints AS SELECT 'red'::colour AS colour;
  CREATE FUNCTION attribute(paints) RETURNS text LANGUAGE sql AS 'SELECT parsed()';
  CREATE TABLE by_policy AS SELECT 1 AS n; ALTER TABLE by_policy ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
  CREATE POLICY leak ON by_policy USING (EXISTS (SELECT FROM by_view WHERE set_config <> ''));
  CREATE TABLE by_column (n int, m text DEFAULT ${leak}); CREATE TABLE by_check (n int CHECK (leak(n) > 0));
  CREATE TABLE by_index (n int); CREATE INDEX ON by_index (leak(n)); CREATE TABLE by_domain (n checked);
  CREATE TABLE by_trigger (n int); CREATE TRIGGER leak AFTER INSERT ON by_trigger EXECUTE FUNCTION leaking();
  CREATE VIEW over_trigger AS TABLE by_trigger;
  CREATE FUNCTION by_write() RETURNS void LANGUAGE sql AS 'INSERT INTO over_trigger VALUES (1)';
  CREATE TABLE by_rule (n int); CREATE RULE leak AS ON INSERT TO by_rule DO ALSO INSERT INTO by_trigger VALUES (1);
  CREATE TABLE by_partition (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF by_partition DEFAULT;
  CREATE TRIGGER leak BEFORE INSERT ON part FOR EACH ROW EXECUTE FUNCTION leaking();
  CREATE TABLE by_cascade (n int PRIMARY KEY); CREATE TABLE child (n int REFERENCES by_cascade ON UPDATE CASCADE);
  INSERT INTO by_cascade VALUES (1); INSERT INTO child VALUES (1);
  CREATE TRIGGER leak BEFORE UPDATE ON child FOR EACH ROW EXECUTE FUNCTION leaking();
  ANALYZE`

const server = useServer(
  () => startPostgres({ settings: ["logging_collector=on", "log_filename=log", "log_statement=all"] }),
  "CREATE ROLE guest; GRANT guest TO app",
  schema
)

const BY_KEY = "SELECT total FROM orders WHERE id = $1"
const attempt = (promise) => Effect.tryPromise({ try: promise, catch: (error) => error })
const logLines = () => readFileSync(join(server.socket, "data/log/log"), "utf8").split("\n")

/** What the server logs while `effect` runs. The log is written by another process, so its ends are marked. */
const logged = (effect) =>
  Effect.gen(function* () {
    const mark = `mark ${Math.random()}`
    yield* server.sql(`SELECT '${mark} from'`)
    yield* effect
    yield* server.sql(`SELECT '${mark} to'`)
    yield* until(() => expect(logLines().some((line) => line.includes(`${mark} to`))).toBe(true))
    const lines = logLines()
    const [from, to] = ["from", "to"].map((end) => lines.findIndex((line) => line.includes(`${mark} ${end}`)))
    const having = (pattern) => lines.slice(from + 1, to).filter((line) => pattern.test(line))
    return { statements: having(/ LOG: +(execute|statement)/), errors: having(/ (ERROR|WARNING|FATAL): /) }
  })

const start = (options, url) =>
  Effect.gen(function* () {
    const proxy = yield* proxyTo(server)
    const { sql, context } = yield* connect(PgSql, url ?? server.urlAt(proxy.port), { maxSize: 1, ...options })
    const pool = Context.get(context, PgPool.PgPool)
    const rows = (text, values) => Effect.map(pool.query(text, values), ({ rows }) => rows)
    // Behind a relay, the first connect asks whether that is Pgpool-II, which the server logs as an error.
    yield* rows("SHOW server_version")
    /** What is sent for `effect` once its statements have repeated, up to the next borrower's first statement. */
    const sentFor = (effect) =>
      Effect.gen(function* () {
        const next = rows("SELECT 0")
        yield* warmUp(pool, next, effect, effect, effect, next)
        proxy.sent = ""
        yield* Effect.zipRight(effect, next)
        return proxy.sent
      })
    const isCleaned = (effect) => Effect.map(sentFor(effect), (sent) => /pool_settings|RESET ALL/.test(sent))
    return { sql, pool, proxy, rows, sentFor, isCleaned }
  })

describe("a loan of proved statements is not cleaned", () => {
  it.scoped("through every entry point", () =>
    Effect.gen(function* () {
      const { sql, pool, isCleaned } = yield* start()
      const promised = Pool.from(pool)
      const db = new Kysely({ dialect: new PostgresDialect({ pool: promised }) })
      const [read, write] = [
        sql`SELECT total FROM orders WHERE id = ${1}`,
        sql`UPDATE customers SET name = ${"a"} WHERE id = 1`
      ]
      const ways = {
        query: pool.query(BY_KEY, [1]),
        use: pool.use(({ query }) => Effect.zipRight(query(BY_KEY, [1]), query("TABLE totals"))),
        transaction: pool.transaction(({ query }) => query(BY_KEY, [1]), { isolation: "serializable" }),
        sql: read,
        nested: sql.withTransaction(Effect.zipRight(read, sql.withTransaction(write))),
        rolledBack: Effect.flip(sql.withTransaction(Effect.zipRight(write, Effect.fail("no")))),
        tenant: PgSql.withSettings(sql.withTransaction(write), { "app.tenant": "a" }),
        role: PgSql.withSettings(sql.withTransaction(sql`SELECT current_user::text`), { role: "guest" }),
        readOnly: PgSql.readOnly(read),
        promised: attempt(() => promised.query(BY_KEY, [1])),
        named: attempt(() => promised.query({ name: "by key", text: BY_KEY, values: [1] })),
        kysely: attempt(() => db.selectFrom("orders").select("total").where("id", "=", 1).execute()),
        kyselyTransaction: attempt(() =>
          db
            .transaction()
            .setIsolationLevel("read committed")
            .execute((it) => it.insertInto("orders").values({ customer: 1, total: 1 }).execute())
        )
      }
      for (const [name, way] of Object.entries(ways)) expect([name, yield* isCleaned(way)]).toEqual([name, false])
    })
  )

  it.scoped("with joins, views, policies, triggers, defaults and foreign keys", () =>
    Effect.gen(function* () {
      const { rows, isCleaned } = yield* start()
      for (const text of [
        "SELECT count(*), lower(max(name)) FROM customers c JOIN orders o ON o.customer = c.id WHERE name LIKE '1%'",
        "WITH big AS (SELECT * FROM totals WHERE sum > 5) SELECT json_agg(big)::text FROM big",
        "SELECT tenant(), mood::text FROM customers WHERE id = 1 FOR UPDATE",
        "INSERT INTO customers (name, mood) VALUES (gen_random_uuid(), 'good') ON CONFLICT (id) DO UPDATE SET name = 'b'",
        "DELETE FROM customers WHERE id = 3000",
        "SELECT set_config('app.tenant', 'a', true), pg_advisory_xact_lock(1), pg_notify('news', '')"
      ])
        expect([text, yield* isCleaned(rows(text))]).toEqual([text, false])
    })
  )

  it.scoped('unless reset is "always"', () =>
    Effect.gen(function* () {
      const { rows, sentFor } = yield* start({ reset: "always" })
      expect(yield* sentFor(rows(BY_KEY, [1]))).toMatch(/pool_settings[^]*SELECT 0/)
    })
  )

  it.scoped("yet the next borrower cannot read its currval, and its own stays", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      const INSERT = "INSERT INTO orders (customer, total) VALUES (1, 1) RETURNING id"
      yield* warmUp(pool, rows(INSERT), rows(BY_KEY, [1]))
      for (const first of [[], ["BEGIN"], ["SELECT total FROM orders WHERE id = 1"]]) {
        yield* Effect.zipRight(rows(INSERT), rows(BY_KEY, [1]))
        const look = pool.use(({ query }) => Effect.forEach([...first, "SELECT lastval()"], (text) => query(text)))
        expect(yield* Effect.flip(look)).toMatchObject({ code: "55000" })
      }
      yield* rows(INSERT)
      const [inserted, last] = yield* pool.use(({ query }) =>
        Effect.all([query(INSERT), query("SELECT lastval()::int AS id")])
      )
      expect(last.rows).toEqual(inserted.rows)
    })
  )
})

it.scoped("code that changes the session is found wherever it hides", () =>
  Effect.gen(function* () {
    const { pool, rows } = yield* start()
    const LOOK = "SELECT nullif(current_setting('app.mark', true), '') AS left"
    const inserts = "by_column by_check by_index by_domain by_trigger over_trigger by_rule by_partition".split(" ")
    const calls = ["parsed", "by_default", "by_command", "by_text", "by_name", "by_write"]
    for (const text of [
      ...inserts.map((table) => `INSERT INTO ${table} (n) VALUES (1)`),
      ...calls.map((name) => `SELECT ${name}()`),
      "TABLE by_view",
      "TABLE by_policy",
      "UPDATE by_cascade SET n = n + 1",
      "SELECT 1 <+> 2",
      "SELECT gather(1)",
      "SELECT 1::checked",
      "SELECT checked '1'",
      "SELECT colour::text FROM paints",
      "SELECT p.attribute FROM paints p",
      'SELECT U&"le\\0061k"(1)',
      "SELECT 1, LEAK /* ( */ (1)",
      `SELECT 1, ${leak}`,
      "SELECT query_to_xml('TABLE by_view', true, true, '')"
    ]) {
      const own = yield* pool.use(({ query }) => Effect.zipRight(query(text), query(LOOK)))
      yield* warmUp(pool, rows(text), rows(text))
      expect([text, own.rows, yield* rows(LOOK)]).toEqual([text, [{ left: "behind" }], [{ left: null }]])
    }
  })
)

it.scoped("an overload that is gone again by the time of the guard leaves nothing behind", () =>
  Effect.gen(function* () {
    const { pool, rows } = yield* start()
    yield* server.sql(`SET ROLE app;
      CREATE FUNCTION fleeting(numeric) RETURNS text LANGUAGE sql AS 'SELECT NULL'`)
    const add = (wait) =>
      server.sql(
        `CREATE FUNCTION fleeting(int) RETURNS text LANGUAGE plpgsql AS $$ BEGIN ${wait} RETURN ${leak}; END $$`
      )
    const drop = server.sql("DROP FUNCTION fleeting(int)")
    const look = rows("SELECT nullif(current_setting('app.mark', true), '') AS left")
    const call = "SELECT fleeting(id) FROM orders WHERE customer = 2"
    const inTransaction = (before, after, options) =>
      pool.transaction(({ query }) => Effect.all([query("SELECT 1"), before, query(call), after]), options)

    for (const isolation of ["read committed", "repeatable read"]) {
      yield* warmUp(pool, ...Array(6).fill(inTransaction(Effect.void, Effect.void)))
      const [, , result] = yield* inTransaction(add(""), drop, { isolation })
      expect([result.rows, yield* look]).toEqual([[{ fleeting: "behind" }], [{ left: null }]])
    }

    yield* warmUp(pool, ...Array(6).fill(rows(call)))
    const rival = yield* start()
    const running = yield* rival.pool.use(({ query }) =>
      Effect.gen(function* () {
        yield* Effect.all([query("SELECT pg_advisory_lock(5)"), add("PERFORM pg_advisory_xact_lock(5);")])
        const running = yield* Effect.forkScoped(rows(call))
        yield* until(async () => expect(await server.admin("SELECT FROM pg_locks WHERE NOT granted")).toHaveLength(1))
        yield* Effect.all([drop, advance(25)])
        return running
      })
    )
    expect([yield* Fiber.join(running), yield* look]).toEqual([[{ fleeting: "behind" }], [{ left: null }]])
  })
)

it.scoped("a view or cast that is gone again by the end of a transaction leaves nothing behind", () =>
  Effect.gen(function* () {
    const { pool, rows } = yield* start()
    yield* server.sql(`CREATE SCHEMA AUTHORIZATION app; SET ROLE app; CREATE TYPE public.size AS ENUM ('big');
      CREATE TABLE public.boxes AS SELECT 'big'::size AS size, ''::varchar AS label;
      CREATE FUNCTION public.locking(size) RETURNS varchar LANGUAGE sql AS 'SELECT pg_advisory_lock(6)::text'`)
    yield* Effect.addFinalizer(() => server.sql("DROP SCHEMA app CASCADE"))
    const locks = rows("SELECT count(*)::int AS n FROM pg_locks WHERE locktype = 'advisory'")
    for (const [texts, add, drop] of [
      [
        ["SAVEPOINT a", "TABLE boxes", "ROLLBACK TO a"],
        "CREATE VIEW app.boxes AS SELECT locking('big')",
        "DROP VIEW app.boxes"
      ],
      [
        ["UPDATE boxes SET label = size"],
        "CREATE CAST (size AS varchar) WITH FUNCTION locking AS ASSIGNMENT",
        "DROP CAST (size AS varchar)"
      ]
    ]) {
      const loan = (atEnd) =>
        pool.transaction(({ query }) =>
          Effect.zipRight(
            Effect.forEach(texts, (text) => query(text)),
            atEnd
          )
        )
      yield* warmUp(pool, loan(Effect.void), loan(Effect.void))
      yield* server.sql(["SET ROLE app", add].join(";"))
      expect(yield* loan(server.sql(drop, "SELECT FROM pg_locks WHERE locktype = 'advisory'"))).toHaveLength(1)
      expect(yield* locks).toEqual([{ n: 0 }])
    }
  })
)

it.scoped("a chained transaction is cleaned after", () =>
  Effect.gen(function* () {
    const { pool, isCleaned } = yield* start()
    const loan = (texts) =>
      pool.use(({ query }) => Effect.forEach(["BEGIN", "TABLE totals", ...texts], (text) => query(text)))
    const cleaned = yield* Effect.forEach([["COMMIT"], ["COMMIT AND CHAIN", "COMMIT"]], (texts) =>
      isCleaned(loan(texts))
    )
    expect(cleaned).toEqual([false, true])
  })
)

it.scoped("a function's body may name what is made only later", () =>
  Effect.gen(function* () {
    const { pool, rows } = yield* start()
    for (const [name, statement, create] of [
      [
        "by_field",
        "PERFORM p.later FROM paints p",
        "CREATE FUNCTION later(paints) RETURNS text LANGUAGE sql AS 'SELECT parsed()'"
      ],
      ["by_call", "PERFORM later_type(1)", "CREATE DOMAIN later_type AS int CHECK (parsed() <> '')"],
      ["by_built_in", "PERFORM cbrt(1)", "CREATE DOMAIN cbrt AS int CHECK (parsed() <> '')"],
      ["by_table", "PERFORM * FROM later_view", "CREATE VIEW later_view AS SELECT parsed()"]
    ]) {
      yield* server.sql(
        `CREATE FUNCTION ${name}(bool) RETURNS void LANGUAGE plpgsql AS $$ BEGIN IF $1 THEN ${statement}; END IF; END $$`
      )
      const call = (runs) => rows(`SELECT ${name}($1)`, [runs])
      yield* warmUp(pool, call(false), call(false))
      yield* Effect.zipRight(server.sql(`SET ROLE app; ${create}`), call(true))
      expect([name, yield* rows("SHOW app.mark")]).toEqual([name, [{ "app.mark": "" }]])
    }
  })
)

it.scoped("a new trigger on a proved write cannot read an earlier borrower's lastval", () =>
  Effect.gen(function* () {
    const { pool, rows } = yield* start()
    yield* server.sql("SET ROLE app; CREATE TABLE notes (id serial, n bigint); INSERT INTO notes (n) VALUES (0)")
    const [insert, update] = [rows("INSERT INTO orders (total) VALUES (0)"), rows("UPDATE notes SET n = 1")]
    yield* warmUp(pool, update, insert, insert)
    yield* server.sql(`CREATE FUNCTION copy_last() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n = lastval(); RETURN NEW; END';
      CREATE TRIGGER copy_last BEFORE UPDATE ON notes FOR EACH ROW EXECUTE FUNCTION copy_last()`)
    expect(yield* Effect.flip(update)).toMatchObject({ code: "55000" })
  })
)

it.scopedLive("while callers wait, a slow proof is not followed by another at once", () =>
  Effect.gen(function* () {
    const proxy = yield* proxyTo(server)
    // A proof then takes the time of six statements, and earns the pool ten times that without one.
    proxy.delay = 25
    const pool = yield* PgPool.make({
      url: server.urlAt(proxy.port),
      maxSize: 1,
      waitTimeout: "1 minute",
      resetTimeout: "1 minute"
    })
    const reads = ["SELECT 'one'", "SELECT 'other'"].map((text) => pool.query(text))
    proxy.sent = ""
    yield* Effect.all([...reads, ...reads, ...reads, pool.query("SHOW work_mem")], { concurrency: "unbounded" })
    expect(proxy.sent.split("pg_lock_status")).toHaveLength(2)
  })
)

it.scopedLive("a pool that closes during a proof needs no second login", () =>
  Effect.gen(function* () {
    const proxy = yield* proxyTo(server)
    proxy.sent = ""
    const pool = new Pool({ connectionString: server.urlAt(proxy.port), max: 1 })
    yield* Effect.replicateEffect(
      attempt(() => pool.query(BY_KEY, [1])),
      2
    )
    const { accepted } = proxy
    yield* attempt(() =>
      pool
        .query(BY_KEY, [1])
        .then(() => new Promise(setImmediate))
        .then(() => pool.end())
    )
    expect([proxy.sent.includes("pg_lock_status"), proxy.accepted]).toEqual([true, accepted])
  })
)

it.scoped("behind PgBouncer, a role that may not run PL/pgSQL is cleaned all the same", () =>
  Effect.gen(function* () {
    yield* server.during(
      "REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC; GRANT USAGE ON LANGUAGE plpgsql TO app",
      "GRANT USAGE ON LANGUAGE plpgsql TO PUBLIC"
    )
    const { url } = yield* bouncerTo(server, 1)
    const { rows } = yield* start({ onConnect: ({ query }) => query("SET ROLE guest") }, url)
    const WHO = "SELECT current_user::text AS who"
    expect([yield* rows(WHO), yield* Effect.promise(() => queryOnce({ connectionString: url }, WHO))]).toEqual([
      [{ who: "guest" }],
      [{ who: "app" }]
    ])
  })
)

describe("a proof on a pool's only connection", () => {
  for (const through of ["a relay", "PgBouncer"])
    it.scoped(`keeps no caller in the queue, and still ends while they follow each other, through ${through}`, () =>
      Effect.gen(function* () {
        const bouncer = through === "PgBouncer" ? yield* bouncerTo(server, 1) : undefined
        const { pool, rows } = yield* start({}, bouncer?.url)
        const text = "SELECT total, now()::text || pg_backend_pid() AS at FROM orders WHERE id = $1"
        for (let id = 1; id <= 40; id++) {
          expect(yield* rows(text, [id])).toMatchObject([{ total: id }])
          expect(yield* pool.stats).toMatchObject({ idle: 1, checking: 0 })
        }
        const reads = [1, 2, 3].map((id) => Effect.map(rows(text, [id]), ([row]) => row))
        expect((yield* together(pool, reads)).map(({ batched }) => batched)).toEqual([true, true, true])
      })
    )

  it.scoped("does not make the statement behind it time out", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start({ queryTimeout: 10 })
      const { wire } = yield* pool.use(({ session }) => Effect.succeed(session))
      while (!wire.isProving) yield* rows("TABLE totals LIMIT 1")
      wire.socket.pause()
      const next = yield* Effect.fork(rows("SELECT 1 AS n"))
      yield* Effect.zipRight(
        advance(100),
        Effect.sync(() => wire.socket.resume())
      )
      expect(yield* Fiber.join(next)).toEqual([{ n: 1 }])
    })
  )

  it.scoped("leaves the statement behind it alone when it fails", () =>
    Effect.gen(function* () {
      const { pool, proxy, rows } = yield* start()
      proxy.rewrite = (sent) => sent.replace("pg_lock_status", "no_such_status")
      proxy.sent = ""
      for (let id = 1; id <= 8; id++)
        expect(yield* rows("SELECT $1::int AS id, current_setting('transaction_read_only') AS ro", [id])).toEqual([
          { id, ro: "off" }
        ])
      expect(proxy.sent).toContain("no_such_status")
      expect(yield* pool.stats).toMatchObject({ opened: 1 })
    })
  )
})

describe("a proved read", () => {
  it.scoped("stays prepared only if it reads by key, and nothing in it can freeze", () =>
    Effect.gen(function* () {
      const { rows, sentFor } = yield* start()
      const isKept = {
        "SELECT total FROM orders WHERE id = 1": true,
        "SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE o.id = 1": true,
        "SELECT total FROM orders WHERE id = 1 AND total > 0": true,
        "SELECT total FROM orders WHERE id = 1 AND customer = 1": false,
        "SELECT total FROM orders WHERE customer = 1": false,
        "SELECT total FROM orders WHERE id IN (1, 2)": false,
        "SELECT total FROM orders WHERE id > 1 ORDER BY id LIMIT 1": false,
        "SELECT 'now'::timestamptz FROM orders WHERE id = 1": false,
        'SELECT name COLLATE "C" FROM customers WHERE id = 1': false,
        "SELECT total FROM orders WHERE id = 1 FOR SHARE": false
      }
      for (const [text, expected] of Object.entries(isKept))
        expect([text, !(yield* sentFor(rows(text))).includes(text)]).toEqual([text, expected])
    })
  )

  it.scoped("meets the errors that a plan for its own values would, and no others", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      for (const [text, usual, odd, expected] of [
        ["SELECT id FROM orders WHERE id = $1 AND (1 / (total - 2) > 0 OR $2)", [3, false], [2, true], [{ id: 2 }]],
        ["SELECT id FROM orders WHERE id = $1 AND 1 / (total - 2) > 0 AND customer + 0 = $2", [3, 3], [2, null], []],
        ["SELECT id FROM orders WHERE id = $1 AND (1 / (total - 2) > 0) = (total > $2)", [3, 0], [2, null], []],
        ["SELECT 1 / $2::int FROM orders WHERE id = $1", [1, 1], [-1, 0], "22012"]
      ]) {
        const read = Effect.catchAll(rows(text, odd), ({ code }) => Effect.succeed(code))
        yield* warmUp(pool, ...Array(4).fill(rows(text, usual)))
        expect([yield* together(pool, [read, read]), yield* read]).toEqual([[expected, expected], expected])
      }
    })
  )

  it.scoped("is planned afresh once its table has become so small that a scan would be chosen", () =>
    Effect.gen(function* () {
      const { rows, sentFor } = yield* start()
      yield* server.sql(`SET ROLE app; CREATE TABLE jobs AS SELECT generate_series(1, 5000) AS id;
        ALTER TABLE jobs ADD PRIMARY KEY (id); ANALYZE jobs`)
      const read = rows("SELECT * FROM jobs WHERE id = $1", [1])
      expect(yield* sentFor(read)).not.toContain("FROM jobs")
      yield* server.sql("DELETE FROM jobs WHERE id > 1", "VACUUM ANALYZE jobs")
      expect(yield* sentFor(read)).toContain("FROM jobs")
    })
  )

  it.scoped("fails as soon as its user has lost the right to a schema or a function", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      yield* server.sql(`CREATE ROLE staff; CREATE SCHEMA office CREATE VIEW rota AS SELECT 1 AS n;
        GRANT SELECT ON office.rota TO app; GRANT USAGE ON SCHEMA office TO staff;
        CREATE FUNCTION code() RETURNS int LANGUAGE sql STABLE AS 'SELECT 7';
        REVOKE ALL ON FUNCTION code FROM PUBLIC; GRANT ALL ON FUNCTION code TO staff`)
      for (const read of [rows("TABLE office.rota"), rows("SELECT code()")]) {
        yield* Effect.zipRight(server.sql("GRANT staff TO app"), warmUp(pool, read, read))
        yield* server.sql("REVOKE staff FROM app")
        expect(yield* Effect.flip(read)).toMatchObject({ code: "42501" })
      }
    })
  )

  it.scoped("never has one tenant's value from an IMMUTABLE function in its plan", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      const read = (tenant) => PgPool.withSettings(rows("SELECT frozen()"), { "app.tenant": tenant })
      yield* warmUp(pool, read("first"), read("first"))
      const tenants = ["a", "b", "c"]
      const expected = tenants.map((frozen) => [{ frozen }])
      expect([yield* Effect.forEach(tenants, read), yield* together(pool, tenants.map(read))]).toEqual([
        expected,
        expected
      ])
    })
  )

  it.scoped("loses the rows of a policy as soon as its user has lost the right to them", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      yield* server.sql(`CREATE ROLE auditor; CREATE TABLE secrets AS SELECT n::varchar AS id FROM generate_series(1, 3000) n;
        ALTER TABLE secrets ADD PRIMARY KEY (id), ENABLE ROW LEVEL SECURITY; ANALYZE secrets;
        GRANT SELECT ON secrets TO app; CREATE POLICY audit ON secrets TO auditor USING (true)`)
      const read = rows("SELECT id FROM secrets WHERE id = $1", ["1"])
      const isKept = rows(
        "SELECT count(*) > 0 AS kept FROM pg_prepared_statements WHERE statement ~ '^SELECT id FROM secrets'"
      )
      for (const [give, take] of [
        ["GRANT auditor TO app", "REVOKE auditor FROM app"],
        ["ALTER ROLE app BYPASSRLS", "ALTER ROLE app NOBYPASSRLS"]
      ]) {
        yield* server.sql(give)
        yield* warmUp(pool, read, read, read, read)
        expect([yield* read, yield* isKept]).toEqual([[{ id: "1" }], [{ kept: true }]])
        yield* server.sql(take)
        expect(yield* read).toEqual([])
      }
    })
  )

  it.scoped("has the same result as before it was prepared, in each format", () =>
    Effect.gen(function* () {
      const { pool } = yield* start()
      const promised = Pool.from(pool)
      const reads = [{}, { binary: true }, { rowMode: "array" }].map((options) =>
        attempt(() => promised.query({ text: BY_KEY, values: [2], ...options })).pipe(
          Effect.map(({ rows, fields, command, rowCount }) => ({ rows, fields, command, rowCount }))
        )
      )
      const first = yield* Effect.all(reads)
      yield* warmUp(pool, ...reads)
      expect([yield* Effect.all(reads), yield* together(pool, reads)]).toStrictEqual([first, first])
    })
  )

  it.scoped("survives a routine that drops every prepared statement", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      for (const text of [
        "DEALLOCATE ALL",
        "DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$",
        "DEALLOCATE effect_connection_pool_0"
      ]) {
        yield* warmUp(pool, rows(BY_KEY, [2]))
        yield* pool.use(({ query }) => query(text))
        expect(yield* Effect.all([rows(BY_KEY, [2]), rows(BY_KEY, [3])])).toEqual([[{ total: 2 }], [{ total: 3 }]])
      }
    })
  )

  it.scoped("is one of a bounded number on its connection", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      // Each of these has a guard of its own.
      const tables = Array.from({ length: 135 }, (_, n) => `many_${n}`)
      yield* server.sql(`SET ROLE app; ${tables.map((name) => `CREATE VIEW ${name} AS SELECT 1 AS n`).join(";")}`)
      yield* warmUp(pool, ...tables.map((name) => rows(`TABLE ${name}`)))
      expect(yield* rows("TABLE many_134")).toEqual([{ n: 1 }])
      const own = "SELECT count(*)::int AS n FROM pg_prepared_statements WHERE name ~ '_\\d+$'"
      expect(yield* rows(own)).toEqual([{ n: 256 }])
    })
  )
})

describe("the server's log", () => {
  it.scoped("has two statements for a borrow with one read, and little more than one for each batched read", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      const borrow = pool.use(({ query }) => query(BY_KEY, [1]))
      yield* warmUp(pool, borrow, rows(BY_KEY, [1]))
      expect((yield* logged(Effect.all([borrow, borrow]))).statements).toHaveLength(4)
      expect((yield* logged(together(pool, Array(10).fill(rows(BY_KEY, [1]))))).statements).toHaveLength(11)
    })
  )

  it.scoped("has eight for a query behind PgBouncer", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start({}, (yield* bouncerTo(server, 2)).url)
      yield* warmUp(pool, rows(BY_KEY, [1]))
      expect(yield* logged(rows(BY_KEY, [1]))).toEqual({ statements: Array(8).fill(expect.any(String)), errors: [] })
    })
  )

  it.scoped("has no error behind PgBouncer for a statement that must come first in its transaction", () =>
    Effect.gen(function* () {
      const { pool } = yield* start({}, (yield* bouncerTo(server, 2)).url)
      const texts = ["VACUUM paints", "DISCARD ALL", "REINDEX TABLE CONCURRENTLY child", "DO $$ BEGIN COMMIT; END $$"]
      const all = Effect.forEach(texts, (text) => pool.use(({ query }) => query(text)))
      expect((yield* logged(Effect.zipRight(all, pool.query("VACUUM paints")))).errors).toEqual([])
    })
  )

  it.scoped("has no error after VACUUM and the like, and only one for a bad value", () =>
    Effect.gen(function* () {
      const { pool, rows } = yield* start()
      const read = (id) =>
        Effect.match(rows(BY_KEY, [id]), { onSuccess: ([row]) => row.total, onFailure: ({ code }) => code })
      const day = Effect.gen(function* () {
        yield* warmUp(pool, read(1), rows("TABLE by_view"))
        for (const chore of [
          "VACUUM ANALYZE orders",
          "CREATE TEMP TABLE t ()",
          "GRANT SELECT ON orders TO guest",
          "REINDEX TABLE CONCURRENTLY orders"
        ]) {
          yield* server.sql(chore)
          expect([yield* read(2), yield* together(pool, [read(2), read(3)])]).toEqual([2, [2, 3]])
        }
      })
      expect((yield* logged(day)).errors).toEqual([])
      const bad = Effect.all([read("x"), together(pool, [read(2), read("x"), read(3)])])
      const { errors } = yield* logged(Effect.map(bad, (all) => expect(all).toEqual(["22P02", [2, "22P02", 3]])))
      expect(errors).toHaveLength(2)
    })
  )
})
