import { Effect, Option, type Scope } from "effect"
import type { ConnectionPoolError } from "./errors.js"
import { refuse } from "./turns.js"

/** The `maxWait` bound: one permit for each caller that is waiting or borrowing. Nobody ever queues for a permit. */
export interface Admission {
  /** Holds a permit while `effect` runs. */
  readonly during: <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E | ConnectionPoolError, R>
  /** Holds a permit while `effect` runs and, if it succeeds, until the scope closes. */
  readonly scoped: <A, E, R>(
    effect: Effect.Effect<A, E, R>
  ) => Effect.Effect<A, E | ConnectionPoolError, R | Scope.Scope>
  readonly resize: (maxSize: number) => Effect.Effect<void>
}

const unlimited: Admission = { during: (effect) => effect, scoped: (effect) => effect, resize: () => Effect.void }

export const makeAdmission = (maxSize: number, maxWait: number, refusal: () => ConnectionPoolError): Admission => {
  if (maxWait === Infinity) return unlimited
  const semaphore = Effect.unsafeMakeSemaphore(maxSize + maxWait)
  const ifAvailable = semaphore.withPermitsIfAvailable(1)
  const during: Admission["during"] = (effect) =>
    Effect.flatMap(ifAvailable(effect), (result) =>
      Option.isSome(result) ? Effect.succeed(result.value) : refuse(refusal())
    )
  // `during` returns its permit when it ends. Releasing -1 takes one in its place, and cannot block as `take` could.
  const keepPermit = Effect.acquireRelease(semaphore.release(-1), () => semaphore.release(1))
  return {
    during,
    scoped: (effect) => during(Effect.zipLeft(effect, keepPermit)),
    resize: (size) => semaphore.resize(size + maxWait)
  }
}
