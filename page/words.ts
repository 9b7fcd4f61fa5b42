import { formatMillis } from "../src/diagnostics/words.js"

export { plural } from "../src/diagnostics/words.js"

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" })
const dayAndClock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" })
const fullTime = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "shortOffset"
})

const isSameDay = (a: number, b: number): boolean => new Date(a).toDateString() === new Date(b).toDateString()

/** With its day, unless that is today. */
export const formatTime = (time: number): string => (isSameDay(time, Date.now()) ? clock : dayAndClock).format(time)

export const formatLength = (millis: number): string => {
  const seconds = Math.round(millis / 1_000)
  if (seconds < 120) return `${seconds} s`
  return seconds < 7_200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3_600)} h`
}

/** For a reader in another place, on another day. */
export const formatFullTime = (time: number): string => fullTime.format(time)

/** More exact than `formatLength`, and as short for hours as for milliseconds. */
export const formatDuration = (millis: number): string => {
  if (millis < 120_000) return formatMillis(millis)
  const [unit, name] = millis < 7_200_000 ? [60_000, "min"] : [3_600_000, "h"]
  return `${Number((millis / unit).toFixed(1))} ${name}`
}

/** One second has one time. Anything longer has two, since nobody knows when in it a peak came. */
export const formatInterval = (from: number, to: number): string =>
  to - from <= 1_000
    ? formatTime(from)
    : `${formatTime(from)}–${(isSameDay(from, to) ? clock : dayAndClock).format(to)}`

/** Leaves out the facts that do not apply. */
export const joinFacts = (facts: ReadonlyArray<string | false | undefined>, separator = " · "): string =>
  facts.filter(Boolean).join(separator)

/** Whether a description is of this moment. */
export type Tense = "present" | "past"
