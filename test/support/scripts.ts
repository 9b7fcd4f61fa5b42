import { execFile } from "node:child_process"
import { mkdirSync, mkdtempSync, rmSync, symlinkSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"
import { build } from "esbuild"

const root = fileURLToPath(new URL("../..", import.meta.url))

/** Gives a subfolder of `scratch` from which Node finds this repository's packages, with that version of Effect. */
const linkPackages = (scratch: string, version: 3 | 4) => {
  symlinkSync(join(root, "node_modules"), join(scratch, "node_modules"))
  const folder = join(scratch, "script")
  mkdirSync(folder)
  if (version === 4) symlinkSync(join(root, "v4/node_modules"), join(folder, "node_modules"))
  return folder
}

/** Bundles `code` with the source that it imports. Packages stay outside, and `import()` still loads late. */
const compile = (code: string, version: 3 | 4, outdir: string) =>
  build({
    stdin: { contents: code, loader: "ts", resolveDir: root },
    tsconfigRaw: {
      compilerOptions: {
        baseUrl: root,
        paths: {
          "#effect": [`src/effect${version}/index.ts`],
          "#effect/*": [`src/effect${version}/*.ts`],
          "effect-connection-pool": ["src/entries/index.ts"],
          "effect-connection-pool/*": ["src/entries/*.ts"],
          "effect-connection-pool/v4": ["src/entries/index.ts"],
          "effect-connection-pool/v4/*": ["src/entries/*.ts"]
        }
      }
    },
    outdir,
    outExtension: { ".js": ".mjs" },
    bundle: true,
    splitting: true,
    platform: "node",
    format: "esm",
    packages: "external",
    logLevel: "silent"
  })

/**
 * Runs TypeScript in a process of its own, and gives its output. It fails unless the process exits by itself, with 0.
 * Paths in `code` start at the repository's root. Compiling first takes a third of the time that tsx does.
 */
export const runScript = async (code: string, version: 3 | 4, env: Record<string, string> = {}, timeout = 50_000) => {
  const scratch = mkdtempSync(join(tmpdir(), "pool-script-"))
  try {
    const folder = linkPackages(scratch, version)
    await compile(code, version, folder)
    const options = { env: { ...process.env, ...env }, timeout }
    return await promisify(execFile)(process.execPath, [join(folder, "stdin.mjs")], options)
  } finally {
    rmSync(scratch, { recursive: true })
  }
}
