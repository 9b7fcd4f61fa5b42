// Some of the suites, in a copy of the project that has the lowest, or the newest, version of each peer range.
import { cpSync, writeFileSync } from "node:fs"
import { basename, join } from "node:path"
import { inScratchFolder, installed, type Outcome, readJson, root, succeeds, vitest } from "./run.js"

const copied = ["src", "test", "page", "scripts", "v4", ".npmrc", "vitest.config.ts", "tsconfig.json"]

/** Those that lean most on the drivers' private parts and on Effect's. */
const suites = {
  3: [
    "test/postgres/internals.test.ts",
    "test/mysql/internals.test.ts",
    "test/promise/Pool.test.ts",
    "test/promise/borrowedClient.test.ts",
    "test/promise/createPool.test.ts",
    "test/postgres/batches.test.ts",
    "test/session/handover.test.ts",
    "test/sql/parity.test.ts",
    "test/pool/interruption.test.ts",
    "test/pool/waiting.test.ts",
    "test/http/PoolHttp.test.ts"
  ],
  4: ["test/sql/effect4.test.ts", "test/pool/interruption.test.ts"]
}

/** Patterns for tests that expect of a driver itself what its lowest version does not do. */
const beyondLowest = {
  "what (pg.Pool|mysql2's pool) does": "the drivers' own pools",
  "takes a Client class, a password function": "pg gives a password function no argument",
  "says of a lost connection what programs retry on": "mysql2's promises drop an error's `fatal`",
  "MySQL values are the same both ways": "Effect 4's stock client brings a later mysql2 of its own"
}

/** The peers, and the packages that pg is made of. */
const isDriver = (path: string) =>
  /node_modules\/(effect|@effect\/.+|mysql2|@types\/pg|pg(-pool|-protocol|-types|-connection-string)?)$/.test(path)

type End = "lowest" | "newest"

const pick = (range: string, end: End) => {
  if (!/^\^\d+\.\d+\.\d+$/.test(range)) throw new Error(`the lowest version of the peer range ${range} is not known`)
  return end === "lowest" ? range.slice(1) : range
}

/** Gives the peers of each workspace. A range with two alternatives has one for each version of Effect. */
const copyProject = (folder: string, end: End) => {
  for (const path of copied)
    cpSync(join(root, path), join(folder, path), {
      recursive: true,
      filter: (from) => basename(from) !== "node_modules"
    })
  const [main, v4, lock] = ["package.json", "v4/package.json", "package-lock.json"].map((file) => readJson(root, file))
  const peers = { 3: [] as Array<string>, 4: [] as Array<string> }
  for (const [name, ranges] of Object.entries<string>(main.peerDependencies)) {
    const [first, second] = ranges.split(" || ")
    main.devDependencies[name] = pick(first!, end)
    peers[3].push(name)
    if (!second) continue
    v4.devDependencies[name] = pick(second, end)
    peers[4].push(name)
  }
  // The test tools stay as the lock file has them.
  for (const path of Object.keys(lock.packages).filter(isDriver)) delete lock.packages[path]
  for (const [file, json] of Object.entries({ "package.json": main, "v4/package.json": v4, "package-lock.json": lock }))
    writeFileSync(join(folder, file), JSON.stringify(json))
  return peers
}

/** The published declarations, as a project without `skipLibCheck` sees them. */
const checkTypes = (cwd: string, end: End): Outcome => {
  const emit = ["npx", "tsc", "-p", "tsconfig.build.json", "--emitDeclarationOnly", "--outDir", join(cwd, "types")]
  const paths = { "#effect": ["./types/effect3/index.d.ts"], "#effect/*": ["./types/effect3/*.d.ts"] }
  const compilerOptions = { paths, skipLibCheck: false, lib: ["ESNext", "DOM"] }
  const config = { extends: "./tsconfig.json", compilerOptions, include: ["types/entries"] }
  writeFileSync(join(cwd, "tsconfig.types.json"), JSON.stringify(config))
  const ok = succeeds(root, emit) && succeeds(cwd, ["npx", "tsc", "-p", "tsconfig.types.json"])
  const result = `the declarations ${ok ? "compile" : "do not compile"}`
  return { on: `${end}: ${installed(cwd, "@types/pg")} and the other peers' types`, ok, result, notRun: [] }
}

const runAt = (end: End, files: Array<string>): Array<Outcome> =>
  inScratchFolder((cwd) => {
    const peers = copyProject(cwd, end)
    // Some test tools ask for later peers than the lowest, which is no concern of this library's users.
    const install = ["npm", "install", "--force", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    if (!succeeds(cwd, install)) return [{ on: `the ${end} versions`, ok: false, result: "npm failed", notRun: [] }]
    const outcomes = ([3, 4] as const).map((effect) => {
      const versions = peers[effect].map((name) => installed(effect === 4 ? join(cwd, "v4") : cwd, name))
      if (effect === 4) versions.push(installed(cwd, "pg"), installed(cwd, "mysql2"))
      const args = ["--project", `*-${effect}`, ...(files.length > 0 ? files : suites[effect])]
      if (end === "lowest") args.push("-t", `^(?!.*(${Object.keys(beyondLowest).join("|")}))`)
      const outcome = vitest(`${end}: ${versions.join(", ")}`, args, { cwd })
      if (end === "newest" || effect === 4) return outcome
      const left = Object.entries(beyondLowest).map(
        ([pattern, reason]) => `the filter leaves out "${pattern}": ${reason}`
      )
      return { ...outcome, notRun: [...outcome.notRun, ...left] }
    })
    return [...outcomes, checkTypes(cwd, end)]
  })

export const drivers = (files: Array<string>) => [...runAt("lowest", files), ...runAt("newest", files)]
