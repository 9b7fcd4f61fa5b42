import { Cause, Effect, ExecutionStrategy, Exit, Fiber, Option, Scope } from "effect"
import { formatMillis } from "../diagnostics/words.js"

/** Runs `effect` on a fiber that is nobody's child, and tells it to stop when `f` ends. */
export const detached = <A, E, B>(
  effect: Effect.Effect<A, E>,
  f: (fiber: Fiber.RuntimeFiber<Exit.Exit<A, E>>) => Effect.Effect<B>
): Effect.Effect<B> =>
  Effect.acquireUseRelease(Effect.forkDaemon(Effect.exit(Effect.interruptible(effect))), f, Fiber.interruptFork)

const STEPS = 4

/** Waits for `effect` in several steps. A stall of the process then uses up one step, however long it lasts. */
const awaitFor = <A>(millis: number, effect: Effect.Effect<A>): Effect.Effect<Option.Option<A>> =>
  Effect.option(Effect.retry(Effect.timeout(effect, millis / STEPS), { times: STEPS - 1 }))

/** Sleeps for a time in most of which the process was able to read replies. */
export const sleepAwake = (millis: number): Effect.Effect<void> =>
  Effect.asVoid(Effect.repeatN(Effect.sleep(millis / STEPS), STEPS - 1))

export const noAnswer = (what: string, millis: number): Exit.Exit<never, Cause.TimeoutException> =>
  Exit.fail(new Cause.TimeoutException(`${what} got no answer within ${formatMillis(millis)}`))

/**
 * Gives up on `effect` at the deadline even when it cannot be interrupted, as the first half of an
 * `Effect.acquireRelease` cannot. It is told to stop, and nobody waits to see it do so.
 */
export const within = <A, E>(
  millis: number,
  what: string,
  effect: Effect.Effect<A, E>
): Effect.Effect<Exit.Exit<A, E | Cause.TimeoutException>> =>
  // The timeout is detached too: as a child of a finalizer's fiber, an interruption of that fiber would end it early.
  detached(effect, (work) =>
    detached(
      Effect.map(awaitFor(millis, Fiber.await(work)), (exit): Exit.Exit<A, E | Cause.TimeoutException> =>
        Option.isSome(exit) ? Exit.flatten(exit.value) : noAnswer(what, millis)
      ),
      (timer) => Effect.map(Fiber.await(timer), (exit) => Exit.flatten(Exit.flatten(exit)))
    )
  )

/** Repeats `step` until the scope closes. A step that fails is logged, and the next starts a second later. */
export const supervise = (name: string, step: Effect.Effect<void>): Effect.Effect<void, never, Scope.Scope> =>
  step.pipe(
    Effect.catchAllCause((cause) =>
      Effect.zipRight(
        Effect.exit(Effect.logError(`The pool's ${name} failed and is restarted.`, cause)),
        Effect.sleep(1_000)
      )
    ),
    Effect.forever,
    Effect.interruptible,
    Effect.forkScoped,
    Effect.asVoid
  )

/** Releases what `effect` acquired as soon as it fails, rather than when the caller's scope closes. */
export const closeOnError = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R | Scope.Scope> =>
  Effect.flatMap(
    Effect.scopeWith((parent) => Scope.fork(parent, ExecutionStrategy.sequential)),
    (scope) => Effect.onError(Scope.extend(effect, scope), (cause) => Scope.close(scope, Exit.failCause(cause)))
  )
