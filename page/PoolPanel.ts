import type { Holder, LaneReport } from "../src/diagnostics/Diagnosis.js"
import type { Incident, Sample } from "../src/diagnostics/History.js"
import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import { type View, view } from "./dom.js"
import { type Kind, Plot } from "./Plot.js"
import { formatLength, formatMillis, formatTime, plural } from "./words.js"

const perSecond = (count: number, { millis }: Sample): number => (count * 1_000) / Math.max(1_000, millis)

const kinds: ReadonlyArray<Kind> = [
  {
    title: "Connections and callers",
    format: String,
    steps: [1, 10, 100, 1_000, 10_000].flatMap((unit) => [unit, 2 * unit, 5 * unit]),
    lines: [
      { label: "open", colour: "green", of: ({ total }) => total },
      { label: "borrowed", colour: "blue", of: ({ active }) => active },
      { label: "waiting", colour: "red", of: ({ pending }) => pending }
    ]
  },
  {
    title: "Mean times",
    format: formatMillis,
    lines: [
      { label: "hold", colour: "blue", of: ({ meanHoldMillis }) => meanHoldMillis },
      { label: "wait", colour: "red", of: ({ meanWaitMillis }) => meanWaitMillis }
    ]
  },
  {
    title: "Turned away, a second",
    format: (value) => String(Number(value.toPrecision(3))),
    lines: [
      { label: "refusals", colour: "amber", of: (sample) => perSecond(sample.refusals, sample) },
      { label: "timeouts", colour: "red", of: (sample) => perSecond(sample.timeouts, sample) }
    ]
  }
]

const spans = { "5 min": 300_000, "1 hour": 3_600_000, "3 hours": 10_800_000 }
const SHORTEST_SPAN = 60_000
const MARGIN = 20_000

/** A page that is served without TLS has no clipboard object. */
const copy = async (text: string, button: HTMLElement): Promise<void> => {
  if (isSecureContext) return navigator.clipboard.writeText(text)
  getSelection()!.selectAllChildren(button.parentElement!.querySelector("code")!)
  if (!document.execCommand("copy")) throw new Error("refused")
}

const laneName = (lane: string | undefined): string => (lane === undefined ? "unnamed work" : lane)

const laneItem = ({ lane, held, pending, reserve, max }: LaneReport, maxSize: number): View => {
  const facts = [
    pending > 0 && `${pending} waiting`,
    reserve > 0 && `reserve ${reserve}`,
    max < maxSize && `max ${max}`
  ]
  return view(
    "li",
    { key: JSON.stringify(lane ?? null), class: "lane" },
    `${laneName(lane)} holds ${held} of ${maxSize} `,
    view("span", { class: "soft" }, facts.filter(Boolean).join(" · "))
  )
}

const verdictBadge = (verdict: string): View => view("span", { class: `verdict ${verdict}` }, verdict)

/** What is shown of one pool, and what its reader has chosen. */
export class PoolPanel {
  private readonly plots = kinds.map((kind) => new Plot(kind))
  private span = spans["1 hour"]
  private incidentId: number | undefined = undefined
  private copied: { readonly text: string; readonly label: string } | undefined = undefined

  constructor(
    private readonly key: string,
    private readonly redraw: () => void
  ) {}

  /** `age` is set when the report is out of date. */
  view({ stats, diagnosis, history, now }: PoolReport, age: number | undefined): View {
    const chosen = history.incidents.find(({ id }) => id === this.incidentId)
    const present = now + (age ?? 0)
    const known = Math.max(SHORTEST_SPAN, present - (history.samples[0]?.at ?? present))
    const range = chosen
      ? { from: chosen.startedAt - MARGIN, to: Math.min(present, (chosen.endedAt ?? present) + MARGIN) }
      : { from: present - Math.min(this.span, known), to: present }
    for (const plot of this.plots) plot.show({ ...history, ...range })

    const choose = (span: number) => () => ((this.span = span), (this.incidentId = undefined), this.redraw())
    const buttons = Object.entries(spans).map(([label, span]) =>
      view("button", { "aria-pressed": String(!chosen && span === this.span), onClick: choose(span) }, label)
    )
    const badge = age === undefined ? verdictBadge(diagnosis.verdict) : verdictBadge("unknown")
    const past = age === undefined ? "" : `${formatLength(age)} ago: `
    const totals = [
      plural(stats.borrows, "borrow"),
      plural(stats.timeouts, "timeout"),
      plural(stats.refusals, "refusal"),
      plural(stats.leaks, "leak")
    ]
    return view(
      "section",
      { key: this.key },
      view("header", { class: "row" }, view("h2", {}, stats.name), badge),
      view(
        "p",
        { key: `${diagnosis.verdict} ${diagnosis.holders[0]?.site}`, class: "message" },
        past + diagnosis.message
      ),
      view("p", { class: "soft" }, `${diagnosis.sizing.advice} So far: ${totals.join(", ")}.`),
      view(
        "div",
        { class: "row" },
        ...buttons,
        chosen !== undefined && view("span", {}, `The plots show incident ${chosen.id}.`)
      ),
      view("div", { class: "plots" }, ...this.plots.map(({ element }) => element)),
      view("h3", {}, history.incidents.length > 0 ? "Incidents" : "No incidents"),
      view("ul", { class: "incidents" }, ...history.incidents.toReversed().map((it) => this.incident(it, now))),
      diagnosis.lanes !== undefined && view("h3", { key: "lanes" }, "Lanes"),
      diagnosis.lanes !== undefined &&
        view("ul", { key: "lane list", class: "lanes" }, ...diagnosis.lanes.map((it) => laneItem(it, stats.maxSize))),
      view("h3", {}, diagnosis.holders.length > 0 ? "Holders" : "No holders"),
      this.holders(diagnosis.holders)
    )
  }

  private incident(incident: Incident, now: number): View {
    const { id, startedAt, endedAt, timeouts, refusals } = incident
    const isChosen = id === this.incidentId
    const onClick = (): void => ((this.incidentId = isChosen ? undefined : id), this.redraw())
    const length = endedAt === undefined ? `for ${formatLength(now - startedAt)} so far` : `to ${formatTime(endedAt)}`
    return view(
      "li",
      { key: String(id) },
      view(
        "button",
        { class: "incident row", "aria-expanded": String(isChosen), onClick },
        view("span", {}, `${formatTime(startedAt)} ${length}`),
        verdictBadge(incident.verdict),
        view(
          "span",
          { class: "soft" },
          `${timeouts} timed out, ${refusals} refused, ${incident.abandoned} gave up. Incident ${id}`
        )
      ),
      isChosen && view("div", { class: "details" }, view("p", {}, incident.message), this.holders(incident.holders))
    )
  }

  private holders(holders: ReadonlyArray<Holder>): View {
    const item = (holder: Holder): View => {
      const { site, lane, count, heldMillis, queryMillis, span, waitsAt, loans } = holder
      const distinct = (field: "caller" | "route" | "statement"): Array<string> => [
        ...new Set(loans.flatMap((loan) => loan[field] ?? []))
      ]
      const facts = [
        `${plural(count, "loan")}, the oldest for ${formatMillis(heldMillis)}`,
        queryMillis !== undefined && `${formatMillis(queryMillis)} of it in queries`,
        lane !== undefined && `lane ${lane}`,
        holder.inTransaction && "in a transaction",
        span !== undefined && `span ${span}`,
        ...distinct("route")
      ]
      return view(
        "li",
        { key: `${site} ${lane}`, class: "holder" },
        this.copyable("line", "", site),
        view("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
        ...distinct("caller").map((caller) => this.copyable("caller", "called from ", caller)),
        waitsAt !== undefined && this.copyable("waiting line", "waits at ", waitsAt),
        ...distinct("statement").map((statement) => this.copyable("statement", "runs ", statement))
      )
    }
    return view("ul", {}, ...holders.map(item))
  }

  private copyable(what: string, lead: string, text: string): View {
    const tell = (label: string): void => {
      this.copied = { text, label }
      this.redraw()
      setTimeout(() => (this.copied = undefined), 1_000)
    }
    const onClick = (button: HTMLElement): void =>
      void copy(text, button).then(
        () => tell("Copied"),
        () => tell("Not copied")
      )
    const label = this.copied?.text === text ? this.copied.label : "Copy"
    return view(
      "p",
      { key: `${what} ${text}`, class: "copyable" },
      view("span", {}, view("span", { class: "soft" }, lead), view("code", {}, text)),
      view("button", { "aria-label": `${label} ${what}`, onClick }, label)
    )
  }
}
