// Fails when an upgrade of pg changes what src/pg/internals.ts relies on.
import { Socket } from "node:net"
import { Effect } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import pg from "pg"
import Cursor from "pg-cursor"
import { expect, it, onTestFinished, vi } from "vitest"
import { cursorOf, internalsOf, isCursor, isReading, makeQuery } from "../../src/pg/internals.js"
import { ask, test, useServer } from "../support/live.js"
import { PASSWORD, startPostgres } from "../support/postgres.js"

const server = useServer(startPostgres)

it("pg has the private parts that the driver uses", async () => {
  const client = new pg.Client(server.url)
  const { connection } = internalsOf(client)
  const heard = new Set()
  const events = ["bindComplete", "errorMessage", "parameterDescription", "readyForQuery"]
  for (const event of events) connection.on(event, () => heard.add(event))
  await client.connect()
  onTestFinished(() => client.end())
  expect(internalsOf(client)).toMatchObject({
    processID: expect.any(Number),
    secretKey: expect.any(Number),
    ssl: false
  })
  expect(connection.stream).toBeInstanceOf(Socket)
  for (const method of ["connect", "requestSsl", "cancel", "close"]) expect(connection[method]).toBeTypeOf("function")

  // pg must skip its own Parse for a name that it finds here, or the server would refuse the second one.
  connection.parse({ name: "ahead", text: "SELECT $1::int AS n" })
  connection.describe({ type: "S", name: "ahead" })
  connection.parsedStatements.ahead = "SELECT $1::int AS n"
  const result = await new Promise((resolve) =>
    client.query(makeQuery("SELECT $1::int AS n", [1], "ahead", (e, r) => resolve(e ?? r)))
  )
  expect(result.rows).toEqual([{ n: 1 }])
  await client.query("nonsense").catch(() => {})
  expect([...heard].sort((a, b) => a.localeCompare(b))).toEqual(events)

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

test("with no options, PgPool follows the PG variables", function* () {
  const variables = {
    PGHOST: "127.0.0.1",
    PGPORT: server.port,
    PGUSER: "app",
    PGPASSWORD: PASSWORD,
    PGDATABASE: "app",
    PGAPPNAME: "mine"
  }
  for (const [name, value] of Object.entries({ ...variables, PGSSLROOTCERT: server.caFile, PGSSLMODE: "verify-full" }))
    vi.stubEnv(name, String(value))
  yield* Effect.addFinalizer(() => Effect.sync(() => vi.unstubAllEnvs()))
  const look =
    "SELECT ssl || current_setting('application_name') AS value FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
  expect(yield* ask(yield* PgPool.make(), look)).toBe("truemine")
})

test("a COMMIT that the server turns into a rollback fails", function* () {
  const pool = yield* PgPool.make({ url: server.url, maxSize: 1 })
  const careless = pool.use(({ query }) =>
    Effect.all([query("BEGIN"), Effect.ignore(query("SELECT nonsense")), query("COMMIT")])
  )
  expect(yield* Effect.flip(careless)).toMatchObject({ reason: "rejected", code: "25P02" })
})
