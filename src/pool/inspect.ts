import { spanOf } from "#effect"
import type { ConnectFailure } from "../core/Backoff.js"
import type { Lane } from "../core/Lane.js"
import type { Loan, Slot } from "../core/model.js"
import type { Diagnosis, LaneReport, Spender } from "../diagnostics/Diagnosis.js"
import { diagnose, groupByLine } from "../diagnostics/diagnose.js"
import type { Evidence, SitedLoan } from "../diagnostics/judge.js"
import { publicName } from "../diagnostics/lanes.js"
import { MANY_BORROWS } from "../diagnostics/Loops.js"
import { LONG_HOLD, MANY_STATEMENTS } from "../diagnostics/RecentLoad.js"
import { describeCaller, describeLoanSite, describeSite, Unrecorded } from "../diagnostics/site.js"
import { describeConnectFailure, formatMillis } from "../diagnostics/words.js"
import type { Stats } from "../diagnostics/Stats.js"
import type { CallerLoan, Parts } from "./parts.js"
import { routeOf, spanName } from "./spans.js"

/** A connect or a wait that has lasted this long is not about to finish. */
const OVERDUE = 1_000
/** An unused pool does not try to connect again, so its last failure is ignored after this long. */
const FAILURE_MEMORY = 10_000
/** Formatting a stack is slow, so a diagnosis does it for only this many waiters. */
const TRACED_WAITERS = 20
/** Just after a long loop, the next is recognised from this many borrows on. */
const FIRST_BORROWS = 10
const LOOP_MEMORY = 2_000
/** Quick is this long beyond the round trip. Where the loop might be a worker's, which is meant to go on, it is far less. */
const QUICK_IN_REQUEST = 25
const QUICK_IN_LOOP = 2.5

export const currentFailure = ({ state }: Parts, now: number): ConnectFailure | undefined => {
  const { failure } = state.backoff
  return failure && (state.connecting > 0 || now - failure.at < FAILURE_MEMORY) ? failure : undefined
}

/** With so few connections lent, their borrowers cannot be why others wait. */
const hasRoom = ({ state }: Parts): boolean => 2 * state.lent < state.limits.maxSize

const findOutage = (parts: Parts, now: number, turningAway: boolean): string | undefined => {
  const { state } = parts
  const failure = currentFailure(parts, now)
  if (failure) return `Connects are failing: ${describeConnectFailure(failure.cause)}`
  const remedy = parts.kind.awaitsCredentials?.()
    ? "Check the option credentials, which has yet to answer."
    : `Check the server${parts.kind.address ? ` at ${parts.kind.address}` : ""}, and the way to it.`
  // Only the newest slot counts: an old connect that hangs says nothing if a later one has succeeded.
  const connect = [...state.slots].findLast((slot) => slot.phase !== "closing")
  if (connect?.phase === "connecting" && now - connect.taskSince >= OVERDUE) {
    return `A connect has had no answer for ${formatMillis(now - connect.taskSince)}. ${remedy}`
  }
  const waited = state.waiters.longestWait(now)
  const isLate = ({ phase, taskSince }: Slot<CallerLoan>): boolean =>
    (phase === "connecting" || phase === "checking") && now - taskSince >= LONG_HOLD
  const isUnused = state.lent === 0 && now - parts.monitor.returnedAt >= LONG_HOLD
  const lacksSupply = isUnused || (hasRoom(parts) && state.demand > 0 && [...state.slots].some(isLate))
  if (lacksSupply && !state.share?.queue && (waited >= OVERDUE || (turningAway && state.waiters.size > 0))) {
    const borrowed =
      state.lent === 0 ? "No connection is" : `Only ${state.lent} of ${state.limits.maxSize} connections are`
    return `${borrowed} borrowed, yet none became ready in ${formatMillis(waited)}: connects, pings or resets are slow. ${remedy}`
  }
  return undefined
}

/** When the loan will have been inactive for its `leakTimeout`, if it does nothing more. */
export const leaksAt = ({ settings, kind }: Parts, loan: CallerLoan, now: number): number => {
  const activity = loan.lent && kind.activity?.(loan.lent.connection)
  const since = activity?.isKept ? now : Math.max(loan.since, activity?.activeAt(now) ?? loan.since)
  return since + (loan.leakTimeout ?? settings.leakTimeout)
}

const isInLoop = ({ kind, state, monitor, background }: Parts, { tally }: CallerLoan): boolean => {
  const enough = background.now() - monitor.sawLoopAt < LOOP_MEMORY ? FIRST_BORROWS : MANY_BORROWS
  if (!tally || tally.borrows < enough || (tally.ended === 0 && enough === MANY_BORROWS)) return false
  const roundTrip = Math.min(...state.loans.flatMap(({ lent }) => (lent ? kind.roundTrip!(lent.connection) : [])))
  return tally.heldMillis / Math.max(1, tally.ended) <= roundTrip + (tally.isCertain ? QUICK_IN_REQUEST : QUICK_IN_LOOP)
}

/** How many statements the loan, or the request whose loop it is in, has sent. */
const reportRepeats = (
  parts: Parts,
  loan: CallerLoan,
  statements: number | undefined,
  repeated: () => string | undefined
): Pick<SitedLoan, "statements" | "repeatedStatement" | "isInLoop"> => {
  const loops = isInLoop(parts, loan)
  const repeatedStatement = loops || (statements ?? 0) >= MANY_STATEMENTS ? repeated() : undefined
  return {
    statements: loops ? loan.tally!.borrows : statements,
    ...(repeatedStatement && { repeatedStatement }),
    isInLoop: loops
  }
}

export const reportLoan = (parts: Parts, loan: CallerLoan, waiter: CallerLoan | undefined, now: number): SitedLoan => {
  const activity = loan.lent && parts.kind.activity?.(loan.lent.connection)
  const isLeak = leaksAt(parts, loan, now) <= now
  return {
    ...(loan.laneName && { lane: loan.laneName }),
    site: describeLoanSite(loan.site, activity?.statementSite, activity?.latestStatement()),
    caller: describeCaller(loan.site),
    span: spanName(loan.lent?.span),
    route: routeOf(loan.lent?.span, loan.owner),
    heldMillis: now - loan.since,
    queryMillis: activity?.queryMillis(now),
    inTransaction: activity?.inTransaction(),
    statement: activity?.runningStatement(),
    ...reportRepeats(parts, loan, activity?.statements, () => activity?.repeatedStatement()),
    stepMillis: now - (activity?.runningSince ?? Math.max(loan.since, activity?.activeAt(now) ?? 0)),
    mayWaitForLock: activity?.mayWaitForLock === true,
    waitsForAnother: waiter !== undefined,
    waitsAt: waiter && describeSite(waiter.site),
    isLeak,
    isKept: activity?.isKept === true || loan.leakTimeout === Infinity
  }
}

/** A batch is reported as one loan for each of its callers. */
const reportCallers = (
  parts: Parts,
  loan: CallerLoan,
  waiter: CallerLoan | undefined,
  now: number
): Array<SitedLoan> => {
  const report = reportLoan(parts, loan, waiter, now)
  const callers = loan.batch?.callers
  if (!callers) return [report]
  return callers.map((caller) => {
    const { site, owner, pendingRead } = caller
    const [statement, span] = [parts.kind.batching!.describe(pendingRead!.read), owner && spanOf(owner)]
    const origin = { site: describeSite(site, statement), caller: describeCaller(site) }
    const route = routeOf(span, owner)
    const repeats = reportRepeats(parts, caller, 1, () => statement)
    return { ...report, ...origin, ...repeats, span: spanName(span), route, statement, sharedBy: callers.length }
  })
}

export const reportSpending = (parts: Parts): Spender => {
  const { state, settings, background } = parts
  const loans = state.loans.flatMap((loan) => reportCallers(parts, loan, undefined, background.now()))
  return {
    pool: settings.name,
    connections: state.share!.permits,
    connecting: state.connecting,
    holders: groupByLine(loans, loans)
  }
}

/** It looks only at the lanes that hold or reserve a connection, since there may be thousands that wait. */
const reportLanes = ({ state }: Parts, waiting: Lane<CallerLoan> | undefined): Pick<Evidence, "lanes" | "capped"> => {
  const { lanes, limits, slots } = state
  if (lanes.named.size === 0 && !limits.lanes && !waiting?.name) return {}
  const holding = [...slots].flatMap(({ lane }) => lane?.name ?? [])
  const names = new Set([...holding, ...lanes.withReserve, ...(waiting ? [waiting.name] : [])])
  const report = ({ name, held, waiting, reserve, max }: Lane<CallerLoan>): LaneReport => ({
    lane: publicName(name),
    held,
    pending: waiting,
    reserve,
    max: Math.min(max, limits.maxSize)
  })
  const all = [...names].map((name) => report(lanes.find(name))).sort((a, b) => b.held - a.held)
  const own = waiting && all.find(({ lane }) => lane === publicName(waiting.name))
  return { lanes: { all, waiting: own }, capped: waiting?.isAtMax ? own : undefined }
}

/**
 * Diagnoses the pool as it is now. `turningAway` is true when the diagnosis is for the error of a refused caller, and `lane` is
 * that caller's.
 */
export const readDiagnosis = (
  parts: Parts,
  turningAway: boolean,
  lane: Lane<CallerLoan> | undefined = parts.state.waiters.oldest?.lane
): Diagnosis => {
  const { state, settings, budget, monitor } = parts
  const now = parts.background.now()
  const blockedOn = new Map<Loan, CallerLoan>()
  const untraced: Array<CallerLoan> = []
  for (const waiter of state.waiters) {
    const isRecorded = waiter.site && !(waiter.site instanceof Unrecorded)
    if (!waiter.owner && isRecorded && untraced.length < TRACED_WAITERS) untraced.push(waiter)
    for (let loan = waiter.outer; loan; loan = loan.outer) {
      // A loan that was a leak before the wait began is not held up by it.
      if (waiter.since - loan.since < settings.leakTimeout) blockedOn.set(loan, waiter)
    }
  }
  const isHeldBack = lane !== undefined && !state.lanes.mayHave(lane, state.limits.maxSize)
  const seesQueries = parts.kind.activity !== undefined
  const stall = state.clock.latest
  const spansStall = (heldMillis: number, endedAt: number): boolean =>
    stall !== undefined && endedAt >= stall.endedAt && endedAt - heldMillis < stall.endedAt
  const notable = monitor.load.recentNotable(now).filter(({ heldMillis, endedAt }) => !spansStall(heldMillis, endedAt))
  const lineOf = (site: string, caller: string | undefined): string => `${site} ${caller}`
  const earlier = new Map(
    notable
      .filter(({ site }) => !(site instanceof Unrecorded))
      .map(({ site, heldMillis, queryMillis, repeats }) => [
        lineOf(describeSite(site), describeCaller(site)),
        { heldMillis, queryMillis: seesQueries ? queryMillis : undefined, ...repeats }
      ])
  )
  const starved = turningAway || (state.lent > 0 && state.waiters.size > 0)
  const locks = starved ? parts.kind.locks?.() : undefined
  const loans = state.loans.flatMap((loan) => {
    const connection = loan.lent?.connection
    const waits = connection !== undefined && locks?.waits(connection) && { waitsForLock: true as const }
    const mayBlock = connection !== undefined && connection === locks?.root
    return reportCallers(parts, loan, blockedOn.get(loan), now).map((report) => ({
      ...report,
      ...waits,
      isBlocker: mayBlock && report.site === locks!.chain!.blocker.site
    }))
  })
  return diagnose({
    ...reportLanes(parts, lane),
    loans: loans.map((loan) => ({ ...loan, earlier: earlier.get(lineOf(loan.site, loan.caller)) })),
    locks,
    load: monitor.load.summary(now),
    ended: notable.filter(({ heldMillis }) => heldMillis >= LONG_HOLD),
    maxSize: state.limits.maxSize,
    ceiling: settings.databaseCores && settings.databaseCores * 2 + settings.databaseDisks,
    untracedWaits: [...new Set(untraced.map(({ site }) => describeSite(site)))],
    seesQueries,
    isFilling: hasRoom(parts) && !isHeldBack && state.connecting + state.checking > 0,
    isAtMaxSize: state.open + state.lanes.unused >= state.limits.maxSize,
    stalledMillis: stall && now - stall.endedAt < LONG_HOLD ? stall.millis : undefined,
    closed: state.closed,
    suspended: state.suspended,
    starved,
    budget:
      budget && state.share!.queue && state.demand > 0 && !isHeldBack
        ? { maxSize: budget.maxSize, keptFree: budget.maxSize - budget.core.used, spenders: budget.spenders() }
        : undefined,
    outage: findOutage(parts, now, turningAway)
  })
}

export const readStats = (parts: Parts): Stats => {
  const { state, monitor } = parts
  return {
    name: parts.settings.name,
    total: state.open,
    idle: state.idle.length,
    active: state.lent,
    checking: state.checking,
    connecting: state.connecting,
    closing: state.slots.size - state.open - state.connecting,
    pending: state.waiters.size,
    maxSize: state.limits.maxSize,
    minSize: state.limits.minSize,
    suspended: state.suspended,
    ready:
      !state.closed &&
      !parts.kind.isDown?.() &&
      (state.open > 0 || state.suspended || !findOutage(parts, parts.background.now(), false)),
    ...monitor.totals
  }
}
