import type { Incident } from "../src/diagnostics/History.js"
import { copyButton } from "./copy.js"
import { type View, view } from "./dom.js"
import { holderList } from "./holders.js"
import { describeHarm, incidentReport } from "./incidentReport.js"
import { type IncidentAddress, linkToShare, type PoolAddress } from "./link.js"
import { lockChainTree } from "./lockChain.js"
import { badge } from "./verdicts.js"
import { formatLength, formatTime } from "./words.js"

interface Context {
  readonly pool: PoolAddress
  /** The last moment of which the page knows. */
  readonly now: number
  readonly isStale: boolean
  readonly recovering: boolean
  readonly chosen: Incident | undefined
  readonly choose: (address: IncidentAddress | undefined) => void
}

const describeTime = ({ startedAt, endedAt }: Incident, { now, isStale, recovering }: Context): string => {
  const start = formatTime(startedAt)
  if (endedAt !== undefined) return `${start} to ${formatTime(endedAt)}`
  if (isStale) return `${start}, still open at ${formatTime(now)}`
  return recovering ? `${start}, now recovering` : `${start} for ${formatLength(now - startedAt)} so far`
}

const details = (incident: Incident, address: IncidentAddress, now: number): View =>
  view(
    "div",
    { class: "details" },
    view(
      "p",
      { class: "row" },
      copyButton("report", incidentReport(incident, address, now), "Copy report"),
      copyButton("link", linkToShare(address), "Copy link"),
      location.search !== "" && view("span", { class: "soft" }, "Both leave out this page's query string.")
    ),
    view("h4", {}, "At its worst moment, the pool said"),
    view("blockquote", {}, incident.message),
    lockChainTree(incident, view("h4", {}, "Lock chain at that moment"), "past"),
    incident.holders.length > 0 && view("h4", {}, "Holders at that moment"),
    holderList(incident.holders, "past")
  )

const incidentItem = (incident: Incident, context: Context): View => {
  const { id, verdict, endedAt } = incident
  const address = { ...context.pool, incident: id }
  const isChosen = incident === context.chosen
  const onClick = (): void => context.choose(isChosen ? undefined : address)
  return view(
    "li",
    { key: String(id), class: isChosen ? "chosen" : "" },
    view(
      "button",
      { class: "incident row", "aria-expanded": String(isChosen), onClick },
      view("span", {}, describeTime(incident, context)),
      badge(verdict, endedAt === undefined && !context.isStale && !context.recovering ? "present" : "past"),
      view("span", { class: "soft" }, `In incident ${id}: ${describeHarm(incident)}`)
    ),
    isChosen && details(incident, address, context.now)
  )
}

/** The latest comes first. */
export const incidentList = (incidents: ReadonlyArray<Incident>, context: Context): View =>
  view("ul", { key: "incidents", class: "incidents" }, ...incidents.toReversed().map((it) => incidentItem(it, context)))
