import type uPlot from "uplot"
import type { Sample } from "../src/diagnostics/History.js"
import { chartData, makeChart, type Picture } from "./chart.js"
import { draw, view } from "./dom.js"
import type { Kind } from "./plotKinds.js"
import { formatInterval } from "./words.js"

/**
 * What the caption reads. The plot slides as time passes, so a mouse, which stays where it is, has a `fraction` of the
 * width, while a key or a tap picks a `time`, which the cursor then follows.
 */
type Choice = { readonly fraction: number } | { readonly time: number; readonly isExact: boolean } | "latest"

const moves: Readonly<Record<string, number>> = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity
}

const endOf = ({ at, millis }: Sample): number => at + millis

/** One plot over time. Its caption has the values under the pointer or the arrow keys, or else the latest. */
export class Plot {
  readonly element = document.createElement("figure")
  private readonly caption = this.element.appendChild(document.createElement("figcaption"))
  private readonly cursor = Object.assign(document.createElement("div"), { className: "cursor" })
  private readonly chart: uPlot
  private picture: Picture = { samples: [], incidents: [], from: 0, to: 1 }
  private choice: Choice = "latest"

  constructor(private readonly kind: Kind) {
    const { element } = this
    this.chart = makeChart(kind, element, () => this.picture)
    const { over } = this.chart
    over.append(this.cursor)
    over.onpointermove = over.onpointerdown = (event) => this.point(event)
    over.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.choose("latest")
    element.tabIndex = 0
    element.ariaLabel = `${kind.title}. The arrow keys read its values.`
    element.onkeydown = (event) => this.press(event)
    element.onblur = () => this.choose("latest")
  }

  show(picture: Picture): void {
    const { from, to } = picture
    const samples = picture.samples.filter((sample) => endOf(sample) > from && sample.at < to)
    this.picture = { ...picture, samples }
    this.chart.setData(chartData(this.kind, samples))
    // A screen reader announces what a key has chosen, and not each new second.
    this.caption.ariaLive = "off"
    this.describe()
  }

  private timeAt(fraction: number): number {
    return this.picture.from + fraction * (this.picture.to - this.picture.from)
  }

  /** A time that has slid out of the plot gives way to the nearest that has not. */
  private get chosenTime(): number | undefined {
    const { choice, picture } = this
    if (choice === "latest") return undefined
    return Math.max(picture.from, Math.min(picture.to, "time" in choice ? choice.time : this.timeAt(choice.fraction)))
  }

  /** The last sample has only just begun. */
  private get latest(): Sample | undefined {
    const { samples } = this.picture
    return samples.findLast(({ millis }) => millis >= 1_000) ?? samples.at(-1)
  }

  /** A pointer reads all the samples within a pixel of it, or it could never hit a peak that is narrower than that. */
  private get chosen(): ReadonlyArray<Sample> {
    const { choice, chosenTime: time, latest } = this
    const { samples, from, to } = this.picture
    if (choice === "latest" || time === undefined) return latest ? [latest] : []
    const reach = "time" in choice && choice.isExact ? 0 : (to - from) / Math.max(1, this.chart.over.clientWidth)
    const isUnder = (sample: Sample): boolean => sample.at <= time && time < endOf(sample)
    return samples.filter((it) => isUnder(it) || Math.abs(it.at + it.millis / 2 - time) < reach)
  }

  private choose(choice: Choice): void {
    this.choice = choice
    this.describe()
  }

  private point({ clientX, pointerType }: PointerEvent): void {
    const { left, width } = this.chart.over.getBoundingClientRect()
    const fraction = (clientX - left) / width
    this.choose(pointerType === "mouse" ? { fraction } : { time: this.timeAt(fraction), isExact: false })
  }

  private press(event: KeyboardEvent): void {
    const [move, { samples }, { latest }] = [moves[event.key], this.picture, this]
    if (move === undefined || !latest || event.altKey || event.metaKey) return
    event.preventDefault()
    this.caption.ariaLive = "polite"
    const index = Math.max(0, samples.indexOf(this.chosen[0] ?? latest) + move)
    const sample = index < samples.indexOf(latest) ? samples[index] : undefined
    this.choose(sample ? { time: sample.at + sample.millis / 2, isExact: true } : "latest")
  }

  private describe(): void {
    const { chosen, chosenTime, kind, picture, cursor } = this
    cursor.hidden = chosenTime === undefined
    cursor.style.left = `${(100 * ((chosenTime ?? picture.to) - picture.from)) / (picture.to - picture.from)}%`
    const values = kind.lines.map(({ label, colour, of }) => {
      const known = chosen.flatMap((sample) => of(sample) ?? [])
      return view("span", { class: colour }, `${label} ${known.length > 0 ? kind.format(Math.max(...known)) : "–"}`)
    })
    const [first, last] = [chosen[0], chosen.at(-1)]
    const time = first && last ? formatInterval(first.at, endOf(last)) : "no data"
    const note = first && first === last && kind.note?.(first)
    draw(this.caption, [
      view("strong", {}, kind.title),
      view("div", { class: "reading" }, ...values),
      view("div", { class: "soft" }, view("time", {}, time), note && ` · ${note}`)
    ])
  }
}
