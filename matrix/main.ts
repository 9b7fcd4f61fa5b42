// npm run test:matrix [part…] [test file…]. README.md in this folder describes the parts and their variables.
import { join } from "node:path"
import { drivers } from "./drivers.js"
import { type Outcome, readJson, root, vitest } from "./run.js"
import { mariadb, postgresIn, servers, serversNotRun } from "./servers.js"

const usualServers = () => `${postgresIn().name}, ${mariadb().name}`

/** A suite that installs the tools of its folder's lock file. */
const withTools = (part: string, tools: Array<string>) => {
  const { packages } = readJson(join(root, "matrix", part), "package-lock.json")
  const versions = Object.keys(packages).flatMap((path) => {
    const name = path.replace("node_modules/", "")
    return tools.includes(name) ? `${name} ${packages[path].version}` : []
  })
  return [vitest(versions.join(", "), ["--config", "matrix/vitest.config.ts", `matrix/${part}/`])]
}

const parts: Record<string, (files: Array<string>) => Array<Outcome> | Promise<Array<Outcome>>> = {
  servers,
  drivers,
  tracers: () =>
    withTools("tracers", [
      "dd-trace",
      "@sentry/node",
      "@opentelemetry/instrumentation-pg",
      "@opentelemetry/instrumentation-mysql2"
    ]),
  prisma: () => withTools("prisma", ["prisma"]),
  proxies: () => [vitest(`simulated proxies, ${usualServers()}`, ["--project", "servers-*", "/proxies.test.ts"])],
  runtimes: () => withTools("runtimes", ["node", "bun", "deno", "workerd", "jest"])
}

const args = process.argv.slice(2)
const files = args.filter((arg) => arg.includes("/"))
const named = args.filter((arg) => !arg.includes("/"))
const unknown = named.find((name) => !Object.hasOwn(parts, name))
if (unknown) {
  console.error(`There is no part "${unknown}". The parts are ${Object.keys(parts).join(", ")}.`)
  process.exit(2)
}

const [ran, notRun] = [[], []] as [Array<string>, Array<string>]
for (const [part, run] of Object.entries(parts)) {
  if (named.length > 0 && !named.includes(part)) {
    notRun.push(`${part}: not asked for`)
    continue
  }
  const outcomes = await Promise.resolve(files)
    .then(run)
    .catch((error): Array<Outcome> => [{ on: "could not start", ok: false, result: String(error), notRun: [] }])
  for (const outcome of outcomes) {
    if (!outcome.ok) process.exitCode = 1
    ran.push(`${outcome.ok ? "ok    " : "FAILED"} ${part}, ${outcome.on}: ${outcome.result}`)
    ran.push(...outcome.notRun.map((line) => `         not run: ${line}`))
  }
  if (part === "servers") notRun.push(...serversNotRun)
}
if (files.length > 0) notRun.push(`servers and drivers: files other than ${files.join(", ")}`)

console.log(`\nRun from Node ${process.versions.node}:\n${ran.map((line) => `  ${line}`).join("\n")}`)
if (notRun.length > 0) console.log(`\nNot run:\n${notRun.map((line) => `  ${line}`).join("\n")}`)
