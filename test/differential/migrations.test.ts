// Another client changes the schema between any two statements, while the pool has proofs and prepared reads. Callers must
// still get what the plain driver gives on a fresh session, and nothing may be stored twice or left for the next borrower.
import fc from "fast-check"
import { Context, Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import { describe, expect, it } from "@effect/vitest"
import { together, warmUp } from "../support/batching.js"
import { bouncerTo, proxyTo, useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const settings = { seed: Number(process.env.SEED ?? 9), numRuns: Number(process.env.PROGRAMS ?? 6) }
const server = useServer(startPostgres)

// The schema `app` comes first in the search path.
const SCHEMA = `DROP SCHEMA IF EXISTS public, app CASCADE; CREATE SCHEMA public AUTHORIZATION app; CREATE SCHEMA AUTHORIZATION app;
  SET ROLE app; SET search_path = public;
  CREATE TABLE items AS SELECT n AS id, n::varchar AS name, 0 AS stock FROM generate_series(1, 2000) n;
  ALTER TABLE items ADD PRIMARY KEY (id); ANALYZE items;
  CREATE TABLE visits (n int); CREATE TABLE events (n int, note text) PARTITION BY LIST (n);
  CREATE TABLE other_events PARTITION OF events DEFAULT;
  CREATE VIEW shown AS SELECT id, name::text FROM items;
  CREATE FUNCTION label(text) RETURNS text LANGUAGE sql STABLE AS 'SELECT upper($1)';
  CREATE FUNCTION misbehave() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.visits VALUES (1); PERFORM pg_advisory_lock_shared(1); RETURN set_config('app.mark', 'behind', false); END $$;
  CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM public.misbehave(); RETURN NEW; END $$`

const changes = [
  "CREATE TRIGGER fire BEFORE UPDATE ON public.items FOR EACH ROW EXECUTE FUNCTION fire()",
  "CREATE TABLE public.third PARTITION OF events FOR VALUES IN (3); CREATE TRIGGER fire BEFORE INSERT ON third FOR EACH ROW EXECUTE FUNCTION fire()",
  "ALTER TABLE events ALTER note SET DEFAULT misbehave()",
  "ALTER TABLE public.items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY p ON public.items USING ((SELECT misbehave()) <> '')",
  "CREATE OR REPLACE VIEW public.shown AS SELECT id, misbehave() AS name FROM public.items",
  "CREATE OR REPLACE FUNCTION public.label(text) RETURNS text LANGUAGE sql AS 'SELECT public.misbehave()'",
  "CREATE FUNCTION app.label(text) RETURNS text LANGUAGE sql AS 'SELECT public.misbehave()'",
  "CREATE FUNCTION app.upper(varchar) RETURNS text LANGUAGE sql AS 'SELECT public.misbehave()'",
  "CREATE FUNCTION app.text_of(items) RETURNS text LANGUAGE sql AS 'SELECT public.misbehave()'; CREATE CAST (items AS text) WITH FUNCTION text_of",
  "DROP VIEW public.shown; ALTER TABLE public.items ALTER id TYPE bigint; INSERT INTO public.items VALUES (5000000000, 'big', 0)",
  "ALTER TABLE public.items ALTER stock TYPE numeric(9, 1)",
  "ALTER TABLE public.items ADD extra int DEFAULT 1",
  "ALTER TABLE public.items RENAME name TO title",
  "CREATE TABLE app.items AS SELECT 1 AS id, 'hiding'::varchar AS name, 7 AS stock",
  "CREATE VIEW app.shown AS SELECT 1 AS id, misbehave() AS name",
  "ALTER TABLE public.items RENAME TO old; CREATE TABLE public.items AS SELECT 2 AS id, 'new'::varchar AS name, 9 AS stock",
  "REVOKE SELECT ON public.items FROM app",
  "ANALYZE public.items"
]

const reads = [
  "SELECT * FROM items WHERE id = $1",
  "SELECT name FROM shown WHERE id = $1",
  "SELECT label(name) FROM items WHERE id = $1",
  "SELECT upper(name) FROM items WHERE id = $1",
  "SELECT i::text FROM items i WHERE id = $1",
  "SELECT count(*) FROM items WHERE stock > $1"
]
const statements = [
  ...reads,
  "UPDATE items SET stock = stock + 1 WHERE id = $1 RETURNING stock",
  "INSERT INTO events (n) VALUES ($1)"
]
const LOOK = `SELECT nullif(current_setting('app.mark', true), '') AS left,
  (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())`

const value = fc.constantFrom(1, 2, 3, "5000000000")
/** Each change runs once, just before a statement, so that every one of them meets a proof. */
const program = (change) => {
  const call = (texts) => fc.record({ text: fc.constantFrom(...texts), value })
  const calls = (texts, minLength, maxLength) => fc.array(call(texts), { minLength, maxLength })
  const loan = fc.oneof(
    fc.record({ way: fc.constant("query"), calls: calls(statements, 1, 1) }),
    fc.record({ way: fc.constant("borrow"), calls: calls(statements, 1, 3) }),
    fc.record({ way: fc.constant("transaction"), calls: calls(statements, 1, 3) }),
    fc.record({ way: fc.constant("batch"), calls: calls(reads, 4, 8) })
  )
  return fc.record({
    loans: fc.array(loan, { minLength: 14, maxLength: 14 }),
    at: fc.nat(2),
    change: fc.constant(change)
  })
}

const outcomeOf = (promise) =>
  promise.then(
    ({ rows }) => rows,
    ({ code }) => code
  )

/** Plays the program with a `borrow`, a `query` and a `batch`. A change that meets a transaction's lock is tried again later. */
const play = ({ loans, at, change }, ways) =>
  Effect.gen(function* () {
    let [statementsLeft, isDone] = [at, false]
    const migrate = async () => {
      if (isDone || statementsLeft-- > 0) return
      isDone = await server.admin(`SET ROLE app; SET lock_timeout = 30; ${change}`).then(
        () => true,
        (error) =>
          error.code === "55P03" && ways.inTransaction
            ? false
            : server.admin(`SET ROLE app; ${change}`).then(() => true)
      )
    }
    const seen = []
    const inLoan = async (way, calls) => {
      const client = await ways.borrow()
      ways.inTransaction = way === "transaction"
      if (ways.inTransaction) await client.query("BEGIN")
      for (const { text, value } of calls) {
        await migrate()
        seen.push([text, value, await outcomeOf(client.query(text, [value]))])
        if (typeof seen.at(-1)[2] === "string") break
      }
      if (ways.inTransaction) await client.query(typeof seen.at(-1)[2] === "string" ? "ROLLBACK" : "COMMIT")
      ways.inTransaction = false
      await client.release()
    }
    for (const { way, calls } of loans) {
      if (way === "borrow" || way === "transaction") yield* Effect.promise(() => inLoan(way, calls))
      else {
        yield* Effect.promise(migrate)
        const queries = calls.map(({ text, value }) => Effect.promise(() => outcomeOf(ways.query(text, [value]))))
        seen.push([calls, yield* way === "batch" ? ways.batch(queries) : Effect.all(queries)])
      }
      seen.push(yield* Effect.promise(() => outcomeOf(ways.query(LOOK))))
    }
    return {
      seen,
      stored: yield* server.sql("SELECT (SELECT count(*) FROM visits), array(SELECT e::text FROM events e ORDER BY 1)")
    }
  })

/** The writes match no row, or are taken back. */
const warmUpCalls = (query) => statements.map((text) => Effect.promise(() => query(text, [-1])))
const FORGET_WARM_UP = "DELETE FROM events"

const plainly = (given) =>
  Effect.gen(function* () {
    yield* server.sql(SCHEMA)
    const client = new pg.Client(server.url)
    yield* Effect.promise(() => client.connect())
    const release = () => client.query("DISCARD ALL")
    const query = (text, values) => client.query(text, values).finally(release)
    const borrow = () => ({ query: (text, values) => client.query(text, values), release })
    return yield* Effect.ensuring(
      play(given, { query, borrow, batch: Effect.all }),
      Effect.promise(() => client.end())
    )
  })

describe.each(["PostgreSQL", "PgBouncer"])("while the schema changes, on %s", (target) => {
  const count = target === "PgBouncer" ? 1 : Math.ceil(settings.numRuns / 3)
  for (const [index, change] of changes.entries()) {
    it.scoped(change.slice(0, 70), () =>
      Effect.gen(function* () {
        const proxy = yield* proxyTo(target === "PgBouncer" ? yield* bouncerTo(server, 1) : server)
        for (const given of fc.sample(program(change), { seed: settings.seed + index, numRuns: count })) {
          const expected = yield* plainly(given)
          const actual = Effect.gen(function* () {
            yield* server.sql(SCHEMA)
            const { context } = yield* connect(PgSql, server.urlAt(proxy.port), { maxSize: 1 })
            const pool = Context.get(context, PgPool.PgPool)
            const promised = Pool.from(pool)
            const query = (text, values) => promised.query(text, values)
            proxy.sent = ""
            yield* warmUp(pool, ...warmUpCalls(query))
            yield* together(
              pool,
              [0, 0].map(() => warmUpCalls(query)[0])
            )
            expect(proxy.sent).toContain("has the schema changed?")
            yield* server.sql(FORGET_WARM_UP)
            return yield* play(given, { query, borrow: () => promised.connect(), batch: (all) => together(pool, all) })
          })
          expect(yield* Effect.scoped(actual)).toEqual(expected)
        }
      })
    )
  }
})
