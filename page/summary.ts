// The top of a pool's panel: how it is now.
import type { PoolReport } from "../src/diagnostics/PoolReport.js"
import type { Stats } from "../src/diagnostics/Stats.js"
import { type View, view } from "./dom.js"
import { badge, stateOf } from "./verdicts.js"
import { formatLength, plural } from "./words.js"

const figure = (count: number, label: string, colour = ""): View =>
  view("span", { key: label, class: colour }, view("strong", {}, String(count)), ` ${label}`)

const figures = ({ active, idle, pending, checking, connecting, maxSize }: Stats, when: string): View =>
  view(
    "div",
    { class: "figures" },
    view("span", { class: "soft" }, when),
    figure(active, `of ${maxSize} in use`),
    figure(idle, "idle"),
    // Without these, callers would seem to wait beside free connections.
    pending > 0 && connecting > 0 && figure(connecting, "connecting"),
    pending > 0 && checking > 0 && figure(checking, "being checked"),
    figure(pending, "waiting", pending > 0 ? "red" : "")
  )

const totals = ({ borrows, timeouts, refusals, leaks }: Stats): string =>
  `Since the pool started: ${plural(borrows, "borrow")}, ${timeouts} timed out, ${refusals} refused, ${plural(leaks, "leak")}.`

/** `age` is set when the report is out of date. */
export const summary = ({ stats, diagnosis }: PoolReport, age: number | undefined): Array<View | false> => {
  const { verdict, message, holders, sizing } = diagnosis
  const ago = age === undefined ? undefined : `${formatLength(age)} ago:`
  return [
    view(
      "header",
      { key: "header", class: "row" },
      view("h2", {}, stats.name),
      badge(ago ? "unknown" : stateOf(diagnosis)),
      figures(stats, ago ?? "Now:")
    ),
    view("p", { key: `${verdict} ${holders[0]?.site}`, class: "message" }, ago ? `${ago} ${message}` : message),
    !message.includes(sizing.advice) && view("p", { key: "advice", class: "soft" }, sizing.advice),
    view("p", { key: "totals", class: "soft totals" }, totals(stats))
  ]
}
