import { expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import { ask, useServer, valueOf } from "../support/live.js"
import { refusing, startPgRelay } from "../support/pgRelay.js"
import { startPostgres } from "../support/postgres.js"

const server = useServer(startPostgres)
const CREATE = "CREATE TABLE tickets (id int GENERATED ALWAYS AS IDENTITY (CACHE 1000)); CREATE SEQUENCE other"
const INSERT = "INSERT INTO tickets DEFAULT VALUES RETURNING id AS value"
const withTickets = (...more) =>
  server.during(
    [`SET ROLE app; ${CREATE}`, ...more.map((text) => `SET ROLE app; ${text}`)],
    "DROP TABLE tickets; DROP SEQUENCE other CASCADE"
  )
const open = (options) => PgPool.make({ url: server.url, maxSize: 1, ...options })
/** The id after a hundred inserts, each in a loan of its own. */
const hundredth = (pool, between = Effect.void, concurrency = 1) =>
  Effect.map(Effect.replicateEffect(Effect.tap(valueOf(pool, INSERT), between), 100, { concurrency }), (ids) =>
    Math.max(...ids)
  )

for (const reset of ["auto", "always"]) {
  it.scopedLive(`with reset: "${reset}", a sequence keeps its cache, whatever mentions a last value`, () =>
    Effect.gen(function* () {
      yield* withTickets("CREATE VIEW named AS SELECT 1 AS lastvalue, currval('other')")
      const pool = yield* open({ reset })
      const drawAndRead = pool.use((it) =>
        Effect.gen(function* () {
          const drawn = yield* valueOf(it, "SELECT nextval('other') AS value")
          expect(yield* valueOf(it, "SELECT currval('other') AS value")).toBe(drawn)
          expect(yield* valueOf(it, "SELECT lastval() AS value")).toBe(drawn)
        })
      )
      expect(yield* hundredth(pool, drawAndRead)).toBe(100)
      expect(yield* valueOf(pool, "SELECT lastvalue AS value FROM named")).toBe(1)
    })
  )
}

for (const concurrency of [1, 10]) {
  it.scopedLive(`so does one that is made while the pool runs, with ${concurrency} at a time`, () =>
    Effect.gen(function* () {
      const [pool, other] = yield* Effect.all([open(), open()])
      yield* Effect.scoped(
        Effect.gen(function* () {
          yield* withTickets()
          expect(yield* hundredth(other, Effect.void, concurrency)).toBe(100)
        })
      )
      const made = pool.use(({ query }) => Effect.andThen(query(CREATE), query(INSERT)))
      yield* Effect.acquireRelease(made, () => server.sql("DROP TABLE tickets; DROP SEQUENCE other"))
      expect([yield* hundredth(pool, Effect.void, concurrency), (yield* pool.stats).opened]).toEqual([101, 1])
    })
  )
}

it.scopedLive("there, an earlier loan's last value is refused as on a new session", () =>
  Effect.gen(function* () {
    yield* withTickets()
    const pool = yield* open()
    for (const text of ["SELECT lastval()", "SELECT currval(pg_get_serial_sequence('tickets', 'id'))"]) {
      yield* ask(pool, INSERT)
      const afterRead = pool.transaction(({ query }) => Effect.andThen(query("TABLE tickets"), query(text)))
      for (const stale of [pool.query(text), afterRead]) expect((yield* Effect.flip(stale)).code).toBe("55000")
    }
    const copy = "INSERT INTO tickets OVERRIDING SYSTEM VALUE VALUES (lastval())"
    expect((yield* Effect.flip(pool.query(copy))).code).toBe("55000")
    const redrawn = (it) =>
      Effect.andThen(it.query("UPDATE tickets SET id = DEFAULT"), valueOf(it, "SELECT lastval() AS value"))
    expect(yield* pool.use(redrawn)).toBe("4")
  })
)

it.scopedLive("elsewhere not even a view sees one", () =>
  Effect.gen(function* () {
    yield* server.during("SET ROLE app; CREATE SEQUENCE plain", "DROP SEQUENCE plain CASCADE")
    const pool = yield* open()
    yield* ask(pool, "CREATE VIEW peek AS SELECT currval('plain')")
    yield* ask(pool, "SELECT nextval('plain')")
    expect((yield* Effect.flip(pool.query("TABLE peek"))).code).toBe("55000")
  })
)

const relayed = (handle) =>
  Effect.acquireRelease(
    Effect.promise(() => startPgRelay(server.port, handle)),
    (relay) => Effect.sync(relay.close)
  )

it.scopedLive("where only DISCARD ALL would clean a session, the connect says what to change", () =>
  Effect.gen(function* () {
    yield* withTickets()
    const { port } = yield* relayed((request) => request.map((it) => (it.text === "CLOSE ALL" ? refusing(it) : it)))
    expect((yield* Effect.flip(open({ url: server.urlAt(port) }))).message).toMatch(/CACHE 1.*reset: "never"/)
  })
)

it.scopedLive("no borrower waits for the text of views or routines to be read", () =>
  Effect.gen(function* () {
    yield* withTickets()
    const { port, requests } = yield* relayed()
    const pool = yield* open({ url: server.urlAt(port) })
    requests.length = 0
    for (const text of ["DO $$ BEGIN END $$", INSERT, "SELECT 1"]) yield* pool.query(text)
    const sent = requests.flat().map(({ text }) => text)
    expect([sent.includes(INSERT), sent.filter((text) => /pg_(proc|rewrite|policy)/.test(text))]).toEqual([true, []])
  })
)
