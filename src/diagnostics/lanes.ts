// What a diagnosis says about lanes.
import { UNNAMED } from "../core/Lane.js"
import type { Evidence } from "./judge.js"
import { plural } from "./words.js"

const LONGEST_NAME = 100

/** A name may be any text, such as a request's header, so an odd one is quoted. That keeps a log's line in one piece. */
export const describeLane = (name: string | undefined): string => {
  if (!name) return "the unnamed lane"
  const isPlain = name.length <= LONGEST_NAME && /^[\w.:@/-]+$/.test(name)
  return `lane ${isPlain ? name : JSON.stringify(name.slice(0, LONGEST_NAME))}`
}

/** As reports show it. */
export const publicName = (name: string): string | undefined => (name === UNNAMED ? undefined : name)

const capitalized = (text: string): string => text[0]!.toUpperCase() + text.slice(1)

/** "Lane tenant-7 holds 9 of 10 connections." */
export const describeLanes = ({ lanes, capped, maxSize }: Evidence): string => {
  const largest = capped ?? lanes?.all[0]
  if (!lanes || !largest?.held) return ""
  const holds = `${capitalized(describeLane(largest.lane))} holds ${largest.held} of ${plural(maxSize, "connection")}`
  if (capped) return `${holds}, which is its max. `
  const reserves = lanes.all.filter((it) => it !== lanes.waiting && it.held < it.reserve)
  const unused = reserves.reduce((sum, { reserve, held }) => sum + reserve - held, 0)
  const owners = reserves.length === 1 ? describeLane(reserves[0]!.lane) : plural(reserves.length, "lane")
  return unused > 0
    ? `${holds}, and ${unused} more ${unused === 1 ? "is" : "are"} reserved for ${owners}. `
    : `${holds}. `
}
