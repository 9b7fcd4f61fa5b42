import { execFile, spawnSync } from "node:child_process"
import { cpSync, existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs"
import { createRequire } from "node:module"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { afterAll, beforeAll, beforeEach, describe, expect, it, vi } from "vitest"
import { startMariadb } from "../../test/support/mariadb.js"
import { startPgBouncer, startPostgres } from "../../test/support/postgres.js"
import { startProxy } from "../../test/support/proxy.js"

const here = fileURLToPath(new URL(".", import.meta.url))
const root = join(here, "../..")
const work = mkdtempSync(join(tmpdir(), "pool-runtimes-"))
const tool = (name) => join(here, "node_modules/.bin", name)
const load = createRequire(import.meta.url)
const read = (...path) => readFileSync(join(...path), "utf8")

const quiet = {
  DO_NOT_TRACK: "1",
  DENO_NO_UPDATE_CHECK: "1",
  NO_COLOR: "1",
  npm_config_update_notifier: "false",
  WRANGLER_SEND_METRICS: "false",
  WRANGLER_SEND_ERROR_REPORTS: "false",
  // Showing the banner would also check for updates.
  WRANGLER_HIDE_BANNER: "true",
  XDG_CONFIG_HOME: join(work, "config")
}
const urls = {}

/** Gives what the program printed. It fails unless the program exits by itself, with 0. */
const run = (cwd, program, args, env = {}) =>
  new Promise((resolve, reject) => {
    const options = { cwd, env: { ...process.env, ...quiet, ...urls, ...env }, timeout: 170_000 }
    execFile(program, args, options, (error, stdout, stderr) =>
      error ? reject(new Error(`${error.message.slice(0, 3_000)}\n${stdout}`)) : resolve({ stdout, stderr })
    )
  })

/** The first block in this language under a heading of a page. */
const recipe = (page, heading, language) =>
  read(root, "docs", page).split(`# ${heading}\n`)[1].split(`\`\`\`${language}\n`)[1].split("```")[0]

const forVersion = (version, source) =>
  version === 4 ? source.replaceAll('"effect-connection-pool/', '"effect-connection-pool/v4/') : source

/** A user's project, with the drivers and the Effect of this repository's lock file. */
const makeApp = async (version) => {
  const app = join(work, `effect${version}`)
  cpSync(join(here, "app"), app, { recursive: true })
  for (const file of readdirSync(app)) writeFileSync(join(app, file), forVersion(version, read(app, file)))
  const { packages } = JSON.parse(read(root, "package-lock.json"))
  const locked = (name, folder = "") => packages[`${folder}node_modules/${name}`].version
  const dependencies = {
    "lru-cache": locked("lru-cache"),
    pg: locked("pg"),
    mysql2: locked("mysql2"),
    effect: locked("effect", version === 4 ? "v4/" : "")
  }
  writeFileSync(join(app, "package.json"), JSON.stringify({ type: "module", dependencies }))
  await run(app, "npm", ["install", "--prefer-offline", "--no-audit", "--no-fund"])
  return app
}

const apps = {}
const servers = []

beforeAll(async () => {
  const startServers = async () => {
    for (const [name, start] of Object.entries({ POSTGRES_URL: startPostgres, MYSQL_URL: startMariadb })) {
      const server = await start()
      servers.push(server)
      await server.admin("CREATE TABLE notes (owner text, note text)")
      urls[name] = server.url
    }
    const [postgres] = servers
    await postgres.admin("GRANT ALL ON notes TO app")
    servers.push(await startPgBouncer(postgres, 2))
    Object.assign(urls, { PGBOUNCER_URL: servers[2].url, POSTGRES_CA: read(postgres.caFile) })
    // Miniflare tells workerd to trust this certificate.
    vi.stubEnv("NODE_EXTRA_CA_CERTS", postgres.caFile)
  }
  const installAll = async () => {
    const installed = join(here, "node_modules/.installed")
    const lock = read(here, "package-lock.json")
    if (!existsSync(installed) || read(installed) !== lock) await run(here, "npm", ["ci", "--no-audit", "--no-fund"])
    writeFileSync(installed, lock)
    symlinkSync(join(here, "node_modules"), join(work, "node_modules"))
    for (const version of [3, 4]) apps[version] = await makeApp(version)
  }
  await Promise.all([
    startServers(),
    installAll(),
    run(root, process.execPath, ["scripts/build.js", join(work, "dist")])
  ])
  for (const app of Object.values(apps)) {
    const library = join(app, "node_modules/effect-connection-pool")
    cpSync(join(work, "dist"), join(library, "dist"), { recursive: true })
    cpSync(join(root, "package.json"), join(library, "package.json"))
  }
})

afterAll(async () => {
  await Promise.all(servers.map((server) => server.remove()))
  rmSync(work, { recursive: true, force: true })
})

const onDatabase = (code) => {
  const stored = [{ note: "COMMIT" }]
  const same = { sums: Array.from({ length: 20 }, (_, n) => n + 1), code, stored }
  return {
    plain: { ...same, tenant: "seven" },
    ours: { ...same, tenant: null },
    full: "WaitTimeoutError",
    effect: { sum: 42, stored, tenant: null, refusal: "WaitTimeoutError", afterCancel: 2 }
  }
}
const expected = {
  tls: { plain: true, ours: true },
  pgBouncer: onDatabase("42P01").ours,
  postgres: onDatabase("42P01"),
  mysql: onDatabase("ER_NO_SUCH_TABLE")
}

const versionOf = (program) =>
  spawnSync(program, ["--version"], { env: { ...process.env, ...quiet } }).stdout?.toString()

const needs = (program, skip) => {
  if (!versionOf(program)) skip(`Not run: ${program} does not start on this system.`)
  return program
}

let foundNode24
/** The program that TEST_NODE_24 names, or else this Node, or else conda-forge's. */
const findNode24 = async (skip) => {
  if (process.env.TEST_NODE_24) return process.env.TEST_NODE_24
  if (process.version.startsWith("v24.")) return process.execPath
  const create = ["create", "-y", "-p", join(work, "node24"), "--override-channels", "-c", "conda-forge", "nodejs=24"]
  const failure = await (foundNode24 ??= run(work, "micromamba", create).then(
    () => undefined,
    (error) => (/ENOENT/.test(error.message) ? "is not installed" : "could not get it from conda-forge")
  ))
  if (failure) skip(`Not run: no Node 24. TEST_NODE_24 names none, and micromamba ${failure}.`)
  return join(work, "node24/bin/node")
}

describe.each([3, 4])("Effect %i", (version) => {
  const runMain = async (program, ...args) => {
    const { stdout } = await run(apps[version], program, [...args, "main.js"], { DENO_DIR: join(work, "deno") })
    expect(JSON.parse(stdout.trim().split("\n").at(-1))).toEqual(expected)
  }

  it("runs on Node 24", async ({ skip }) => {
    const node = await findNode24(skip)
    expect(versionOf(node)).toMatch(/^v24\./)
    await runMain(node)
  })

  it("runs on Bun", ({ skip }) => runMain(needs(tool("bun"), skip), "--no-install"))

  it("runs on Deno", ({ skip }) => runMain(needs(tool("deno"), skip), "run", "--allow-net=127.0.0.1", "--allow-env"))

  describe("Jest", () => {
    const jest = async (files, args, env) => {
      const app = apps[version]
      rmSync(join(app, "seen.json"), { force: true })
      const fixed = ["--runInBand", "--no-watchman", `--cacheDirectory=${join(work, "jest")}`]
      const { stderr } = await run(app, tool("jest"), [...fixed, ...args, ...files], env)
      expect(stderr).toMatch(/Test Suites: 4 passed, 4 total/)
      expect(stderr).not.toMatch(/RangeError|ReferenceError|JEST-01|torn down|Cannot log after/)
      expect(JSON.parse(read(app, "seen.json"))).toEqual(expected)
    }

    it("runs ES modules with the manual's command", () => {
      const [, NODE_OPTIONS] = /^NODE_OPTIONS=(\S+) npx jest\n$/.exec(recipe("testing.md", "Jest", "sh"))
      return jest([], ["--config", JSON.stringify({ transform: {} })], { NODE_OPTIONS })
    })

    it("runs CommonJS with the manual's configuration", () => {
      writeFileSync(join(apps[version], "recipe.json"), recipe("testing.md", "Jest", "json"))
      return jest([], ["--config", "recipe.json"])
    })
  })

  describe("workerd", () => {
    const workers = []
    beforeEach(({ skip }) => void needs(tool("workerd"), skip))
    afterAll(() => Promise.allSettled(workers.map((worker) => worker.dispose())))

    /** Has Wrangler bundle the Worker, and gives a function that makes a request. */
    const start = async (entry) => {
      const app = apps[version]
      writeFileSync(join(app, "wrangler.json"), recipe("recipes.md", "Cloudflare Workers", "json"))
      const config = JSON.parse(read(app, "wrangler.json"))
      await run(app, tool("wrangler"), ["deploy", entry, "--dry-run", "--name", "test", "--outdir", "bundle"])
      const worker = new (load("miniflare").Miniflare)({
        cf: false,
        host: "127.0.0.1",
        modules: [{ type: "ESModule", path: "worker.js", contents: read(app, "bundle", entry) }],
        compatibilityDate: config.compatibility_date,
        compatibilityFlags: config.compatibility_flags,
        bindings: { ...urls, DATABASE_URL: urls.POSTGRES_URL },
        durableObjects: entry === "worker.js" ? { POOL_HOLDER: "PoolHolder" } : {}
      })
      workers.push(worker)
      await worker.ready
      return async (route, body = {}) => {
        const request = { method: "POST", body: JSON.stringify(body), signal: AbortSignal.timeout(30_000) }
        const response = await worker.dispatchFetch(`http://localhost/${route}`, request)
        return response.ok ? response.json() : (await response.text()).slice(0, 1_000)
      }
    }

    let started
    const call = async (route, body) => (await (started ??= start("worker.js")))(route, body)
    const twenty = Array.from({ length: 20 }, (_, n) => n)
    const fourAtOnce = async (request) => {
      const answers = []
      for (let n = 0; n < 20; n += 4) answers.push(...(await Promise.all(twenty.slice(n, n + 4).map(request))))
      return answers
    }

    it("runs the short program", async () => expect(await call("observe")).toEqual(expected))

    it.for([
      "pg, shared, maxUses 1",
      "pg, shared, maxUses 1, made by the first request",
      "pg, shared, each client destroyed",
      "pg, one for each request",
      "pg, one for each request, never ended",
      "mysql2, shared, each connection destroyed",
      "mysql2, one for each request"
    ])("answers as the driver's pool does: %s", async (way) => {
      for (const drivers of ["plain", "ours"]) {
        expect(await fourAtOnce((n) => call("ask", { drivers, way, n })), drivers).toEqual(twenty)
      }
    })

    it.for(["pg, shared", "mysql2, shared"])("lends no request another's socket: %s", async (way) => {
      expect(await fourAtOnce((n) => call("ask", { drivers: "ours", way, n }))).toEqual(twenty)
    })

    it("keeps its size and deadlines after a request has ended with a connection in hand", async () => {
      for (let request = 0; request < 2; request++) {
        expect(await call("overfill")).toEqual({ refusal: "WaitTimeoutError", total: 1, active: 1 })
      }
    })

    it("keeps a Durable Object's connection between requests", async () => {
      const first = await call("session")
      expect(first).toBeTypeOf("number")
      expect(await Promise.all([call("session"), call("session")])).toEqual([first, first])
    })

    it("stops the statement of a connection that is dropped", async () => expect(await call("abandon")).toBe(1))

    it("runs a statement that allows no transaction behind PgBouncer", async () =>
      expect(await call("query", { connectionString: urls.PGBOUNCER_URL, text: "VACUUM notes" })).toBe("VACUUM"))

    it("does without channel binding, and says so where it is required", async () => {
      expect(await call("bind", { binding: "prefer" })).toBe(1)
      expect(await call("bind", { binding: "require" })).toMatch(/channel_binding=require cannot be met/)
    })

    it("gives up a statement that was lost on its way", async ({ onTestFinished }) => {
      const { url, port } = servers[0]
      const proxy = await startProxy(port)
      onTestFinished(proxy.close)
      proxy.rewrite = (sent) => (sent.includes("'lost'") && proxy.stall(), sent)
      const request = { connectionString: url.replace(`:${port}/`, `:${proxy.port}/`), text: "SELECT 'lost'" }
      expect(await call("query", request)).toMatch(/its reply never came/)
    })

    it("runs the manual's Worker", async () => {
      writeFileSync(
        join(apps[version], "recipe.js"),
        forVersion(version, recipe("recipes.md", "Cloudflare Workers", "js").replace("/v4/", "/"))
      )
      const request = await start("recipe.js")
      expect(await fourAtOnce(() => request(""))).toEqual(twenty.map(() => [{ answer: 42 }]))
    })
  })
})
