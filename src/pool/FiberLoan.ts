import type { Exit, Fiber, Tracer } from "effect"
import { Loan, type Timeout } from "../core/model.js"
import type { Site } from "../diagnostics/site.js"
import type { ConnectionPoolError } from "./errors.js"

export type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>
export type Answer = Exit.Exit<void, ConnectionPoolError>

/** What only a loan that has begun has, kept apart so that waiters do not pay for it. */
export interface Holding<C, A> {
  readonly connection: C
  readonly handle: A
  readonly span: Tracer.AnySpan | undefined
  reportedAsLeak: boolean
}

/** A loan with all that the Effect side knows of it. */
export class FiberLoan<C, A> extends Loan {
  declare readonly owner: AnyFiber
  held: Holding<C, A> | undefined = undefined
  /** Who takes the answer to a queued request. */
  waiter: { answer(answer: Answer): void } | undefined = undefined

  constructor(
    readonly site: Site | undefined,
    timeout: Timeout,
    owner: AnyFiber,
    endsWithOwner: boolean,
    outer: Loan | undefined
  ) {
    super(timeout, owner, endsWithOwner, outer)
  }
}
