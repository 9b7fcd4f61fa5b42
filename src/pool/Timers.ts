import { Effect, Fiber as Fibers } from "effect"
import { type Fiber, holdTestClock, interruptSoon } from "#effect"
import type { Batcher } from "../batch/Batcher.js"
import { describeLoan } from "../diagnostics/describeLoan.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import { nextTurn, supervise } from "./fibers.js"
import { leaksAt, readDiagnosis, reportLoan } from "./inspect.js"
import { Latch } from "./Latch.js"
import type { CallerLoan, Parts } from "./parts.js"
import type { Recorder } from "./Recorder.js"
import type { Rejections } from "./Rejections.js"

/** A timer may fire this late even in an idle process. */
const ON_TIME = 5

/**
 * The pool's supervised fibers, such as the alarm, the heartbeat and the leak timer. Each repeats one step for ever. A
 * pool with no connection and no caller runs none of them.
 */
export class Timers {
  /** Opened when something falls due before `alarmAt`, the time that the alarm sleeps until. */
  private readonly earlier = new Latch()
  private alarmAt = Infinity
  /** Opened by each change that leaves a loan or a connect under way. */
  private readonly active = new Latch()
  /** Opened by each change that leaves callers waiting or turned away. */
  private starved: Latch | undefined = undefined
  private leakAlarm: Latch | undefined = undefined
  private leaksAt = Infinity
  private readonly steps = new Map<string, () => Effect.Effect<void>>()
  private fibers: Array<Fiber> | undefined = undefined

  constructor(
    private readonly parts: Parts,
    readonly recorder: Recorder
  ) {}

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
    if (state.tryToSleep() && !this.recorder.isOpen) return this.stopUntilNeeded()
    this.fibers ??= [...this.steps].map(([name, step]) => background.fork(supervise(name, step())))
    if (state.waiters.size > 0 && this.recorder.isAsleep && !this.recorder.isOpen && !state.suspended)
      this.recorder.wake()
    if (state.lent + state.connecting > 0) this.active.open()
    if (state.waiters.size > 0) this.starved?.open()
    if (state.due >= this.alarmAt) return
    this.alarmAt = state.due
    this.wakeAlarm()
  }

  /** For a caller that has been turned away without waiting. */
  wakeIfStarved(): void {
    this.starved?.open()
  }

  /** Ends with the next change that leaves callers waiting or turned away. */
  get nextStarvation(): Effect.Effect<void> {
    return Effect.suspend(() => (this.starved = new Latch()).await)
  }

  /** Has the alarm work out again how long to sleep. */
  wakeAlarm(): void {
    this.earlier.open()
  }

  /** Ends the fibers and drops caches, so that each of thousands of unused pools is small. */
  private stopUntilNeeded(): void {
    const { kind, monitor, budget } = this.parts
    if (!this.fibers) return
    for (const fiber of this.fibers) interruptSoon(fiber)
    kind.rest?.()
    monitor.shrink(budget !== undefined)
    this.leakAlarm = undefined
    this.fibers = undefined
  }

  /** Ends with the next change that leaves a loan or a connect. */
  private readonly nextChange: Effect.Effect<void> = Effect.suspend(() => {
    this.active.close()
    return this.active.await
  })

  /** Ends when there is a loan or a connect. Periodic timers wait here, so that an unused pool does no work. */
  readonly untilActive: Effect.Effect<void> = Effect.suspend(() =>
    this.parts.state.lent + this.parts.state.connecting > 0 ? Effect.void : this.nextChange
  )

  /** Does what is due, then sleeps until the earliest deadline of any waiter, connection, retry or batch. */
  alarm(rejections: Rejections, batcher: Batcher<CallerLoan> | undefined): Effect.Effect<void> {
    const { state, background, kind, transition } = this.parts
    const ring = Effect.suspend(() => {
      let left = 0
      transition((now) => {
        const expired = state.expired(now)
        if (expired) rejections.examine(now, expired.lane)
        state.tick(now)
        batcher?.tick(now)
        this.alarmAt = Math.min(state.due, batcher?.due ?? Infinity)
        this.earlier.close()
        left = Math.ceil(this.alarmAt - now)
      })
      return left === Infinity ? this.earlier.await : Effect.ignore(Effect.timeout(this.earlier.await, left))
    })
    // Node runs timers before it reads sockets. So a late alarm first lets the replies that have arrived be read.
    const soon = Effect.suspend(() =>
      background.now() - this.alarmAt > ON_TIME ? Effect.andThen(nextTurn, ring) : ring
    )
    // The batcher looks every few milliseconds, which is too often to hold a test's clock for.
    const isBatcherLook = (now: number): boolean => batcher !== undefined && batcher.due <= now && now < state.due
    const awaitsServer = (): boolean =>
      state.slots.size > state.idle.length + state.lent && !isBatcherLook(background.now())
    return kind.roundTrip ? holdTestClock(awaitsServer, soon) : soon
  }

  readonly pingIdle: Effect.Effect<void> = Effect.sync(() =>
    this.parts.transition((now) => this.parts.state.heartbeat(now))
  )

  heartbeat(): Effect.Effect<void> {
    const { state, settings } = this.parts
    const open = Effect.suspend(() => (state.slots.size > 0 ? Effect.void : this.untilActive))
    return Effect.andThen(open, Effect.delay(this.pingIdle, settings.heartbeatInterval))
  }

  /** A loan with a `leakTimeout` of its own may fall due before the leak timer would wake. */
  watchForLeak(at: number): void {
    if (at < this.leaksAt) this.leakAlarm?.open()
  }

  /**
   * Reports the loans that have passed their `leakTimeout`, then sleeps until the next could. A loan that begins
   * meanwhile falls due later than that, so borrowers need not wake this fiber unless a whole period had no loan.
   */
  leaks(): Effect.Effect<void> {
    const { parts, recorder } = this
    const { leakTimeout, name } = parts.settings
    return Effect.suspend(() => {
      const now = parts.background.now()
      const { borrows } = parts.monitor.totals
      // A connection may have been granted to a caller that has yet to wake.
      let isWatching = parts.state.lent > parts.state.loans.length
      let diagnosis: Diagnosis | undefined
      this.leaksAt = now + leakTimeout
      for (const loan of parts.state.loans) {
        if (!loan.lent || loan.lent.leaked) continue
        parts.kind.activity?.(loan.lent.connection).confirmKept()
        const at = leaksAt(parts, loan, now)
        if (at > now) {
          this.leaksAt = Math.min(this.leaksAt, at)
          isWatching ||= at < Infinity
          continue
        }
        loan.lent.leaked = true
        parts.monitor.count("leaks")
        const report = reportLoan(parts, loan, undefined, now)
        const warning =
          `Possible leak in pool "${name}": ${report.site} has held a connection ${describeLoan(report)}. ` +
          "Release it sooner, or raise leakTimeout if it is meant to take so long."
        diagnosis ??= readDiagnosis(parts, false)
        recorder.report("leak", diagnosis, warning, now)
      }
      const sooner = (this.leakAlarm = new Latch()).await
      const sleep =
        this.leaksAt === Infinity ? sooner : Effect.ignore(Effect.timeout(sooner, Math.ceil(this.leaksAt - now)))
      return Effect.flatMap(sleep, () =>
        !isWatching && parts.monitor.totals.borrows === borrows ? this.nextChange : Effect.void
      )
    })
  }
}
