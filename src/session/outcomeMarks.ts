// A driver's error does not say whether its statement was stored, so the session notes that beside it.

/** `not-stored`: the failed statement or transaction stored nothing, and is safe to repeat. `unknown`: it may have. */
export type Outcome = "not-stored" | "unknown"

const marks = new WeakMap<object, Outcome>()

export const markOf = (error: unknown): Outcome | undefined => marks.get(error as object)

/** One error can end several statements, so `unknown` stays, unless the server has since given a `certain` answer. */
export const markOutcome = <E>(error: E, outcome: Outcome, certain = false): E => {
  if (error instanceof Object && (certain || markOf(error) !== "unknown")) marks.set(error, outcome)
  return error
}
