import { Cause, Deferred, Effect, Exit, type Fiber, FiberId, Mailbox, Option, Random, Scope } from "effect"
import type { Check, CloseReason, Slot } from "../core/model.js"
import { describeError } from "../insight/words.js"
import type { Engine } from "./Engine.js"
import { within } from "./fibers.js"
import { throttledWarnings } from "./Host.js"
import type { Loan } from "./Loan.js"

/** The least time that a connection's finalizers get, however short `closeTimeout` is. */
export const FINALIZER_GRACE = 1_000

interface Keeper {
  readonly fiber: Fiber.RuntimeFiber<void>
  orders?: Mailbox.Mailbox<Check>
}

/** One fiber for each slot. It holds a `maxSize` permit from the start of the connect to the end of the close. */
export class Keepers<C, A> {
  readonly permits: Effect.Semaphore
  /** The result of the pool's first attempt to connect. */
  readonly firstConnect = Deferred.unsafeMake<void, unknown>(FiberId.none)
  /** Opens when the pool is closed and its last slot is gone. */
  readonly drained = Effect.unsafeMakeLatch()
  private readonly keepers = new Map<Slot<Loan<C, A>>, Keeper>()
  private readonly warn: (message: string) => void

  constructor(private readonly engine: Engine<C, A>) {
    this.permits = Effect.unsafeMakeSemaphore(engine.settings.maxSize)
    this.warn = throttledWarnings(engine.host)
  }

  connect(slot: Slot<Loan<C, A>>): void {
    const { engine } = this
    const life = Effect.acquireUseRelease(
      Scope.make(),
      (scope) => this.keep(slot, scope),
      (scope) => this.finalize(scope)
    )
    const fiber = engine.host.fork(this.permits.withPermits(1)(life))
    this.keepers.set(slot, { fiber })
    fiber.addObserver(() => {
      this.keepers.delete(slot)
      engine.connections.delete(slot)
      engine.state.vacate(slot, engine.host.now())
      engine.flush()
      if (engine.state.closed && this.keepers.size === 0) this.drained.unsafeOpen()
    })
  }

  check(slot: Slot<Loan<C, A>>, check: Check): void {
    this.keepers.get(slot)?.orders?.unsafeOffer(check)
  }

  close(slot: Slot<Loan<C, A>>, reason: CloseReason | undefined): void {
    if (reason) this.engine.meters.closes[reason].add()
    this.keepers.get(slot)?.fiber.unsafeInterruptAsFork(FiberId.none)
  }

  private keep(slot: Slot<Loan<C, A>>, scope: Scope.Scope): Effect.Effect<void> {
    const { engine } = this
    const { driver, settings } = engine
    return Effect.gen(this, function* () {
      const opening = yield* within(settings.connectTimeout, "The connect", Scope.extend(driver.acquire, scope))
      if (Exit.isFailure(opening)) return yield* this.connectFailed(slot, opening.cause)

      const connection = opening.value
      const orders = (this.keepers.get(slot)!.orders = yield* Mailbox.make<Check>())
      const random = yield* Random.next
      yield* engine.transition((state, now) => {
        engine.connections.set(slot, connection)
        engine.meters.createTime.add(now - slot.startedAt)
        state.connected(slot, random, now)
      })
      yield* Deferred.succeed(this.firstConnect, undefined)
      const { awaitDeath } = driver
      if (awaitDeath) {
        const died = engine.transition((state, now) => state.died(slot, now))
        yield* Effect.fork(Effect.zipRight(Effect.exit(Effect.suspend(() => awaitDeath(connection))), died))
      }

      while (true) {
        const check = yield* Effect.orDie(orders.take)
        const deadline = check === "ping" ? settings.pingTimeout : settings.resetTimeout
        const work = Effect.suspend(() => driver[check]!(connection))
        const result = yield* within(deadline, `The ${check}`, work)
        if (Exit.isFailure(result)) {
          yield* Effect.logDebug(`A connection failed its ${check}: ${describeError(Cause.squash(result.cause))}`)
        }
        yield* engine.transition((state, now) => state.checked(slot, check, Exit.isSuccess(result), now))
      }
    })
  }

  private connectFailed(slot: Slot<Loan<C, A>>, failure: Cause.Cause<unknown>): Effect.Effect<void> {
    const { engine } = this
    return Effect.gen(this, function* () {
      const cause = Cause.originalError(Cause.squash(failure))
      const judgeable = Cause.isFailure(failure) && !Cause.isTimeoutException(cause)
      // A predicate that throws must not cost the slot.
      const permanent = judgeable && Option.contains(Option.liftThrowable(engine.driver.isPermanent)(cause), true)
      const random = yield* Random.next
      const { open, limits } = engine.state
      this.warn(
        `Pool "${engine.settings.name}" could not connect, and has ${open} of ${limits.maxSize} connections: ${describeError(cause)}.`
      )
      engine.meters.connectFailures.add()
      // The transition interrupts this fiber, so it comes last.
      yield* Deferred.fail(this.firstConnect, cause)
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
        : Effect.logWarning(`A connection did not close cleanly: ${describeError(Cause.squash(result.cause))}.`)
    )
  }
}
