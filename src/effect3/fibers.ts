import { performance } from "node:perf_hooks"
import * as E from "effect"
import { Cause, Clock, type Duration, Effect, Exit, type Fiber as Fibers } from "effect"
import type { Local, Runner } from "../effect/shapes.js"
import { isCollectingRequests } from "./internals.js"

export type Fiber<A = unknown, E = unknown> = Fibers.RuntimeFiber<A, E>

/** `Effect.async`. The fiber resumes after the code that called `resume` has returned. */
export const callback: <A, E = never, R = never>(
  register: (resume: (next: Effect.Effect<A, E, R>) => void) => void | Effect.Effect<void>
) => Effect.Effect<A, E, R> = Effect.async

/** Does nothing: Effect 3's `TestClock` already gives real sockets time to answer. */
export const holdTestClock = <A>(_isPending: () => boolean, next: Effect.Effect<A>): Effect.Effect<A> => next

export const withFiber = <A, E = never, R = never>(
  f: (fiber: Fiber, interruptible: boolean) => Effect.Effect<A, E, R>
): Effect.Effect<A, E, R> =>
  Effect.withFiberRuntime<A, E, R>((fiber, { runtimeFlags }) => f(fiber, E.RuntimeFlags.interruption(runtimeFlags)))

class Step<T> extends E.Effectable.Class<any, any, any> {
  constructor(
    private readonly f: (value: T) => Effect.Effect<any, any, any>,
    private readonly value: T
  ) {
    super()
  }

  commit(): Effect.Effect<any, any, any> {
    return this.f(this.value)
  }
}

/** `Effect.suspend` without a closure, which every waiter would keep. */
export const suspendWith = <T, A, E, R>(f: (value: T) => Effect.Effect<A, E, R>, value: T): Effect.Effect<A, E, R> =>
  new Step(f, value)

/** `Effect.onExit` for a step that cannot wait, at half the cost. What `end` returns becomes a defect. */
export const onExitSync = <A, E, R, T>(
  effect: Effect.Effect<A, E, R>,
  interruptible: boolean,
  end: (value: T, cause: Cause.Cause<E> | undefined) => Error | undefined,
  value: T
): Effect.Effect<A, E, R> =>
  Effect.uninterruptible(
    Effect.matchCauseEffect(interruptible ? Effect.interruptible(effect) : effect, {
      onFailure: (cause) => {
        end(value, cause)
        return Exit.failCause(cause)
      },
      onSuccess: (result) => {
        const defect = end(value, undefined)
        return defect ? Exit.die(defect) : Exit.succeed(result)
      }
    })
  )

export const wasInterrupted = (fiber: Fiber): boolean => !Cause.isEmpty(fiber.getFiberRef(E.FiberRef.interruptedCause))

/** The fiber whose code is on the stack. */
export const runningFiber = (): Fiber | undefined => E.Option.getOrUndefined(E.Fiber.getCurrentFiber())

export const interruptSoon = (fiber: Fiber): void => fiber.unsafeInterruptAsFork(E.FiberId.none)

export const exitOf = <A, E>(fiber: Fiber<A, E>): Exit.Exit<A, E> | undefined => fiber.unsafePoll() ?? undefined

export const makeLocal = <A>(_name: string): Local<A, Fiber> => {
  const ref = E.FiberRef.unsafeMake<A | undefined>(undefined, { join: (parent) => parent })
  // `Effect.locallyWith`, at half the cost.
  const update: Local<A, Fiber>["update"] = (effect, f) =>
    withFiber((fiber, interruptible) => {
      const outer = fiber.getFiberRef(ref)
      const restore = E.FiberRef.set(ref, outer)
      const inner = Effect.matchCauseEffect(interruptible ? Effect.interruptible(effect) : effect, {
        onFailure: (cause) => Effect.flatMap(restore, () => Exit.failCause(cause)),
        onSuccess: (value) => Effect.flatMap(restore, () => Exit.succeed(value))
      })
      return Effect.uninterruptible(Effect.flatMap(E.FiberRef.set(ref, f(outer)), () => inner))
    })
  return { get: (fiber) => fiber.getFiberRef(ref), update }
}

export const captureRunner: Effect.Effect<Runner<Fiber>> = Effect.gen(function* () {
  const clock = yield* Effect.clock
  const runFork = E.Runtime.runFork(yield* Effect.runtime())
  const [origin, liveOrigin] = [clock.unsafeCurrentTimeNanos(), performance.now()]
  // A borrow reads the time twice, which is quicker without a bigint.
  const isLive = clock.unsafeCurrentTimeNanos === Clock.make().unsafeCurrentTimeNanos
  return {
    now: isLive ? () => performance.now() - liveOrigin : () => Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6,
    wallTime: () => clock.unsafeCurrentTimeMillis(),
    fork: (effect) => runFork(Effect.interruptible(effect), { immediate: false })
  }
})

/** Runs `effect` on a live clock that sleeps in this way. */
export const withSleep = <A, E>(
  effect: Effect.Effect<A, E>,
  sleep: (duration: Duration.Duration) => Effect.Effect<void>
): Effect.Effect<A, E> => Effect.withClock(effect, Object.assign(Clock.make(), { sleep }))

/**
 * Resolves and caches the requests of `effect` inside it, never with those of other fibers, whose settings may differ.
 */
export const keepRequestsApart = <A, E, R>(fiber: Fiber, effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> => {
  const resolving = (rest: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
    Effect.flatMap(Effect.step(rest), (step) =>
      step._op === "Blocked"
        ? Effect.andThen(Effect.runRequestBlock(step.effect_instruction_i0), resolving(step.effect_instruction_i1))
        : step
    )
  let cache: E.Request.Cache | undefined
  const make = (): E.Request.Cache => Effect.runSync(E.Request.makeCache({ capacity: 65_536, timeToLive: "1 minute" }))
  // Made on first use, since few programs turn caching on.
  const lazy = new Proxy({} as E.Request.Cache, { get: (_, key): unknown => Reflect.get((cache ??= make()), key) })
  return Effect.withRequestCache(isCollectingRequests(fiber) ? resolving(effect) : effect, lazy)
}
