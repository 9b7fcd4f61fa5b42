import { Array as Arr, Console, Effect, Logger, LogLevel } from "effect"

const wrap = (text: string): string => text.replace(/(.{1,96})(?: +|$)/g, "   $1\n").trimEnd()

export const heading = (text: string) => Console.log(`\n${text}`)

/** Prints what happened, and ends the showcase if that is not what the pool promises. */
export const report = (asPromised: boolean, text: string) =>
  asPromised ? Console.log(wrap(text)) : Effect.dieMessage(`Not as promised: ${text}`)

export const tally = (statuses: ReadonlyArray<number>): string =>
  Object.entries(Arr.groupBy(statuses, String))
    .map(([status, group]) => `${group.length} x ${status}`)
    .join(", ")

/** Runs `effect`, and gives the warnings that were logged meanwhile in place of printing them. */
export const warningsOf = <E, R>(effect: Effect.Effect<unknown, E, R>) =>
  Effect.suspend(() => {
    const lines: Array<string> = []
    const logger = Logger.make(({ logLevel, message }) => {
      if (logLevel === LogLevel.Warning) lines.push(String(message).replaceAll(`${process.cwd()}/`, ""))
    })
    return Effect.as(Effect.provide(effect, Logger.replace(Logger.defaultLogger, logger)), lines)
  })

export interface Timing {
  readonly status: number
  /** In milliseconds from the start. */
  readonly servedAt: number | undefined
  readonly endedAt: number
}

export const timeline = (requests: ReadonlyArray<Timing>): string => {
  const column = (millis: number): number => Math.round(millis / 100)
  const rows = requests.map(({ status, servedAt, endedAt }, index) => {
    const bar = "·".repeat(column(servedAt ?? endedAt)).padEnd(column(endedAt), "█")
    return `   request ${index + 1}  ${bar} ${status} after ${(endedAt / 1_000).toFixed(1)} s`
  })
  const axis = [0, 1, 2, 3].map((second) => `${second} s`.padEnd(10)).join("")
  return [`${" ".repeat(14)}${axis}█ holds  · waits`, ...rows].join("\n")
}
