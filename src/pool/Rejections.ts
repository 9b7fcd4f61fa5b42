import type { Lane } from "../core/Lane.js"
import type { Loan, Rejection } from "../core/model.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import { describeLane } from "../diagnostics/lanes.js"
import { describeSite } from "../diagnostics/site.js"
import { describeConnectFailure, describeError, formatMillis } from "../diagnostics/words.js"
import { type ConnectionPoolError, ConnectError, DeadlockError, PoolClosedError } from "./errors.js"
import { WaitQueueFullError, WaitTimeoutError } from "./errors.js"
import { currentFailure, readDiagnosis } from "./inspect.js"
import type { CallerLoan, Parts } from "./parts.js"
import { NOTICEABLE_WAIT, type Recorder } from "./Recorder.js"

/** How long a diagnosis is reused, and how long if it shows no cause yet, or the long loans that it blames have all ended. */
const LIFETIME = 1_000
const SHORT_LIFETIME = 100

/** One diagnosis, with the errors made from it. */
interface CachedDiagnosis {
  readonly at: number
  readonly diagnosis: Diagnosis
  readonly errors: Map<string, ConnectionPoolError>
}

/** There may be a lane for each of thousands of tenants, so only so many errors are kept. */
const MOST_ERRORS = 100

const laneField = ({ name }: Lane<CallerLoan>): { lane?: string } => (name ? { lane: name } : {})
const forLane = ({ name }: Lane<CallerLoan>): string => (name ? ` for ${describeLane(name)}` : "")

const errorOnce = ({ errors }: CachedDiagnosis, key: string, make: () => ConnectionPoolError): ConnectionPoolError => {
  const error = errors.get(key) ?? make()
  if (errors.size < MOST_ERRORS) errors.set(key, error)
  return error
}

/** A lane at its `max` has only itself to blame. All others wait for the same reason. */
const causeOf = ({ isAtMax, name }: Lane<CallerLoan>): string | undefined => (isAtMax ? name : undefined)

export const connectError = (pool: string, cause: unknown): ConnectError =>
  new ConnectError({
    pool,
    cause,
    message: `Pool "${pool}" could not connect: ${cause instanceof WaitTimeoutError ? `${describeError(cause)}.` : describeConnectFailure(cause)}`
  })

/** Makes the errors that turn callers away. A diagnosis is costly, so all errors within a second reuse one. */
export class Rejections {
  /** By `causeOf` their lanes. */
  private cached: Map<string | undefined, CachedDiagnosis> | undefined = undefined

  constructor(
    private readonly parts: Parts,
    private readonly recorder: Recorder
  ) {}

  /** Call it before expired waiters leave the queue: they are part of the evidence. */
  examine(now: number, lane: Lane<CallerLoan>): CachedDiagnosis {
    const all = (this.cached ??= new Map<string | undefined, CachedDiagnosis>())
    const isFresh = (cached: CachedDiagnosis): boolean => this.isFresh(cached, now)
    const known = all.get(causeOf(lane))
    if (known && isFresh(known)) return known
    for (const [cause, cached] of all) if (!isFresh(cached)) all.delete(cause)
    const made = { at: now, diagnosis: readDiagnosis(this.parts, true, lane), errors: new Map() }
    all.set(causeOf(lane), made)
    return made
  }

  /** More is known now, so the next error gets a new diagnosis. */
  forget(): void {
    this.cached = undefined
  }

  errorFor(loan: CallerLoan, why: Rejection): ConnectionPoolError {
    const { settings, state } = this.parts
    const lane = state.lanes.find(loan.laneName)
    if (why === "timeout") return this.timedOut(loan, lane)
    if (why === "closed" || (why === "full" && state.closed)) return this.closed()
    if (why === "deadlock") return this.deadlocked(loan, lane)
    if (why === "unreachable") return connectError(settings.name, state.backoff.failure?.cause)
    const full = (): string => `is full${forLane(lane)} (maxSize ${state.limits.maxSize}, maxWait ${settings.maxWait})`
    const overloaded = (): string =>
      `is overloaded${forLane(lane)}. Callers have been timing out or giving up, and a newcomer would wait ` +
      `${formatMillis(state.overload.expectedWait(lane, this.parts.background.now()))} behind ${state.overload.ahead(lane)} others`
    return this.refusal(why, lane, why === "full" ? full : overloaded)
  }

  /**
   * Records a waiter that was interrupted, as by its own timeout. It gets no error from the pool, but was not served.
   */
  abandoned(loan: CallerLoan): void {
    const { state, background } = this.parts
    const now = background.now()
    if (now - loan.since < NOTICEABLE_WAIT || state.suspended || state.closed) return
    const { diagnosis } = this.examine(now, loan.lane)
    const caller = loan.laneName ? `a caller of ${describeLane(loan.laneName)}` : "a caller"
    const message = this.explain(`lost ${caller} that gave up after ${formatMillis(now - loan.since)}`, diagnosis)
    this.recorder.report("abandoned", diagnosis, message, now)
  }

  private isFresh({ at, diagnosis: { verdict } }: CachedDiagnosis, now: number): boolean {
    if (now - at < SHORT_LIFETIME) return true
    if (now - at >= LIFETIME || verdict === "full") return false
    if (!/^(held-idle|held-long|slow-queries|leak)$/.test(verdict)) return true
    return this.parts.state.loans.some(({ since }) => since <= at)
  }

  private refusal(why: Rejection, lane: Lane<CallerLoan>, what: () => string): ConnectionPoolError {
    const { settings, monitor, background } = this.parts
    const cached = this.examine(background.now(), lane)
    const { diagnosis } = cached
    monitor.turnedAway("refusals", lane)
    const make = (): ConnectionPoolError =>
      new WaitQueueFullError({ pool: settings.name, ...laneField(lane), message: this.explain(what(), diagnosis) })
    return this.reported("refusals", errorOnce(cached, `${why} ${lane.name}`, make), diagnosis)
  }

  private timedOut(loan: CallerLoan, lane: Lane<CallerLoan>): ConnectionPoolError {
    const { settings, monitor, background, state } = this.parts
    const now = background.now()
    const cached = this.examine(now, lane)
    const { diagnosis } = cached
    const waited = loan.timeout === "patient" ? Math.floor((now - loan.since) / 1_000) * 1_000 : 0
    const timeout = Math.max(state.waiters.timeoutOf(loan), waited)
    monitor.turnedAway("timeouts", lane)
    monitor.waitedInVain(now - loan.since)
    const make = (): ConnectionPoolError => {
      const failure = currentFailure(this.parts, now)
      const message = this.explain(
        `had no connection to lend${forLane(lane)} within ${formatMillis(timeout)}`,
        diagnosis
      )
      const cause = failure && { cause: failure.cause }
      return new WaitTimeoutError({ pool: settings.name, ...laneField(lane), message, diagnosis, ...cause })
    }
    return this.reported("timeouts", errorOnce(cached, `${timeout} ${lane.name}`, make), diagnosis, loan.since)
  }

  private closed(): PoolClosedError {
    const pool = this.parts.settings.name
    const message = `Pool "${pool}" is closed. Use it only while the scope or layer that made it is open.`
    return new PoolClosedError({ pool, message })
  }

  private deadlocked(loan: CallerLoan, lane: Lane<CallerLoan>): DeadlockError {
    const { settings, state } = this.parts
    const pool = settings.name
    let holder: Loan | undefined = loan.outer
    while (holder && holder.slot?.blockedOn !== loan) holder = holder.outer
    const [heldAt, askedAt] = [describeSite((holder as CallerLoan | undefined)?.site), describeSite(loan.site)]
    const isFull = state.lent >= state.limits.maxSize
    const isOfBudget = !isFull && state.lanes.mayHave(lane, state.limits.maxSize)
    const which = isOfBudget ? " that its budget allows" : isFull ? "" : ` that ${describeLane(lane.name)} may have`
    const remedy =
      holder?.pool === state
        ? "Pass the first connection down instead of borrowing again."
        : `Release the first before borrowing from another pool${isOfBudget ? ", or raise this one's minSize, which the budget keeps for it" : ""}.`
    const message =
      `Pool "${pool}" is deadlocked: every connection${which} is held by a fiber that waits for another. ` +
      `This one holds a connection from ${heldAt} and asked again at ${askedAt}. ${remedy}`
    const diagnosis: Diagnosis = { ...readDiagnosis(this.parts, true, lane), verdict: "nested-acquire", message }
    this.recorder.report("deadlock", diagnosis, message, this.parts.background.now())
    return new DeadlockError({ pool, ...laneField(lane), heldAt, askedAt, message })
  }

  private explain(what: string, diagnosis: Diagnosis): string {
    return `Pool "${this.parts.settings.name}" ${what}. [${diagnosis.verdict}] ${diagnosis.message}`
  }

  /** Logs the error too, since an HTTP handler may turn it into a bare 503 that tells whoever is on call nothing. */
  private reported(
    how: "timeouts" | "refusals",
    error: ConnectionPoolError,
    diagnosis: Diagnosis,
    since?: number
  ): ConnectionPoolError {
    this.recorder.report(how, diagnosis, error.message, this.parts.background.now(), since)
    return error
  }
}
