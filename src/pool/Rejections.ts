import type { Rejection } from "../core/model.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import { describeSite } from "../diagnostics/site.js"
import { describeConnectFailure, describeError, formatMillis } from "../diagnostics/words.js"
import { type ConnectionPoolError, ConnectError, DeadlockError, PoolClosedError } from "./errors.js"
import { WaitQueueFullError, WaitTimeoutError } from "./errors.js"
import { currentFailure, readDiagnosis } from "./inspect.js"
import type { CallerLoan, Parts } from "./parts.js"
import { NOTICEABLE_WAIT, type Recorder } from "./Recorder.js"

/**
 * How long a diagnosis is reused. The verdict "full" means that the cause does not show yet, so it is renewed sooner.
 */
const lifetimeOf = ({ verdict }: Diagnosis): number => (verdict === "full" ? 100 : 1_000)

/** One diagnosis, with the errors made from it. */
interface CachedDiagnosis {
  readonly at: number
  readonly diagnosis: Diagnosis
  readonly errors: Map<string | number, ConnectionPoolError>
}

export const connectError = (pool: string, cause: unknown): ConnectError =>
  new ConnectError({
    pool,
    cause,
    message: `Pool "${pool}" could not connect: ${cause instanceof WaitTimeoutError ? `${describeError(cause)}.` : describeConnectFailure(cause)}`
  })

/** Makes the errors that turn callers away. A diagnosis is costly, so all errors within a second reuse one. */
export class Rejections {
  private cached: CachedDiagnosis | undefined = undefined

  constructor(
    private readonly parts: Parts,
    private readonly recorder: Recorder
  ) {}

  /** Call it before expired waiters leave the queue: they are part of the evidence. */
  examine(now: number): CachedDiagnosis {
    if (!this.cached || now - this.cached.at >= lifetimeOf(this.cached.diagnosis)) {
      this.cached = { at: now, diagnosis: readDiagnosis(this.parts, true), errors: new Map() }
    }
    return this.cached
  }

  queueFull(): ConnectionPoolError {
    const { settings, state, monitor, background } = this.parts
    if (state.closed) return this.closed()
    monitor.arrived(background.now())
    return this.refusal("full", () => `is full (maxSize ${state.limits.maxSize}, maxWait ${settings.maxWait})`)
  }

  errorFor(loan: CallerLoan, why: Rejection): ConnectionPoolError {
    const { settings, state } = this.parts
    const { shedding, waiters, slots } = state
    if (why === "timeout") return this.timedOut(loan)
    if (why === "closed") return this.closed()
    if (why === "deadlock") return this.deadlocked(loan)
    if (why === "unreachable") return connectError(settings.name, state.backoff.failure?.cause)
    const overloaded = (): string =>
      `is overloaded. Callers have been timing out or giving up, and ` +
      `a newcomer would wait ${formatMillis(shedding.expectedWait(waiters.size, slots.size))} behind ${waiters.size} others`
    return this.refusal("shed", overloaded)
  }

  /**
   * Records a waiter that was interrupted, as by its own timeout. It gets no error from the pool, but was not served.
   */
  abandoned(loan: CallerLoan): void {
    const { state, background } = this.parts
    const now = background.now()
    if (now - loan.since < NOTICEABLE_WAIT || state.suspended || state.closed) return
    const { diagnosis } = this.examine(now)
    const message = this.explain(`lost a caller that gave up after ${formatMillis(now - loan.since)}`, diagnosis)
    this.recorder.report("abandoned", diagnosis, message, now)
  }

  private refusal(key: string, what: () => string): ConnectionPoolError {
    const { settings, monitor, background } = this.parts
    const { errors, diagnosis } = this.examine(background.now())
    monitor.count("refusals")
    if (!errors.has(key))
      errors.set(key, new WaitQueueFullError({ pool: settings.name, message: this.explain(what(), diagnosis) }))
    return this.reported("refusals", errors.get(key)!, diagnosis)
  }

  private timedOut(loan: CallerLoan): ConnectionPoolError {
    const { settings, monitor, background, state } = this.parts
    const now = background.now()
    const { errors, diagnosis } = this.cached ?? this.examine(now)
    const waited = loan.timeout === "patient" ? Math.floor((now - loan.since) / 1_000) * 1_000 : 0
    const timeout = Math.max(state.waiters.timeoutOf(loan), waited)
    monitor.count("timeouts")
    monitor.waitedInVain(now - loan.since)
    if (!errors.has(timeout)) {
      const failure = currentFailure(this.parts, now)
      const message = this.explain(`had no connection to lend within ${formatMillis(timeout)}`, diagnosis)
      const fields = { pool: settings.name, message, diagnosis, ...(failure && { cause: failure.cause }) }
      errors.set(timeout, new WaitTimeoutError(fields))
    }
    return this.reported("timeouts", errors.get(timeout)!, diagnosis, loan.since)
  }

  private closed(): PoolClosedError {
    const pool = this.parts.settings.name
    const message = `Pool "${pool}" is closed. Use it only while the scope or layer that made it is open.`
    return new PoolClosedError({ pool, message })
  }

  private deadlocked(loan: CallerLoan): DeadlockError {
    const pool = this.parts.settings.name
    const heldAt = describeSite(this.parts.state.loans.find((holder) => holder.slot?.blockedOn === loan)?.site)
    const askedAt = describeSite(loan.site)
    const message =
      `Pool "${pool}" is deadlocked: every connection is held by a fiber that waits for another. ` +
      `This one holds a connection from ${heldAt} and asked again at ${askedAt}. ` +
      "Pass the first connection down instead of borrowing again."
    const diagnosis: Diagnosis = { ...readDiagnosis(this.parts, true), verdict: "nested-acquire", message }
    this.recorder.report("deadlock", diagnosis, message, this.parts.background.now())
    return new DeadlockError({ pool, heldAt, askedAt, message })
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
