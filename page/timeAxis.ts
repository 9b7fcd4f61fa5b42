// Where a plot's time labels go. uPlot's own steps are so far apart that a narrow plot often gets only one.

const MINUTE = 60_000
const STEPS = [
  ...[1, 2, 3, 5, 10, 15, 20, 30].map((seconds) => seconds * 1_000),
  ...[1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * MINUTE)
]

/** In pixels, for a label with seconds and for one without. */
const roomFor = (step: number): number => (step < MINUTE ? 68 : 50)

/** At least two times: round ones on the reader's clock if they fit in `width`, or else the two ends. */
export const timeTicks = (from: number, to: number, width: number): Array<number> => {
  const step = STEPS.find((it) => (it / (to - from)) * width >= roomFor(it))
  if (step === undefined) return [from, to]
  const offset = new Date(from).getTimezoneOffset() * MINUTE
  const ticks: Array<number> = []
  for (let time = Math.ceil((from - offset) / step) * step + offset; time <= to; time += step) ticks.push(time)
  return ticks.length < 2 ? [from, to] : ticks
}

export const timeLabels = (ticks: ReadonlyArray<number>): Array<string> => {
  const timeStyle = ticks.every((time) => time % MINUTE === 0) ? "short" : "medium"
  return ticks.map((time) => new Date(time).toLocaleTimeString([], { timeStyle, hourCycle: "h23" }))
}
