// What the README's table says of this pool and its peers, each with one connection and otherwise its defaults.
import { describe, expect, it } from "@effect/vitest"
import { PgClient } from "@effect/sql-pg"
import { Effect, Exit, Option } from "#support/effect"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import postgres from "postgres"
import { useServer } from "../support/live.js"
import { here } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const server = useServer(startPostgres)
const { acquireRelease, promise, sync } = Effect

const line = here(1)
const viaEffect = ({ sql }) => ({ run: (text) => sql.unsafe(text), hold: sql.reserve })
const contenders = {
  ours: () => Effect.map(connect(PgSql, server.url, { maxConnections: 1 }), viaEffect),
  "@effect/sql-pg": () => Effect.map(connect(PgClient, server.url, { maxConnections: 1 }), viaEffect),
  "pg.Pool": () =>
    acquireRelease(
      sync(() => new pg.Pool({ connectionString: server.url, max: 1 })),
      (pool) => promise(() => pool.end())
    ).pipe(
      Effect.map((pool) => ({
        run: (text) => promise(async () => (await pool.query(text)).rows),
        hold: acquireRelease(
          promise(() => pool.connect()),
          (client) => sync(() => client.release())
        )
      }))
    ),
  "postgres.js": () =>
    acquireRelease(
      sync(() => postgres(server.url, { max: 1 })),
      (sql) => promise(() => sql.end())
    ).pipe(
      Effect.map((sql) => ({
        run: (text) => promise(() => sql.unsafe(text)),
        hold: acquireRelease(
          promise(() => sql.reserve()),
          (reserved) => sync(() => reserved.release())
        )
      }))
    )
}

describe.each(Object.keys(contenders))("%s", (name) => {
  const isOurs = name === "ours"

  it.scopedLive(
    `${isOurs ? "keeps" : "does not keep"} one caller's setting from the next`,
    () =>
      Effect.gen(function* () {
        const { run } = yield* contenders[name]()
        yield* run("SELECT set_config('app.tenant', 'first', false), now()")
        expect((yield* run("SELECT current_setting('app.tenant') AS tenant"))[0].tenant).toBe(isOurs ? "" : "first")
      }),
    { concurrent: true }
  )

  it.scopedLive(
    `when full, ${isOurs ? "fails and names the holder" : "waits on"}`,
    () =>
      Effect.gen(function* () {
        const { run, hold } = yield* contenders[name]()
        yield* run("SELECT 1")
        const waiting = Effect.andThen(hold, Effect.timeoutOption(Effect.exit(run("SELECT 1")), "8 seconds"))
        const outcome = Option.getOrUndefined(yield* Effect.scoped(waiting))
        const failure = outcome && Exit.isFailure(outcome) && (yield* Effect.flip(PgSql.unwrapPoolError(outcome)))
        expect(failure?.message).toEqual(isOurs ? expect.stringMatching(`within 3 s.*${line}`) : undefined)
      }),
    { concurrent: true }
  )
})
