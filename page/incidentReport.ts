// An incident as plain text, for a reader who has not seen the page and may be in another time zone.
import type { Holder } from "../src/diagnostics/Diagnosis.js"
import type { Incident } from "../src/diagnostics/History.js"
import { holderDetails, holderFacts } from "./holders.js"
import { type IncidentAddress, linkToShare } from "./link.js"
import { describeSession, statementLead } from "./lockChain.js"
import { formatFullTime, formatLength } from "./words.js"

const MOST_HOLDERS = 3
/** Of each kind, for each holder. */
const MOST_DETAILS = 2
const LONGEST_DETAIL = 200

/** What the incident did to callers. Its counts are all 0 where it only delayed them, or none was there to notice. */
export const describeHarm = ({ verdict, timeouts, refusals, abandoned }: Incident): string => {
  if (timeouts + refusals + abandoned > 0) return `${timeouts} timed out, ${refusals} refused, ${abandoned} gave up`
  if (verdict === "leak") return "a connection had leaked, but no caller was turned away"
  if (verdict === "unreachable") return "the server could not be reached, but no caller was turned away"
  return "callers were kept waiting, but none was turned away"
}

const detailLine = (lead: string, text: string): string => {
  const flat = text.replace(/\s+/g, " ").trim()
  return `  ${lead}: ${flat.length > LONGEST_DETAIL ? `${flat.slice(0, LONGEST_DETAIL)}…` : flat}`
}

const holderLines = (holder: Holder): Array<string> => [
  `- ${holder.site}: ${holderFacts(holder, "past")}`,
  ...holderDetails(holder, "past")
    .filter(({ what }, index, all) => all.slice(0, index).filter((other) => other.what === what).length < MOST_DETAILS)
    .map(({ lead, text }) => detailLine(lead, text))
]

/** `now` is the last moment of which the page knows. */
export const incidentReport = (incident: Incident, address: IncidentAddress, now: number): string => {
  const { id, verdict, startedAt, endedAt, message, holders, blocker } = incident
  const end = `${formatFullTime(endedAt ?? now)}, after ${formatLength((endedAt ?? now) - startedAt)}`
  const omitted = holders.length - MOST_HOLDERS
  return [
    `Incident ${id} of pool "${address.pool}" on ${address.instance}: ${verdict}`,
    `Started: ${formatFullTime(startedAt)}`,
    endedAt === undefined ? `Still open at: ${end}` : `Ended: ${end}`,
    `In this incident: ${describeHarm(incident)}`,
    `At its worst moment, the pool said: "${message}"`,
    blocker && describeSession(`Blocker at that moment: pid ${blocker.pid}`, blocker),
    blocker?.statement && detailLine(statementLead(blocker, "past"), blocker.statement),
    holders.length > 0 && "Holders at that moment:",
    ...holders.slice(0, MOST_HOLDERS).flatMap(holderLines),
    omitted > 0 && `- and ${omitted} more`,
    `Link${location.search ? " (add your own query string before the #)" : ""}: ${linkToShare(address)}`
  ]
    .filter(Boolean)
    .join("\n")
}
