import type { Diagnosis, Holder, LoanReport, Sizing, Spender, Verdict } from "./Diagnosis.js"
import type { LoadSummary } from "./RecentLoad.js"
import { adviseSize, withOpenLoans } from "./sizing.js"
import { formatMillis, plural } from "./words.js"

/** A mean hold from here up is a cause in itself; below it, the cause is the number of callers. */
const LONG_HOLD = 100
/** Below this, the gaps between a loan's queries are scheduling, not work. */
const NOTICEABLE_IDLING = 2

export interface SitedLoan extends LoanReport {
  readonly site: string
}

/** The pool at one instant. */
export interface Evidence {
  readonly loans: ReadonlyArray<SitedLoan>
  readonly load: LoadSummary
  readonly maxSize: number
  readonly leakTimeout: number
  readonly ceiling: number | undefined
  readonly seesQueries: boolean
  readonly suspended: boolean
  /** Callers are waiting, or have just been turned away. */
  readonly starved: boolean
  /** What is wrong with reaching the server, if anything. */
  readonly outage: string | undefined
  /** Set while the pool waits for a place in it. */
  readonly budget?: { readonly maxSize: number; readonly spenders: ReadonlyArray<Spender> } | undefined
}

interface Finding {
  readonly verdict: Verdict
  readonly culprits: ReadonlyArray<SitedLoan>
}

const total = (loans: ReadonlyArray<LoanReport>, of: (loan: LoanReport) => number): number =>
  loans.reduce((sum, loan) => sum + of(loan) / (loan.sharedBy ?? 1), 0)
const totalHeld = (loans: ReadonlyArray<LoanReport>): number => total(loans, (loan) => loan.heldMillis)
/** The callers in a packet have a part of one each. */
const connections = (loans: ReadonlyArray<LoanReport>): number => total(loans, () => 1)

/** Tells apart the causes that show only in how the time of a loan is spent. */
const judgeHolds = (loans: ReadonlyArray<SitedLoan>, evidence: Evidence): Finding => {
  // When the present holders are old, the quick loans that came before them are not what fills the pool.
  const stuck = totalHeld(loans) >= LONG_HOLD * connections(loans) && loans.length > 0
  const history = stuck ? { ...evidence.load, loans: 0, holdMillis: 0, queryMillis: 0 } : evidence.load
  const { holdMillis, queryMillis, loans: count } = withOpenLoans(history, loans)
  const long = count > 0 && holdMillis >= LONG_HOLD * count
  if (!evidence.seesQueries) return { verdict: long ? "held-long" : "undersized", culprits: loans }
  const isIdler = (loan: LoanReport): boolean => (loan.queryMillis ?? 0) < loan.heldMillis / 2
  if (queryMillis < holdMillis / 2 && holdMillis - queryMillis >= NOTICEABLE_IDLING * count) {
    return { verdict: "held-idle", culprits: loans.filter(isIdler) }
  }
  return { verdict: long ? "slow-queries" : "undersized", culprits: loans.filter((loan) => !isIdler(loan)) }
}

const judge = (evidence: Evidence): Finding => {
  const { loans } = evidence
  if (evidence.suspended) return { verdict: "suspended", culprits: [] }
  if (evidence.outage) return { verdict: "unreachable", culprits: [] }
  if (evidence.budget) return { verdict: "budget-spent", culprits: loans }
  const nested = loans.filter((loan) => loan.waitsForAnother)
  const isLeak = (loan: SitedLoan): boolean =>
    loan.heldMillis >= evidence.leakTimeout && !loan.statement && !loan.waitsForAnother
  const [leaked, others] = [loans.filter(isLeak), loans.filter((loan) => !isLeak(loan))]
  if (!evidence.starved) return { verdict: leaked.length > 0 ? "leak" : "healthy", culprits: leaked }
  // A stray leak or nested borrow must not hide what the rest of the pool is doing.
  const worst: Finding =
    leaked.length > nested.length
      ? { verdict: "leak", culprits: leaked }
      : { verdict: "nested-acquire", culprits: nested }
  return worst.culprits.length > 0 && worst.culprits.length * 3 >= Math.round(connections(loans))
    ? worst
    : judgeHolds(others, evidence)
}

export const groupByLine = (loans: ReadonlyArray<SitedLoan>, culprits: ReadonlyArray<SitedLoan>): Array<Holder> => {
  const oldestFirst = loans.toSorted((a, b) => b.heldMillis - a.heldMillis)
  const blame = (holder: Holder): number => totalHeld(culprits.filter(({ site }) => site === holder.site))
  return [...new Set(oldestFirst.map(({ site }) => site))]
    .map((line) => oldestFirst.filter(({ site }) => site === line))
    .map((group) => ({ ...group[0]!, count: group.length, loans: group.map(({ site: _, ...loan }) => loan) }))
    .sort((a, b) => blame(b) - blame(a) || totalHeld(b.loans) - totalHeld(a.loans))
}

/** "for 3 s (2 ms of it in queries), in span ..., with a transaction open" */
export const describeLoan = (loan: LoanReport): string =>
  `for ${formatMillis(loan.heldMillis)}` +
  (loan.queryMillis === undefined ? "" : ` (${formatMillis(loan.queryMillis)} of it in queries)`) +
  (loan.span === undefined ? "" : `, in span ${JSON.stringify(loan.span)}`) +
  (loan.inTransaction ? ", with a transaction open" : "") +
  (loan.statement === undefined ? "" : `, running ${JSON.stringify(loan.statement)}`)

const NAMED_SPENDERS = 3

const describeSpenders = (spenders: ReadonlyArray<Spender>): string => {
  const named = spenders.slice(0, NAMED_SPENDERS).map(({ pool, connections, holders: [worst] }) => {
    const line = worst ? `, ${worst.count} at ${worst.site}, the oldest ${describeLoan(worst)}` : ""
    return ` Pool "${pool}" has ${connections}${line}.`
  })
  const others = spenders.length - NAMED_SPENDERS
  return named.join("") + (others > 0 ? ` The rest is with ${plural(others, "other pool")}.` : "")
}

const explain = (verdict: Verdict, worst: Holder | undefined, evidence: Evidence, sizing: Sizing): string => {
  const line = worst
    ? ` ${worst.site} holds ${Math.max(1, Math.round(connections(worst.loans)))} of ${plural(evidence.maxSize, "connection")}, the oldest ${describeLoan(worst)}.`
    : ""
  switch (verdict) {
    case "healthy":
      return "Nobody is kept waiting."
    case "suspended":
      return "The pool is suspended. Run pool.resume to serve callers again."
    case "unreachable":
      return `${evidence.outage}. Check the server, its connection limit, and the way to it.`
    case "budget-spent":
      return `The budget of ${plural(evidence.budget!.maxSize, "connection")} has run out.${describeSpenders(evidence.budget!.spenders)} Shorten those loans, or lower the maxSize of their pools.`
    case "leak":
      return `Loans are past leakTimeout with nothing running.${line} Release the connection there: borrow with use, or close the scope of get.`
    case "nested-acquire":
      return `Holders are waiting for a second connection.${line} Pass that connection down instead of borrowing again.`
    case "held-idle":
      return `Connections are held far longer than their queries take.${line} Move network calls and other slow work out of that loan or transaction.`
    case "slow-queries":
      return `The time goes to the database.${line} Speed up that statement, or find the lock that it waits for.`
    case "held-long":
      return `Connections are held for long; this pool cannot see their queries.${line} Shorten what runs inside that loan.`
    case "undersized":
      return `Loans are short, and there are too many.${line} ${sizing.advice} Send less, or raise maxSize if the database has room.`
  }
}

export const diagnose = (evidence: Evidence): Diagnosis => {
  const { verdict, culprits } = judge(evidence)
  const holders = groupByLine(evidence.loans, culprits)
  const sizing = adviseSize(withOpenLoans(evidence.load, evidence.loans), evidence)
  return {
    verdict,
    message: explain(verdict, holders[0], evidence, sizing),
    holders,
    sizing,
    ...(verdict === "budget-spent" && { spenders: evidence.budget!.spenders })
  }
}
