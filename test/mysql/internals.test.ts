// Fails when an upgrade of mysql2 changes what src/mysql/compat/internals.ts relies on.
import { once } from "node:events"
import { connect, createServer, Socket } from "node:net"
import { Effect } from "#support/effect"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import mysql from "mysql2"
import { describe, expect, it } from "@effect/vitest"
import { collectCommands, internalsOf, tlsProfile } from "../../src/mysql/compat/internals.js"
import { ask, useServer } from "../support/live.js"
import { series, startMariadb } from "../support/mariadb.js"
import { COM, startRelay } from "./relay.js"

const server = useServer(
  startMariadb,
  "CREATE TABLE items (id int AUTO_INCREMENT PRIMARY KEY)",
  "CREATE PROCEDURE two() SELECT 2 AS n"
)
const single = (options) => MysqlPool.make({ url: server.url, maxSize: 1, ...options })

it("mysql2 has the private parts that the driver uses", async () => {
  const client = mysql.createConnection(server.url)
  await once(client, "connect")
  const internals = internalsOf(client)
  expect(internals.stream).toBeInstanceOf(Socket)
  expect(internals).toMatchObject({
    _paused: false,
    serverCapabilityFlags: expect.any(Number),
    config: { charsetNumber: expect.any(Number), clientFlags: expect.any(Number), compress: false }
  })
  for (const method of ["addCommand", "handlePacket", "write", "_resetSequenceId", "_bumpSequenceId"])
    expect(internals[method]).toBeTypeOf("function")
  expect([typeof internals._statements.clear, Object.keys(tlsProfile("Amazon RDS"))]).toEqual(["function", ["ca"]])

  // A command waits until it is added, and reads its text only then.
  const [query, [held]] = collectCommands(client, () => client.query("SELECT ? AS n", [1]))
  expect([held === query, held.sql, Boolean(held._queryOptions)]).toEqual([true, "SELECT 1 AS n", true])
  held.sql = "SELECT 2 AS n"
  internals.addCommand(held)
  expect(await once(held, "result")).toContainEqual({ n: 2 })
  expect(collectCommands(client, () => client.execute("DO 0", () => {}))[1]).toHaveLength(2)

  for (const method of ["query", "execute"]) {
    const command = client[method]("DO 0", () => {})
    const [[fields], [packet]] = await Promise.all(["fields", "result", "end"].map((event) => once(command, event)))
    expect([fields, packet.serverStatus & 3, typeof command.onResult]).toEqual([undefined, 2, "function"])
  }
  client.end()
})

it.scopedLive("query gives rows and counts, whatever mysql2's options", () =>
  Effect.gen(function* () {
    const pool = yield* single({ typeCast: (field) => `<${field.string()}>`, namedPlaceholders: true })
    const run = (sql) => pool.use(({ query }) => query(sql))
    expect(yield* run("INSERT INTO items VALUES (), ()")).toMatchObject({ rows: [], affectedRows: 2, insertId: 1 })
    expect(yield* run("CALL two()")).toMatchObject({ rows: [{ n: "<2>" }], fields: [{ name: "n" }] })
    expect((yield* Effect.zipRight(run("DO 0"), pool.stats)).opened).toBe(1)
  })
)

it.scopedLive("the promise wrapper is watched, and stops working on release", () =>
  Effect.gen(function* () {
    const pool = yield* single()
    const wrapper = yield* Effect.scoped(
      Effect.flatMap(pool.get, ({ client }) =>
        Effect.promise(async () => {
          const wrapper = client.promise()
          await wrapper.beginTransaction()
          await wrapper.execute("INSERT INTO items VALUES (?)", [100])
          return wrapper
        })
      )
    )
    yield* Effect.promise(() => expect(wrapper.commit()).rejects.toThrow("gone back to the pool"))
    expect(yield* ask(pool, "SELECT count(*) AS value FROM items WHERE id = 100")).toBe(0)
  })
)

it.scopedLive("with autocommit off, a read's snapshot does not reach the next borrower", () =>
  Effect.gen(function* () {
    const pool = yield* single({ onConnect: ({ query }) => query("SET autocommit = 0") })
    const count = ask(pool, "SELECT count(*) AS value FROM items")
    const before = yield* count
    yield* server.sql("INSERT INTO items VALUES ()")
    expect(yield* count).toBe(before + 1)
  })
)

it.scopedLive("a raw stream left half read is replaced, and one whose connection dies is told", () =>
  Effect.gen(function* () {
    const pool = yield* single()
    const stream = ({ client }) => client.query(series(50_000_000)).stream()
    yield* pool.use((connection) =>
      Effect.promise(() =>
        once(
          stream(connection).on("error", () => {}),
          "readable"
        )
      )
    )
    const error = yield* pool.use((connection) =>
      Effect.promise(() =>
        Promise.all([once(stream(connection).resume(), "error"), server.admin(`KILL ${connection.client.threadId}`)])
      )
    )
    expect(error[0][0]).toBeInstanceOf(Error)
    expect(yield* ask(pool, "SELECT 1 AS value")).toBe(1)
  })
)

describe("a mysql2 that lacks a private part", () => {
  const without = (object, name) =>
    Effect.acquireRelease(
      Effect.sync(() => {
        let owner = object
        while (!Object.hasOwn(owner, name)) owner = Object.getPrototypeOf(owner)
        const descriptor = Object.getOwnPropertyDescriptor(owner, name)
        delete owner[name]
        return () => Object.defineProperty(owner, name, descriptor)
      }),
      (restore) => Effect.sync(restore)
    )
  const naming = (part) => new RegExp(`mysql2 3\\.\\d+\\.\\d+ has no ${part}, which this pool needs`)

  it.scopedLive("fails the connect, with its version", () =>
    Effect.gen(function* () {
      yield* without(mysql.Connection.prototype, "_bumpSequenceId")
      expect(yield* Effect.flip(single())).toMatchObject({
        _tag: "ConnectError",
        message: expect.stringMatching(naming("Connection._bumpSequenceId"))
      })
    })
  )

  it.scopedLive("makes createPool throw, with its version", () =>
    Effect.gen(function* () {
      // The second is the one that it inherits.
      yield* Effect.replicateEffect(without(mysql.PoolConnection.prototype, "promise"), 2)
      expect(() => createPool(server.url)).toThrow(naming("PoolConnection.promise"))
    })
  )
})

describe("a reply that was not expected closes the connection", () => {
  /** A relay to the server. Its `rewrite` may change what clients send, and `clients` are its sockets to them. */
  const byteRelay = Effect.acquireRelease(
    Effect.promise(async () => {
      const relay = { clients: [], rewrite: (text) => text }
      relay.listener = createServer({ noDelay: true }, (client) => {
        const upstream = connect({ host: "127.0.0.1", port: server.port, noDelay: true })
        relay.clients.push(client)
        client.on("data", (data) => upstream.write(relay.rewrite(data.toString("latin1")), "latin1"))
        client.on("error", () => {}).on("close", () => upstream.destroy())
        upstream.on("error", () => {}).pipe(client)
      })
      await once(relay.listener.listen(0, "127.0.0.1"), "listening")
      return Object.assign(relay, { url: server.urlAt(relay.listener.address().port) })
    }),
    ({ listener, clients }) => Effect.sync(() => (listener.close(), clients.forEach((client) => client.destroy())))
  )
  const lost = { reason: "connection-lost", message: expect.stringContaining("do not match the statements") }

  it.scopedLive("a packet that answers nothing", () =>
    Effect.gen(function* () {
      const relay = yield* byteRelay
      const pool = yield* single({ url: relay.url })
      const strayOk = Buffer.of(7, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0)
      const error = yield* pool.use((connection) => (relay.clients[0].write(strayOk), Effect.flip(connection.lost)))
      expect(error).toMatchObject(lost)
      expect([yield* ask(pool, "SELECT 1 AS value"), (yield* pool.stats).opened]).toEqual([1, 2])
    })
  )

  it.scopedLive("rows, where a command of the cleaning expects OK", () =>
    Effect.gen(function* () {
      const relay = yield* byteRelay
      const pool = yield* single({ url: relay.url })
      const givesRows = (text) => {
        relay.rewrite = (text) => text
        return text.replace("SELECT 1 INTO @", "SELECT 1   AS  ")
      }
      const first = pool.use(({ query }) => Effect.map(query("SELECT @x"), () => (relay.rewrite = givesRows)))
      const second = Effect.flip(pool.use(({ query }) => query("SELECT 2")))
      expect((yield* Effect.all([first, second], { concurrency: 2 }))[1]).toMatchObject(lost)
      expect([yield* ask(pool, "SELECT 3 AS value"), (yield* pool.stats).opened]).toEqual([3, 2])
    })
  )
})

describe("a text with two statements does what it does on plain mysql2", () => {
  const TEXT = "SELECT 2 AS n; SELECT 3 AS n"
  const refused = { code: "ER_PARSE_ERROR" }
  const outcome = (client, method) =>
    Effect.promise(() =>
      client
        .promise()
        [method](TEXT)
        .then(
          ([rows]) => ({ rows }),
          ({ code, message }) => ({ code, message })
        )
    )

  for (const [options, method, expected] of [
    [{}, "query", refused],
    [{}, "execute", refused],
    [{ multipleStatements: true }, "query", { rows: [[{ n: 2 }], [{ n: 3 }]] }],
    [{ multipleStatements: true, flags: ["-MULTI_STATEMENTS"] }, "query", refused]
  ]) {
    it.scopedLive(`${method as string} with ${JSON.stringify(options)}, and the pool sends no COM_SET_OPTION`, () =>
      Effect.gen(function* () {
        const plain = yield* Effect.acquireRelease(
          Effect.sync(() => mysql.createConnection({ uri: server.url, ...options })),
          (client) => Effect.sync(() => client.end())
        )
        const onPlain = yield* outcome(plain, method)
        expect(onPlain).toMatchObject(expected)

        const relay = yield* Effect.acquireRelease(
          Effect.promise(() => startRelay(server.port, () => () => undefined, {})),
          (relay) => Effect.sync(relay.close)
        )
        const pool = yield* single({ ...options, url: server.urlAt(relay.port) })
        const first = ({ client }) => outcome(client, method)
        const later = (connection) => Effect.zipRight(connection.query("SELECT 1"), first(connection))
        for (const use of [first, later]) {
          // The second loan waits behind the first, and so meets a cleaning that is owed.
          const loans = [pool.use(({ query }) => query("SELECT @x")), pool.use(use)]
          expect((yield* Effect.all(loans, { concurrency: 2 }))[1]).toEqual(onPlain)
        }
        expect(relay.commands.filter(({ command }) => command === COM.SET_OPTION)).toEqual([])
        expect(relay.commands.filter(({ sql }) => sql.includes(";") && sql !== TEXT)).toEqual([])
      })
    )
  }
})
