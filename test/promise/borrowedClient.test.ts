import { once } from "node:events"
import { setFlagsFromString } from "node:v8"
import { runInNewContext } from "node:vm"
import { describe, expect, it, onTestFinished } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { pgPools, silent, usePgPools, value } from "../support/promisePools.js"
import { startProxy } from "../support/proxy.js"

const { server, open } = usePgPools()

const throughProxy = async (config, Class) => {
  const proxy = await startProxy(server.port)
  const pool = open({ connectionString: server.urlAt(proxy.port), ...config }, Class).on("error", () => {})
  const client = (await pool.connect()).on("error", () => {})
  onTestFinished(() => (proxy.close(), client.release(true)))
  return { proxy, client }
}

describe.each(pgPools)("%s", (_, Class) => {
  it("query_timeout rejects a call on a stalled socket, and the next, with no word from the server", async () => {
    const { proxy, client } = await throughProxy({ query_timeout: 200 }, Class)
    let ended = false
    client.on("end", () => (ended = true))
    proxy.stall()
    const together = [client.query("SELECT 1"), new Promise((_, reject) => client.query("SELECT 2", reject))]
    await Promise.all(together.map((call) => expect(call).rejects.toThrow("Query read timeout")))
    await expect(client.query("ROLLBACK")).rejects.toThrow("Query read timeout")
    expect(ended).toBe(false)
  })

  it.each([
    ["a later row fails", { text: "SELECT 1 / (5 - n) FROM generate_series(1, 9) n", rows: 2 }],
    ["the text is wrong", { text: "SELECT nonsense", rows: 2 }],
    ["the values are no array", { text: "SELECT $1", values: "one", rows: 2 }]
  ])("a query that reads in pages leaves the pool usable when %s", async (_, query) => {
    const pool = open({ max: 1 }, Class)
    await expect(pool.query(query)).rejects.toThrow(/zero|nonsense|array/)
    expect(await value(pool, "SELECT 1 AS value")).toBe(1)
  })
})

it("a type parser goes with its loan, and the connection stays", async () => {
  const pool = open({ max: 1 })
  pool.on("connect", (client) => client.setTypeParser(16, (text) => `flag ${text}`))
  const read = async (queryable) => (await queryable.query("SELECT 1::int8 AS big, true AS flag")).rows[0]
  for (let loan = 0; loan < 3; loan++) {
    const client = await pool.connect()
    client.setTypeParser(20, BigInt)
    const last = read(client)
    client.release()
    expect([await last, await read(pool)]).toEqual([
      { big: 1n, flag: "flag t" },
      { big: "1", flag: "flag t" }
    ])
  }
  expect((await pool.stats()).opened).toBe(1)
})

it("what a loan does to client.connection goes with it", async () => {
  const pool = open({ max: 1 })
  const seen = []
  const client = await pool.connect()
  client.connection.on("dataRow", ({ fields }) => seen.push(...fields))
  await client.query("SELECT 'mine'")
  client.release()
  expect([await value(pool, "SELECT 'theirs' AS value"), seen]).toEqual(["theirs", ["mine"]])
  const pausing = await pool.connect()
  pausing.connection.stream.pause()
  pausing.release()
  expect(await value(pool, "SELECT 1 AS value")).toBe(1)
})

it("a borrower that pauses the socket is not taken for a silent server", async () => {
  const client = await open({ silenceCheckInterval: 100 }).connect()
  const { stream } = client.connection
  const answer = value(client, "SELECT 1 AS value")
  stream.pause()
  await server.admin("SELECT pg_sleep(2)")
  stream.resume()
  expect([await answer, stream.remotePort, stream.readyState]).toEqual([1, server.port, "open"])
  client.release()
})

it("a client that listens is told when its socket goes silent, and not before", async () => {
  const { proxy, client } = await throughProxy({ silenceCheckInterval: 500 })
  await client.query("LISTEN news")
  await server.admin("SELECT pg_sleep(1.2); NOTIFY news")
  const told = once(client, "error")
  expect(await value(client, "SELECT pg_listening_channels() AS value")).toBe("news")
  proxy.stall()
  expect((await told)[0].message).toMatch(/stopped answering|reply never came/)
})

it("pool.query rejects a script that turns out to leave a transaction open", async () => {
  const script = String.raw`SELECT 'a\'; BEGIN; INSERT INTO items VALUES (3)`
  await expect(open().query(script)).rejects.toThrow("left a transaction open")
  expect((await open().query(`${script}; COMMIT`)).length).toBe(4)
})

describe("settings that could have no effect", () => {
  const openWatched = (config) => {
    const warnings = []
    return { warnings, pool: open({ logger: { ...silent, warn: (line) => warnings.push(line) }, ...config }) }
  }
  const inOneLoan = async (pool, ...texts) => {
    const client = await pool.connect()
    for (const text of texts) await client.query(text)
    client.release()
  }

  it.each([
    "SET search_path = public",
    "SET work_mem = '8MB'; SET app.x = 'one'",
    "CREATE SCHEMA never_made; SET search_path = never_made",
    "/* tenant */ SELECT set_config('app.x', 'one', false), set_config('app.y', 'two', false);",
    "SET ROLE app",
    "LISTEN news",
    "PREPARE later AS SELECT 1",
    "DECLARE later CURSOR WITH HOLD FOR SELECT 1",
    "SELECT 1 AS n INTO TEMP scratch",
    "CREATE TEMP TABLE scratch (n int)"
  ])("are refused in pool.query: %s", async (text) => {
    const pool = open()
    await expect(pool.query(text)).rejects.toThrow("onConnect")
    expect(await value(pool, "SELECT to_regnamespace('never_made') AS value")).toBeNull()
  })

  it("are warned of when a loan ends with them", async () => {
    const { pool, warnings } = openWatched()
    await inOneLoan(pool, "SET work_mem = '8MB'", "SET app.x = 'one'")
    await inOneLoan(pool, "SELECT 1", "SET search_path = public")
    await expect.poll(() => warnings).toEqual(Array(2).fill(expect.stringContaining("no lasting effect")))
  })

  it("are told from those that have one", async () => {
    const { pool, warnings } = openWatched({ max: 1 })
    pool.on("connect", (client) => void client.query("SET app.x = 'lasts'"))
    await inOneLoan(pool)
    await inOneLoan(pool, "SET app.x = 'mine'", "SELECT 1", "SET app.x = 'back'")
    await inOneLoan(pool, "BEGIN", "SET LOCAL app.x = 'mine'", "COMMIT")
    await pool.query("SET lock_timeout = '1s'; TABLE items; SET lock_timeout = 0")
    await pool.query("CREATE TEMP TABLE scratch AS SELECT 1; TABLE scratch")
    await pool.query("TABLE items; SET work_mem TO DEFAULT")
    expect([await value(pool, "SELECT current_setting('app.x') AS value"), warnings]).toEqual(["lasts", []])
  })
})

it.scopedLive("a Pool.from that has ended is not kept by the connections that it has used", () =>
  Effect.gen(function* () {
    const shared = yield* PgPool.make({ url: server.url, maxSize: 1 })
    const useOnce = async () => {
      const pool = Pool.from(shared)
      await pool.query("SELECT 1")
      await pool.end()
      return new WeakRef(pool)
    }
    const ended = yield* Effect.replicateEffect(Effect.promise(useOnce), 50)
    setFlagsFromString("--expose-gc")
    yield* Effect.andThen(Effect.sleep(10), Effect.sync(runInNewContext("gc")))
    // A few pools stay reachable, from the stack traces captured for the latest loans.
    expect(ended.filter((pool) => pool.deref()).length).toBeLessThan(10)
  })
)
