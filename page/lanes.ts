import type { LaneReport } from "../src/diagnostics/Diagnosis.js"
import { type View, view } from "./dom.js"
import { joinFacts } from "./words.js"

const laneItem = ({ lane, held, pending, reserve, max }: LaneReport, maxSize: number): View => {
  const facts = [
    pending > 0 && `${pending} waiting`,
    reserve > 0 && `reserve ${reserve}`,
    max < maxSize && `max ${max}`
  ]
  return view(
    "li",
    { key: JSON.stringify(lane ?? null), class: "lane" },
    `${lane ?? "unnamed work"} holds ${held} of ${maxSize} `,
    view("span", { class: "soft" }, joinFacts(facts))
  )
}

export const laneList = (lanes: ReadonlyArray<LaneReport>, maxSize: number): View =>
  view("ul", { key: "lanes", class: "lanes" }, ...lanes.map((lane) => laneItem(lane, maxSize)))
