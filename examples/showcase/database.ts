import { PGlite } from "@electric-sql/pglite"
import { PGLiteSocketServer } from "@electric-sql/pglite-socket"
import { Config, Console, Effect, Redacted, type Scope } from "effect"

const extendedMessages = Buffer.from("PBDECH")

/**
 * PGlite has one session, which its socket server passes on after any message outside a transaction. That mixes up the
 * statements of clients that wait, plain pg's too, so this keeps the session with one client until its Sync.
 */
const keepPacketsWhole = (db: PGlite): PGlite => {
  const [exec, isInTransaction] = [db.execProtocolRawStream.bind(db), db.isInTransaction.bind(db)]
  let awaitsSync = false
  db.execProtocolRawStream = (message, options) => {
    awaitsSync = extendedMessages.includes(message[0]!)
    return exec(message, options)
  }
  db.isInTransaction = () => awaitsSync || isInTransaction()
  return db
}

/** PostgreSQL compiled to WebAssembly, on a free loopback port. Gives its URL. */
export const embeddedPostgres: Effect.Effect<string, never, Scope.Scope> = Effect.gen(function* () {
  const db = yield* Effect.acquireRelease(
    Effect.promise(() => PGlite.create().then(keepPacketsWhole)),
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
