import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import { draw, view } from "./dom.js"
import { Feed } from "./Feed.js"
import { chooseIncident, chosenIncident, type IncidentAddress, keyOf } from "./link.js"
import { lostLinkNotice, staleNotice, whyLost } from "./notices.js"
import { PoolPanel } from "./PoolPanel.js"
import { stateOf, worstFirst } from "./verdicts.js"

const feed = new Feed(() => chosenIncident()?.instance)
let panels = new Map<string, PoolPanel>()
/** What the page last scrolled to for the link in the address bar. It does so once, and then leaves the reader be. */
let revealed: Element | null = null

const linkTarget = (): Element | null => document.querySelector("#lost-link:not(:empty), .chosen:not(.gone)")

const choose = (address: IncidentAddress | undefined): void => {
  chooseIncident(address)
  drawPage()
  // The reader has just clicked it, so it is in view.
  revealed = linkTarget()
}

const titleOf = (worst: PoolReport | undefined): string => {
  const state = feed.trouble ? "not updating" : worst && `${stateOf(worst.diagnosis)}: ${worst.stats.name}`
  return state ? `${state} · Connection pools` : "Connection pools"
}

const drawPage = (): void => {
  const { trouble, age, reports, instance, replaced } = feed
  const pools = reports
    .map((report, index) => {
      const nth = reports.slice(0, index + 1).filter(({ stats }) => stats.name === report.stats.name).length
      const address = { instance: report.instance, pool: report.stats.name, nth }
      const key = keyOf(address)
      return { report, key, panel: panels.get(key) ?? new PoolPanel(address, choose, drawPage) }
    })
    .sort((a, b) => worstFirst(a.report.diagnosis, b.report.diagnosis))
  panels = new Map(pools.map(({ key, panel }) => [key, panel]))

  const link = chosenIncident()
  const linked = link && pools.find(({ key }) => key === keyOf(link))
  const incident = linked?.report.history.incidents.find(({ id }) => id === link?.incident)
  const lost = link && instance && !incident ? whyLost(link, instance, linked !== undefined) : undefined

  document.title = titleOf(pools[0]?.report)
  const source = instance ? ` of ${instance}${replaced ? `, which has taken the place of ${replaced}` : ""}` : ""
  draw(document.querySelector("main")!, [
    view("h1", {}, `Connection pools${source}`),
    staleNotice(feed),
    lostLinkNotice(lost, () => choose(undefined)),
    ...pools.map((it) => it.panel.view(it.report, it === linked ? incident : undefined, trouble ? age : undefined))
  ])
}

const redraw = (): void => {
  drawPage()
  const target = linkTarget()
  // New plots have no height until the next frame.
  if (target !== revealed) requestAnimationFrame(() => target?.scrollIntoView({ block: "nearest" }))
  revealed = target
}

addEventListener("hashchange", redraw)
// The figures age even while a request hangs.
setInterval(() => feed.trouble && redraw(), 1_000)
void feed.follow(redraw)
