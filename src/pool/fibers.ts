import { clearTimeout, setImmediate, setTimeout } from "node:timers"
import { type Cause, Effect, Exit, Fiber as Fibers, Scope } from "effect"
import { callback, catchCause, type Fiber, forkDetach, forkScope, inScope, interruptSoon, TimeoutError } from "#effect"
import { STEPS } from "../core/StallClock.js"
import { formatMillis } from "../diagnostics/words.js"
import { printAsError } from "./errors.js"

export const flatten = <A, E, E2>(exit: Exit.Exit<Exit.Exit<A, E>, E2>): Exit.Exit<A, E | E2> =>
  Exit.isSuccess(exit) ? exit.value : Exit.failCause(exit.cause)

/** Waits for a Promise that cannot be cancelled, but that settles at the latest when its connection closes. */
export const awaiting = <A>(work: () => Promise<A>): Effect.Effect<A, unknown> =>
  Effect.tryPromise({ try: () => work(), catch: (error) => error })

/**
 * Imports a module on first use. With the wrong version of Effect, a static import would fail before we could say why.
 */
export const lazily = <A>(load: () => Promise<A>): Effect.Effect<A> => {
  let loaded: A | undefined
  return Effect.suspend(() => (loaded ? Exit.succeed(loaded) : Effect.promise(async () => (loaded = await load()))))
}

/** Runs `effect` on a fiber that is nobody's child, and tells it to stop when `f` ends. */
export const detached = <A, E, B>(
  effect: Effect.Effect<A, E>,
  f: (fiber: Fiber<Exit.Exit<A, E>, never>) => Effect.Effect<B>
): Effect.Effect<B> =>
  Effect.acquireUseRelease(forkDetach(Effect.exit(Effect.interruptible(effect))), f, (fiber) =>
    Effect.sync(() => interruptSoon(fiber))
  )

/** Sleeps in steps, so that a stall of the process cannot use up the whole time. `StallClock` explains the rule. */
export const sleepAwake = (millis: number): Effect.Effect<void> =>
  Effect.replicateEffect(Effect.sleep(millis / STEPS), STEPS, { discard: true })

export const noAnswer = (what: string, millis: number): Exit.Exit<never, Error> =>
  Exit.fail(printAsError(new TimeoutError(`${what} got no answer within ${formatMillis(millis)}`)))

/**
 * A timeout that also works on an uninterruptible `effect`, such as the first half of `Effect.acquireRelease`. At the
 * deadline it interrupts `effect`, and does not wait for it to stop.
 */
export const within = <A, E>(
  millis: number,
  what: string,
  effect: Effect.Effect<A, E>
): Effect.Effect<Exit.Exit<A, E | Error>> =>
  detached(effect, (work) => {
    const result: Effect.Effect<Exit.Exit<A, E | Error>> = Effect.raceFirst(
      Effect.map(Fibers.await(work), flatten),
      Effect.map(sleepAwake(millis), () => noAnswer(what, millis))
    )
    // The race is detached too. If it were a child of a finalizer's fiber, interrupting that fiber would end it early.
    return detached(result, (timer) => Effect.map(Fibers.await(timer), (exit) => flatten(flatten(exit))))
  })

/** Repeats `step` for ever. A step that fails is logged, and the next starts a second later. */
export const supervise = (name: string, step: Effect.Effect<void>): Effect.Effect<never> => {
  const log = (cause: Cause.Cause<never>): Effect.Effect<unknown> =>
    Effect.exit(Effect.logError(`The pool's ${name} failed and is restarted.`, cause))
  const guarded = catchCause(step, (cause) => Effect.andThen(log(cause), Effect.sleep(1_000)))
  return Effect.forever(guarded)
}

/** Releases what `effect` acquired as soon as it fails, rather than when the caller's scope closes. */
export const closeOnError = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R | Scope.Scope> =>
  Effect.flatMap(Effect.flatMap(Effect.scope, forkScope), (scope) =>
    Effect.onError(inScope(effect, scope), (cause) => Scope.close(scope, Exit.failCause(cause)))
  )

/** Ends after the event loop has next read its sockets. It takes real time, whatever the `Clock`. */
export const nextTurn: Effect.Effect<void> = callback((resume) => void setImmediate(resume, Effect.void))

/** For a pause that waits for the server rather than for the program. It takes real time, whatever the `Clock`. */
export const sleepInRealTime = (millis: number): Effect.Effect<void> =>
  callback((resume) => {
    const timer = setTimeout(resume, millis, Effect.void)
    return Effect.sync(() => clearTimeout(timer))
  })

const REFUSALS_IN_A_TURN = 50
let refusals = 0

/** A caller that retries each refusal at once would keep the event loop from its timers, sockets and signals. */
const mustYield = (): boolean => {
  if (refusals++ === 0) setImmediate(() => (refusals = 0))
  return refusals > REFUSALS_IN_A_TURN
}

/** Fails with a refusal, at once unless many have come in this turn of the event loop. */
export const refuse = <E>(error: E): Effect.Effect<never, E> =>
  Effect.suspend(() => (mustYield() ? Effect.andThen(nextTurn, Exit.fail(error)) : Exit.fail(error)))

/** The same for a callback, which is never called at once. */
export const refuseSoon = <E>(callback: (error: E) => void, error: E): void => {
  if (mustYield()) setImmediate(callback, error)
  else process.nextTick(callback, error)
}
