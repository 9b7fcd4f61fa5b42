import { execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { promisify } from "node:util"
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from "vitest"
import { useServer } from "../support/live.js"
import { startMariadb } from "../support/mariadb.js"
import { startPostgres } from "../support/postgres.js"

const primary = useServer(startPostgres, "SET ROLE app; CREATE TABLE users AS SELECT 'untouched' AS marker")
const replica = useServer(() => startPostgres({ primary }))
const mariadb = useServer(startMariadb)

const run = async (file, version = 3) => {
  const flags = ["--import", "tsx", ...(version === 4 ? ["--import", "./v4/hooks.js"] : [])]
  const env = { ...process.env, DATABASE_URL: primary.url, REPLICA_URL: replica.url, MYSQL_URL: mariadb.url }
  return (await promisify(execFile)(process.execPath, [...flags, file], { env, timeout: 50_000 })).stdout
}

describe("the examples", () => {
  it("the showcase runs on a real PostgreSQL, and leaves its tables alone", async () => {
    expect(await run("examples/showcase/main.ts")).toMatch(
      /Using DATABASE_URL.*50 x 200.*5 x 200, 3 x 503.*Possible leak/s
    )
    expect(await primary.admin("SELECT * FROM users")).toEqual([{ marker: "untouched" }])
  })

  it.each([
    ["effect-sql", /hello, world.*busy: nested-acquire/s],
    ["orders/main", /(?=.*north sold 2 of its 2)(?=.*south sold 3 of its 3).*export: lamp,true lamp,true\n/s],
    ["query-builders", /Kysely.*Drizzle.*pg/s],
    ["replicas", /just written.*just written/s]
  ])("%s", async (name, output) => expect(await run(`examples/${name}.ts`)).toMatch(output))

  it("the Express service answers 503 on a full pool, and its status page says why", async () => {
    const env = { ...process.env, DATABASE_URL: primary.url, ADMIN_TOKEN: "token", PORT: "0" }
    const service = spawn(process.execPath, ["--import", "tsx", "examples/express.ts"], { env })
    onTestFinished(() => void service.kill("SIGKILL"))
    const [origin] = /http:[^ ]+\d/.exec(String(await once(service.stdout, "data")))
    const reports = [1, 2, 3].map(async () => (await fetch(`${origin}/report`)).status)
    expect(await Promise.race(reports)).toBe(503)
    const diagnosis = await (await fetch(`${origin}/pool/diagnosis?token=token`)).json()
    expect(diagnosis.holders[0]).toMatchObject({
      site: expect.stringContaining("express.ts"),
      statement: expect.stringContaining("pg_sleep")
    })
    expect([(await fetch(`${origin}/pool`)).status, await Promise.all(reports)]).toEqual([
      403,
      expect.arrayContaining([200])
    ])
    service.kill("SIGTERM")
    expect(await once(service, "exit")).toEqual([0, null])
  })

  it("the demo reaches the verdict of each cause that is switched on", { timeout: 180_000 }, async () => {
    const demo = spawn(process.execPath, ["--import", "tsx", "examples/causes.ts"], {
      stdio: ["pipe", "pipe", "inherit"]
    })
    onTestFinished(() => void demo.kill())
    let output = ""
    demo.stdout.on("data", (data) => (output += data))
    await vi.waitFor(() => expect(output).toContain("Type one of"), { timeout: 60_000 })
    const url = /Open (\S+)/.exec(output)[1]
    for (const cause of [
      "undersized",
      "held-idle",
      "slow-queries",
      "leak",
      "nested-acquire",
      "unreachable",
      "healthy"
    ]) {
      demo.stdin.write(`${cause}\n`)
      await vi.waitFor(async () => expect((await (await fetch(`${url}/diagnosis`)).json()).verdict).toBe(cause), {
        timeout: 30_000
      })
    }
    demo.stdin.end()
    expect(await once(demo, "exit")).toEqual([0, null])
  })
})

/** What the examples in the source's comments take for granted. */
const prelude = (root) => `
import { Config, Effect, Stream } from "effect"
import { ConnectionPool, findConnectionPoolError, isConnectionPoolError } from "${root}"
import { PoolHttp } from "${root}/http"
import { createPool, MysqlPool } from "${root}/mysql2"
import { statusHandler } from "${root}/node"
import { PgPool, Pool } from "${root}/pg"
import whole from "${root}/mysql2"
const rowsOfWhole = whole.createPool("").promise().query<Array<whole.RowDataPacket>>(whole.format(""))
import { MysqlSql } from "${root}/sql-mysql2"
import { PgSql } from "${root}/sql-pg"
import { TestDriver } from "${root}/testing"
import type { PgClient } from "@effect/sql-pg/PgClient"
import type { Key } from "#effect"
import type * as Http from "#effect/http"
declare const [pool, sql, driver, urlConfig]: [PgPool.PgPool, PgClient, TestDriver.TestDriver, Config.Config<string>]
declare const [open, close]: [Effect.Effect<URL>, (socket: URL) => Effect.Effect<void>]
declare const [Sockets, router]: [Key<"sockets", ConnectionPool.ConnectionPool<URL>>, Http.App]
`

/** The Promise pools have the drivers' types. */
const typeChecks = `
import mysql from "mysql2"
import pg from "pg"
const Stock: typeof pg.Pool = Pool
const asked = new Pool({ password: ({ user }: pg.ClientConfig) => String(user) })
type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false
class Mine extends Pool {}
const [ours, oursMysql] = [new Mine({} as pg.PoolConfig), createPool({} as mysql.PoolOptions)]
const stock: [pg.Pool, mysql.Pool] = [ours, oursMysql]
const { rows } = await ours.query<{ id: number }>("")
const [users] = await oursMysql.promise().query<Array<mysql.RowDataPacket>>("")
const same: [Same<typeof rows, Array<{ id: number }>>, Same<Pool["query"], pg.Pool["query"]>] = [true, true]
const sameRows: Same<typeof users, Array<mysql.RowDataPacket>> = true
`

describe.each([3, 4])("the code in the docs, on Effect %s", (version) => {
  const folder = `.doc-examples/${version}`
  const pages = ["README.md", ...readdirSync("docs").flatMap((name) => (name.endsWith(".md") ? `docs/${name}` : []))]
  const blocks = pages
    .flatMap((page) =>
      [...readFileSync(page, "utf8").matchAll(/^```ts\n(.*?)^```/gms)].map(([, code], index) => ({
        file: `${folder}/${page.replace(/\W/g, "-")}-${index + 1}.ts`,
        code
      }))
    )
    .filter(({ code }) => code.includes("effect-connection-pool/v4") === (version === 4))
  const sources = readdirSync("src", { recursive: true, encoding: "utf8" }).filter((name) => name.endsWith(".ts"))
  const inComments = sources.flatMap((name) => [
    ...readFileSync(`src/${name}`, "utf8").matchAll(/@example (.*?)( \*\/)?$/gm)
  ])

  beforeAll(() => {
    mkdirSync(folder, { recursive: true })
    for (const { file, code } of blocks) writeFileSync(file, code)
    const programs = inComments.map(([, code]) => `Effect.gen(function* () {\n${code}\n})\n`)
    writeFileSync(
      `${folder}/comments.ts`,
      prelude(`effect-connection-pool${version === 4 ? "/v4" : ""}`) + typeChecks + programs.join("")
    )
    const config =
      version === 3
        ? { extends: "../../tsconfig.json", include: [".", "../../examples", "../../scripts", "../../bench"] }
        : { extends: "../../v4/tsconfig.json", include: [".", "../../bench/effect4"] }
    writeFileSync(`${folder}/tsconfig.json`, JSON.stringify({ ...config, compilerOptions: { noUnusedLocals: false } }))
  })
  afterAll(() => rmSync(".doc-examples", { recursive: true }))

  it("compiles, as do the comments' examples, the scripts and the benchmark", { timeout: 180_000 }, async () => {
    expect([blocks.length > 2, inComments.length > 25]).toEqual([true, true])
    const { stdout } = await promisify(execFile)("npx", ["tsc", "-p", folder]).catch((failure) => failure)
    expect(stdout).toBe("")
  })

  it.each(blocks)("$file runs", async ({ file }) => expect(await run(file, version)).not.toContain("ERROR"))
})
