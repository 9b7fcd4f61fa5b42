import type { Incident } from "../src/diagnostics/History.js"
import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import { type View, view } from "./dom.js"
import { Plot } from "./Plot.js"
import { kinds } from "./plotKinds.js"
import { formatLength } from "./words.js"

const HOUR = 3_600_000
const spans = { "5 min": 300_000, "1 hour": HOUR }
const SHORTEST_SPAN = 10_000
/** An idle pool's first sample may reach further back than the history is kept. */
const LONGEST_SPAN = 3 * HOUR
const MARGIN = 20_000

/** A pool's plots, and the buttons that choose how far back they go. */
export class Timeline {
  private readonly plots = kinds.map((kind) => new Plot(kind))
  private span = HOUR

  constructor(private readonly onSpanChosen: () => void) {}

  /** The plots end where the report does, however old that is. */
  view({ history, now }: PoolReport, incident: Incident | undefined): Array<View> {
    const earliest = Math.max(now - LONGEST_SPAN, history.samples[0]?.at ?? now)
    const known = now - earliest
    const range = incident
      ? { from: incident.startedAt - MARGIN, to: Math.min(now, (incident.endedAt ?? now) + MARGIN) }
      : { from: now - Math.max(SHORTEST_SPAN, Math.min(this.span, known)), to: now }
    for (const plot of this.plots) plot.show({ ...history, ...range })

    const pressed = incident ? undefined : this.span < known ? this.span : Infinity
    const button = (label: string, span: number): View => {
      const onClick = (): void => {
        this.span = span
        this.onSpanChosen()
      }
      return view("button", { key: String(span), "aria-pressed": String(span === pressed), onClick }, label)
    }
    const offered = Object.entries(spans).filter(([, span]) => span < known)
    const note =
      incident &&
      (range.to > earliest
        ? `The plots show incident ${incident.id}.`
        : `Incident ${incident.id} is older than the figures that are kept for the plots.`)
    return [
      view(
        "div",
        { key: "ranges", class: "row ranges" },
        ...offered.map(([label, span]) => button(label, span)),
        button(`All (${formatLength(known)})`, Infinity),
        note && view("span", {}, note)
      ),
      view("div", { key: "plots", class: "plots" }, ...this.plots.map(({ element }) => element))
    ]
  }
}
