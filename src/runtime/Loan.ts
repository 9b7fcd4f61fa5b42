import type { Exit, Fiber, Tracer } from "effect"
import { Ticket } from "../core/model.js"
import type { Site } from "../insight/site.js"
import type { ConnectionPoolError } from "../PoolError.js"

export type Answer = Exit.Exit<void, ConnectionPoolError>

/** A ticket with all that the Effect side knows of it. */
export class Loan<C, A> extends Ticket {
  readonly span: Tracer.AnySpan | undefined
  /** Set once the borrower has been given the connection. */
  held: { readonly connection: C; readonly handle: A } | undefined = undefined
  /** The answer to a queued request, or the borrower's callback for it: whichever came first. */
  mailbox: Answer | ((answer: Answer) => void) | undefined = undefined
  reportedAsLeak = false

  constructor(
    readonly site: Site | undefined,
    timeout: number,
    fiber: Fiber.RuntimeFiber<unknown, unknown>,
    endsWithOwner: boolean,
    outer: Ticket | undefined
  ) {
    super(timeout, fiber, endsWithOwner, outer)
    this.span = fiber.currentSpan
  }

  get servedAtOnce(): boolean {
    return this.phase === "lent" && this.mailbox === undefined
  }

  answer(answer: Answer): void {
    if (typeof this.mailbox === "function") this.mailbox(answer)
    else this.mailbox = answer
  }

  onAnswer(resume: (answer: Answer) => void): void {
    if (typeof this.mailbox === "object") resume(this.mailbox)
    else this.mailbox = resume
  }
}
