import { Effect, Fiber as Fibers } from "effect"
import { type Fiber, holdTestClock, interruptSoon, makeLatch } from "#effect"
import { describeLoan } from "../diagnostics/diagnose.js"
import { nextTurn, supervise } from "./fibers.js"
import { reportLoan } from "./inspect.js"
import type { Parts } from "./parts.js"
import type { Rejections } from "./Rejections.js"

/** Timers are this imprecise. */
const ON_TIME = 5

/** The pool's supervised fibers, and one step of each. A pool with no connection and no caller has none of them. */
export class Timers {
  /** Opened when something falls due before `alarmAt`, the time that the alarm sleeps until. */
  private readonly earlier = makeLatch()
  private alarmAt = Infinity
  private readonly stirred = makeLatch()
  private parked = false
  private readonly steps = new Map<string, () => Effect.Effect<void>>()
  private fibers: Array<Fiber> | undefined = undefined

  constructor(private readonly parts: Parts) {}

  add(name: string, step: () => Effect.Effect<void>): void {
    this.steps.set(name, step)
    this.fibers?.push(this.parts.background.fork(supervise(name, step())))
  }

  /** For the end of the pool's scope. */
  stop(): Effect.Effect<void> {
    this.steps.clear()
    return Fibers.interruptAll(this.fibers ?? [])
  }

  /** Wakes the timers that a change of the state concerns. */
  review(): void {
    const { state, background } = this.parts
    if (state.rest()) {
      for (const fiber of this.fibers ?? []) interruptSoon(fiber)
      if (this.fibers) this.parts.kind.rest?.()
      this.fibers = undefined
      return
    }
    this.fibers ??= [...this.steps].map(([name, step]) => background.fork(supervise(name, step())))
    if (this.parked && state.lent + state.connecting > 0) {
      this.parked = false
      this.stirred.open()
    }
    if (state.due >= this.alarmAt) return
    this.alarmAt = state.due
    this.earlier.open()
  }

  /** Ends with the next loan or connect. The timers wait here, so that a pool at rest does nothing. */
  readonly stirring: Effect.Effect<void> = Effect.suspend(() => {
    const { state } = this.parts
    if (state.lent + state.connecting > 0) return Effect.void
    this.parked = true
    this.stirred.close()
    return this.stirred.await
  })

  /** Sleeps until the earliest deadline of any waiter, connection or retry. One timer serves them all. */
  alarm(rejections: Rejections): Effect.Effect<void> {
    const { state, background, kind, transition } = this.parts
    const ring = Effect.suspend(() => {
      let left = 0
      transition((now) => {
        if (state.expired(now)) rejections.examine(now)
        state.tick(now)
        this.alarmAt = state.due
        this.earlier.close()
        left = Math.ceil(state.due - now)
      })
      return left === Infinity ? this.earlier.await : Effect.ignore(Effect.timeout(this.earlier.await, left))
    })
    // Timers run before sockets are read, so after any delay the replies that are already there come first.
    const soon = Effect.suspend(() =>
      background.now() - this.alarmAt > ON_TIME ? Effect.andThen(nextTurn, ring) : ring
    )
    return kind.roundTrip ? holdTestClock(() => state.slots.size > state.idle.length + state.lent, soon) : soon
  }

  readonly pingIdle: Effect.Effect<void> = Effect.sync(() =>
    this.parts.transition((now) => this.parts.state.heartbeat(now))
  )

  heartbeat(): Effect.Effect<void> {
    const { state, settings } = this.parts
    const open = Effect.suspend(() => (state.slots.size > 0 ? Effect.void : this.stirring))
    return Effect.andThen(open, Effect.delay(this.pingIdle, settings.heartbeatInterval))
  }

  /**
   * Reports the loans that are overdue, then sleeps until the next could be. A loan made meanwhile falls due later
   * still, so a borrower has to wake this fiber only after a whole period without one.
   */
  leaks(): Effect.Effect<void> {
    const { parts, stirring } = this
    const { leakTimeout, name } = parts.settings
    return Effect.gen(function* () {
      const now = parts.background.now()
      const { borrows } = parts.monitor.totals
      const warnings: Array<string> = []
      let next = now + leakTimeout
      for (const loan of parts.state.loans) {
        if (loan.since + leakTimeout > now) next = Math.min(next, loan.since + leakTimeout)
        if (loan.since + leakTimeout > now || !loan.lent || loan.lent.leaked) continue
        loan.lent.leaked = true
        parts.monitor.count("leaks")
        const report = reportLoan(parts, loan, false, now)
        warnings.push(
          `Possible leak in pool "${name}": ${report.site} has held a connection ${describeLoan(report)}. ` +
            "Release it sooner, or raise leakTimeout if this is meant to take so long."
        )
      }
      yield* Effect.forEach(warnings, (warning) => Effect.logWarning(warning))
      yield* Effect.sleep(Math.ceil(next - now))
      if (parts.monitor.totals.borrows === borrows) yield* stirring
    })
  }
}
