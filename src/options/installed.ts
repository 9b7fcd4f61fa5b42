import { createRequire } from "node:module"

const versionOf = (name: string): string => {
  try {
    return (createRequire(`${process.cwd()}/`)(`${name}/package.json`) as { version: string }).version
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
