// Puts the verdict of judge.ts into a message that names the line to blame and the remedy.
import type { Diagnosis, Holder, LoanReport, Sizing, Spender, Verdict } from "./Diagnosis.js"
import {
  connections,
  type Evidence,
  type Finding,
  isSuspect,
  judge,
  type SitedLoan,
  type Times,
  timesOf
} from "./judge.js"
import { describeLane, describeLanes } from "./lanes.js"
import { isUnrecorded } from "./site.js"
import { adviseSize } from "./sizing.js"
import { formatMillis, plural } from "./words.js"

const MOST_NAMED = 3

const totalHeld = (loans: ReadonlyArray<LoanReport>): number =>
  loans.reduce((sum, loan) => sum + loan.heldMillis / (loan.sharedBy ?? 1), 0)

export const groupByLine = (loans: ReadonlyArray<SitedLoan>, culprits: ReadonlyArray<SitedLoan>): Array<Holder> => {
  const blamed = new Set(culprits)
  const worstFirst = loans.toSorted(
    (a, b) => Number(blamed.has(b)) - Number(blamed.has(a)) || b.heldMillis - a.heldMillis
  )
  const blame = (holder: Holder): number => connections(culprits.filter(({ site }) => site === holder.site))
  const report = ({ site, isLeak, isKept, earlier, ...loan }: SitedLoan): LoanReport => loan
  const groups = new Map<string, Array<SitedLoan>>()
  for (const loan of worstFirst) {
    const key = JSON.stringify([loan.site, loan.lane])
    groups.set(key, [...(groups.get(key) ?? []), loan])
  }
  const blameOfLane = ({ site, lane }: Holder): number =>
    connections(culprits.filter((loan) => loan.site === site && loan.lane === lane))
  return [...groups.values()]
    .map((loans) => ({ ...report(loans[0]!), site: loans[0]!.site, count: loans.length, loans: loans.map(report) }))
    .sort((a, b) => blame(b) - blame(a) || blameOfLane(b) - blameOfLane(a) || totalHeld(b.loans) - totalHeld(a.loans))
}

const describeTimes = ({ heldMillis, queryMillis }: Times): string =>
  formatMillis(heldMillis) + (queryMillis === undefined ? "" : ` (${formatMillis(queryMillis)} of it in queries)`)

/** "for 3 s (2 ms of it in queries), in span ..., with a transaction open" */
export const describeLoan = (loan: LoanReport): string =>
  `for ${describeTimes(loan)}` +
  (loan.lane === undefined ? "" : `, in ${describeLane(loan.lane)}`) +
  (loan.span === undefined ? "" : `, in span ${JSON.stringify(loan.span)}`) +
  (loan.route === undefined ? "" : `, for ${loan.route}`) +
  (loan.caller === undefined ? "" : `, called from ${loan.caller}`) +
  (loan.inTransaction ? ", with a transaction open" : "") +
  (loan.statement === undefined ? "" : `, running ${JSON.stringify(loan.statement)}`) +
  (loan.waitsAt === undefined ? "" : `, waiting for another at ${loan.waitsAt}`)

const describeSpenders = (spenders: ReadonlyArray<Spender>): string => {
  const named = spenders.slice(0, MOST_NAMED).map(({ pool, connections, connecting, holders: [worst] }) => {
    const line = worst ? `, ${worst.count} at ${worst.site}, the oldest ${describeLoan(worst)}` : ""
    return ` Pool "${pool}" has ${connections}${connecting > 0 ? ` (${connecting} still connecting)` : ""}${line}.`
  })
  const others = spenders.length - MOST_NAMED
  return named.join("") + (others > 0 ? ` The rest is with ${plural(others, "other pool")}.` : "")
}

/** Only the loans that are to blame, since one line may be a helper that serves many callers. */
const describeLine = (worst: Holder | undefined, { verdict, culprits }: Finding, maxSize: number): string => {
  const own = culprits.filter(({ site }) => site === worst?.site).sort((a, b) => b.heldMillis - a.heldMillis)
  const [oldest] = own
  if (!oldest) return ""
  const count = Math.max(1, Math.round(connections(own)))
  const isByEarlier = timesOf(oldest) !== oldest && verdict !== "undersized"
  const earlier = isByEarlier ? ` Its last loan took ${describeTimes(timesOf(oldest))}.` : ""
  return ` ${oldest.site} holds ${count} of ${plural(maxSize, "connection")}, the oldest ${describeLoan(oldest)}.${earlier}`
}

/** Where the worst holder's line was not recorded, the next culprit's is the best lead. */
const describeLines = (holders: ReadonlyArray<Holder>, finding: Finding, maxSize: number): string => {
  const recorded = holders.find(({ site }) => !isUnrecorded(site))
  return [...new Set([holders[0], recorded])].map((holder) => describeLine(holder, finding, maxSize)).join("")
}

/** A Promise holder that waits for a second connection looks like one that is idle. */
const describeWaits = (worst: Holder | undefined, { untracedWaits }: Evidence): string => {
  const lines = untracedWaits.filter((line) => line !== worst?.site).slice(0, MOST_NAMED)
  return lines.length === 0
    ? ""
    : ` Callers wait at ${lines.join(", ")}; if that is inside this loan, use its client there instead of the pool.`
}

const describeLocker = ({ loans }: Evidence): string => {
  const locker = loans.find((loan) => loan.inTransaction && loan.statement === undefined && isSuspect(loan))
  return locker ? ` The lock may be that of ${locker.site}, which has held a connection ${describeLoan(locker)}.` : ""
}

const explain = (
  verdict: Verdict,
  line: string,
  worst: Holder | undefined,
  evidence: Evidence,
  sizing: Sizing
): string => {
  const { budget, maxSize, ceiling = Infinity, loans } = evidence
  switch (verdict) {
    case "healthy":
      return "Nobody is kept waiting."
    case "closed":
      return "The pool is closed, and lends nothing any more."
    case "suspended":
      return "The pool is suspended. Run pool.resume to serve callers again."
    case "unreachable":
      return evidence.outage!
    case "budget-spent":
      return `The budget of ${plural(budget!.maxSize, "connection")} has run out.${describeSpenders(budget!.spenders)} See to those, or lower their maxSize.`
    case "leak":
      return `Loans have made no progress for leakTimeout.${line} Release the connection on every path from there, with use, a scope that closes, or release() in a finally.${describeWaits(worst, evidence)}`
    case "nested-acquire":
      return `Holders are waiting for a second connection.${line} Pass that connection down instead of borrowing again.`
    case "held-idle":
      return `Connections are held far longer than their queries take.${line} Move network calls and other slow work out of that loan or transaction.${describeWaits(worst, evidence)}`
    case "slow-queries":
      return `The time goes to the database.${line} Speed up that statement, or find the lock that it waits for.${describeLocker(evidence)}`
    case "held-long":
      return loans.some((loan) => loan.isKept)
        ? `Connections are held for long.${line} Shorten that loan, or give it a pool of its own if it is meant to last.`
        : `Connections are held for long; this pool cannot see their queries.${line} Shorten what runs inside that loan.`
    case "full":
      if (evidence.isFilling) return "Callers wait for connections that are being opened or checked."
      if (evidence.stalledMillis)
        return `This process has just been stalled for ${formatMillis(evidence.stalledMillis)}. Look for work that blocks its event loop.`
      return `The connections have only just been borrowed, so the cause does not show yet.${line}`
    case "undersized": {
      if (evidence.capped)
        return `Its loans are short, and there are too many.${line} Send less, or raise that lane's max.`
      const mayGrow = evidence.isAtMaxSize && maxSize < ceiling && !loans.some(isSuspect)
      const unlessLocked = loans.some((loan) => loan.inTransaction)
        ? ", unless these transactions wait for one another's locks"
        : ""
      const remedy = mayGrow
        ? `Send less, or raise maxSize if the database has room${unlessLocked}.`
        : "Send less, or shorten the loans."
      return `Loans are short, and there are too many.${line} ${sizing.advice} ${remedy}`
    }
  }
}

export const diagnose = (evidence: Evidence): Diagnosis => {
  const finding = judge(evidence)
  const { verdict } = finding
  const holders = groupByLine(evidence.loans, finding.culprits)
  const sizing = adviseSize(evidence, verdict)
  const lanes = /^(healthy|closed|suspended|unreachable)$/.test(verdict) ? "" : describeLanes(evidence)
  const message =
    lanes + explain(verdict, describeLines(holders, finding, evidence.maxSize), holders[0], evidence, sizing)
  return {
    verdict,
    message,
    holders,
    sizing,
    ...(evidence.lanes && { lanes: evidence.lanes.all }),
    ...(verdict === "budget-spent" && { spenders: evidence.budget!.spenders })
  }
}

/** When one of these verdicts is gone, so is its cause. Any other may be gone only until the next burst. */
const showsItsEnd = /^(leak|unreachable|suspended|closed)$/

/**
 * Repeats the `last` diagnosis if the pool was turning callers away a moment ago, even though it has room right now.
 */
export const withRecentTrouble = (
  present: Diagnosis,
  last: Diagnosis,
  turnedAway: number,
  millisAgo: number
): Diagnosis => {
  if (!/^(healthy|full)$/.test(present.verdict) || showsItsEnd.test(last.verdict) || last.verdict === present.verdict) {
    return present
  }
  const opening = `Callers are being turned away: ${turnedAway} so far. This was the pool ${formatMillis(millisAgo)} ago.`
  return { ...last, message: `${opening} ${last.message}` }
}
