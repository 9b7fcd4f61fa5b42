import * as E from "effect"
import { Cause, Clock, type Duration, Effect, Exit, type Fiber as Fibers } from "effect"
import type { Latch, Local, Runner } from "../effect/shapes.js"

export type Fiber<A = unknown, E = unknown> = Fibers.RuntimeFiber<A, E>

/** Its fiber goes on once the code that resumed it has returned. */
export const callback: <A, E = never, R = never>(
  register: (resume: (next: Effect.Effect<A, E, R>) => void) => void | Effect.Effect<void>
) => Effect.Effect<A, E, R> = Effect.async

/** This version's `TestClock` leaves real sockets time to answer as it is. */
export const holdTestClock = <A>(_isPending: () => boolean, next: Effect.Effect<A>): Effect.Effect<A> => next

export const makeLatch = (isOpen = false): Latch => {
  const latch = Effect.unsafeMakeLatch(isOpen)
  return { await: latch.await, open: () => latch.unsafeOpen(), close: () => latch.unsafeClose() }
}

export const withFiber = <A, E = never, R = never>(
  f: (fiber: Fiber, interruptible: boolean) => Effect.Effect<A, E, R>
): Effect.Effect<A, E, R> =>
  Effect.withFiberRuntime<A, E, R>((fiber, { runtimeFlags }) => f(fiber, E.RuntimeFlags.interruption(runtimeFlags)))

/** `Effect.onExit` for a step that cannot wait, at half the cost. What `end` returns becomes a defect. */
export const onExitSync = <A, E, R>(
  effect: Effect.Effect<A, E, R>,
  interruptible: boolean,
  end: (cause: Cause.Cause<E> | undefined) => Error | undefined
): Effect.Effect<A, E, R> =>
  Effect.uninterruptible(
    Effect.matchCauseEffect(interruptible ? Effect.interruptible(effect) : effect, {
      onFailure: (cause) => (end(cause), Exit.failCause(cause)),
      onSuccess: (value) => {
        const defect = end(undefined)
        return defect ? Exit.die(defect) : Exit.succeed(value)
      }
    })
  )

export const wasInterrupted = (fiber: Fiber): boolean => !Cause.isEmpty(fiber.getFiberRef(E.FiberRef.interruptedCause))

export const interruptSoon = (fiber: Fiber): void => fiber.unsafeInterruptAsFork(E.FiberId.none)

export const exitOf = <A, E>(fiber: Fiber<A, E>): Exit.Exit<A, E> | undefined => fiber.unsafePoll() ?? undefined

export const makeLocal = <A>(_name: string): Local<A, Fiber> => {
  const ref = E.FiberRef.unsafeMake<A | undefined>(undefined, { join: (parent) => parent })
  return { get: (fiber) => fiber.getFiberRef(ref), update: (effect, f) => Effect.locallyWith(effect, ref, f) }
}

export const captureRunner: Effect.Effect<Runner<Fiber>> = Effect.gen(function* () {
  const clock = yield* Effect.clock
  const runFork = E.Runtime.runFork(yield* Effect.runtime())
  const origin = clock.unsafeCurrentTimeNanos()
  return {
    now: () => Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6,
    run: (effect) => runFork(effect),
    fork: (effect) => runFork(Effect.interruptible(effect), { immediate: false })
  }
})

/** Runs `effect` on a live clock that sleeps in this way. */
export const withSleep = <A, E>(
  effect: Effect.Effect<A, E>,
  sleep: (duration: Duration.Duration) => Effect.Effect<void>
): Effect.Effect<A, E> => Effect.withClock(effect, Object.assign(Clock.make(), { sleep }))
