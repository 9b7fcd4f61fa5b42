export { formatMillis, plural } from "../src/diagnostics/words.js"

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" })
const dayAndClock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" })

/** With its day, unless that is today. */
export const formatTime = (time: number): string =>
  (new Date(time).toDateString() === new Date().toDateString() ? clock : dayAndClock).format(time)

export const formatLength = (millis: number): string => {
  const seconds = Math.round(millis / 1_000)
  if (seconds < 120) return `${seconds} s`
  return seconds < 7_200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3_600)} h`
}
