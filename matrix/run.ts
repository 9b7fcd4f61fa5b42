import { spawnSync } from "node:child_process"
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import type { Tally } from "../test/support/NotRunReporter.js"

export const root = fileURLToPath(new URL("..", import.meta.url))

/** One line of the summary, and what was left out of it. */
export interface Outcome {
  readonly on: string
  readonly ok: boolean
  readonly result: string
  readonly notRun: ReadonlyArray<string>
}

/** Only the part `servers` follows the variables that choose a server, and it gives each run its own. */
const inherited = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !/^TEST_(POSTGRES|PGBOUNCER|MYSQL)/.test(name))
)

export const succeeds = (cwd: string, [program, ...args]: Array<string>, env = {}) =>
  spawnSync(program!, args, { cwd, env: { ...inherited, ...env }, stdio: "inherit" }).status === 0

export const inScratchFolder = <A>(use: (folder: string) => A): A => {
  const folder = mkdtempSync(join(tmpdir(), "pool-matrix-"))
  try {
    return use(folder)
  } finally {
    rmSync(folder, { recursive: true, force: true })
  }
}

export const readJson = (...path: Array<string>) => JSON.parse(readFileSync(join(...path), "utf8"))

export const installed = (folder: string, name: string) =>
  `${name} ${readJson(folder, "node_modules", name, "package.json").version}`

export const vitest = (on: string, args: Array<string>, { cwd = root, env = {} } = {}): Outcome =>
  inScratchFolder((folder) => {
    console.log(`\n=== ${on}\n`)
    const file = join(folder, "tally.json")
    const ok = succeeds(cwd, ["npx", "vitest", "run", ...args], {
      ...env,
      TEST_BOTH_VERSIONS: "1",
      TEST_TALLY_FILE: file
    })
    if (!existsSync(file)) return { on, ok: false, result: "vitest did not finish", notRun: [] }
    const { passed, failed, notRun }: Tally = readJson(file)
    return {
      on,
      ok,
      result: `${passed} passed, ${failed} failed${!ok && failed === 0 ? ", with errors outside the tests" : ""}`,
      notRun: Object.entries(notRun).map(([reason, count]) => `${count} × ${reason}`)
    }
  })
