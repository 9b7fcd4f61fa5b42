// Compiles the one source for each version of Effect. Each output says where its `#effect` is, so no text is rewritten.
import { execSync } from "node:child_process"
import { rmSync, writeFileSync } from "node:fs"
import { buildPage } from "./buildPage.js"

buildPage()
rmSync("dist", { recursive: true, force: true })
for (const [version, config] of [
  [3, "tsconfig.build.json"],
  [4, "v4/tsconfig.build.json"]
]) {
  execSync(`tsc -p ${config}`, { stdio: "inherit" })
  const imports = { "#effect": `./effect${version}/index.js`, "#effect/*": `./effect${version}/*.js` }
  writeFileSync(`dist/v${version}/package.json`, JSON.stringify({ type: "module", sideEffects: false, imports }))
}
