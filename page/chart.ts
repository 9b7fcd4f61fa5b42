// Draws lines and incidents with uPlot.
import uPlot from "uplot"
import type { Incident, Sample } from "../src/diagnostics/History.js"
import type { Kind } from "./plotKinds.js"
import { timeLabels, timeTicks } from "./timeAxis.js"

/** `to` is never later than the last report, so that nothing is drawn which is not known. */
export interface Picture {
  readonly samples: ReadonlyArray<Sample>
  readonly incidents: ReadonlyArray<Incident>
  readonly from: number
  readonly to: number
}

const HEIGHT = 140
const AXIS_WIDTH = 56
/** Half of a time label. */
const RIGHT_PADDING = 28

const colourOf = (name: string) => (): string =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`)

const shadeIncidents = (chart: uPlot, { incidents, from, to }: Picture): void => {
  const { ctx, bbox } = chart
  const x = (time: number): number =>
    bbox.left + (bbox.width * (Math.max(from, Math.min(to, time)) - from)) / (to - from)
  ctx.save()
  ctx.fillStyle = colourOf("red")()
  ctx.globalAlpha = 0.12
  for (const { startedAt, endedAt = to } of incidents) {
    if (endedAt < from || startedAt > to) continue
    // A short incident still shows among hours.
    ctx.fillRect(x(startedAt), bbox.top, Math.max(2 * devicePixelRatio, x(endedAt) - x(startedAt)), bbox.height)
  }
  ctx.restore()
}

/** A value lasts from the start of its sample to the end, and there is none where no sample follows. */
export const chartData = ({ lines }: Kind, samples: ReadonlyArray<Sample>): uPlot.AlignedData => {
  const points = samples.flatMap((sample, index): Array<readonly [number, Sample | undefined]> => {
    const end = sample.at + Math.max(1, sample.millis)
    const gap = (samples[index + 1]?.at ?? Infinity) > end + 1 ? ([[end, undefined]] as const) : []
    return [[sample.at, sample], [end - 0.5, sample], ...gap]
  })
  const values = lines.map(({ of }) => points.map(([, sample]) => (sample && of(sample)) ?? null))
  return [points.map(([time]) => time), ...values]
}

/** Adds a chart to `parent`, and keeps it as wide as that. */
export const makeChart = (kind: Kind, parent: HTMLElement, picture: () => Picture): uPlot => {
  const axis = { stroke: colourOf("soft"), grid: { stroke: colourOf("line"), width: 1 }, ticks: { show: false } }
  const options: uPlot.Options = {
    width: 300,
    height: HEIGHT,
    ms: 1,
    padding: [10, RIGHT_PADDING, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { range: () => [picture().from, picture().to] },
      y: { range: (_, __, most) => [0, Math.max(1, (most ?? 0) * 1.05)] }
    },
    axes: [
      {
        ...axis,
        size: 28,
        gap: 9,
        space: 1,
        splits: ({ width }, _, from, to) => timeTicks(from, to, width - AXIS_WIDTH - RIGHT_PADDING),
        values: (_, ticks) => timeLabels(ticks)
      },
      { ...axis, size: AXIS_WIDTH, space: 22, incrs: kind.steps, values: (_, values) => values.map(kind.format) }
    ],
    series: [
      {},
      ...kind.lines.map(({ colour }) => ({
        stroke: colourOf(colour),
        width: 1.5,
        points: { show: false },
        paths: uPlot.paths.stepped!({ align: 1, extend: false })
      }))
    ],
    hooks: { drawClear: [(chart) => shadeIncidents(chart, picture())] }
  }
  const chart = new uPlot(options, [[]], parent)
  new ResizeObserver(() => chart.setSize({ width: Math.max(100, parent.clientWidth), height: HEIGHT })).observe(parent)
  return chart
}
