import type { Diagnosis, LockChainLink, LockHolder } from "../src/diagnostics/Diagnosis.js"
import { copyable, copyButton } from "./copy.js"
import { type View, view } from "./dom.js"
import { formatDuration, joinFacts, type Tense } from "./words.js"

/** Deeper sessions are indented no further, so that a phone has room for them. Each still says whom it waits for. */
const DEEPEST = 4

interface Row {
  readonly link: LockChainLink
  readonly depth: number
}

/** Puts each session straight under the one that it waits for. */
const rowsOf = (chain: ReadonlyArray<LockChainLink>): Array<Row> => {
  const parents = chain.map(({ waitsFor }, index) => chain.slice(0, index).find(({ pid }) => pid === waitsFor))
  const under = (parent: LockChainLink | undefined, depth: number): Array<Row> =>
    chain
      .filter((_, index) => parents[index] === parent)
      .flatMap((link) => [{ link, depth }, ...under(link, depth + 1)])
  return under(undefined, 0)
}

const roleOf = ({ pid, waitsFor, count }: LockChainLink, tense: Tense): string => {
  const isPast = tense === "past"
  if (waitsFor === undefined) return `pid ${pid} ${isPast ? "was" : "is"} the blocker`
  if (count === 1) return `pid ${pid} ${isPast ? "waited" : "waits"} for ${waitsFor}`
  return `pid ${pid} and ${count - 1} more ${isPast ? "waited" : "wait"} for ${waitsFor}`
}

const sessionFacts = ({ site, applicationName, client, idleMillis }: LockHolder): Array<string | false> => [
  site !== undefined && applicationName !== undefined && applicationName,
  client !== undefined && `from ${client}`,
  idleMillis !== undefined && `idle for ${formatDuration(idleMillis)}`
]

export const statementLead = ({ idleMillis }: LockHolder, tense: Tense): string =>
  idleMillis !== undefined ? "last ran" : tense === "past" ? "ran" : "runs"

/** Who a session is, on one line that begins with `lead`. */
export const describeSession = (lead: string, session: LockHolder): string =>
  joinFacts([lead, session.site ?? session.applicationName, ...sessionFacts(session)])

const rowAsText = ({ link, depth }: Row, tense: Tense): string => {
  const indent = "  ".repeat(depth)
  const statement = link.statement ? `\n${indent}  ${statementLead(link, tense)}: ${link.statement}` : ""
  return `${indent}- ${describeSession(roleOf(link, tense), link)}${statement}`
}

const rowItem = ({ link, depth }: Row, tense: Tense): View => {
  const { pid, site, applicationName, statement } = link
  return view(
    "li",
    { key: String(pid), class: `session depth-${Math.min(depth, DEEPEST)}`, "aria-level": String(depth + 1) },
    view(
      "div",
      { class: "row" },
      view("strong", {}, roleOf(link, tense)),
      depth === 0 && copyButton("pid", String(pid), "Copy pid"),
      view("span", { class: "soft" }, joinFacts(sessionFacts(link)))
    ),
    site !== undefined
      ? copyable("line", "", site)
      : applicationName !== undefined && copyable("application name", "application", applicationName),
    statement !== undefined && copyable("statement", statementLead(link, tense), statement)
  )
}

/** Nothing, unless the server has shown at least the blocker. */
export const lockChainTree = (
  { blocker, lockChain = [] }: Pick<Diagnosis, "blocker" | "lockChain">,
  heading: View,
  tense: Tense
): View | false => {
  const rows = rowsOf(lockChain.length === 0 && blocker ? [{ ...blocker, waitsFor: undefined, count: 1 }] : lockChain)
  const text = rows.map((row) => rowAsText(row, tense)).join("\n")
  return (
    rows.length > 0 &&
    view(
      "div",
      { key: "lock chain", class: "lock-chain" },
      view("div", { class: "row" }, heading, copyButton("lock chain", text, "Copy lock chain")),
      view("ul", {}, ...rows.map((row) => rowItem(row, tense)))
    )
  )
}
