// What Promise code gets without writing any Effect.
import { once } from "node:events"
import { createServer } from "node:http"
import { inspect } from "node:util"
import { describe, expect, it, onTestFinished } from "vitest"
import { metrics } from "@opentelemetry/api"
import { MeterProvider, MetricReader } from "@opentelemetry/sdk-metrics"
import { Effect, version } from "#support/effect"
import { createPool } from "effect-connection-pool/mysql2"
import { statusHandler } from "effect-connection-pool/node"
import { findConnectionPoolError, outcomeOf, PgPool, Pool } from "effect-connection-pool/pg"
import express from "express"
import fastify from "fastify"
import pg from "pg"
import pino from "pino"
import { mariadb, postgres } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { here, withoutLongWaits } from "../support/logs.js"
import { silent, until } from "../support/promisePools.js"
import { runScript } from "../support/scripts.js"

const pgServer = useServer(postgres.start)
const mysqlServer = useServer(mariadb.start)
const script = (code) => runScript(code, version, { DATABASE_URL: pgServer.url })
const ending = (pool) => (onTestFinished(() => pool.ending || pool.end()), pool)
const openPg = (options) => ending(new Pool({ url: pgServer.url, logger: silent, ...options }))
const openMysql = (options) => ending(createPool({ url: mysqlServer.url, logger: silent, ...options }).promise())

describe.each([
  ["Pool", openPg, "connect"],
  ["createPool", openMysql, "getConnection"]
])("%s", (name, open, borrow) => {
  it("refuses a call after its end as a closed pool, and with nothing stored", async () => {
    const pool = open({ name: "shop" })
    await pool.end()
    for (const call of [() => pool.query("SELECT 1"), () => pool[borrow](), () => pool.transaction(() => {})]) {
      const error = await call().catch((error) => error)
      expect(findConnectionPoolError(error)).toMatchObject({ _tag: "PoolClosedError", pool: "shop" })
      expect([error.name, outcomeOf(error)]).toEqual(["Error", "not-stored"])
    }
  })

  it("has errors that print as errors, with the message first", async () => {
    const pool = open({ maxSize: 1, maxWait: 0 })
    const held = await pool[borrow]()
    const error = await pool.query("SELECT 1").catch((error) => error)
    held.release()
    expect(inspect(error).split("\n")[0]).toContain(`WaitQueueFullError: ${error.message}`)
  })

  it("prints a connect's timeout as an error too", async () => {
    const pool = open({ credentials: () => new Promise(() => {}), connectTimeout: 50, waitTimeout: 20_000 })
    expect(inspect(await pool.query("SELECT 1").catch((error) => error))).toMatch(/^.*Timeout\w+: The call of/)
  })

  it("shows no value in the error of a queryTimeout", async () => {
    const text =
      name === "Pool"
        ? "SELECT pg_sleep(20), $1"
        : "SELECT 1 FROM (SELECT sleep(20), ?) slow, (SELECT 1 UNION SELECT 2) two"
    const error = await open({ queryTimeout: 200 })
      .query(text, ["private"])
      .catch((error) => error)
    expect([error instanceof Error, inspect(error).includes("private")]).toEqual([true, false])
  })

  it("has stats, diagnose and resize", async () => {
    const pool = open({ maxSize: 1 })
    const line = here(1)
    const held = await pool[borrow]()
    const waiting = pool.query("SELECT 1")
    expect(await pool.stats()).toMatchObject({ active: 1, pending: 1, maxSize: 1 })
    expect((await pool.diagnose()).holders).toMatchObject([{ site: expect.stringContaining(line) }])
    await expect(pool.resize({ maxSize: 0 })).rejects.toMatchObject({ _tag: "PoolConfigError", option: "maxSize" })
    await Promise.all([pool.resize({ maxSize: 2 }), waiting])
    held.release()
  })

  it("keeps minSize connections once it has been used", async () => {
    const pool = open({ minSize: 3 })
    expect(await pool.stats()).toMatchObject({ total: 0, connecting: 0 })
    await pool.query("SELECT 1")
    await until(async () => expect((await pool.stats()).total).toBe(3))
  })

  it("logs to pino, down to the warning of its end", async () => {
    const lines = []
    const logger = pino({}, { write: (line) => lines.push(JSON.parse(line)) })
    const pool = open({ logger, leakTimeout: 50, closeTimeout: 50 })
    const [returned] = await Promise.all([pool[borrow](), pool[borrow]()])
    await until(() => expect(lines).toHaveLength(2))
    returned.release()
    await pool.end()
    expect(lines.map(({ level, msg }) => `${level} ${msg}`).join("\n")).toMatch(
      /^40 Possible leak.*\n40 Possible leak.*\n30 .* is back in pool.*\n40 closeTimeout has passed/
    )
    expect(() => open({ logger: console.log })).toThrow("logger has no method warn")
  })

  it("reports to a meter provider that is set after it was made", async () => {
    const pool = open({ name, maxSize: 4 })
    const reader = new (class extends MetricReader {
      async onForceFlush() {}
      async onShutdown() {}
    })()
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }))
    onTestFinished(() => metrics.disable())
    await pool.query("SELECT 1")
    const held = await pool[borrow]()
    const collected = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics
    const points = (metric) =>
      collected
        .find(({ descriptor }) => descriptor.name === `db.client.connection.${metric}`)
        .dataPoints.filter(({ attributes }) => attributes["db.client.connection.pool.name"] === name)
        .map(({ value }) => value.count ?? value)
    expect(["count", "max", "wait_time", "use_time", "timeouts"].map(points)).toEqual([[0, 1], [4], [2], [1], [0]])
    held.release()
  })
})

it("with no logger, logs to stderr and leaves stdout to the program", async () => {
  const { stdout, stderr } = await script(
    `import { Pool } from "./src/entries/pg.ts"
    const pool = new Pool({ connectionString: process.env.DATABASE_URL, leakTimeout: 20 })
    const client = await pool.connect()
    await new Promise((resolve) => setTimeout(resolve, 200))
    client.release()
    console.log("a,b")
    await pool.end()`
  )
  expect([stdout, stderr]).toEqual(["a,b\n", expect.stringContaining("Possible leak")])
})

describe("@opentelemetry/instrumentation-pg", () => {
  const observe = async (poolFrom, options) => {
    const { stdout, stderr } = await script(
      `import { observe } from "./test/support/instrumented.ts"
      await observe(() => import("${poolFrom}"), process.env.DATABASE_URL, ${JSON.stringify(options)})`
    )
    if (poolFrom !== "pg") expect(withoutLongWaits(stderr.split("\n"))).toEqual([""])
    return JSON.parse(stdout)
  }

  it.each([{}, { addSqlCommenterCommentToQueries: true }, { enableTraceContextPropagation: true }])(
    "sees what it sees on pg.Pool, with %o",
    async (options) => {
      const [stock, ours] = await Promise.all(["pg", "./src/entries/pg.ts"].map((from) => observe(from, options)))
      expect(stock.spans.filter((span) => span.includes("pg-pool.connect"))).toHaveLength(12)
      expect(ours).toEqual(stock)
    }
  )
})

describe("statusHandler", () => {
  const authorize = async (request) => {
    if (request.headers["x-role"] === "broken") throw new Error("no session store")
    return request.headers["x-role"] === "admin" || "a truthy value"
  }
  const listen = async (listener) => {
    const server = createServer(listener).listen(0, "127.0.0.1")
    onTestFinished(() => void server.close())
    await once(server, "listening")
    return `http://127.0.0.1:${server.address().port}`
  }
  const mounts = {
    "node:http": listen,
    Express: (handler) => listen(express().set("env", "test").use("/pool", handler)),
    Fastify: (handler) => {
      const app = fastify().all("/pool*", (request, reply) => handler(request, reply.hijack().raw))
      onTestFinished(() => app.close())
      return app.listen({ host: "127.0.0.1", port: 0 })
    }
  }

  it.each(Object.keys(mounts))("serves the page and its routes in %s", async (name) => {
    const pools = [openPg({ name: "shop" }), openMysql({ name: "blog" })]
    const origin = await mounts[name](statusHandler(pools, { authorize }))
    const get = (path, role, more) => fetch(`${origin}/pool${path}`, { headers: { "x-role": role, ...more } })
    const statuses = (role) =>
      Promise.all(
        ["", "/stats", "/diagnosis", "/ready", "?next=/ready"].map(async (to) => (await get(to, role)).status)
      )
    expect(await statuses("admin")).toEqual([200, 200, 200, 200, 200])
    expect(await statuses("guest")).toEqual([403, 403, 403, 200, 403])
    expect(await statuses("broken")).toEqual([500, 500, 500, 200, 500])

    const page = await get("/", "admin")
    expect(page.headers.get("content-security-policy")).toContain("default-src 'none'")
    expect(await page.text()).toContain("<title>")
    expect(await (await get("?a=b", "admin", { accept: "application/json" })).json()).toMatchObject([
      { stats: { name: "shop" }, diagnosis: { verdict: "healthy" } },
      { stats: { name: "blog" } }
    ])
    expect(await (await get("/stats/", "admin")).json()).toMatchObject([{ name: "shop" }, { name: "blog" }])
    expect((await fetch(`${origin}/pool`, { method: "POST" })).status).toBe(405)
    await pools[0].end()
    expect((await get("/ready", "guest")).status).toBe(503)
  })

  const withHook = {
    "pg's onConnect": (hook) => openPg({ onConnect: hook }),
    "pg's connect listener": (hook) => openPg().on("connect", hook),
    "mysql2's connection listener": (hook) => openMysql().on("connection", hook)
  }

  it.each(Object.keys(withHook))("is not ready while %s fails, and is once it passes", async (name) => {
    let [isBroken, runs] = [true, 0]
    const pool = withHook[name](async () => {
      runs++
      if (isBroken) throw new Error("no such schema")
    })
    const origin = await listen(statusHandler(pool, { authorize }))
    const ready = async () => (await fetch(`${origin}/ready`)).status
    await until(async () => expect([await ready(), runs > 0]).toEqual([503, true]))
    const before = { runs, at: performance.now() }
    expect(await Promise.all(Array.from({ length: 50 }, ready))).toEqual(Array(50).fill(503))
    expect(runs - before.runs).toBeLessThanOrEqual(1 + (performance.now() - before.at) / 500)

    isBroken = false
    await until(async () => expect(await ready()).toBe(200))
    const passedRuns = runs
    await pool.invalidateAll()
    expect([await ready(), runs]).toEqual([200, passedRuns])
  })

  it("is not ready while its first onConnect hangs", async () => {
    let [hasBegun, finish] = []
    const gate = new Promise((resolve) => (finish = resolve))
    const origin = await listen(statusHandler(openPg({ onConnect: () => ((hasBegun = true), gate) }), { authorize }))
    const ready = async () => (await fetch(`${origin}/ready`)).status
    await until(async () => expect([await ready(), hasBegun]).toEqual([503, true]))
    finish()
    await until(async () => expect(await ready()).toBe(200))
  })

  it("spends one connection on probes while onConnect hangs, and does not wait for it at the end", async () => {
    let runs = 0
    const pool = openPg({
      onConnect: () => (runs++, new Promise(() => {})),
      connectTimeout: 600_000,
      closeTimeout: 600_000
    })
    const origin = await listen(statusHandler(pool, { authorize }))
    const ready = async () => (await fetch(`${origin}/ready`)).status
    await until(async () => expect([await ready(), runs]).toEqual([503, 1]))
    expect([await ready(), await ready(), runs]).toEqual([503, 503, 1])
    await pool.end()
  })

  it("is not ready after the end of a Pool.from, though the shared pool lives on", async () => {
    const check = async (shared) => {
      const pool = Pool.from(shared)
      const origin = await listen(statusHandler(pool, { authorize }))
      const ready = async () => (await fetch(`${origin}/ready`)).status
      expect([await ready(), await pool.end(), await ready()]).toEqual([200, undefined, 503])
    }
    const shared = PgPool.make({ url: pgServer.url })
    await Effect.runPromise(Effect.scoped(Effect.flatMap(shared, (it) => Effect.promise(() => check(it)))))
  })

  it("refuses a missing check, and another library's pool", () => {
    expect(() => statusHandler(openPg(), {})).toThrow("authorize is missing")
    expect(() => statusHandler(new pg.Pool(), { authorize })).toThrow("not a pool of this library")
  })
})
