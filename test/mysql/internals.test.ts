// Fails when an upgrade of mysql2 changes what src/mysql/internals.ts relies on.
import { once } from "node:events"
import { Socket } from "node:net"
import { Effect } from "#support/effect"
import { MysqlPool } from "effect-connection-pool/mysql2"
import mysql from "mysql2"
import { expect, it } from "@effect/vitest"
import { collectCommands, internalsOf, tlsProfile } from "../../src/mysql/compat/internals.js"
import { ask, useServer } from "../support/live.js"
import { series, startMariadb } from "../support/mariadb.js"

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
