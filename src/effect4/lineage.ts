import { Context, type Effect } from "effect"
import type { Loan } from "../core/model.js"
import { innermostLoan } from "../core/nesting.js"
import type { Fiber } from "./fibers.js"

/** Passes a fiber's loan on to the fibers that it forks. */
const Inherited = Context.Reference<Loan | undefined>("effect-connection-pool/Loan", { defaultValue: () => undefined })

/**
 * Each fiber's own latest loan. The context will not do: `Effect.provide` restores it while the loan of a `get` lasts.
 */
const latest = new WeakMap<Fiber, Loan>()

export const enclosingLoan = (fiber: Fiber): Loan | undefined =>
  innermostLoan(latest.get(fiber) ?? fiber.getRef(Inherited))

/** Makes `loan` the fiber's innermost. On this version that leaves no effect for the caller to run. */
export const enterLoan = (fiber: Fiber, loan: Loan): Effect.Effect<void> | undefined => {
  latest.set(fiber, loan)
  fiber.setContext(Context.add(fiber.context, Inherited, loan))
  return undefined
}
