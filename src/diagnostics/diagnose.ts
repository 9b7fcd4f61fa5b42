// Puts the verdict of judge.ts into a message that names the line to blame and the remedy.
import type { Diagnosis, Holder, LoanReport, Sizing, Spender } from "./Diagnosis.js"
import { connections, type Evidence, type Finding, judge, type SitedLoan, timesOf } from "./judge.js"
import { describeLoan, describeTimes } from "./describeLoan.js"
import { describeUnseen, explainLockWait } from "./explainLocks.js"
import { describeLanes } from "./lanes.js"
import { isUnrecorded } from "./site.js"
import { adviseSize } from "./sizing.js"
import { LONG_HOLD } from "./RecentLoad.js"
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
  const report = ({
    site,
    isLeak,
    isKept,
    earlier,
    isInLoop,
    isBlocker,
    mayWaitForLock,
    stepMillis,
    ...loan
  }: SitedLoan): LoanReport => loan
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
  const site = oldest.site.replace(/^the statement/, "The statement")
  return ` ${site} holds ${count} of ${plural(maxSize, "connection")}, the oldest ${describeLoan(oldest)}.${earlier}`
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

/** The count and the statement of the loan, or request, that has sent most. */
const describeRepeats = ({ culprits }: Finding): string => {
  const [most] = culprits.toSorted((a, b) => timesOf(b).statements! - timesOf(a).statements!)
  const repeated = culprits.map((loan) => timesOf(loan).repeatedStatement).find((text) => text !== undefined)
  const [sender, what] = most!.isInLoop ? ["request", "borrows"] : ["loan", "statements"]
  const example = timesOf(most!).repeatedStatement ?? repeated
  return `One ${sender} has made ${timesOf(most!).statements} quick ${what}${example ? `, repeating ${JSON.stringify(example)}` : ""}.`
}

const explain = (
  finding: Finding,
  line: string,
  worst: Holder | undefined,
  evidence: Evidence,
  sizing: Sizing
): string => {
  const { budget, maxSize, ceiling = Infinity, loans } = evidence
  switch (finding.verdict) {
    case "healthy":
      return "Nobody is kept waiting."
    case "closed":
      return "The pool is closed, and lends nothing any more."
    case "suspended":
      return "The pool is suspended. Run pool.resume to serve callers again."
    case "unreachable":
      return evidence.outage!
    case "budget-spent":
      return `The budget of ${plural(budget!.maxSize, "connection")} has run out.${describeSpenders(budget!.spenders)}${budget!.keptFree > 0 ? ` It keeps ${budget!.keptFree} free, for a pool's minSize or reserves, or for cancelling on MySQL.` : ""} See to those, or lower their maxSize.`
    case "leak":
      return `Loans have made no progress for leakTimeout.${line} Release the connection on every path from there, with use, a scope that closes, or release() in a finally.${describeWaits(worst, evidence)}`
    case "nested-acquire":
      return `Holders are waiting for a second connection.${line} Pass that connection down instead of borrowing again.`
    case "held-idle":
      return `Connections are held far longer than their queries take.${line} Move network calls and other slow work out of that loan or transaction.${describeWaits(worst, evidence)}`
    case "slow-queries":
      return `The time goes to the database.${line} Speed up that statement${evidence.locks?.unseen ? ", or find the lock that it waits for" : ""}.${describeUnseen(evidence)}`
    case "lock-wait":
      return explainLockWait(evidence)
    case "many-statements":
      return `${describeRepeats(finding)}${line} Replace that loop with one statement, such as a join or a list of keys.`
    case "held-long":
      return loans.some((loan) => loan.isKept)
        ? `Connections are held for long.${line} Shorten that loan, or give it a pool of its own if it is meant to last.`
        : `Connections are held for long; this pool cannot see their queries.${line} Shorten what runs inside that loan.`
    case "full":
      if (finding.awaitsServer)
        return "Callers wait behind statements that may be waiting for a lock. The pool is asking the server."
      if (evidence.isFilling) return "Callers wait for connections that are being opened or checked."
      if (evidence.stalledMillis)
        return `This process has just been stalled for ${formatMillis(evidence.stalledMillis)}. Look for work that blocks its event loop.`
      return `The connections have only just been borrowed, so the cause does not show yet.${line}`
    case "undersized": {
      // More connections would only lengthen a queue for a lock.
      const mayBeLocks = evidence.locks?.unseen !== undefined && loans.some((loan) => loan.mayWaitForLock)
      const isAnyLong = loans.some((loan) => !loan.isKept && loan.heldMillis >= LONG_HOLD)
      const shorten = `Send less, or shorten the loans.${mayBeLocks ? describeUnseen(evidence) : ""}`
      if (evidence.capped)
        return `Its loans are short, and there are too many.${line} ${mayBeLocks ? shorten : "Send less, or raise that lane's max."}`
      const mayGrow = evidence.isAtMaxSize && maxSize < ceiling && !isAnyLong && !mayBeLocks
      const orReserve = evidence.lanes?.all.some(({ held, reserve }) => held < reserve) ? " reserve less," : ""
      const remedy = mayGrow ? `Send less,${orReserve} or raise maxSize if the database has room.` : shorten
      return `Loans are short, and there are too many.${line} ${sizing.advice} ${remedy}`
    }
  }
}

export const diagnose = (evidence: Evidence): Diagnosis => {
  const finding = judge(evidence)
  const { verdict } = finding
  const chain = evidence.locks?.chain
  const holders = groupByLine(evidence.loans, finding.culprits)
  const sizing = adviseSize(evidence, verdict)
  const lanes = /^(healthy|closed|suspended|unreachable)$/.test(verdict) ? "" : describeLanes(evidence)
  const message =
    lanes + explain(finding, describeLines(holders, finding, evidence.maxSize), holders[0], evidence, sizing)
  return {
    verdict,
    message,
    holders,
    sizing,
    ...(verdict === "lock-wait" && chain && { blocker: chain.blocker, lockChain: chain.links }),
    ...(evidence.lanes && { lanes: evidence.lanes.all }),
    ...(verdict === "budget-spent" && { spenders: evidence.budget!.spenders })
  }
}
