import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { ask, bouncerTo, useServer } from "../support/live.js"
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
  RESET ROLE; CREATE ROLE guest; GRANT guest TO app`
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
      expect((yield* Effect.flip(open("INSERT INTO visits VALUES (1)"))).message).toMatch(/visits.*cannot know/)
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
      const pool = yield* open("CREATE TEMP SEQUENCE tickets", "SELECT setval('tickets', 50)")
      expect(yield* Effect.replicateEffect(ask(pool, "SELECT nextval('tickets')::int AS value"), 2)).toEqual([51, 51])
    })
  )

  for (const write of ["INSERT INTO notes VALUES", `WITH it AS (${LOG_IN}) INSERT INTO desk VALUES`]) {
    it.scopedLive(`and a write that also fills a temporary table is refused: ${write}`, () =>
      Effect.map(Effect.flip(open(MAKE_DESK, `${write} (8)`)), ({ message }) =>
        expect(message).toContain(`the rows of desk again without "${write.slice(0, 20)}`)
      )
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
