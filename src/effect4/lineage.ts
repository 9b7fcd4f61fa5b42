import { Context, type Effect } from "effect"
import type { Loan } from "../core/model.js"
import { innermostLoan } from "../core/nesting.js"
import type { Fiber } from "./fibers.js"

/** How a fiber knows of the loan of the one that forked it. */
const Inherited = Context.Reference<Loan | undefined>("effect-connection-pool/Loan", { defaultValue: () => undefined })

/** A fiber's own latest loan is kept apart, since the loan of a `get` outlasts any context that was provided round it. */
const latest = new WeakMap<Fiber, Loan>()

export const enclosingLoan = (fiber: Fiber): Loan | undefined =>
  innermostLoan(latest.get(fiber) ?? fiber.getRef(Inherited))

/** Returns the effect that is still to be run, if there is one. */
export const enterLoan = (fiber: Fiber, loan: Loan): Effect.Effect<void> | undefined => {
  latest.set(fiber, loan)
  fiber.setContext(Context.add(fiber.context, Inherited, loan))
  return undefined
}
