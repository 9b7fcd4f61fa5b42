// Relays that behave as the manuals of some proxies say. None of the real ones runs here.
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { MysqlPool } from "effect-connection-pool/mysql2"
import { ask, useServer } from "../support/live.js"
import { startMariadb } from "../support/mariadb.js"
import { COM, startRelay } from "./relay.js"

const server = useServer(
  startMariadb,
  "CREATE TABLE items (id int AUTO_INCREMENT PRIMARY KEY); INSERT INTO items VALUES (), (), ()",
  "CREATE ROLE IF NOT EXISTS other; GRANT other TO app",
  "CREATE FUNCTION promote() RETURNS int SQL SECURITY INVOKER BEGIN SET ROLE other; RETURN 1; END"
)
const relayWith = (makeJudge, options) =>
  Effect.acquireRelease(
    Effect.promise(() => startRelay(server.port, makeJudge, options)),
    (relay) => Effect.sync(relay.close)
  )
const poolOn = (relay, options) =>
  MysqlPool.make({
    url: server.urlAt(relay.port),
    maxSize: 1,
    onConnect: ({ query }) => query("SET time_zone = '+03:00'"),
    ...options
  })

const leaves = [
  "INSERT INTO items VALUES ()",
  "SELECT @x := id, GET_LOCK('l', 0) FROM items",
  "SET time_zone = '+09:00'",
  "SELECT promote()"
]
const look = `SELECT CONCAT_WS(' ', @@time_zone, @x, LAST_INSERT_ID(), FOUND_ROWS() > 1, IS_USED_LOCK('l'),
  COALESCE(CURRENT_ROLE(), 'NONE')) AS value`

/** "clean" if every loan gets right results and sees nothing of the last, or "refused" if the pool says what to change. */
const outcomeOn = (relay) =>
  Effect.gen(function* () {
    const made = yield* Effect.either(poolOn(relay))
    if (made._tag === "Left") {
      expect(made.left).toMatchObject({ _tag: "ConnectError", message: expect.stringContaining('reset: "never"') })
      return "refused"
    }
    for (const leave of leaves) {
      for (const concurrency of [1, 2]) {
        const [, seen] = yield* Effect.all([ask(made.right, leave), ask(made.right, look)], { concurrency })
        expect(String(seen), leave).toBe("+03:00 0 0 NONE")
      }
    }
    return "clean"
  }).pipe(Effect.scoped)

const vitess = () => (command) =>
  /^SET\b.*\blast_insert_id\b|\bINTO @|^SET R/i.test(command.sql) ? "refuse" : undefined

/** This proxy sends each SELECT to a reader, unless a SET that it cannot parse has tied the session to the writer. */
const proxySql = () => {
  const known = "(@@session.)?(time_zone|sql_mode|character_set_\\w+|collation_connection) = '[^']*'"
  const parsed = new RegExp(`^SET ${known}(, ${known})*$`)
  let isLocked = false
  return ({ command, sql }) => {
    isLocked = command !== COM.RESET && (isLocked || (sql.startsWith("SET") && !parsed.test(sql)))
    return isLocked && sql.startsWith("SELECT") ? "refuse" : undefined
  }
}

describe.each([
  { name: "a proxy", hidesId: true },
  { name: "a proxy that passes for the server", hidesId: false }
])("behind $name", (options) => {
  it.scopedLive("that refuses what Vitess does, sessions are clean", () =>
    Effect.gen(function* () {
      expect(yield* outcomeOn(yield* relayWith(vitess, options))).toBe("clean")
    })
  )

  it.scopedLive("that locks a session as ProxySQL does, sessions are clean", () =>
    Effect.gen(function* () {
      expect(yield* outcomeOn(yield* relayWith(proxySql, options))).toBe("clean")
    })
  )

  it.scopedLive('that refuses or swallows a reset, the pool names reset: "never", and works with that', () =>
    Effect.gen(function* () {
      for (const verdict of ["refuse", "ignore"]) {
        const relay = yield* relayWith(
          () =>
            ({ command }) =>
              command === COM.RESET ? verdict : undefined,
          options
        )
        expect(yield* outcomeOn(relay)).toBe("refused")
        expect(yield* ask(yield* poolOn(relay, { reset: "never" }), "SELECT @@time_zone AS value")).toBe("+03:00")
      }
    })
  )

  it.scopedLive("that refuses each of the pool's commands in turn, sessions are clean or the pool says so", () =>
    Effect.gen(function* () {
      const watcher = yield* relayWith(() => () => undefined, options)
      yield* Effect.scoped(poolOn(watcher))
      // This leaves out the commands that the pool sends even with reset: "never".
      const isOurs = ({ command, sql }) =>
        ![COM.QUIT, COM.PING].includes(command) && !/^SET time_zone|@@global.read_only/.test(sql)
      const ours = new Map(watcher.commands.filter(isOurs).map((each) => [each.sql || each.command, each]))
      const outcomes = new Set()
      for (const refused of ours.values()) {
        const matches = ({ command, sql }) => command === refused.command && sql === refused.sql
        outcomes.add(
          yield* outcomeOn(yield* relayWith(() => (each) => (matches(each) ? "refuse" : undefined), options))
        )
      }
      expect([ours.size > 6, outcomes]).toEqual([true, new Set(["clean", "refused"])])
    })
  )

  it.scopedLive('with reset: "never", nothing is sent on which RDS Proxy pins, and a loan sends only its own', () =>
    Effect.gen(function* () {
      const relay = yield* relayWith(() => () => undefined, options)
      const pool = yield* poolOn(relay, { reset: "never", onConnect: undefined, validateAfter: Infinity })
      expect(relay.commands).toEqual([{ command: COM.QUERY, sql: expect.stringMatching(/^SELECT (?![^]*\/\*M?!)/) }])
      const texts = ["SELECT 1", "INSERT INTO items VALUES ()", "DO 0", "SELECT 2"]
      yield* Effect.forEach(texts, (text) => Effect.zipRight(ask(pool, text), Effect.sleep(5)))
      expect(relay.commands.slice(1).map(({ sql }) => sql)).toEqual(texts)
    })
  )
})

it.scopedLive("a statement behind a reset that is refused runs after another has succeeded, or not at all", () =>
  Effect.gen(function* () {
    yield* server.during("CREATE TABLE seen (x int)", "DROP TABLE seen")
    for (const [refusals, stored] of [
      [1, [{ x: null }]],
      [2, []]
    ]) {
      let left = 0
      const judge = ({ command }) => (command === COM.RESET && left-- > 0 ? "refuse" : undefined)
      const pool = yield* poolOn(yield* relayWith(() => judge, {}), { onConnect: undefined })
      const first = pool.use(({ query }) => Effect.map(query("SELECT @x := 1"), () => (left = refusals)))
      const second = Effect.either(pool.query("INSERT INTO seen VALUES (@x)"))
      const [, result] = yield* Effect.all([first, second], { concurrency: 2 })
      yield* Effect.sleep(20)
      expect([result._tag, yield* server.sql("SELECT x FROM seen")]).toEqual([stored[0] ? "Right" : "Left", stored])
      yield* server.sql("DELETE FROM seen")
    }
  })
)
