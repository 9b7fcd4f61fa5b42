import { Cause, Effect, withLogger } from "#support/effect"

/** Gives `test` the lines that are logged while it runs, in place of printing them. */
export const withLogs = (test) =>
  Effect.suspend(() => {
    const logs = []
    return withLogger(Effect.scoped(test(logs)), (level, message, cause) => {
      logs.push(`${level} ${[message].flat().join(" ")}${cause ? Cause.pretty(cause) : ""}`)
    })
  })

/** `file:line:` of the caller's line, plus `offset` lines. */
export const here = (offset = 0) => {
  const [, file, line] = /([^/]+):(\d+):\d+\)?$/.exec(new Error().stack.split("\n")[2])
  return `${file}:${Number(line) + offset}:`
}
