import type { LaneLimits } from "../core/Lane.js"
import { BadOption, count, read } from "./rules.js"

export const laneRules = { reserve: count(0, 0), max: count(1, Infinity) }

const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !(Symbol.iterator in value)

const readLane = (name: string, given: unknown): LaneLimits => {
  const option = `lanes.${name}`
  if (!isRecord(given)) throw new BadOption(option, "is not an object. Set it to { reserve: 3 }, { max: 2 } or both.")
  const unknown = Object.keys(given).find((key) => !Object.hasOwn(laneRules, key))
  if (unknown) throw new BadOption(`${option}.${unknown}`, "is unknown. A lane has only reserve and max.")
  const reserve = read(`${option}.reserve`, given.reserve, laneRules.reserve)
  const max = read(`${option}.max`, given.max, laneRules.max)
  if (reserve > max) throw new BadOption(`${option}.reserve`, `is ${reserve}, above its max. Set it to ${max} or less.`)
  return { reserve, max }
}

export const readLanes = (given: unknown): ReadonlyMap<string, LaneLimits> | undefined => {
  if (given === undefined) return undefined
  if (!isRecord(given))
    throw new BadOption("lanes", "is not a plain object. Set it to { web: { reserve: 3 } } or the like.")
  const lanes = Object.entries(given).filter(([, limits]) => limits !== undefined)
  return lanes.length > 0 ? new Map(lanes.map(([name, limits]) => [name, readLane(name, limits)])) : undefined
}

/** Work in any other lane, and in none, needs a connection too. `limit` says where `size` comes from. */
export const checkReserves = (lanes: ReturnType<typeof readLanes>, size: number, limit: string): void => {
  const reserved = [...(lanes?.values() ?? [])].reduce((sum, { reserve }) => sum + reserve, 0)
  if (reserved < size) return
  const remedy = `Reserve at most ${size - 1}, or allow more connections.`
  throw new BadOption(
    "lanes",
    `reserves ${reserved} in all, and ${limit} ${size}, which leaves none for other work. ${remedy}`
  )
}

/** A tenant's id is often a number. Anything else is a mistake, such as a header that was not sent. */
export const readLaneName = (name: unknown): string => {
  if (typeof name === "string" || typeof name === "number" || typeof name === "bigint") return String(name)
  throw new TypeError(`withLane needs the lane's name as a string, and got ${name === null ? "null" : typeof name}.`)
}
