import { existsSync, readFileSync } from "node:fs"
import { createRequire } from "node:module"
import { join } from "node:path"

/** It reads the file, since not every version of a package exports its package.json. */
const versionOf = (name: string): string => {
  try {
    const folders = createRequire(`${process.cwd()}/`).resolve.paths(name)!
    const file = folders.map((folder) => join(folder, name, "package.json")).find(existsSync)!
    return (JSON.parse(readFileSync(file, "utf8")) as { version: string }).version
  } catch {
    // A bundle has no package.json to read.
    return "(version unknown)"
  }
}

/** A driver lacks a private part that this library relies on. Retrying does not help. */
export class UnsupportedDriver extends Error {
  readonly namesRemedy = true

  constructor(name: string, lacks: string, tested: string) {
    super(`${name} ${versionOf(name)} has no ${lacks}, which this pool needs. Install ${name}@${tested}`)
  }
}
