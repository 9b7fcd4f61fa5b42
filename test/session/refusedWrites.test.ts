import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { mariadb, postgres } from "../support/databases.js"
import { eventually, proxyTo, useServer } from "../support/live.js"
import { withLogs, withoutLongWaits } from "../support/logs.js"
import { startPostgres } from "../support/postgres.js"

describe.each([postgres, mariadb])("a refused write on $name", (db) => {
  const schema = "CREATE TABLE notes (id int); GRANT ALL ON notes TO app"
  const [first, second] = [useServer(db.start, schema), useServer(db.start, schema)]
  const demote = Effect.suspend(() => first.during(db.readOnly(true), db.readOnly(false)))
  const INSERT = "INSERT INTO notes VALUES (1)"
  /** The pool waits half of this for the login that checks the server, which a busy machine can make slow. */
  const pingTimeout = 10_000

  const pools = {
    "an Effect pool": (url) =>
      Effect.map(db.Pool.make({ url, maxSize: 4, pingTimeout }), (pool) => ({ run: pool.query, stats: pool.stats })),
    "a Promise pool": (url, logs) =>
      Effect.gen(function* () {
        const logger = { warn: (...line) => logs.push(line.join(" ")), info() {}, debug() {} }
        const own =
          db === postgres
            ? new Pool({ connectionString: url, max: 4, logger, pingTimeout })
            : createPool({ uri: url, connectionLimit: 4, logger, pingTimeout })
        const pool = db === postgres ? own : own.promise()
        yield* Effect.addFinalizer(() => Effect.promise(() => pool.end()))
        return { run: (text) => Effect.tryPromise(() => pool.query(text)), stats: Effect.promise(() => own.stats()) }
      })
  }

  describe.each(Object.keys(pools))("in %s", (name) => {
    /** Four connections through a name that leads to the first server. */
    const open = (logs) =>
      Effect.gen(function* () {
        const proxy = yield* proxyTo(first)
        const { run, stats } = yield* pools[name](first.urlAt(proxy.port), logs)
        const busy = Effect.replicateEffect(run(db.sleep(0.05)), 4, { concurrency: 4 })
        const fill = eventually(Effect.andThen(busy, stats), ({ idle }) => expect(idle).toBe(4))
        const failures = Effect.map(
          Effect.replicateEffect(Effect.exit(run(INSERT)), 12),
          (exits) => exits.filter(({ _tag }) => _tag === "Failure").length
        )
        return { proxy, stats, fill, failures }
      })
    const logged = (logs, pattern) =>
      eventually(Effect.void, () => expect(logs.filter((line) => pattern.test(line))).toHaveLength(1))

    it.live("is the only one after a demotion", () =>
      withLogs(function* (logs) {
        const { proxy, fill, failures } = yield* open(logs)
        yield* Effect.all([fill, demote])
        proxy.targetPort = second.port
        // A ping may notice the read-only server before any write does.
        expect(yield* failures).toBeLessThanOrEqual(1)
      })
    )

    it.live("is the only one when the name has led to a standby, and then to the primary", () =>
      withLogs(function* (logs) {
        yield* demote
        const { proxy, fill, failures } = yield* open(logs)
        yield* fill
        proxy.targetPort = second.port
        expect(yield* failures).toBe(1)
        yield* logged(logs, /write refused by a read-only server.*being replaced/)
      })
    )

    it.live("replaces no connection while the name leads to the standby", () =>
      withLogs(function* (logs) {
        yield* demote
        const { proxy, fill, failures, stats } = yield* open(logs)
        yield* fill
        expect(yield* failures).toBe(12)
        // mysql2's own `query` destroys the connection that it used, on any pool.
        const own = db === mariadb && name === "a Promise pool" ? 12 : 0
        expect((yield* stats).closed).toBe(own)
        yield* logged(logs, /write refused by a read-only server.*connections stay/)
        proxy.targetPort = second.port
        yield* eventually(failures, (count) => expect(count).toBe(0))
      })
    )
  })

  it.live("in a read-only transaction or session opens and closes nothing, and logs nothing", () =>
    withLogs(function* (logs) {
      const proxy = yield* proxyTo(first)
      const options = { url: first.urlAt(proxy.port), maxSize: 1 }
      const forGood = db === postgres ? "SET default_transaction_read_only = on" : "SET SESSION TRANSACTION READ ONLY"
      const pool = yield* db.Pool.make(options)
      const reader = yield* db.Pool.make({ ...options, onConnect: ({ query }) => query(forGood) })
      const { accepted } = proxy
      const writes = [pool.transaction(({ query }) => query(INSERT), { readOnly: true }), reader.query(INSERT)]
      yield* Effect.replicateEffect(Effect.forEach(writes, Effect.flip), 5)
      yield* Effect.all([pool.query(INSERT), reader.query("SELECT 1")])
      expect([proxy.accepted, withoutLongWaits(logs)]).toEqual([accepted, []])
    })
  )
})

describe("a standby", () => {
  const primary = useServer(postgres.start)
  const standby = useServer(() => startPostgres({ primary }))

  it.scopedLive("that refuses a serializable transaction is left once the name leads to the primary", () =>
    Effect.gen(function* () {
      const proxy = yield* proxyTo(standby)
      const pool = yield* postgres.Pool.make({ url: standby.urlAt(proxy.port), maxSize: 1, pingTimeout: 10_000 })
      proxy.targetPort = primary.port
      const run = pool.transaction(({ query }) => query("SELECT 1"), { isolation: "serializable" })
      const exits = yield* Effect.replicateEffect(Effect.exit(run), 3)
      expect(exits.map(({ _tag }) => _tag)).toEqual(["Failure", "Success", "Success"])
    })
  )
})
