import { enclosingLoan, type Fiber } from "#effect"
import type { CallerLoan } from "./parts.js"

/** What the fiber, or those that forked it, have borrowed and still hold. The innermost comes first. */
export const handlesAround = (fiber: Fiber): Array<unknown> => {
  const handles: Array<unknown> = []
  for (let loan = enclosingLoan(fiber); loan; loan = loan.outer) {
    const { lent } = loan as CallerLoan
    if (lent) handles.push(lent.handle)
  }
  return handles
}
