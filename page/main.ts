import type { Verdict } from "../src/diagnostics/Diagnosis.js"
import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import { draw, view } from "./dom.js"
import { Feed } from "./Feed.js"
import { PoolPanel } from "./PoolPanel.js"
import { formatLength } from "./words.js"

const gravity: Readonly<Record<Verdict, number>> = {
  unreachable: 5,
  leak: 4,
  "nested-acquire": 3,
  "held-idle": 3,
  "held-long": 3,
  "slow-queries": 3,
  "budget-spent": 3,
  closed: 2,
  suspended: 2,
  undersized: 2,
  full: 1,
  healthy: 0
}

const feed = new Feed()
let panels = new Map<string, PoolPanel>()

const redraw = (): void => {
  const { trouble, age, reports, instance, replaced } = feed
  const seen = new Map<string, number>()
  const keyOf = ({ stats: { name } }: PoolReport): string =>
    `${instance} ${seen.set(name, (seen.get(name) ?? 0) + 1).get(name)} ${name}`
  const pools = reports
    .map((report) => ({ report, key: keyOf(report) }))
    .sort((a, b) => gravity[b.report.diagnosis.verdict] - gravity[a.report.diagnosis.verdict])
  panels = new Map(pools.map(({ key }) => [key, panels.get(key) ?? new PoolPanel(key, redraw)]))

  const worst = pools[0]?.report
  const state = trouble ? "not updating" : worst && `${worst.diagnosis.verdict}: ${worst.stats.name}`
  document.title = state ? `${state} · Connection pools` : "Connection pools"
  const figures = age === undefined ? "There are no figures yet." : `These figures are ${formatLength(age)} old.`
  const source = instance ? ` of ${instance}${replaced ? `, which has taken the place of ${replaced}` : ""}` : ""
  draw(document.querySelector("main")!, [
    view("h1", {}, `Connection pools${source}`),
    // A screen reader announces this once, rather than every second.
    view(
      "div",
      { id: "trouble" },
      trouble && view("span", { role: "alert" }, `Not updating. ${trouble} `),
      trouble && figures
    ),
    ...pools.map(({ report, key }) => panels.get(key)!.view(report, trouble ? age : undefined))
  ])
}

// The figures age even while a request hangs.
setInterval(() => feed.trouble && redraw(), 1_000)
void feed.follow(redraw)
