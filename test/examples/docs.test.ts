import { execFile, execFileSync } from "node:child_process"
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { promisify } from "node:util"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { useExampleServers } from "../support/exampleServers.js"
import { runScript } from "../support/scripts.js"

const { urls } = useExampleServers()

/** What the examples in the source's comments take for granted. */
const prelude = (root) => `
import { Config, Effect, Stream } from "effect"
import { ConnectionPool, findConnectionPoolError, isConnectionPoolError, outcomeOf } from "${root}"
import { PoolHttp } from "${root}/http"
import { createPool, MysqlPool } from "${root}/mysql2"
import { statusHandler } from "${root}/node"
import { createBudget, PgPool, Pool } from "${root}/pg"
import whole from "${root}/mysql2"
const rowsOfWhole = whole.createPool("").promise().query<Array<whole.RowDataPacket>>(whole.format(""))
import { MysqlSql } from "${root}/sql-mysql2"
import { PgSql } from "${root}/sql-pg"
import { Faults, TestDriver } from "${root}/testing"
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

it("every link in a page leads to a file, and to a heading in it", () => {
  const pages = execFileSync("git", ["ls-files", "*.md"], { encoding: "utf8" }).trim().split("\n")
  const anchorsOf = (page) =>
    [...readFileSync(page, "utf8").matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, "")
        .replaceAll(" ", "-")
    )
  const broken = pages.flatMap((page) =>
    [...readFileSync(page, "utf8").matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].flatMap(([link, file, anchor]) => {
      const target = file ? join(dirname(page), file) : page
      return existsSync(target) && (!anchor || anchorsOf(target).includes(anchor)) ? [] : `${page}: ${link}`
    })
  )
  expect([pages.length > 20, broken]).toEqual([true, []])
})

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
    expect([blocks.length > 1, inComments.length > 25]).toEqual([true, true])
    const { stdout } = await promisify(execFile)("npx", ["tsc", "-p", folder]).catch((failure) => failure)
    expect(stdout).toBe("")
  })

  it.each(blocks)("$file runs", async ({ code }) =>
    expect((await runScript(code, version, urls())).stdout).not.toContain("ERROR")
  )
})
