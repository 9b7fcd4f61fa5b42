import * as E from "effect"
import type { Effect } from "effect"
import type { Loan } from "../core/model.js"
import { innermostLoan } from "../core/nesting.js"
import type { Fiber } from "./fibers.js"

interface Cell {
  readonly owner: Fiber | undefined
  latest: Loan | undefined
}

const empty: Cell = { owner: undefined, latest: undefined }

/**
 * Knows which loan each fiber is inside, its own or that of the fiber that forked it. Setting a `FiberRef` copies all
 * of a fiber's refs, so each fiber sets it once, to a cell that it then changes in place. All pools share it, because
 * a fiber keeps every ref that it has set.
 */
const lineage = E.FiberRef.unsafeMake(empty, {
  fork: (cell): Cell => {
    const latest = innermostLoan(cell.latest)
    return latest ? { owner: undefined, latest } : empty
  },
  join: (parent) => parent
})

export const enclosingLoan = (fiber: Fiber): Loan | undefined => innermostLoan(fiber.getFiberRef(lineage).latest)

/** Makes `loan` the fiber's innermost. If that takes an effect, returns it for the caller to run. */
export const enterLoan = (fiber: Fiber, loan: Loan): Effect.Effect<void> | undefined => {
  const cell = fiber.getFiberRef(lineage)
  if (cell.owner !== fiber) return E.FiberRef.set(lineage, { owner: fiber, latest: loan })
  cell.latest = loan
  return undefined
}
