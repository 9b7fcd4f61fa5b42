/** The version of Effect that the application has installed. A bundle may have no package.json to read it from. */
const installedVersion = (major: 3 | 4): string => {
  try {
    const require = process.getBuiltinModule("node:module").createRequire(`${process.cwd()}/`)
    const { version } = require("effect/package.json") as { version: string }
    if (version.startsWith(`${major}.`)) return version
  } catch {
    // The major version has to do.
  }
  return `${major}.x`
}

/** For an Effect that lacks a private field which the pool uses. `tested` is a version that has it. */
export const unsupportedEffect = (major: 3 | 4, field: string, tested: string): Error =>
  new Error(
    `effect-connection-pool does not work with Effect ${installedVersion(major)}, whose private field ${field} is ` +
      `missing or has changed. Upgrade effect-connection-pool, or install effect@${tested}.`
  )
