import { Effect, Exit } from "effect"
import { errorOf } from "#effect"

/** Rejects with the error itself, on either version of Effect. */
export const run = async <A>(effect: Effect.Effect<A, unknown>): Promise<A> => {
  const exit = Exit.isExit(effect) ? (effect as Exit.Exit<A, unknown>) : await Effect.runPromiseExit(effect)
  if (Exit.isFailure(exit)) throw errorOf(exit.cause)
  return exit.value
}
