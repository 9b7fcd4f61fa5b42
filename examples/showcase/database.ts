import { PGlite } from "@electric-sql/pglite"
import { PGLiteSocketServer } from "@electric-sql/pglite-socket"
import { Config, Console, Effect, Redacted, type Scope } from "effect"

/** PostgreSQL compiled to WebAssembly, on a free loopback port. Gives its URL. */
export const embeddedPostgres: Effect.Effect<string, never, Scope.Scope> = Effect.gen(function* () {
  const db = yield* Effect.acquireRelease(
    Effect.promise(() => PGlite.create()),
    (db) => Effect.promise(() => db.close())
  )
  const server = new PGLiteSocketServer({ db, host: "127.0.0.1", port: 0, maxConnections: 50 })
  yield* Effect.acquireRelease(
    Effect.promise(() => server.start()),
    () => Effect.promise(() => server.stop())
  )
  return `postgres://postgres@${server.getServerConn()}/postgres?sslmode=disable`
})

/** `DATABASE_URL`, or else an embedded database. */
export const databaseUrl = Effect.gen(function* () {
  const given = yield* Config.withDefault(Config.string("DATABASE_URL"), "")
  yield* Console.log(given ? "Using DATABASE_URL." : "DATABASE_URL is not set, so this runs on an embedded PGlite.")
  return Redacted.make(given || (yield* embeddedPostgres))
})
