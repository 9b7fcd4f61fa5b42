// Relays that behave as well-known proxies and servers do. Behind each, the pool is right or says what to change.
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import pg from "pg"
import { ask, useServer, valueOf } from "../support/live.js"
import { frame, refusing, startPgRelay } from "../support/pgRelay.js"
import { startPostgres } from "../support/postgres.js"
import { silent } from "../support/promisePools.js"

const server = useServer(startPostgres, "SET ROLE app; CREATE TABLE items (id int)")

const relayed = (handle, options) =>
  Effect.map(
    Effect.acquireRelease(
      Effect.promise(() => startPgRelay(server.port, handle, options)),
      (relay) => Effect.sync(relay.close)
    ),
    (relay) => ({ ...relay, url: server.urlAt(relay.port) })
  )

const refuses = (pattern) => (request) => request.map((it) => (pattern.test(it.text) ? refusing(it) : it))

/** As PgDog does: the reply comes at once, with a ReadyForQuery, wherever in a pipeline the statement stands. */
const answersItself = (pattern) => (request, client) => {
  if (!request.some(({ type, text }) => "EQ".includes(type) && pattern.test(text))) return request
  client.write(Buffer.concat([frame("C", "UNLISTEN\0"), frame("Z", "I")]))
  return request.filter(({ text }) => !pattern.test(text))
}

/** As CockroachDB does. */
const discardsOnlyAlone = (request) => {
  const isAlone = request.filter(({ type }) => type === "E").length <= 1
  return refuses(isAlone ? /^DISCARD (?!ALL)/ : /^DISCARD/)(request)
}

const pretendsToDiscard = (request) =>
  refuses(/^DISCARD (?!ALL)/)(request).map((it) =>
    it.type === "P" && it.text === "DISCARD ALL" ? { ...it, bytes: frame("P", "\0RESET work_mem\0\0\0") } : it
  )

const LOOK = "SELECT coalesce(current_setting('app.x', true), '') AS value"

/** Reads, writes, transactions and settings give what they give on a direct connection. */
const isRight = (url, options = {}) =>
  Effect.gen(function* () {
    yield* server.sql("TRUNCATE items")
    const pool = yield* PgPool.make({ url, maxSize: 2, ...options })
    const usual = options.onConnect ? "mine" : ""
    const insert = (id) => `INSERT INTO items VALUES (${id})`
    const inTurn = (...texts) => pool.use(({ query }) => Effect.forEach(texts, (text) => query(text)))
    yield* inTurn("BEGIN", insert(1), "ROLLBACK")
    yield* Effect.flip(pool.transaction(({ query }) => Effect.andThen(query(insert(2)), Effect.fail("no"))))
    yield* Effect.flip(pool.transaction(({ query }) => query(`${insert(3)}; SELECT 1 / 0`)))
    yield* pool.transaction(({ query }) => query(`${insert(4)}; SELECT 1`))
    yield* PgPool.withSettings(Effect.all([pool.query(insert(5)), inTurn(insert(6), `SELECT 1; ${insert(7)}`)]), {
      "app.x": "tenant"
    })
    expect(yield* server.sql("SELECT id FROM items ORDER BY id")).toEqual([4, 5, 6, 7].map((id) => ({ id })))
    expect(yield* PgPool.withSettings(valueOf(pool, `SELECT 1; ${LOOK}`), { "app.x": "a" })).toBe("a")

    const numbers = Array.from({ length: 60 }, (_, n) => n)
    const read = (n) => (n % 2 ? valueOf(pool, "SELECT $1::int AS value", [n]) : valueOf(pool, `SELECT ${n} AS value`))
    expect(yield* Effect.forEach(numbers, read, { concurrency: "unbounded" })).toEqual(numbers)
    if (options.reset === "never") return
    const leaveAndLook = Effect.andThen(ask(pool, "SET app.x = 'left'"), ask(pool, LOOK))
    expect(yield* Effect.replicateEffect(leaveAndLook, 8, { concurrency: 4 })).toEqual(Array(8).fill(usual))
  })

const onConnect = ({ query }) => query("SET app.x = 'mine'")

describe.each([
  ["holds a pipeline until its Sync, and passes a simple query at once", undefined],
  ["answers UNLISTEN itself, in the middle of a pipeline", answersItself(/^UNLISTEN/)],
  ["takes DISCARD ALL only by itself", discardsOnlyAlone]
])("behind a relay that %s", (_, handle) => {
  for (const [how, options] of Object.entries({ "by default": {}, "with onConnect": { onConnect } }))
    it.scopedLive(`all is right ${how}`, () => Effect.flatMap(relayed(handle), ({ url }) => isRight(url, options)))

  it.scopedLive('all is right with reset: "never"', () =>
    Effect.flatMap(relayed(handle), ({ url }) => isRight(url, { reset: "never" }))
  )
})

it.scopedLive("whichever statement of the cleaning is refused, all is right", () =>
  Effect.gen(function* () {
    const watched = yield* relayed()
    yield* Effect.scoped(isRight(watched.url))
    const cleanings = watched.requests.filter((request) => request.some(({ text }) => text === "RESET ALL"))
    const texts = new Set(cleanings.flat().flatMap(({ type, text }) => (type === "P" ? [text] : [])))
    const ours = [...texts].filter((text) => !/^(BEGIN|COMMIT|ROLLBACK)$|items|AS value|set_config\(\$1/.test(text))
    expect(ours.length).toBeGreaterThan(8)
    for (const refused of ours.filter((text) => !/^(BEGIN|SET app|SELECT 1)/.test(text))) {
      const { url } = yield* relayed(refuses({ test: (text) => text.includes(refused) }))
      yield* Effect.scoped(isRight(url))
    }
  })
)

describe.each([
  ["has no DISCARD", refuses(/^DISCARD/)],
  ["has neither DISCARD nor PostgreSQL's catalogs", refuses(/^DISCARD|pg_is_in_recovery|pg_stat_activity|pg_s\w+s?\b/)],
  ["answers UNLISTEN and DISCARD out of turn", answersItself(/^(UNLISTEN|DISCARD)/)],
  ["only pretends to DISCARD ALL", pretendsToDiscard]
])("on a server that %s", (_, handle) => {
  it.scopedLive('the connect fails at once, naming reset: "never", which works', () =>
    Effect.gen(function* () {
      const { url } = yield* relayed(handle)
      const advice = { message: expect.stringContaining('reset: "never"') }
      expect(yield* Effect.flip(PgPool.make({ url }))).toMatchObject({ _tag: "ConnectError", ...advice })
      const promised = new Pool({ connectionString: url, logger: silent })
      yield* Effect.promise(() => expect(promised.query("SELECT 1")).rejects.toMatchObject(advice))
      yield* Effect.promise(() => promised.end())
      yield* isRight(url, { reset: "never" })
    })
  )
})

it.scopedLive('with reset: "never", a connection sends what pg would', () =>
  Effect.gen(function* () {
    const sentBy = async (Class, { url, requests }) => {
      const pool = new Class({ connectionString: url, max: 1, reset: "never", validateAfter: Infinity })
      await pool.query("SELECT 0")
      requests.length = 0
      const client = await pool.connect()
      for (const text of ["BEGIN", "INSERT INTO items VALUES (1)", "ROLLBACK"]) await client.query(text)
      client.release()
      await Promise.all([1, 2, 3, 4].map((n) => pool.query("SELECT $1::int", [n])))
      await pool.end()
      return requests.map((request) => request.map(({ bytes }) => bytes.toString("latin1")))
    }
    const relay = yield* relayed()
    expect(yield* Effect.promise(() => sentBy(Pool, relay))).toEqual(
      yield* Effect.promise(() => sentBy(pg.Pool, relay))
    )
  })
)

it.scopedLive("a reply that does not match what was sent fails the call, and closes the connection", () =>
  Effect.gen(function* () {
    const { url } = yield* relayed(answersItself(/'odd'/))
    const pool = yield* PgPool.make({ url, maxSize: 1 })
    const odd = pool.transaction(({ query }) => query("SELECT 'odd'"))
    expect(yield* Effect.flip(odd)).toMatchObject({
      reason: "connection-lost",
      message: expect.stringMatching(/match/)
    })
    expect([yield* valueOf(pool, "SELECT 41 AS value"), (yield* pool.stats).opened]).toEqual([41, 2])
  })
)

it.scopedLive("without CancelRequest, a statement that times out costs only its caller", () =>
  Effect.gen(function* () {
    const { url } = yield* relayed(refuses(/pg_stat_activity/), { passesCancels: false })
    const pool = yield* PgPool.make({ url, maxSize: 1, queryTimeout: 100, reset: "never" })
    expect((yield* Effect.flip(pool.query("SELECT pg_sleep(0.5)"))).reason).toBe("timeout")
    expect(yield* valueOf(pool, "SELECT 41 AS value")).toBe(41)
  })
)
