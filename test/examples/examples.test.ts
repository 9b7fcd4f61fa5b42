import { execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { promisify } from "node:util"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { useExampleServers } from "../support/exampleServers.js"

const { primary, urls } = useExampleServers()

const run = async (file) => {
  const options = { env: { ...process.env, ...urls() }, timeout: 50_000 }
  return (await promisify(execFile)(process.execPath, ["--import", "tsx", file], options)).stdout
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

  it("their own test suites pass, and leave no table behind", async () => {
    const env = { PATH: process.env.PATH, NO_COLOR: "1", ...urls() }
    const args = ["node_modules/vitest/vitest.mjs", "run", "--config", "examples/vitest.config.ts"]
    const { stdout, stderr } = await promisify(execFile)(process.execPath, args, { env }).catch((failure) => failure)
    expect(stdout, stderr).toMatch(/Test Files +2 passed \(2\)/)
    expect(await primary.admin("SELECT relname FROM pg_stat_user_tables")).toEqual([{ relname: "users" }])
  })

  it("the Express service answers 503 on a full pool, and its status page says why", async () => {
    const env = { ...process.env, DATABASE_URL: primary.url, ADMIN_TOKEN: "token", PORT: "0" }
    const service = spawn(process.execPath, ["--import", "tsx", "examples/express.ts"], { env })
    onTestFinished(() => void service.kill("SIGKILL"))
    const [origin] = /http:[^ ]+\d/.exec(String(await once(service.stdout, "data")))
    // The service's callers wait half a second, which on a busy machine can end before its first connects do.
    const fill = async () => {
      const reports = [1, 2, 3].map(async () => (await fetch(`${origin}/report`)).status)
      const first = await Promise.race(reports)
      const time = (await fetch(`${origin}/time`)).status
      const diagnosis = await (await fetch(`${origin}/pool/diagnosis?token=token`)).json()
      expect([first, time, (await Promise.all(reports)).toSorted((a, b) => a - b)]).toEqual([503, 200, [200, 200, 503]])
      expect(diagnosis.holders[0]).toMatchObject({
        site: expect.stringContaining("express.ts"),
        statement: expect.stringContaining("pg_sleep")
      })
    }
    await vi.waitFor(fill, 20_000)
    expect((await fetch(`${origin}/pool`)).status).toBe(403)

    const holders = async () => (await (await fetch(`${origin}/pool/diagnosis?token=token`)).json()).holders
    const client = new AbortController()
    const leaving = [1, 2].map(() => fetch(`${origin}/report`, { signal: client.signal }).catch(() => {}))
    await vi.waitFor(async () => expect(await holders()).toMatchObject([{ lane: "reports", count: 2 }]), 5_000)
    client.abort()
    await Promise.all(leaving)
    // Were those two still running, this one would get a 503.
    expect((await fetch(`${origin}/report`)).status).toBe(200)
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
      "lock-wait",
      "slow-queries",
      "migration",
      "many-statements",
      "leak",
      "nested-acquire",
      "unreachable",
      "healthy"
    ]) {
      demo.stdin.write(`${cause}\n`)
      await vi.waitFor(
        async () =>
          expect((await (await fetch(`${url}/diagnosis`)).json()).verdict).toBe(
            cause === "migration" ? "lock-wait" : cause
          ),
        {
          timeout: 30_000
        }
      )
    }
    demo.stdin.end()
    expect(await once(demo, "exit")).toEqual([0, null])
  })
})
