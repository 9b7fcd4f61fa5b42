import uPlot from "uplot"
import type { Incident, Sample } from "../src/diagnostics/History.js"
import { draw, view } from "./dom.js"
import { formatTime } from "./words.js"

export interface Line {
  readonly label: string
  readonly colour: "blue" | "red" | "amber" | "green"
  readonly of: (sample: Sample) => number | undefined
}

export interface Kind {
  readonly title: string
  readonly lines: ReadonlyArray<Line>
  readonly format: (value: number) => string
  /** The steps that its axis may take, where fractions mean nothing. */
  readonly steps?: Array<number>
}

export interface Picture {
  readonly samples: ReadonlyArray<Sample>
  readonly incidents: ReadonlyArray<Incident>
  readonly from: number
  readonly to: number
}

const HEIGHT = 140
const moves: Readonly<Record<string, number>> = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity
}

const colourOf = (name: string) => (): string =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`)

/** One plot over time. Its caption has the values under the pointer or the arrow keys, or else the latest. */
export class Plot {
  readonly element = document.createElement("figure")
  private readonly caption = this.element.appendChild(document.createElement("figcaption"))
  private readonly chart: uPlot
  private picture: Picture = { samples: [], incidents: [], from: 0, to: 1 }
  private chosenAt: number | undefined = undefined

  constructor(private readonly kind: Kind) {
    const { element } = this
    const axis = { stroke: colourOf("soft"), grid: { stroke: colourOf("line"), width: 1 }, ticks: { show: false } }
    const clock = (_: uPlot, times: Array<number>, __: number, ___: number, step: number): Array<string> =>
      times.map((time) =>
        new Date(time).toLocaleTimeString([], { timeStyle: step < 60_000 ? "medium" : "short", hourCycle: "h23" })
      )
    const options: uPlot.Options = {
      width: 300,
      height: HEIGHT,
      ms: 1,
      padding: [10, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: {
        x: { range: () => [this.picture.from, this.picture.to] },
        y: { range: (_, __, most) => [0, Math.max(1, (most ?? 0) * 1.05)] }
      },
      axes: [
        { ...axis, size: 24, space: 80, values: clock },
        {
          ...axis,
          size: 52,
          space: 28,
          values: (_, values) => values.map(kind.format),
          ...(kind.steps && { incrs: kind.steps })
        }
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
      hooks: { drawClear: [() => this.shadeIncidents()] }
    }
    this.chart = new uPlot(options, [[]], element)
    const { over } = this.chart
    const point = ({ clientX }: PointerEvent): void =>
      this.choose(this.chart.posToVal(clientX - over.getBoundingClientRect().left, "x"))
    over.onpointermove = over.onpointerdown = point
    over.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.choose(undefined)
    element.tabIndex = 0
    element.ariaLabel = `${kind.title}. The arrow keys read its values.`
    element.onkeydown = (event) => this.press(event)
    element.onfocus = () => (this.caption.ariaLive = "polite")
    element.onblur = () => ((this.caption.ariaLive = "off"), this.choose(undefined))
    new ResizeObserver(() => this.chart.setSize({ width: Math.max(100, element.clientWidth), height: HEIGHT })).observe(
      element
    )
  }

  show(picture: Picture): void {
    const { from, to } = picture
    const samples = picture.samples.filter(({ at, millis }) => at + millis >= from && at <= to)
    this.picture = { ...picture, samples }
    // A value lasts from the start of its sample to the end, and there is none where no sample follows.
    const points = samples.flatMap((sample, index): Array<readonly [number, Sample | undefined]> => {
      const end = sample.at + Math.max(1, sample.millis)
      const gap = (samples[index + 1]?.at ?? Infinity) > end + 1 ? ([[end, undefined]] as const) : []
      return [[sample.at, sample], [end - 0.5, sample], ...gap]
    })
    const values = this.kind.lines.map(({ of }) => points.map(([, sample]) => (sample && of(sample)) ?? null))
    this.chart.setData([points.map(([time]) => time), ...values])
    this.describe()
  }

  private get chosen(): Sample | undefined {
    const { chosenAt, picture } = this
    // The last sample has only just begun.
    if (chosenAt === undefined)
      return picture.samples.findLast(({ millis }) => millis >= 1_000) ?? picture.samples.at(-1)
    return picture.samples.find(({ at, millis }) => at <= chosenAt && chosenAt <= at + Math.max(0, millis - 1))
  }

  private choose(time: number | undefined): void {
    this.chosenAt = time && Math.floor(time)
    this.describe()
  }

  private press(event: KeyboardEvent): void {
    const [move, { samples, from }] = [moves[event.key], this.picture]
    if (move === undefined || samples.length === 0) return
    event.preventDefault()
    const index = Math.max(0, Math.min(samples.length - 1, samples.indexOf(this.chosen ?? samples.at(-1)!) + move))
    this.choose(Math.max(from, samples[index]!.at))
    this.chart.setCursor({ left: this.chart.valToPos(this.chosenAt!, "x"), top: 0 })
  }

  private describe(): void {
    const { chosen, chosenAt = chosen?.at, kind } = this
    const values = kind.lines.map(({ label, colour, of }) => {
      const value = chosen && of(chosen)
      return view("span", { class: colour }, `${label} ${value === undefined ? "–" : kind.format(value)}`)
    })
    const time = view("time", { class: "soft" }, chosenAt === undefined ? "no data" : formatTime(chosenAt))
    draw(this.caption, [view("div", {}, view("strong", {}, kind.title), time), ...values])
  }

  private shadeIncidents(): void {
    // The first drawing comes before the constructor has returned.
    if (!this.chart) return
    const { chart, picture } = this
    const x = (time: number): number => chart.valToPos(Math.max(picture.from, Math.min(picture.to, time)), "x", true)
    chart.ctx.save()
    chart.ctx.fillStyle = colourOf("red")()
    chart.ctx.globalAlpha = 0.1
    for (const { startedAt, endedAt = picture.to } of picture.incidents) {
      chart.ctx.fillRect(x(startedAt), chart.bbox.top, x(endedAt) - x(startedAt), chart.bbox.height)
    }
    chart.ctx.restore()
  }
}
