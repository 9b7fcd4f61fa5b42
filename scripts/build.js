// Compiles the one source for each version of Effect. Each output says where its `#effect` is, so no text is rewritten.
import { execFileSync } from "node:child_process"
import { rmSync, writeFileSync } from "node:fs"
import { createRequire } from "node:module"
import { buildPage } from "./buildPage.js"

const tsc = createRequire(import.meta.url).resolve("typescript/bin/tsc")
const [dist = "dist"] = process.argv.slice(2)

buildPage()
for (const [version, config] of [
  [3, "tsconfig.build.json"],
  [4, "v4/tsconfig.build.json"]
]) {
  rmSync(`${dist}/v${version}`, { recursive: true, force: true })
  execFileSync(process.execPath, [tsc, "-p", config, "--outDir", `${dist}/v${version}`], { stdio: "inherit" })
  const imports = { "#effect": `./effect${version}/index.js`, "#effect/*": `./effect${version}/*.js` }
  writeFileSync(`${dist}/v${version}/package.json`, JSON.stringify({ type: "module", sideEffects: false, imports }))
}
