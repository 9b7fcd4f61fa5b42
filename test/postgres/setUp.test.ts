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
  ${routine("log_in", LOG_IN)}; ${routine("make_desk", MAKE_DESK)}; ${routine("do_both", `${LOG_IN}; ${MAKE_DESK}`)}`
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

  it.scopedLive("and a routine that does both is refused by name", () =>
    Effect.gen(function* () {
      expect((yield* Effect.flip(open("SELECT do_both()"))).message).toMatch(/do_both.*statement of its own/)
      expect(yield* server.sql("TABLE logins")).toHaveLength(1)
    })
  )
})
