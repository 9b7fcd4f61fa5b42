import { Predicate } from "effect"

export const formatMillis = (millis: number): string =>
  millis < 1_000 ? `${Number(millis.toPrecision(millis < 100 ? 2 : 3))} ms` : `${Number((millis / 1_000).toFixed(1))} s`

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`

/** The message alone, without a final full stop. Other fields of a driver's error may hold secrets. */
export const describeError = (error: unknown): string => {
  try {
    if (error instanceof AggregateError && !error.message) return error.errors.map(describeError).join("; ")
    const text = Predicate.hasProperty(error, "message") && error.message ? error.message : error
    return String(text).replace(/\.$/, "")
  } catch {
    return "an error that cannot be shown as text"
  }
}
