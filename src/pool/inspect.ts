import type { Tracer } from "effect"
import { spanOf } from "#effect"
import type { ConnectFailure } from "../core/Backoff.js"
import type { Loan } from "../core/model.js"
import type { Diagnosis, Spender } from "../diagnostics/Diagnosis.js"
import { diagnose, groupByLine, type SitedLoan } from "../diagnostics/diagnose.js"
import { describeSite } from "../diagnostics/site.js"
import { describeError, formatMillis } from "../diagnostics/words.js"
import type { Stats } from "../diagnostics/Stats.js"
import type { CallerLoan, Parts } from "./parts.js"

/** A connect or a wait that has lasted this long is not about to finish. */
const OVERDUE = 1_000
/** A pool that nobody asks makes no new attempt, so its last failure goes out of date. */
const FAILURE_MEMORY = 10_000

export const currentFailure = ({ state }: Parts, now: number): ConnectFailure | undefined => {
  const { failure } = state.backoff
  return failure && (state.connecting > 0 || now - failure.at < FAILURE_MEMORY) ? failure : undefined
}

const findOutage = (parts: Parts, now: number, turningAway: boolean): string | undefined => {
  const { state } = parts
  const failure = currentFailure(parts, now)
  if (failure) return `Connects are failing: ${describeError(failure.cause)}`
  // One that a later connect has overtaken says nothing of the server.
  const connect = [...state.slots].findLast((slot) => slot.phase !== "closing")
  if (connect?.phase === "connecting" && now - connect.choreSince >= OVERDUE) {
    return `A connect has had no answer for ${formatMillis(now - connect.choreSince)}`
  }
  const waited = now - (state.waiters.oldest?.since ?? now)
  if (state.lent === 0 && !state.share?.line && (waited >= OVERDUE || (turningAway && state.waiters.size > 0))) {
    return `No connection is borrowed, yet none became ready in ${formatMillis(waited)}: connects, pings or resets are slow`
  }
  return undefined
}

const nameOf = (span: Tracer.AnySpan | undefined): string | undefined => (span?._tag === "Span" ? span.name : undefined)

export const reportLoan = (parts: Parts, loan: CallerLoan, waitsForAnother: boolean, now: number): SitedLoan => {
  const activity = loan.lent && parts.kind.activity?.(loan.lent.connection)
  return {
    site: describeSite(loan.site, activity?.latestStatement()),
    span: nameOf(loan.lent?.span),
    heldMillis: now - loan.since,
    queryMillis: activity?.queryMillis(now),
    inTransaction: activity?.inTransaction(),
    statement: activity?.runningStatement(),
    waitsForAnother
  }
}

/** A packet is reported as the callers that are in it. */
const reportCallers = (parts: Parts, loan: CallerLoan, waitsForAnother: boolean, now: number): Array<SitedLoan> => {
  const report = reportLoan(parts, loan, waitsForAnother, now)
  const riders = loan.lent?.aboard?.riders
  if (!riders) return [report]
  return riders.map(({ site, owner, ride }) => ({
    ...report,
    site: describeSite(site, parts.kind.packets!.describe(ride!.read)),
    span: nameOf(owner && spanOf(owner)),
    statement: parts.kind.packets!.describe(ride!.read),
    sharedBy: riders.length
  }))
}

export const reportSpending = (parts: Parts): Spender => {
  const { state, settings, background } = parts
  const loans = state.loans.flatMap((loan) => reportCallers(parts, loan, false, background.now()))
  return { pool: settings.name, connections: state.share!.places, holders: groupByLine(loans, loans) }
}

export const readDiagnosis = (parts: Parts, lastRejection: number): Diagnosis => {
  const { state, settings, budget } = parts
  const now = parts.background.now()
  const blocked = new Set<Loan>()
  for (const waiter of state.waiters) {
    for (let loan = waiter.outer; loan; loan = loan.outer) {
      // A loan that was a leak before the wait began is not held up by it.
      if (waiter.since - loan.since < settings.leakTimeout) blocked.add(loan)
    }
  }
  const full = state.lent + state.checking >= state.limits.maxSize
  return diagnose({
    loans: state.loans.flatMap((loan) => reportCallers(parts, loan, blocked.has(loan), now)),
    load: parts.monitor.load.summary(now),
    maxSize: state.limits.maxSize,
    leakTimeout: settings.leakTimeout,
    ceiling: settings.databaseCores && settings.databaseCores * 2 + settings.databaseDisks,
    seesQueries: parts.kind.activity !== undefined,
    suspended: state.suspended,
    starved: state.lent > 0 && (state.waiters.size > 0 || (full && now - lastRejection < FAILURE_MEMORY)),
    budget: budget && state.share!.line && { maxSize: budget.maxSize, spenders: budget.spenders() },
    outage: findOutage(parts, now, now - lastRejection < OVERDUE)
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
    ready: !state.closed && (state.open > 0 || state.suspended || !findOutage(parts, parts.background.now(), false)),
    ...monitor.totals
  }
}
