import { createHash } from "node:crypto"

// The page is the same for every pool. Names and statements arrive as JSON and enter it as text nodes only.

const style = `
:root { color-scheme: light dark; --line: #8884; --soft: #888; --a: #2f6fde; --b: #1c9a63; --c: #d9480f }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 15px; color: var(--soft); font-weight: 500 }
h2 { font-size: 20px; margin: 0 0 6px; overflow-wrap: anywhere }
section { border: 1px solid var(--line); border-radius: 8px; padding: 16px; margin-bottom: 16px }
p { margin: 6px 0; overflow-wrap: anywhere }
.verdict { font-size: 13px; color: #fff; background: var(--c); border-radius: 12px; padding: 2px 10px; margin-left: 10px; vertical-align: middle }
.healthy { background: var(--b) }
.soft { color: var(--soft) }
#trouble { color: var(--c); font-weight: 600 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 18px; margin: 14px 0 }
figure { margin: 0 }
figcaption span { margin-right: 12px; font-weight: 600 }
svg { width: 100%; display: block }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }
line { stroke: var(--line) }
text { fill: var(--soft); font-size: 10px }
.a { color: var(--a) } .b { color: var(--b) } .c { color: var(--c) }
table { width: 100%; border-collapse: collapse }
th, td { text-align: left; padding: 5px 12px 5px 0; border-top: 1px solid var(--line); vertical-align: top; white-space: nowrap }
td:first-child, td:last-child { font: 12px/1.7 ui-monospace, monospace; white-space: normal; overflow-wrap: anywhere }
`

const script = `
const SAMPLES = 60
const histories = []
const svgTags = ["svg", "line", "text", "polyline"]

const make = (tag, attributes, ...children) => {
  const node = svgTags.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag)
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value)
  node.append(...children)
  return node
}
const time = (ms) => ms === undefined ? "" : ms < 1000 ? Number(ms.toPrecision(2)) + " ms" : (ms / 1000).toFixed(1) + " s"

const plot = (history, series, format) => {
  const top = Math.max(1, ...history.flatMap((sample) => Object.keys(series).map((key) => sample[key])))
  const x = (index) => 46 + ((index + SAMPLES - history.length) * 252) / (SAMPLES - 1)
  const y = (value) => 98 - (value / top) * 88
  const axis = [0, top].flatMap((value) => [
    make("line", { x1: 46, x2: 298, y1: y(value), y2: y(value) }),
    make("text", { x: 40, y: y(value) + 3, "text-anchor": "end" }, format(value))
  ])
  const lines = Object.entries(series).map(([key, colour]) =>
    make("polyline", { class: colour, points: history.map((sample, index) => x(index) + "," + y(sample[key])).join(" ") }))
  const legend = Object.entries(series).map(([key, colour]) => make("span", { class: colour }, key + " " + format(history.at(-1)[key])))
  return make("figure", {}, make("figcaption", {}, ...legend),
    make("svg", { viewBox: "0 0 300 114", role: "img" }, ...axis, ...lines,
      make("text", { x: 46, y: 112 }, "a minute ago"), make("text", { x: 298, y: 112, "text-anchor": "end" }, "now")))
}

const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, String(cell ?? ""))))

const show = ({ stats, diagnosis }, index) => {
  const history = (histories[index] ??= [])
  const before = history.at(-1) ?? stats
  const mean = (total, count) => stats[count] > before[count] ? (stats[total] - before[total]) / (stats[count] - before[count]) : 0
  history.push({ ...stats, "mean wait": mean("waitMillis", "borrows"), "mean hold": mean("holdMillis", "releases") })
  history.splice(0, history.length - SAMPLES)
  const totals = ["borrows", "timeouts", "refusals", "leaks"].map((key) => stats[key] + " " + key).join(", ")
  return make("section", {},
    make("h2", {}, stats.name, make("span", { class: "verdict " + diagnosis.verdict }, diagnosis.verdict)),
    make("p", {}, diagnosis.message),
    make("p", { class: "soft" }, diagnosis.sizing.advice + " So far: " + totals + "."),
    make("div", { class: "plots" },
      plot(history, { active: "a", idle: "b" }, String),
      plot(history, { pending: "c" }, String),
      plot(history, { "mean wait": "c", "mean hold": "a" }, time)),
    make("table", {},
      row("th", ["Borrowed at", "Loans", "Span", "Longest", "In queries", "Transaction", "Running"]),
      ...diagnosis.holders.map((h) => row("td",
        [h.site, h.count, h.span, time(h.heldMillis), time(h.queryMillis), h.inTransaction ? "open" : "", h.statement]))))
}

const refresh = async () => {
  const trouble = document.getElementById("trouble")
  try {
    const url = location.origin + location.pathname + location.search
    const response = await fetch(url, { headers: { accept: "application/json" }, signal: AbortSignal.timeout(5000) })
    if (!response.ok) throw new Error("HTTP " + response.status)
    const sections = (await response.json()).map(show)
    // Redrawing would drop the selection of somebody who is copying a line.
    if (getSelection().isCollapsed) document.querySelector("main").replaceChildren(...sections)
    trouble.textContent = ""
  } catch (error) {
    trouble.textContent = "Not updating: " + error.message
  }
  setTimeout(refresh, 1000)
}
refresh()
`

export const page = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Connection pools</title>
<style>${style}</style>
<h1>Connection pools</h1>
<p id="trouble" role="alert"></p>
<main></main>
<script>${script}</script>
</html>`

const hash = (text: string): string => `'sha256-${createHash("sha256").update(text).digest("base64")}'`

export const pagePolicy = `default-src 'none'; connect-src 'self'; img-src data:; style-src ${hash(style)}; script-src ${hash(script)}; frame-ancestors 'none'`
