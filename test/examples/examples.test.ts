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

const run = async (file) => {
  const env = { ...process.env, DATABASE_URL: primary.url, REPLICA_URL: replica.url, MYSQL_URL: mariadb.url }
  return (await promisify(execFile)(process.execPath, ["--import", "tsx", file], { env, timeout: 50_000 })).stdout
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
    ["query-builders", /Kysely.*Drizzle.*pg/s],
    ["replicas", /just written.*just written/s]
  ])("%s", async (name, output) => expect(await run(`examples/${name}.ts`)).toMatch(output))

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

describe("the code in the docs", () => {
  const folder = ".doc-examples"
  const pages = ["README.md", ...readdirSync("docs").flatMap((name) => (name.endsWith(".md") ? `docs/${name}` : []))]
  const blocks = pages.flatMap((page) =>
    [...readFileSync(page, "utf8").matchAll(/^```ts\n(.*?)^```/gms)].map(([, code], index) => ({
      file: `${folder}/${page.replace(/\W/g, "-")}-${index + 1}.ts`,
      code
    }))
  )
  beforeAll(() => {
    mkdirSync(folder, { recursive: true })
    for (const { file, code } of blocks) writeFileSync(file, code)
    writeFileSync(
      `${folder}/tsconfig.json`,
      JSON.stringify({ extends: "../tsconfig.json", include: [".", "../examples", "../scripts", "../bench"] })
    )
  })
  afterAll(() => rmSync(folder, { recursive: true }))

  it("compiles, as do the examples, scripts and benchmark", { timeout: 180_000 }, async () => {
    expect(blocks.length).toBeGreaterThan(0)
    const { stdout } = await promisify(execFile)("npx", ["tsc", "-p", folder]).catch((failure) => failure)
    expect(stdout).toBe("")
  })

  it.each(blocks)("$file runs", async ({ file }) => expect(await run(file)).not.toContain("level=ERROR"))
})
