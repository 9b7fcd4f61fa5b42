import type { Rejection } from "../core/model.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import { describeSite } from "../diagnostics/site.js"
import { describeError, formatMillis } from "../diagnostics/words.js"
import { type ConnectionPoolError, ConnectError, DeadlockError, PoolClosedError } from "./errors.js"
import { WaitQueueFullError, WaitTimeoutError } from "./errors.js"
import { throttledWarnings } from "./Background.js"
import { currentFailure, readDiagnosis } from "./inspect.js"
import type { FiberLoan, Parts } from "./parts.js"

const DIAGNOSIS_LIFETIME = 1_000

/** One diagnosis, with the errors made from it. */
interface Episode {
  readonly at: number
  readonly diagnosis: Diagnosis
  readonly timeouts: Map<number, WaitTimeoutError>
  queueFull?: WaitQueueFullError
  shed?: WaitQueueFullError
}

export const connectError = (pool: string, cause: unknown): ConnectError =>
  new ConnectError({
    pool,
    cause,
    message: `Pool "${pool}" could not connect: ${describeError(cause)}. Check that the server is running, and the address and credentials.`
  })

/** Makes the errors that turn callers away. In a storm they share one diagnosis a second and one log line in ten. */
export class Rejections<C, A> {
  private episode: Episode | undefined = undefined
  private readonly warn: (message: string) => void

  constructor(private readonly parts: Parts<C, A>) {
    this.warn = throttledWarnings(parts.background)
  }

  get lastAt(): number {
    return this.episode?.at ?? -Infinity
  }

  /** Call it before expired waiters leave the queue: they are part of the evidence. */
  examine(now: number): Episode {
    if (!this.episode || now - this.episode.at >= DIAGNOSIS_LIFETIME) {
      this.episode = { at: now, diagnosis: readDiagnosis(this.parts, now), timeouts: new Map() }
    }
    return this.episode
  }

  queueFull(): ConnectionPoolError {
    const { settings, state, monitor, background } = this.parts
    if (state.closed) return this.closed()
    const now = background.now()
    const episode = this.examine(now)
    monitor.arrived(now)
    monitor.count("refusals")
    episode.queueFull ??= new WaitQueueFullError({
      pool: settings.name,
      message: this.explain(`is full (maxSize ${state.limits.maxSize}, maxWait ${settings.maxWait})`, episode)
    })
    return episode.queueFull
  }

  errorFor(loan: FiberLoan<C, A>, why: Rejection): ConnectionPoolError {
    switch (why) {
      case "timeout":
        return this.timedOut(loan)
      case "shed":
        return this.shed()
      case "closed":
        return this.closed()
      case "unreachable":
        return connectError(this.parts.settings.name, this.parts.state.backoff.failure?.cause)
      case "deadlock":
        return this.deadlocked(loan)
    }
  }

  private shed(): WaitQueueFullError {
    const { settings, state, monitor, background } = this.parts
    const { shedding, waiters, open } = state
    const episode = this.examine(background.now())
    monitor.count("refusals")
    episode.shed ??= new WaitQueueFullError({
      pool: settings.name,
      message: this.explain(
        `is overloaded. Callers have been timing out or giving up after about ${formatMillis(shedding.patience)}, and ` +
          `a newcomer would wait ${formatMillis(shedding.expectedWait(waiters.size, open))} behind ${waiters.size} others`,
        episode
      )
    })
    return episode.shed
  }

  private timedOut(loan: FiberLoan<C, A>): WaitTimeoutError {
    const { settings, monitor, background, state } = this.parts
    const now = background.now()
    const episode = this.episode ?? this.examine(now)
    const reprieve = loan.timeout === "patient" ? Math.floor((now - loan.since) / 1_000) * 1_000 : 0
    const timeout = Math.max(state.waiters.timeoutOf(loan), reprieve)
    monitor.count("timeouts")
    let error = episode.timeouts.get(timeout)
    if (!error) {
      const failure = currentFailure(this.parts, now)
      error = new WaitTimeoutError({
        pool: settings.name,
        message: this.explain(`had no connection to lend within ${formatMillis(timeout)}`, episode),
        diagnosis: episode.diagnosis,
        ...(failure && { cause: failure.cause })
      })
      episode.timeouts.set(timeout, error)
    }
    return error
  }

  private closed(): PoolClosedError {
    const pool = this.parts.settings.name
    return new PoolClosedError({
      pool,
      message: `Pool "${pool}" is closed. Use it only while the scope or layer that made it is open.`
    })
  }

  private deadlocked(loan: FiberLoan<C, A>): DeadlockError {
    const pool = this.parts.settings.name
    const heldAt = describeSite(this.parts.state.loans.find((holder) => holder.slot?.blockedOn === loan)?.site)
    const askedAt = describeSite(loan.site)
    return new DeadlockError({
      pool,
      heldAt,
      askedAt,
      message: this.logged(
        `Pool "${pool}" is deadlocked: every connection is held by a fiber that waits for another. ` +
          `This one holds a connection from ${heldAt} and asked again at ${askedAt}. ` +
          "Pass the first connection down instead of borrowing again."
      )
    })
  }

  private explain(what: string, { diagnosis }: Episode): string {
    return this.logged(`Pool "${this.parts.settings.name}" ${what}. [${diagnosis.verdict}] ${diagnosis.message}`)
  }

  /** An HTTP handler turns the error into a bare 503, and the partser on call must still see it. */
  private logged(message: string): string {
    this.warn(message)
    return message
  }
}
