import { type Cause, Effect, Exit, Option, Random, Scope } from "effect"
import { callback, errorOf, type Fiber, forkChild, hasFails, inScope, interruptSoon, isTimeoutError } from "#effect"
import { makeSemaphore, type Semaphore } from "#effect"
import type { Action, Check, Slot } from "../core/model.js"
import { describeError } from "../diagnostics/words.js"
import { detached, flatten, noAnswer, within } from "./fibers.js"
import { readDiagnosis } from "./inspect.js"
import { Latch } from "./Latch.js"
import type { CallerLoan, Parts } from "./parts.js"
import type { Recorder } from "./Recorder.js"

/** The least time that a connection's finalizers get, however short `closeTimeout` is. */
const FINALIZER_GRACE = 1_000

interface ConnectionWorker {
  readonly fiber: Fiber
  /** The check that it is to run next. */
  nextCheck?: Check | undefined
  /** Set when its task has run out of time: the limit that it had. */
  missedLimit?: number | undefined
  /** Tells its fiber that one of those two has been set. */
  notify?: (() => void) | undefined
}

/**
 * One fiber for each slot, which connects, runs the pings and resets that the core asks for, and closes. It holds a
 * `maxSize` permit from the start of the connect to the end of the close.
 */
export class ConnectionWorkers {
  readonly permits: Semaphore
  readonly connections = new Map<Slot<CallerLoan>, unknown>()
  private readonly workers = new Map<Slot<CallerLoan>, ConnectionWorker>()
  /** Opens when the pool is closed and its last slot is gone. */
  private readonly drained = new Latch()

  /** The result of the pool's first attempt to connect, and the latch that opens with it. */
  private firstResult: Exit.Exit<void, unknown> | undefined = undefined
  private readonly tried = new Latch()

  constructor(
    private readonly parts: Parts,
    private readonly recorder: Recorder
  ) {
    this.permits = makeSemaphore(parts.settings.maxSize)
  }

  get firstConnect(): Effect.Effect<void, unknown> {
    return Effect.flatMap(this.tried.await, () => this.firstResult!)
  }

  private noteAttempt(result: Exit.Exit<void, unknown>): void {
    this.firstResult ??= result
    this.tried.open()
  }

  perform(action: Extract<Action<CallerLoan>, { slot: unknown }>): void {
    if (action.type === "connect") return this.start(action.slot)
    if (action.type === "close" && action.reason) this.parts.monitor.closed(action.reason)
    const worker = this.workers.get(action.slot)
    if (!worker) return
    if (action.type === "close") return interruptSoon(worker.fiber)
    worker.nextCheck = action.type === "check" ? action.check : worker.nextCheck
    worker.missedLimit = action.type === "overdue" ? action.timeLimit : undefined
    worker.notify?.()
  }

  /** Waits for borrowers until `closeTimeout`, and then closes their connections under them. */
  shutDown(): Effect.Effect<void> {
    const { state, settings, transition } = this.parts
    const close = (force: boolean, patience: number): Effect.Effect<unknown> =>
      Effect.suspend(() => {
        transition(() => state.shutDown(force))
        return state.slots.size === 0 ? Effect.void : within(patience, "The close", this.drained.await)
      })
    return Effect.gen(function* () {
      yield* close(false, settings.closeTimeout)
      if (state.lent === 0) return
      const warning = `closeTimeout has passed; closing the connections that are still borrowed (${state.lent}).`
      yield* Effect.exit(Effect.logWarning(warning))
      yield* close(true, FINALIZER_GRACE)
    })
  }

  private start(slot: Slot<CallerLoan>): void {
    const { background, state, transition } = this.parts
    const life = Effect.acquireUseRelease(
      Scope.make(),
      (scope) => this.run(slot, scope),
      (scope) => this.finalize(Scope.close(scope, Exit.void))
    )
    const fiber = background.fork(this.permits.withPermits(1)(life))
    this.workers.set(slot, { fiber })
    fiber.addObserver(() => {
      this.workers.delete(slot)
      this.connections.delete(slot)
      transition((now) => state.vacate(slot, now))
      if (state.closed && this.workers.size === 0) this.drained.open()
    })
  }

  /** The life of one connection. It ends when the fiber is interrupted, and `scope` then closes the connection. */
  private run(slot: Slot<CallerLoan>, scope: Scope.Scope): Effect.Effect<void> {
    const { background, kind, monitor, state, transition } = this.parts
    const { connections, recorder } = this
    const succeeded = this.noteAttempt.bind(this, Exit.void)
    const worker = this.workers.get(slot)!
    const failed = this.connectFailed.bind(this, slot)
    const awaitCheck = callback<Check>((resume) => {
      worker.notify = () => worker.nextCheck && resume(Effect.succeed(worker.nextCheck))
      worker.notify()
    })
    /** Runs a task, and gives up on it when the alarm finds it overdue, even if it cannot be interrupted. */
    const untilOverdue = <B>(task: () => Effect.Effect<B, unknown>): Effect.Effect<Exit.Exit<B, unknown>> =>
      detached(Effect.suspend(task), (work) =>
        callback<Exit.Exit<B, unknown>>((resume) => {
          worker.notify = () =>
            worker.missedLimit &&
            resume(
              Effect.succeed(
                noAnswer(
                  slot.task === "connect" && kind.awaitsCredentials?.()
                    ? "The call of the option credentials"
                    : `The ${slot.task}${kind.address ? ` to ${kind.address}` : ""}`,
                  worker.missedLimit
                )
              )
            )
          worker.notify()
          work.addObserver((exit) => resume(Effect.succeed(flatten(exit))))
        })
      )

    return Effect.gen(function* () {
      const opening = yield* untilOverdue(() => inScope(kind.acquire, scope))
      const random = yield* Random.next
      if (Exit.isFailure(opening)) return yield* failed(opening.cause, random)

      const connection = opening.value
      transition((now) => {
        if (state.backoff.failure && state.open === 0) recorder.touch(now)
        connections.set(slot, connection)
        monitor.opened(now - slot.startedAt)
        state.connected(slot, random, kind.roundTrip?.(connection) ?? 0, now)
      })
      succeeded()
      const { awaitDeath } = kind
      if (awaitDeath) {
        const death = Effect.exit(Effect.suspend(() => awaitDeath(connection)))
        yield* forkChild(Effect.map(death, () => transition((now) => state.died(slot, now))))
      }

      while (true) {
        const check = yield* awaitCheck
        worker.nextCheck = undefined
        const result = yield* untilOverdue(() => kind[check]!(connection))
        if (Exit.isFailure(result)) {
          background.fork(Effect.logDebug(`A connection failed its ${check}: ${describeError(errorOf(result.cause))}`))
        }
        transition((now) => state.checked(slot, check, Exit.isSuccess(result), now))
      }
    })
  }

  private connectFailed(slot: Slot<CallerLoan>, failure: Cause.Cause<unknown>, random: number): Effect.Effect<void> {
    const { kind, monitor, settings, state, transition } = this.parts
    const cause = errorOf(failure)
    const judge = (): boolean => hasFails(failure) && !isTimeoutError(cause) && kind.isPermanent(cause)
    // A predicate that throws must not cost the slot.
    const permanent = Option.contains(Option.liftThrowable(judge)(), true)
    const warning = `Pool "${settings.name}" could not connect, and has ${state.open} of ${state.limits.maxSize} connections: ${describeError(cause)}.`
    monitor.count("connectFailures")
    this.noteAttempt(Exit.fail(cause))
    const record = (at: number): void => {
      state.connectFailed(slot, { cause, permanent, at }, random)
      // While the pool has other connections, callers may never notice, so no incident begins.
      this.recorder.report("connect", state.open === 0 ? readDiagnosis(this.parts, false) : undefined, warning, at)
    }
    return Effect.sync(() => transition(record))
  }

  private finalize(close: Effect.Effect<void>): Effect.Effect<void> {
    const deadline = Math.max(this.parts.settings.closeTimeout, FINALIZER_GRACE)
    // Uninterruptible, so that a slow finalizer does not cancel those after it.
    return Effect.flatMap(within(deadline, "The close", Effect.uninterruptible(close)), (result) =>
      Exit.isSuccess(result)
        ? Effect.void
        : Effect.logWarning(`A connection did not close cleanly: ${describeError(errorOf(result.cause))}.`)
    )
  }
}
