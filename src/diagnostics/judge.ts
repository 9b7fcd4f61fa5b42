// Picks the verdict, and the loans to blame, from the state of the pool at one instant.
import type { LaneReport, LoanReport, LockHolder, Spender, Verdict } from "./Diagnosis.js"
import type { LockChain } from "./lockChain.js"
import { type LoadSummary, LONG_HOLD, MANY_STATEMENTS, NOTICEABLE_IDLING } from "./RecentLoad.js"

/** One loan that is idle for this long is worth naming, however many others are quick. */
const STUCK = 1_000
/** In a pool that is busy with short loans, a hiccup makes all of them long for a moment. So there a long loan has lasted this long. */
const BEYOND_HICCUP = 400
/** The most that a quick statement takes, and the pause that goes with it. */
const QUICK_STATEMENT = 25
const QUICK_PAUSE = 5

export interface Times {
  readonly heldMillis: number
  readonly queryMillis: number | undefined
  readonly statements?: number | undefined
  readonly repeatedStatement?: string | undefined
}

export interface SitedLoan extends LoanReport {
  readonly site: string
  readonly isLeak: boolean
  /** It is meant to last, as a listener's or a lock holder's is. */
  readonly isKept: boolean
  /** It is one of a great many quick loans of one request. */
  readonly isInLoop: boolean
  /** How long its present statement, or its present pause, has lasted. */
  readonly stepMillis: number
  /** Its statement is of a kind that takes locks. */
  readonly mayWaitForLock: boolean
  /** Others wait for its lock. */
  readonly isBlocker?: boolean
  /** The latest long or idle loan that was made at the same source line and has just ended. */
  readonly earlier?: Times | undefined
}

/** What the server has said about the locks that the pool's statements wait for. */
export interface Locks {
  /** There is no answer yet, and one is expected in a moment. */
  readonly isAsking: boolean
  /** Completes "The pool cannot see…". */
  readonly unseen: string | undefined
  readonly chain?: LockChain | undefined
  readonly longestWaiter?: LockHolder | undefined
}

/** The pool at one instant. */
export interface Evidence {
  readonly loans: ReadonlyArray<SitedLoan>
  readonly load: LoadSummary
  readonly locks: Locks | undefined
  /** The long loans that have just ended. */
  readonly ended: ReadonlyArray<Times>
  readonly maxSize: number
  readonly ceiling: number | undefined
  readonly seesQueries: boolean
  readonly closed: boolean
  readonly suspended: boolean
  /** Callers are waiting, or are being turned away. */
  readonly starved: boolean
  /** Few connections are lent, and more are on their way. */
  readonly isFilling: boolean
  readonly isAtMaxSize: boolean
  /** Set just after the process has stalled, which makes every loan look long. */
  readonly stalledMillis: number | undefined
  /** What is wrong with reaching the server, if anything, and what to do about it. */
  readonly outage: string | undefined
  /** Other lines at which Promise code waits. It has no fiber to show whether it holds a connection already. */
  readonly untracedWaits: ReadonlyArray<string>
  /** Set while named lanes are in use. `waiting` is the one whose wait is to be explained. */
  readonly lanes?: { readonly all: ReadonlyArray<LaneReport>; readonly waiting: LaneReport | undefined } | undefined
  /** That lane, if it waits because it holds its `max`. Only its own loans can then be to blame. */
  readonly capped?: LaneReport | undefined
  /** Set while the pool waits for a permit from its budget. */
  readonly budget?:
    { readonly maxSize: number; readonly keptFree: number; readonly spenders: ReadonlyArray<Spender> } | undefined
}

export interface Finding {
  readonly verdict: Verdict
  readonly culprits: ReadonlyArray<SitedLoan>
  /** With `full`: the verdict depends on an answer about locks. */
  readonly awaitsServer?: true
}

/** How many connections these loans hold. A caller in a batch of four counts as a quarter. */
export const connections = (loans: ReadonlyArray<LoanReport>): number =>
  loans.reduce((sum, loan) => sum + 1 / (loan.sharedBy ?? 1), 0)

const idleMillis = ({ heldMillis, queryMillis = 0 }: Times): number => heldMillis - queryMillis
const isIdle = (times: Times): boolean => idleMillis(times) > Math.max(NOTICEABLE_IDLING, times.queryMillis ?? 0)

/** A loan that has only just begun is taken to be like the last one of its line, unless it is one of a loop. */
export const timesOf = (loan: SitedLoan): Times =>
  loan.earlier && !loan.isInLoop && loan.heldMillis < Math.min(LONG_HOLD, loan.earlier.heldMillis) ? loan.earlier : loan

/** A loan that may turn out to be a leak. While there is one, a larger pool is not advised. */
export const isSuspect = (loan: SitedLoan): boolean => !loan.isKept && loan.heldMillis >= LONG_HOLD && isIdle(loan)

/** Whether `some` hold at least a third of the connections that `all` hold. */
const isMuchOf = (some: ReadonlyArray<SitedLoan>, all: ReadonlyArray<SitedLoan>): boolean =>
  some.length > 0 && connections(some) * 3 >= Math.round(connections(all))

/** Its time has gone to the number of its statements, and not to any one of them or any one pause. */
const sendsMany = (loan: SitedLoan): boolean => {
  const times = timesOf(loan)
  const { statements = 0, queryMillis = 0, heldMillis } = times
  const isQuick = queryMillis <= QUICK_STATEMENT * statements
  const isSteady =
    idleMillis(times) <= Math.max(queryMillis, QUICK_PAUSE * statements) && 3 * loan.stepMillis <= heldMillis
  return loan.isInLoop ? loan.heldMillis < BEYOND_HICCUP : statements >= MANY_STATEMENTS && isQuick && isSteady
}

/** Tells apart the causes that show only in how the time of a loan is spent. */
const judgeHolds = (loans: ReadonlyArray<SitedLoan>, { load, seesQueries, maxSize, capped }: Evidence): Finding => {
  const isBusyWithShort = !capped && load.shortConnections >= Math.max(maxSize / 2, 2 * load.longConnections)
  const isLong = (loan: SitedLoan): boolean =>
    isBusyWithShort ? loan.heldMillis >= BEYOND_HICCUP : timesOf(loan).heldMillis >= LONG_HOLD
  const many = loans.filter(sendsMany)
  const long = loans.filter((loan) => isLong(loan) && !many.includes(loan))
  if (isMuchOf(many, loans) && connections(many) >= connections(long))
    return { verdict: "many-statements", culprits: many }

  const idlers = (among: ReadonlyArray<SitedLoan>): Array<SitedLoan> => among.filter((loan) => isIdle(timesOf(loan)))
  const stuck = idlers(long).filter((loan) => loan.heldMillis >= STUCK)
  if (isMuchOf(long, loans) || stuck.length > 0) {
    const [idle, slow] = [idlers(long), long.filter((loan) => !isIdle(timesOf(loan)))]
    if (!seesQueries) return { verdict: "held-long", culprits: long }
    return connections(slow) > connections(idle) && isMuchOf(slow, loans)
      ? { verdict: "slow-queries", culprits: slow }
      : { verdict: "held-idle", culprits: idle }
  }

  // Young loans may yet turn out long. They count as short only if they are not much older than recent ones got.
  const young = loans.filter((loan) => !long.includes(loan))
  const meanAge = young.reduce((sum, loan) => sum + loan.heldMillis, 0) / young.length
  const isShort = isBusyWithShort || (load.loans > 0 && meanAge <= (3 * load.holdMillis) / load.loans + 10)
  const mean = { heldMillis: load.holdMillis / load.loans, queryMillis: load.queryMillis / load.loans }
  if (!isShort) return { verdict: "full", culprits: loans }
  if (!seesQueries || !isIdle(mean)) return { verdict: "undersized", culprits: young }
  return isMuchOf(idlers(young), loans)
    ? { verdict: "held-idle", culprits: idlers(young) }
    : { verdict: "full", culprits: loans }
}

/** Statements that wait for a lock are victims. The loan to blame is the one that holds it, if that is in this pool. */
const judgeLocks = (loans: ReadonlyArray<SitedLoan>, evidence: Evidence): Finding | undefined => {
  const blocked = loans.filter((loan) => loan.waitsForLock)
  const slowOthers = loans.filter((it) => it.heldMillis >= LONG_HOLD && !it.waitsForLock && !it.isBlocker && !it.isKept)
  const roots = evidence.loans.filter((loan) => loan.isBlocker)
  if (!isMuchOf(blocked, loans) || connections(slowOthers) > connections(blocked) + roots.length) return undefined
  return { verdict: "lock-wait", culprits: roots.length > 0 ? roots : blocked }
}

export const judge = (evidence: Evidence): Finding => {
  const { capped } = evidence
  const loans = capped ? evidence.loans.filter(({ lane }) => lane === capped.lane) : evidence.loans
  if (evidence.closed) return { verdict: "closed", culprits: [] }
  if (evidence.suspended) return { verdict: "suspended", culprits: [] }
  if (evidence.outage) return { verdict: "unreachable", culprits: [] }
  if (evidence.budget) return { verdict: "budget-spent", culprits: loans }
  const nested = loans.filter((loan) => loan.waitsForAnother)
  const leaked = loans.filter((loan) => loan.isLeak && !loan.waitsForAnother)
  if (!evidence.starved) return { verdict: leaked.length > 0 ? "leak" : "healthy", culprits: leaked }
  // A stray leak or nested borrow must not hide what the rest of the pool is doing.
  const worst: Finding =
    leaked.length > nested.length
      ? { verdict: "leak", culprits: leaked }
      : { verdict: "nested-acquire", culprits: nested }
  if (evidence.isFilling) return { verdict: leaked.length > 0 ? "leak" : "full", culprits: leaked }
  const lockWait = judgeLocks(loans, evidence)
  if (lockWait) return lockWait
  if (isMuchOf(worst.culprits, loans)) return worst
  if (evidence.stalledMillis && leaked.length === 0) return { verdict: "full", culprits: [] }
  const others = loans.filter((loan) => !leaked.includes(loan) && !loan.isKept && !loan.waitsForLock)
  const kept = loans.filter((loan) => loan.isKept)
  if (kept.length > 0 && connections(kept) >= 2 * connections(others)) return { verdict: "held-long", culprits: kept }
  const finding = judgeHolds(others, evidence)
  const mayBeLocks =
    finding.verdict === "slow-queries" ||
    (finding.verdict === "undersized" &&
      isMuchOf(
        others.filter((loan) => loan.mayWaitForLock),
        others
      ))
  if (mayBeLocks && evidence.locks?.isAsking) return { verdict: "full", culprits: finding.culprits, awaitsServer: true }
  const waiting = finding.culprits.filter((loan) => loan.waitsForAnother)
  if (finding.verdict === "held-idle" && isMuchOf(waiting, finding.culprits)) {
    return { verdict: "nested-acquire", culprits: waiting }
  }
  return leaked.length > 0 && /^(full|undersized)$/.test(finding.verdict)
    ? { verdict: "leak", culprits: leaked }
    : finding
}
