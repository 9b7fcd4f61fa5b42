import { Cause, Deferred, Effect, Exit, type Fiber, FiberId, Mailbox, Option, Random, Scope } from "effect"
import type { Check, CloseReason, Slot } from "../core/model.js"
import { describeError } from "../diagnostics/words.js"
import type { Engine } from "./Engine.js"
import { detached, noAnswer, within } from "./fibers.js"
import { throttledWarnings } from "./Background.js"
import type { FiberLoan } from "./FiberLoan.js"

/** The least time that a connection's finalizers get, however short `closeTimeout` is. */
export const FINALIZER_GRACE = 1_000

/** What a step failed with, which can be any value at all. */
const errorOf = (cause: Cause.Cause<unknown>): unknown => {
  const error = Cause.squash(cause)
  return Option.getOrElse(Option.liftThrowable(Cause.originalError)(error), () => error)
}

interface Keeper {
  readonly fiber: Fiber.RuntimeFiber<void>
  orders?: Mailbox.Mailbox<Check>
  /** The time that its chore was allowed, once that has passed. */
  overdue?: number | undefined
  onOverdue?: () => void
}

/** One fiber for each slot. It holds a `maxSize` permit from the start of the connect to the end of the close. */
export class Keepers<C, A> {
  readonly permits: Effect.Semaphore
  /** The result of the pool's first attempt to connect. */
  readonly firstConnect = Deferred.unsafeMake<void, unknown>(FiberId.none)
  /** Opens when the pool is closed and its last slot is gone. */
  readonly drained = Effect.unsafeMakeLatch()
  private readonly keepers = new Map<Slot<FiberLoan<C, A>>, Keeper>()
  private readonly warn: (message: string) => void

  constructor(private readonly engine: Engine<C, A>) {
    this.permits = Effect.unsafeMakeSemaphore(engine.settings.maxSize)
    this.warn = throttledWarnings(engine.background)
  }

  connect(slot: Slot<FiberLoan<C, A>>): void {
    const { engine } = this
    const life = Effect.acquireUseRelease(
      Scope.make(),
      (scope) => this.keep(slot, scope),
      (scope) => this.finalize(scope)
    )
    const fiber = engine.background.fork(this.permits.withPermits(1)(life))
    this.keepers.set(slot, { fiber })
    fiber.addObserver(() => {
      this.keepers.delete(slot)
      engine.connections.delete(slot)
      engine.state.vacate(slot, engine.background.now())
      engine.flush()
      if (engine.state.closed && this.keepers.size === 0) this.drained.unsafeOpen()
    })
  }

  check(slot: Slot<FiberLoan<C, A>>, check: Check): void {
    const keeper = this.keepers.get(slot)
    if (keeper) keeper.overdue = undefined
    keeper?.orders?.unsafeOffer(check)
  }

  overdue(slot: Slot<FiberLoan<C, A>>, allowance: number): void {
    const keeper = this.keepers.get(slot)
    if (keeper) keeper.overdue = allowance
    keeper?.onOverdue?.()
  }

  close(slot: Slot<FiberLoan<C, A>>, reason: CloseReason | undefined): void {
    if (reason) this.engine.meters.closes[reason].add()
    this.keepers.get(slot)?.fiber.unsafeInterruptAsFork(FiberId.none)
  }

  private keep(slot: Slot<FiberLoan<C, A>>, scope: Scope.Scope): Effect.Effect<void> {
    const { engine } = this
    const { kind } = engine
    return Effect.gen(this, function* () {
      const opening = yield* this.untilOverdue(slot, Scope.extend(kind.acquire, scope))
      if (Exit.isFailure(opening)) return yield* this.connectFailed(slot, opening.cause)

      const connection = opening.value
      const orders = (this.keepers.get(slot)!.orders = yield* Mailbox.make<Check>())
      const random = yield* Random.next
      yield* engine.transition((state, now) => {
        engine.connections.set(slot, connection)
        engine.meters.createTime.add(now - slot.startedAt)
        state.connected(slot, random, kind.roundTrip?.(connection) ?? 0, now)
      })
      yield* Deferred.succeed(this.firstConnect, undefined)
      const { awaitDeath } = kind
      if (awaitDeath) {
        const died = engine.transition((state, now) => state.died(slot, now))
        yield* Effect.fork(Effect.zipRight(Effect.exit(Effect.suspend(() => awaitDeath(connection))), died))
      }

      while (true) {
        const check = yield* Effect.orDie(orders.take)
        const result = yield* this.untilOverdue(
          slot,
          Effect.suspend(() => kind[check]!(connection))
        )
        if (Exit.isFailure(result)) {
          engine.background.fork(
            Effect.logDebug(`A connection failed its ${check}: ${describeError(errorOf(result.cause))}`)
          )
        }
        yield* engine.transition((state, now) => state.checked(slot, check, Exit.isSuccess(result), now))
      }
    })
  }

  /** Gives up on a chore when the alarm says so, even if it cannot be interrupted. */
  private untilOverdue<B>(
    slot: Slot<FiberLoan<C, A>>,
    chore: Effect.Effect<B, unknown>
  ): Effect.Effect<Exit.Exit<B, unknown>> {
    const keeper = this.keepers.get(slot)!
    return detached(chore, (work) =>
      Effect.async<Exit.Exit<B, unknown>>((resume) => {
        keeper.onOverdue = () => resume(Effect.succeed(noAnswer(`The ${slot.chore}`, keeper.overdue!)))
        if (keeper.overdue !== undefined) keeper.onOverdue()
        work.addObserver((exit) => resume(Effect.succeed(Exit.flatten(exit))))
      })
    )
  }

  private connectFailed(slot: Slot<FiberLoan<C, A>>, failure: Cause.Cause<unknown>): Effect.Effect<void> {
    const { engine } = this
    return Effect.gen(this, function* () {
      const cause = errorOf(failure)
      const judge = (): boolean =>
        Cause.isFailure(failure) && !Cause.isTimeoutException(cause) && engine.kind.isPermanent(cause)
      // A predicate that throws must not cost the slot.
      const permanent = Option.contains(Option.liftThrowable(judge)(), true)
      const random = yield* Random.next
      const { open, limits } = engine.state
      this.warn(
        `Pool "${engine.settings.name}" could not connect, and has ${open} of ${limits.maxSize} connections: ${describeError(cause)}.`
      )
      engine.meters.connectFailures.add()
      // The transition interrupts this fiber, so it comes last.
      yield* Deferred.done(this.firstConnect, Exit.fail(cause))
      yield* engine.transition((state, now) => state.connectFailed(slot, { cause, permanent, at: now }, random))
    })
  }

  private finalize(scope: Scope.CloseableScope): Effect.Effect<void> {
    const deadline = Math.max(this.engine.settings.closeTimeout, FINALIZER_GRACE)
    // Uninterruptible, so that a slow finalizer does not cancel those after it.
    const closing = within(deadline, "The close", Effect.uninterruptible(Scope.close(scope, Exit.void)))
    return Effect.flatMap(closing, (result) =>
      Exit.isSuccess(result)
        ? Effect.void
        : Effect.logWarning(`A connection did not close cleanly: ${describeError(errorOf(result.cause))}.`)
    )
  }
}
