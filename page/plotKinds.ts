// What the plots show. Every line is a peak, since a mean would fade as old samples are merged.
import type { Sample } from "../src/diagnostics/History.js"
import { formatDuration, joinFacts } from "./words.js"

export interface Line {
  readonly label: string
  readonly colour: "blue" | "red" | "amber" | "green"
  readonly of: (sample: Sample) => number | undefined
}

export interface Kind {
  readonly title: string
  readonly lines: ReadonlyArray<Line>
  readonly format: (value: number) => string
  /** The steps that its axis may take. */
  readonly steps: Array<number>
  /** What else its caption says of one sample. */
  readonly note?: (sample: Sample) => string
}

const roundNumbers = (units: Array<number>): Array<number> => units.flatMap((unit) => [unit, 2 * unit, 5 * unit])
const counts = roundNumbers([1, 10, 100, 1_000, 10_000, 100_000, 1_000_000])
const durations = [
  ...roundNumbers([0.1, 1, 10, 100, 1_000]),
  ...[10, 20, 30].map((seconds) => seconds * 1_000),
  ...[1, 2, 5, 10, 20, 30].map((minutes) => minutes * 60_000),
  ...roundNumbers([1, 10, 100, 1_000]).map((hours) => hours * 3_600_000)
]

const means = ({ meanHoldMillis: hold, meanWaitMillis: wait }: Sample): string => {
  const both = [
    hold !== undefined && `hold ${formatDuration(hold)}`,
    wait !== undefined && `wait ${formatDuration(wait)}`
  ]
  return both.some(Boolean) ? `mean ${joinFacts(both, ", ")}` : ""
}

export const kinds: ReadonlyArray<Kind> = [
  {
    title: "Peak connections and callers",
    format: String,
    steps: counts,
    lines: [
      { label: "open", colour: "green", of: ({ total }) => total },
      { label: "in use", colour: "blue", of: ({ active }) => active },
      { label: "waiting", colour: "red", of: ({ pending }) => pending }
    ]
  },
  {
    title: "Longest hold and wait",
    format: formatDuration,
    steps: durations,
    note: means,
    lines: [
      {
        label: "hold",
        colour: "blue",
        of: (it) => (it.meanHoldMillis === undefined ? undefined : it.longestHoldMillis)
      },
      { label: "wait", colour: "red", of: (it) => (it.meanWaitMillis === undefined ? undefined : it.longestWaitMillis) }
    ]
  },
  {
    title: "Peak callers turned away in a second",
    format: String,
    steps: counts,
    lines: [
      { label: "refused", colour: "amber", of: ({ mostRefusals }) => mostRefusals },
      { label: "timed out", colour: "red", of: ({ mostTimeouts }) => mostTimeouts }
    ]
  }
]
