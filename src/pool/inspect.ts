import type { ConnectFailure } from "../core/Backoff.js"
import type { Loan } from "../core/model.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import { diagnose, type SitedLoan } from "../diagnostics/diagnose.js"
import { describeSite } from "../diagnostics/site.js"
import { describeError, formatMillis } from "../diagnostics/words.js"
import type { Stats } from "../diagnostics/Stats.js"
import type { Engine } from "./Engine.js"
import type { FiberLoan } from "./FiberLoan.js"

/** A connect or a wait that has lasted this long is not about to finish. */
const OVERDUE = 1_000
/** A pool that nobody asks makes no new attempt, so its last failure goes out of date. */
const FAILURE_MEMORY = 10_000

export const currentFailure = <C, A>({ state }: Engine<C, A>, now: number): ConnectFailure | undefined => {
  const { failure } = state.backoff
  return failure && (state.connecting > 0 || now - failure.at < FAILURE_MEMORY) ? failure : undefined
}

const findOutage = <C, A>(engine: Engine<C, A>, now: number, turningAway: boolean): string | undefined => {
  const { state } = engine
  const failure = currentFailure(engine, now)
  if (failure) return `Connects are failing: ${describeError(failure.cause)}`
  // One that a later connect has overtaken says nothing of the server.
  const connect = [...state.slots].findLast((slot) => slot.phase !== "closing")
  if (connect?.phase === "connecting" && now - connect.choreSince >= OVERDUE) {
    return `A connect has had no answer for ${formatMillis(now - connect.choreSince)}`
  }
  const waited = now - (state.waiters.oldest?.since ?? now)
  if (state.lent === 0 && (waited >= OVERDUE || (turningAway && state.waiters.size > 0))) {
    return `No connection is borrowed, yet none became ready in ${formatMillis(waited)}: connects, pings or resets are slow`
  }
  return undefined
}

export const reportLoan = <C, A>(
  engine: Engine<C, A>,
  loan: FiberLoan<C, A>,
  waitsForAnother: boolean,
  now: number
): SitedLoan => {
  const activity = loan.held && engine.kind.activity?.(loan.held.connection)
  return {
    site: describeSite(loan.site),
    span: loan.held?.span?._tag === "Span" ? loan.held.span.name : undefined,
    heldMillis: now - loan.since,
    queryMillis: activity?.queryMillis(now),
    inTransaction: activity?.inTransaction(),
    statement: activity?.runningStatement(),
    waitsForAnother
  }
}

export const readDiagnosis = <C, A>(engine: Engine<C, A>): Diagnosis => {
  const { state, settings } = engine
  const now = engine.background.now()
  const blocked = new Set<Loan>()
  for (const waiter of state.waiters) {
    for (let loan = waiter.outer; loan; loan = loan.outer) {
      // A loan that was a leak before the wait began is not held up by it.
      if (waiter.since - loan.since < settings.leakTimeout) blocked.add(loan)
    }
  }
  const full = state.lent + state.checking >= state.limits.maxSize
  return diagnose({
    loans: state.loans.map((loan) => reportLoan(engine, loan, blocked.has(loan), now)),
    load: engine.load.summary(now),
    maxSize: state.limits.maxSize,
    leakTimeout: settings.leakTimeout,
    ceiling: settings.sizeCeiling,
    seesQueries: engine.kind.activity !== undefined,
    suspended: state.suspended,
    starved: state.lent > 0 && (state.waiters.size > 0 || (full && now - engine.lastTurnedAway < FAILURE_MEMORY)),
    outage: findOutage(engine, now, now - engine.lastTurnedAway < OVERDUE)
  })
}

export const readStats = <C, A>(engine: Engine<C, A>): Stats => {
  const { state, meters } = engine
  return {
    name: engine.settings.name,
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
    ready: !state.closed && (state.open > 0 || state.suspended || !findOutage(engine, engine.background.now(), false)),
    borrows: meters.waitTime.count,
    releases: meters.useTime.count,
    timeouts: meters.timeouts.count,
    refusals: meters.refusals.count,
    leaks: meters.leaks.count,
    opened: meters.createTime.count,
    closed: Object.values(meters.closes).reduce((total, tally) => total + tally.count, 0),
    connectFailures: meters.connectFailures.count,
    waitMillis: meters.waitTime.sum,
    holdMillis: meters.useTime.sum
  }
}
