import { Cause, Effect, withLogger } from "#support/effect"

/** Runs a generator in a scope, and gives it the lines that are logged meanwhile. */
export const withLogs = (body) =>
  Effect.suspend(() => {
    const logs = []
    return withLogger(Effect.scoped(Effect.gen(() => body(logs))), (level, message, cause) => {
      logs.push(`${level} ${[message].flat().join(" ")}${cause ? Cause.pretty(cause) : ""}`)
    })
  })

/** Leaves out the incident that the pool rightly logs when a busy machine makes a caller wait for a second. */
export const withoutLongWaits = (lines) => lines.filter((line) => !/has kept a caller waiting|Incident \d/.test(line))

/** `file:line:` of the caller's line, plus `offset` lines. */
export const here = (offset = 0) => {
  const [, file, line] = /([^/]+):(\d+):\d+\)?$/.exec(new Error().stack.split("\n")[2])
  return `${file}:${Number(line) + offset}:`
}
