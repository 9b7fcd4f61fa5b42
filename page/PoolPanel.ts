import type { Incident } from "../src/diagnostics/History.js"
import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import { type View, view } from "./dom.js"
import { holderList } from "./holders.js"
import { incidentList } from "./incidents.js"
import { laneList } from "./lanes.js"
import { type IncidentAddress, keyOf, type PoolAddress } from "./link.js"
import { lockChainTree } from "./lockChain.js"
import { summary } from "./summary.js"
import { Timeline } from "./Timeline.js"
import { formatLength } from "./words.js"

/** Lays out what is shown of one pool. */
export class PoolPanel {
  private readonly timeline = new Timeline(() => (this.chosen ? this.choose(undefined) : this.redraw()))
  private chosen: Incident | undefined = undefined

  constructor(
    private readonly address: PoolAddress,
    private readonly choose: (address: IncidentAddress | undefined) => void,
    private readonly redraw: () => void
  ) {}

  /** `age` is set when the report is out of date. */
  view(report: PoolReport, chosen: Incident | undefined, age: number | undefined): View {
    this.chosen = chosen
    const { stats, diagnosis, history, now } = report
    const { recovering = false, ageMillis, holders, lanes } = diagnosis
    const isStale = age !== undefined
    const ago = isStale ? ` ${formatLength(age)} ago` : ""
    const when = ageMillis !== undefined ? " at the last bad moment" : ago
    const tense = when ? "past" : "present"
    const heading = (key: string, text: string): View => view("h3", { key }, text)
    return view(
      "section",
      { key: keyOf(this.address) },
      ...summary(report, age),
      lockChainTree(diagnosis, heading("lock chain", `Lock chain${when}`), tense),
      ...this.timeline.view(report, chosen),
      heading("incidents", history.incidents.length > 0 ? "Incidents" : "No incidents"),
      incidentList(history.incidents, { pool: this.address, now, isStale, recovering, chosen, choose: this.choose }),
      lanes && heading("lanes", `Lanes${ago}`),
      laneList(lanes ?? [], stats.maxSize),
      heading("holders", `${holders.length > 0 ? "Holders" : "No holders"}${when || " now"}`),
      holderList(holders, tense)
    )
  }
}
