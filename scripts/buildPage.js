// Makes src/http/page.ts from the files in page/. The page is one text, so that it loads nothing from the network.
import { createHash } from "node:crypto"
import { readFileSync, writeFileSync } from "node:fs"
import { fileURLToPath } from "node:url"
import { buildSync } from "esbuild"

const pathOf = (name) => fileURLToPath(new URL(`../${name}`, import.meta.url))
const read = (name) => readFileSync(pathOf(name), "utf8")
const bundle = (name) =>
  buildSync({ entryPoints: [pathOf(name)], bundle: true, minify: true, write: false, target: "es2022" }).outputFiles[0]
    .text
const hash = (text) => `'sha256-${createHash("sha256").update(text).digest("base64")}'`

export const buildPage = () => {
  const script = `/* Includes uPlot. ${read("node_modules/uplot/LICENSE")} */\n${bundle("page/main.ts")}`
  const style = bundle("page/style.css")
  const page = read("page/index.html")
    .replace("<style></style>", () => `<style>${style}</style>`)
    .replace("<script></script>", () => `<script>${script}</script>`)
  const policy = `default-src 'none'; connect-src 'self'; img-src data:; style-src ${hash(style)}; script-src ${hash(script)}; frame-ancestors 'none'`

  writeFileSync(
    pathOf("src/http/page.ts"),
    `// Made by scripts/buildPage.js.\nexport const page: string = ${JSON.stringify(page)}\nexport const pagePolicy: string = ${JSON.stringify(policy)}\n`
  )
}
