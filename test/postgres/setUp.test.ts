import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { ask, bouncerTo, useServer, valueOf } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"

const routine = (name, body) => `CREATE FUNCTION ${name}() RETURNS void LANGUAGE plpgsql AS $$ BEGIN ${body}; END $$`
const [LOG_IN, MAKE_DESK] = ["INSERT INTO logins VALUES (1)", "CREATE TEMP TABLE desk AS SELECT 7 AS value"]
const server = useServer(
  startPostgres,
  `SET ROLE app; CREATE TABLE logins (n int);
  ${routine("log_in", LOG_IN)}; ${routine("make_desk", MAKE_DESK)}; ${routine("do_both", `${LOG_IN}; ${MAKE_DESK}`)};
  CREATE TABLE config AS SELECT 'app.region' AS name;
  ${routine("configure", "PERFORM set_config(name, 'eu', false) FROM config")};
  ${routine("configure_and_log", `PERFORM configure(); ${LOG_IN}`)};
  CREATE VIEW configured AS SELECT configure()::text;
  CREATE TABLE visits (n int); CREATE TABLE jobs (n int);
  CREATE FUNCTION on_visit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM configure(); RETURN NEW; END $$;
  CREATE TRIGGER on_visit BEFORE INSERT ON visits FOR EACH ROW EXECUTE FUNCTION on_visit();
  ${routine("tidy", `IF EXISTS (TABLE jobs) THEN DELETE FROM jobs WHERE pg_backend_pid() = n; END IF; ${MAKE_DESK}`)};
  ${routine("empty_jobs", `TRUNCATE jobs; ${MAKE_DESK}`)};
  ${routine("drop_later", `IF EXISTS (SELECT FROM jobs WHERE n = pg_backend_pid()) THEN DROP TABLE jobs; END IF; ${MAKE_DESK}`)};
  ${routine("fill_desk", "INSERT INTO desk VALUES (8)")};
  CREATE TABLE notes (n int);
  CREATE FUNCTION on_note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM fill_desk(); RETURN NEW; END $$;
  CREATE TRIGGER on_note BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION on_note();
  CREATE FUNCTION standard_body() RETURNS text LANGUAGE sql RETURN set_config('app.a', 'set', false);
  CREATE VIEW setting_view AS SELECT set_config('app.b', 'set', false);
  CREATE TABLE setting_default (it text DEFAULT set_config('app.c', 'set', false));
  CREATE DOMAIN setting_domain AS int CHECK (set_config('app.d', 'set', false) > '');
  ${routine("announce", `PERFORM pg_notify('news', ''); ${MAKE_DESK}`)};
  RESET ROLE; CREATE ROLE guest; GRANT guest TO app;
  ${routine("make_guarded_desk", `${MAKE_DESK}; GRANT SELECT ON desk TO app`)}; ALTER FUNCTION make_guarded_desk SECURITY DEFINER`
)

describe.each(["directly", "behind PgBouncer"])("what onConnect writes is never written again, %s", (how) => {
  const open = (...texts) =>
    Effect.gen(function* () {
      yield* server.sql("TRUNCATE logins")
      const { url } = how === "directly" ? server : yield* bouncerTo(server, 2)
      const onConnect = ({ query }) => Effect.forEach(texts, (text) => query(text))
      return yield* PgPool.make({ url, maxSize: 1, onConnect })
    })

  it.scopedLive("beside a routine that makes a temporary table", () =>
    Effect.gen(function* () {
      const pool = yield* open("SELECT log_in()", "SELECT make_desk()")
      expect(yield* Effect.replicateEffect(ask(pool, "TABLE desk"), 3)).toEqual([7, 7, 7])
      expect(yield* server.sql("TABLE logins")).toHaveLength(1)
    })
  )

  for (const name of ["do_both", "configure_and_log"]) {
    it.scopedLive(`and ${name}, which every loan would need again, is refused by name`, () =>
      Effect.gen(function* () {
        expect((yield* Effect.flip(open(`SELECT ${name}()`))).message).toMatch(
          new RegExp(`${name}.*statement of its own`)
        )
        expect(yield* server.sql("TABLE logins")).toHaveLength(1)
      })
    )
  }

  it.scopedLive("and settings that a view or a trigger computes are kept, or refused", () =>
    Effect.gen(function* () {
      const pool = yield* open("SELECT * FROM configured")
      const look = ask(pool, "SELECT current_setting('app.' || 'region') AS value")
      expect(yield* Effect.replicateEffect(look, 3)).toEqual(["eu", "eu", "eu"])
      for (const text of [
        "INSERT INTO visits VALUES (1)",
        "SELECT set_config(name, 'eu', false), pg_notify('visits', '') FROM config"
      ])
        expect((yield* Effect.flip(open(text))).message).toMatch(/(visits|FROM config).*cannot know/)
    })
  )

  it.scopedLive("and so are settings that only a parsed body, view or default names", () =>
    Effect.gen(function* () {
      const pool = yield* open(
        "SELECT standard_body()",
        "TABLE setting_view",
        "INSERT INTO setting_default DEFAULT VALUES",
        "SELECT 1::setting_domain"
      )
      const look = "SELECT array_agg(current_setting('app.' || it)) AS value FROM unnest('{a,b,c,d}'::text[]) it"
      expect(yield* Effect.replicateEffect(ask(pool, look), 2)).toEqual(Array(2).fill(["set", "set", "set", "set"]))
    })
  )

  for (const text of [
    "SELECT announce()",
    `DO $$ BEGIN NOTIFY news; ${MAKE_DESK}; END $$`,
    `DO $$ BEGIN EXECUTE 'NOTIFY ' || 'news'; ${MAKE_DESK}; END $$`,
    "CREATE TEMP TABLE desk AS SELECT lo_create(0)"
  ]) {
    it.scopedLive(`and an effect that takes no lock is not repeated either: ${text}`, () =>
      Effect.map(Effect.flip(open(text)), ({ message }) => expect(message).toMatch(/desk again without/))
    )
  }

  it.scopedLive("and a temporary table keeps its statistics and comment, also in a read-only session", () =>
    Effect.gen(function* () {
      const pool = yield* open(
        MAKE_DESK,
        "ANALYZE desk",
        "COMMENT ON TABLE desk IS 'mine'",
        "SET default_transaction_read_only = on"
      )
      const look = "SELECT reltuples || obj_description(oid) AS value FROM pg_class WHERE oid = 'desk'::regclass"
      expect(yield* Effect.replicateEffect(ask(pool, look), 2)).toEqual(["1mine", "1mine"])
    })
  )

  it.scopedLive("and a lock is kept, or behind a pooler refused", () =>
    Effect.gen(function* () {
      const opening = open("SELECT pg_advisory_lock_shared(771)")
      if (how !== "directly") return expect((yield* Effect.flip(opening)).message).toContain("connect directly")
      expect(yield* ask(yield* opening, "SELECT pg_advisory_unlock_shared(771) AS value")).toBe(true)
    })
  )

  for (const name of ["tidy", "drop_later"]) {
    it.scopedLive(`nor is what ${name} would do only later`, () =>
      Effect.gen(function* () {
        yield* server.sql("TRUNCATE jobs")
        const pool = yield* open(`SELECT ${name}()`)
        yield* pool.query("INSERT INTO jobs VALUES (pg_backend_pid())")
        yield* Effect.exit(ask(pool, "TABLE desk"))
        expect(yield* server.sql("TABLE jobs")).toHaveLength(1)
      })
    )
  }

  it.scopedLive("and a routine that truncates is refused", () =>
    Effect.map(Effect.flip(open("SELECT empty_jobs()")), ({ message }) => expect(message).toContain("empty_jobs"))
  )

  it.scopedLive("but a write may be prepared, or put in a temporary function", () =>
    Effect.gen(function* () {
      const define = `CREATE FUNCTION pg_temp.log() RETURNS void LANGUAGE sql AS '${LOG_IN}'`
      const pool = yield* open(`PREPARE log AS ${LOG_IN}`, define, "SELECT make_desk()")
      for (const text of ["EXECUTE log", "SELECT pg_temp.log()", "EXECUTE log"]) yield* pool.query(text)
      expect([(yield* server.sql("TABLE logins")).length, (yield* pool.stats).opened]).toEqual([3, 1])
    })
  )

  const FILL = "INSERT INTO desk VALUES (8)"
  for (const [expected, ...texts] of [
    [[8], "TRUNCATE desk", FILL],
    [[8], `TRUNCATE TABLE desk RESTART IDENTITY; ${FILL}`],
    [[8], "DO $$ BEGIN TRUNCATE desk; END $$", FILL],
    [[8], "DROP TABLE desk", "CREATE TEMP TABLE desk AS SELECT 8 AS value"],
    [[8], "DISCARD ALL", "CREATE TEMP TABLE desk AS SELECT 8 AS value"],
    [[7, 8], "SELECT fill_desk()"],
    [[7, 8], `WITH unused AS (SELECT 1) ${FILL}`],
    [[7, 8], "PREPARE fill AS SELECT 1", "DEALLOCATE fill", `PREPARE fill AS ${FILL}`, "EXECUTE fill"],
    [[7, 8], "SELECT set_config('app.n', '8', false)", "INSERT INTO desk VALUES (current_setting('app.n')::int)"],
    [[7], "CREATE TEMP TABLE draws AS SELECT random()"],
    [[8], "/* first */ TRUNCATE ONLY desk", FILL],
    [[8], "DROP TABLE desk", "SELECT 8 AS value, now() INTO TEMP desk"],
    [[8], "ALTER TABLE desk ADD at timestamptz DEFAULT now()", "DO $$ BEGIN UPDATE desk SET value = 8; END $$"],
    [[7], "DROP TABLE IF EXISTS absent", "TRUNCATE notes"]
  ]) {
    it.scopedLive(`and every loan finds the temporary table as it was left by ${texts.join("; ")}`, () =>
      Effect.gen(function* () {
        const pool = yield* open(MAKE_DESK, ...texts, LOG_IN)
        const look = ask(pool, "SELECT array_agg(value ORDER BY value) AS value FROM desk")
        expect(yield* Effect.replicateEffect(look, 3)).toEqual(Array(3).fill(expected))
        expect([(yield* server.sql("TABLE logins")).length, (yield* pool.stats).opened]).toEqual([1, 1])
      })
    )
  }

  it.scopedLive("and a temporary sequence keeps its place", () =>
    Effect.gen(function* () {
      const pool = yield* open(
        "CREATE TEMP SEQUENCE tickets CACHE 20",
        "SELECT setval('tickets', 49), nextval('tickets')"
      )
      expect(yield* Effect.replicateEffect(ask(pool, "SELECT nextval('tickets')::int AS value"), 2)).toEqual([51, 51])
    })
  )

  for (const write of ["INSERT INTO notes VALUES", `WITH it AS (${LOG_IN}) INSERT INTO desk VALUES`]) {
    it.scopedLive(`and a write that also fills a temporary table runs once: ${write}`, () =>
      Effect.gen(function* () {
        yield* server.sql("TRUNCATE notes")
        const look = ask(yield* open(MAKE_DESK, `${write} (8)`), "SELECT array_agg(value) AS value FROM desk")
        expect(yield* Effect.replicateEffect(look, 3)).toEqual(Array(3).fill([7, 8]))
        expect(yield* server.sql("TABLE logins UNION ALL TABLE notes")).toHaveLength(1)
      })
    )
  }

  const STAMP =
    "CREATE FUNCTION pg_temp.stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n = random(); RETURN NEW; END'"
  for (const [what, ...texts] of [
    ["random values and clocks", "CREATE TEMP TABLE desk AS SELECT random(), clock_timestamp(), gen_random_uuid()"],
    ["a copy of a table that has changed since", LOG_IN, "CREATE TEMP TABLE desk AS TABLE logins", LOG_IN],
    [
      "values of every kind, under unusual settings",
      "SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET extra_float_digits = -5; SET TimeZone = 'Asia/Kolkata'",
      `CREATE TYPE pg_temp.mood AS ENUM ('ok'); CREATE TYPE pg_temp.pair AS (a int, b text)`,
      `CREATE TEMP TABLE desk AS SELECT 0.1::float8 + 0.2 "a ""b", date '2001-02-03' b, now() c, interval '-1 day +2 hours' d,
        '\\xff00'::bytea e, '{"b": 1,  "a": null}'::json f, 'null'::jsonb g, NULL::jsonb h, '[0:1]={NULL,"é😀"}'::text[] i, '' j,
        'a'::char(3) k, 'ok'::mood l, ROW(NULL, NULL)::pair m, 'NaN'::numeric n, B'01' o, '10.0.0.1'::inet p, 'logins'::regclass q`
    ],
    [
      "identity and generated columns, and keys that refer to each other",
      "CREATE TEMP TABLE desk (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED, other int)",
      "CREATE TEMP TABLE other (id int PRIMARY KEY REFERENCES desk DEFERRABLE INITIALLY DEFERRED)",
      "ALTER TABLE desk ADD FOREIGN KEY (other) REFERENCES other",
      "INSERT INTO desk DEFAULT VALUES; INSERT INTO other VALUES (1); INSERT INTO desk (other) VALUES (1)"
    ],
    [
      "what its trigger wrote",
      `CREATE TEMP TABLE desk (n float8); ${STAMP}`,
      "CREATE TRIGGER stamp BEFORE INSERT ON desk FOR EACH ROW EXECUTE FUNCTION pg_temp.stamp()",
      "INSERT INTO desk VALUES (1)"
    ],
    [
      "a key that needs an earlier DELETE",
      "CREATE TEMP TABLE desk AS VALUES (1), (1), (2)",
      "DELETE FROM desk WHERE column1 = 1",
      "ALTER TABLE desk ADD PRIMARY KEY (column1)"
    ],
    ["a rewritten column", MAKE_DESK, "ALTER TABLE desk ALTER value TYPE text", LOG_IN],
    ["a rollback", MAKE_DESK, "BEGIN", "DELETE FROM desk", "ROLLBACK"],
    [
      "a fresh start",
      MAKE_DESK,
      "PREPARE p AS SELECT",
      "DEALLOCATE ALL",
      "DISCARD TEMP",
      "CREATE /* ( */ TEMP TABLE desk AS SELECT 'x' a"
    ],
    [
      "a word that only looks like NOTIFY",
      "-- whom to notify later\nCREATE TEMP TABLE desk AS SELECT 'notify me' AS it,\n true notify"
    ],
    [
      "a read-only default",
      "SET default_transaction_read_only = on",
      "BEGIN READ WRITE",
      MAKE_DESK,
      "COMMIT",
      "RESET default_transaction_read_only"
    ],
    ["another owner", "SET ROLE guest", "CREATE TEMP TABLE desk AS SELECT random()"]
  ]) {
    it.scopedLive(`and every loan finds the very rows that onConnect saw last: ${what}`, () =>
      Effect.gen(function* () {
        const { url } = how === "directly" ? server : yield* bouncerTo(server, 2)
        const look = (it) => valueOf(it, "SELECT array_agg(desk::text) AS value FROM desk")
        const seen = []
        const onConnect = (it) =>
          Effect.forEach(texts, (text) => it.query(text)).pipe(
            Effect.andThen(look(it)),
            Effect.map((rows) => seen.push(rows))
          )
        const pool = yield* PgPool.make({ url, maxSize: 1, onConnect })
        const loan = pool.transaction((it) => Effect.tap(look(it), it.query("TRUNCATE desk CASCADE")))
        expect(yield* Effect.replicateEffect(loan, 3)).toEqual(Array(3).fill(seen[0]))
        expect(seen).toEqual([expect.any(Array)])
      })
    )
  }

  it.scopedLive("and a table of a routine's definer is filled by that routine, or refused beside a write", () =>
    Effect.gen(function* () {
      const look = ask(yield* open("SELECT make_guarded_desk()"), "TABLE desk")
      expect(yield* Effect.replicateEffect(look, 2)).toEqual([7, 7])
      expect((yield* Effect.flip(open("SELECT make_guarded_desk()", LOG_IN))).message).toMatch(/desk.*INTO logins/)
    })
  )

  it.scopedLive("and what it does to stored routines is not done again", () =>
    Effect.gen(function* () {
      const answer = (n) => `CREATE OR REPLACE FUNCTION answer() RETURNS int LANGUAGE sql AS 'SELECT ${n}'`
      const pool = yield* open(answer(1), MAKE_DESK, "CREATE INDEX ON desk (value)")
      yield* pool.query(answer(2))
      expect(yield* ask(pool, "SELECT answer() AS value")).toBe(2)
    })
  )

  for (const [problem, ...texts] of [
    [
      /over 16 MB.*ordinary table, or set reset: "never"[^.]*\.$/,
      "CREATE TEMP TABLE desk AS SELECT repeat('x', 17000000)"
    ],
    [/same desk.at again/, "CREATE TEMP TABLE desk (at timestamptz DEFAULT 'now')"],
    [/cannot be copied.*"positive"/, MAKE_DESK, "ALTER TABLE desk ADD CONSTRAINT positive CHECK (value < 0) NOT VALID"]
  ]) {
    it.scopedLive(`and a table that cannot come back the same is refused: ${texts.at(-1)}`, () =>
      Effect.map(Effect.flip(open(...texts)), ({ message }) => expect(message).toMatch(problem))
    )
  }

  it.scopedLive("beside settings from a table, and rights to a temporary table", () =>
    Effect.gen(function* () {
      const pool = yield* open(
        "SELECT log_in()",
        "SELECT configure()",
        MAKE_DESK,
        "GRANT SELECT ON desk TO guest",
        "SET ROLE guest"
      )
      const look = ask(pool, "SELECT current_setting('app.region') || value AS value FROM desk")
      expect(yield* Effect.replicateEffect(look, 3)).toEqual(Array(3).fill("eu7"))
      expect(yield* server.sql("TABLE logins")).toHaveLength(1)
    })
  )
})
