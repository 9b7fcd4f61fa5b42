// Fails when an upgrade of pg changes what src/postgres/internals.ts relies on.
import { once } from "node:events"
import { Socket } from "node:net"
import { Effect } from "#support/effect"
import { PgPool } from "effect-connection-pool/pg"
import pg from "pg"
import Cursor from "pg-cursor"
import { expect, it, onTestFinished, vi } from "@effect/vitest"
import {
  cursorOf,
  encode,
  interceptMessages,
  interceptReplies,
  internalsOf,
  isCursor,
  isReading,
  giveQuery,
  takeQueries
} from "../../src/postgres/compat/internals.js"
import { notRun } from "../support/external.js"
import { ask, useServer } from "../support/live.js"
import { PASSWORD, startPostgres } from "../support/postgres.js"

const server = useServer(startPostgres)

it("pg has the private parts that the driver uses", async () => {
  const client = new pg.Client(server.url)
  const { connection } = internalsOf(client)
  const [heard, sent] = [[], []]
  interceptReplies(connection, (event) => (heard.push(event), false))
  interceptMessages(connection, (message) => (sent.push(String.fromCharCode(message[0])), false))
  await client.connect()
  onTestFinished(() => client.end())
  expect(internalsOf(client)).toMatchObject({
    processID: expect.any(Number),
    secretKey: expect.any(Number),
    ssl: false
  })
  expect(connection.stream).toBeInstanceOf(Socket)
  for (const method of ["connect", "requestSsl", "cancel"]) expect(connection[method]).toBeTypeOf("function")
  if (process.env.TEST_POSTGRES_URL && !heard.includes("authenticationSASL")) notRun("the server asks for no password")
  expect(heard).toEqual(expect.arrayContaining(["authenticationSASL", "authenticationSASLFinal", "authenticationOk"]))

  // Each message must pass by itself, before query returns, and each reply under the name that packets know it by.
  heard.length = sent.length = 0
  const named = client.query({ name: "mine", text: "SELECT $1::int AS n", values: [1] })
  expect(sent.join("")).toBe("PBDES")
  await named
  expect(heard).toEqual([
    "parseComplete",
    "bindComplete",
    "rowDescription",
    "dataRow",
    "commandComplete",
    "readyForQuery"
  ])
  expect(connection.parsedStatements).toEqual({ mine: "SELECT $1::int AS n" })
  await new Promise((resolve) => client.query("nonsense", resolve))
  expect([sent.at(-1), heard.includes("errorMessage")]).toEqual(["Q", true])
  expect(encode((protocol) => protocol.sync())).toEqual(Buffer.from("S\0\0\0\x04"))

  const [taken] = takeQueries(client, () => client.query("SELECT 2", () => {}))
  expect([taken.text, sent.length, (await client.query("SELECT 1 AS n")).rows]).toEqual(["SELECT 2", 6, [{ n: 1 }]])
  giveQuery(client, taken)
  expect((await once(taken, "end"))[0].rowCount).toBe(1)

  const cursor = client.query(new Cursor("SELECT generate_series(1, 10)"))
  await cursor.read(1)
  expect([isCursor(cursor), isReading(cursor), cursorOf(cursor).text]).toEqual([
    true,
    false,
    "SELECT generate_series(1, 10)"
  ])
  const reading = cursor.read(100)
  expect(isReading(cursor)).toBe(true)
  await reading
})

it.scopedLive("with no options, PgPool follows the PG variables", () =>
  Effect.gen(function* () {
    const variables = {
      PGHOST: "127.0.0.1",
      PGPORT: server.port,
      PGUSER: "app",
      PGPASSWORD: PASSWORD,
      PGDATABASE: "app",
      PGAPPNAME: "mine"
    }
    for (const [name, value] of Object.entries({
      ...variables,
      PGSSLROOTCERT: server.caFile,
      PGSSLMODE: "verify-full"
    }))
      vi.stubEnv(name, String(value))
    yield* Effect.addFinalizer(() => Effect.sync(() => vi.unstubAllEnvs()))
    const look =
      "SELECT ssl || current_setting('application_name') AS value FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    expect(yield* ask(yield* PgPool.make(), look)).toBe("truemine")
  })
)
