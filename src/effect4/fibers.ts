import { performance } from "node:perf_hooks"
import { setImmediate } from "node:timers"
import * as E from "effect"
import { type Cause, Clock, Context, type Duration, Effect, Exit, type Fiber as Fibers, Scheduler } from "effect"
import type { Local, Runner } from "../effect/shapes.js"
import { isInterruptible, ResolverGroupKey } from "./internals.js"

export type Fiber<A = unknown, E = unknown> = Fibers.Fiber<A, E>

const settled = Promise.resolve()
const HAND_OFFS_IN_A_TURN = 2_048
let handOffs = 0

/**
 * Runs `task` after the present code has returned. Effect 4 runs a fiber on the stack of whoever resumes it, so a
 * borrower that released would be held up by all those after it. A long run of hand-offs also yields to the event loop,
 * so that sockets are still read.
 */
const soon = (scheduler: Scheduler.Scheduler, task: () => void): void => {
  // A custom scheduler, such as a test's, has to see every step.
  if (scheduler.constructor !== Scheduler.MixedScheduler) return scheduler.makeDispatcher().scheduleTask(task, 0)
  if (handOffs++ === 0) setImmediate(() => (handOffs = 0))
  if (handOffs > HAND_OFFS_IN_A_TURN) setImmediate(task)
  else void settled.then(task)
}

/** `Effect.callback`, except that the fiber resumes after the code that called `resume` has returned. */
export const callback = <A, E = never, R = never>(
  register: (resume: (next: Effect.Effect<A, E, R>) => void) => void | Effect.Effect<void>
): Effect.Effect<A, E, R> =>
  Effect.callback<A, E, R>(function (resume) {
    let isWaiting = false
    const cancel = register((next) => (isWaiting ? soon(this, () => resume(next)) : resume(next)))
    isWaiting = true
    return cancel
  })

const REAL_PATIENCE = 100

/**
 * Delays `next` for up to 100 ms of real time while `isPending`, in tests only. `TestClock.adjust` would otherwise run
 * through every deadline before a real socket could answer. It does wait for a fiber that keeps yielding.
 */
export const holdTestClock = <A>(isPending: () => boolean, next: Effect.Effect<A>): Effect.Effect<A> =>
  Effect.withFiber(({ cache: { scheduler } }) => {
    const until = scheduler.constructor === Scheduler.MixedScheduler ? 0 : performance.now() + REAL_PATIENCE
    const hold: Effect.Effect<A> = Effect.suspend(() =>
      isPending() && performance.now() < until ? Effect.andThen(Effect.yieldNow, hold) : next
    )
    return hold
  })

/** A custom effect. Effect builds all of its own with one constructor, which V8 cannot optimise for a hot path. */
class Step {
  constructor(readonly f: (fiber: Fiber, interruptible: boolean) => Effect.Effect<unknown, unknown, unknown>) {}
}
Object.setPrototypeOf(
  Step.prototype,
  E.Effectable.Prototype<Step & Effect.Effect<unknown, unknown, unknown>>({
    label: "Step",
    evaluate(fiber) {
      return this.f(fiber, isInterruptible(fiber))
    }
  })
)

export const withFiber = <A, E = never, R = never>(
  f: (fiber: Fiber, interruptible: boolean) => Effect.Effect<A, E, R>
): Effect.Effect<A, E, R> => new Step(f) as unknown as Effect.Effect<A, E, R>

export const suspendWith = <T, A, E, R>(f: (value: T) => Effect.Effect<A, E, R>, value: T): Effect.Effect<A, E, R> =>
  withFiber(() => f(value))

/** `Effect.onExit` for a step that cannot wait. What `end` returns becomes a defect. */
export const onExitSync = <A, E, R, T>(
  effect: Effect.Effect<A, E, R>,
  _interruptible: boolean,
  end: (value: T, cause: Cause.Cause<E> | undefined) => Error | undefined,
  value: T
): Effect.Effect<A, E, R> =>
  Effect.onExitPrimitive(effect, (exit) => {
    const defect = end(value, exit._tag === "Failure" ? exit.cause : undefined)
    return defect && Exit.die(defect)
  })

/** The fiber whose code is on the stack. */
export const runningFiber = (): Fiber | undefined => E.Fiber.getCurrent()

export const interruptSoon = (fiber: Fiber): void => soon(fiber.cache.scheduler, () => fiber.interruptUnsafe())

export const exitOf = <A, E>(fiber: Fiber<A, E>): Exit.Exit<A, E> | undefined => fiber.pollUnsafe()

export const makeLocal = <A>(name: string): Local<A, Fiber> => {
  const reference = Context.Reference<A | undefined>(name, { defaultValue: () => undefined })
  return {
    get: (fiber) => fiber.getRef(reference),
    update: (effect, f) =>
      Effect.withFiber((fiber) => Effect.provideService(effect, reference, f(fiber.getRef(reference))))
  }
}

export const captureRunner: Effect.Effect<Runner<Fiber>> = Effect.withFiber((fiber) => {
  const clock = fiber.getRef(Clock.Clock)
  const runFork = Effect.runForkWith(fiber.context)
  const [origin, liveOrigin] = [clock.monotonicTimeNanosUnsafe(), performance.now()]
  // A borrow reads the time twice, and a bigint would be an eighth of its cost.
  const isLive = clock.monotonicTimeNanosUnsafe === Clock.Clock.defaultValue().monotonicTimeNanosUnsafe
  return Exit.succeed({
    now: isLive ? () => performance.now() - liveOrigin : () => Number(clock.monotonicTimeNanosUnsafe() - origin) / 1e6,
    wallTime: () => clock.currentTimeMillisUnsafe(),
    fork: (effect) => runFork(Effect.andThen(Effect.yieldNow, effect))
  })
})

/** Runs `effect` on a live clock that sleeps in this way. */
export const withSleep = <A, E>(
  effect: Effect.Effect<A, E>,
  sleep: (duration: Duration.Duration) => Effect.Effect<void>
): Effect.Effect<A, E> =>
  Effect.clockWith((clock) =>
    Effect.provideService(effect, Clock.Clock, Object.create(clock, { sleep: { value: sleep } }))
  )

const ResolverGroup = Context.Service<never, object>("effect-connection-pool/Batch")

/** Keeps `SqlResolver` from batching the requests of `effect` with those of other fibers, whose settings may differ. */
export const keepRequestsApart = <A, E, R>(_fiber: Fiber, effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Effect.provideContext(effect, Context.add(Context.make(ResolverGroupKey, ResolverGroup), ResolverGroup, {}))
