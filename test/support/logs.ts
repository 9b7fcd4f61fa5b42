import { Cause, Effect, Logger } from "effect"

/** Gives `test` the lines that are logged while it runs, in place of printing them. */
export const withLogs = (test) =>
  Effect.suspend(() => {
    const logs = []
    const logger = Logger.make(({ logLevel, message, cause }) => {
      logs.push(`${logLevel.label} ${[message].flat().join(" ")}${Cause.isEmpty(cause) ? "" : Cause.pretty(cause)}`)
    })
    return Effect.provide(Effect.scoped(test(logs)), Logger.replace(Logger.defaultLogger, logger))
  })

/** `file:line:` of the caller's line, plus `offset` lines. */
export const here = (offset = 0) => {
  const [, file, line] = /([^/]+):(\d+):\d+\)?$/.exec(new Error().stack.split("\n")[2])
  return `${file}:${Number(line) + offset}:`
}
