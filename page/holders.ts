import type { Holder } from "../src/diagnostics/Diagnosis.js"
import { copyable } from "./copy.js"
import { type View, view } from "./dom.js"
import { formatDuration, joinFacts, plural, type Tense } from "./words.js"

/** A line or a statement that belongs to a holder. */
interface Detail {
  readonly what: "caller" | "waiting line" | "statement" | "repeated statement"
  readonly lead: string
  readonly text: string
}

const distinct = (holder: Holder, field: "caller" | "route" | "statement" | "repeatedStatement"): Array<string> => [
  ...new Set([holder, ...holder.loans].flatMap((loan) => loan[field] ?? []))
]

export const holderFacts = (holder: Holder, tense: Tense): string => {
  const { lane, count, heldMillis, queryMillis, statements = 0, span } = holder
  const waitsForLock = [holder, ...holder.loans].some((loan) => loan.waitsForLock)
  return joinFacts([
    `${plural(count, "loan")}, the oldest for ${formatDuration(heldMillis)}`,
    queryMillis !== undefined && `${formatDuration(queryMillis)} of it in queries`,
    statements > 0 && plural(statements, "statement"),
    waitsForLock && `${tense === "past" ? "waited" : "waits"} for a lock`,
    lane !== undefined && `lane ${lane}`,
    holder.inTransaction && "in a transaction",
    span !== undefined && `span ${span}`,
    ...distinct(holder, "route")
  ])
}

export const holderDetails = (holder: Holder, tense: Tense): Array<Detail> => {
  const details = (what: Detail["what"], leads: Record<Tense, string>, texts: Array<string>): Array<Detail> =>
    texts.map((text) => ({ what, lead: leads[tense], text }))
  const repeated = distinct(holder, "repeatedStatement")
  const others = distinct(holder, "statement").filter((statement) => !repeated.includes(statement))
  return [
    ...details("caller", { present: "called from", past: "called from" }, distinct(holder, "caller")),
    ...details("waiting line", { present: "waits at", past: "waited at" }, holder.waitsAt ? [holder.waitsAt] : []),
    ...details("repeated statement", { present: "repeats", past: "repeated" }, repeated),
    ...details("statement", { present: "runs", past: "ran" }, others)
  ]
}

const holderItem = (holder: Holder, tense: Tense): View =>
  view(
    "li",
    { key: `${holder.site} ${holder.lane}`, class: "holder" },
    copyable("line", "", holder.site),
    view("p", { class: "soft" }, holderFacts(holder, tense)),
    ...holderDetails(holder, tense).map(({ what, lead, text }) => copyable(what, lead, text))
  )

export const holderList = (holders: ReadonlyArray<Holder>, tense: Tense): View =>
  view("ul", { key: "holders" }, ...holders.map((holder) => holderItem(holder, tense)))
