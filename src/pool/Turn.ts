import { Cause, Effect, Effectable, Exit, FiberRef } from "effect"
import type { ConnectionPoolError } from "./errors.js"
import { type Outcome, outcomeOf } from "./ConnectionKind.js"
import type { Answer, FiberLoan } from "./FiberLoan.js"
import { refuse } from "./turns.js"

type Resume = (next: Effect.Effect<any, any, any>) => void

export interface Desk<C, A> {
  /** Returns true when there is no need to wait. */
  request(loan: FiberLoan<C, A>): boolean
  begin<B, E, R>(loan: FiberLoan<C, A>, f: (handle: A) => Effect.Effect<B, E, R>): Effect.Effect<B, E, R>
  /** Ends a loan in any phase. Returns a complaint when the borrower succeeded with its transaction still open. */
  end(loan: FiberLoan<C, A>, outcome: Outcome): string | undefined
}

/**
 * The Effect that asks for a connection, waits if it must, and runs `f`. It is a class, and resumes its fiber with
 * itself, because closures and a `flatMap` would take more of each waiter's memory.
 */
export class Turn<C, A, B, E, R> extends Effectable.Class<B, E | ConnectionPoolError, R> {
  /** The fiber's callback while it waits, or the error once it has been turned away. */
  private mailbox: Exit.Exit<never, ConnectionPoolError> | Resume | undefined = undefined

  constructor(
    private readonly desk: Desk<C, A>,
    private readonly loan: FiberLoan<C, A>,
    private readonly f: (handle: A) => Effect.Effect<B, E, R>,
    private readonly interruptible: boolean
  ) {
    super()
    loan.waiter = this
  }

  /**
   * A grant is recorded on the loan and settled outside the interruptible region, so that an interruption in the
   * instant of a hand-off cannot lose the connection.
   */
  thenRelease(): Effect.Effect<B, E | ConnectionPoolError, R> {
    return Effect.uninterruptible(
      Effect.matchCauseEffect(this.interruptible ? Effect.interruptible(this) : this, {
        onFailure: (cause) => {
          this.desk.end(this.loan, outcomeOf(cause))
          return Exit.failCause(cause)
        },
        onSuccess: (value) => {
          const complaint = this.desk.end(this.loan, "success")
          return complaint ? Exit.die(new Error(complaint)) : Exit.succeed(value)
        }
      })
    )
  }

  commit(): Effect.Effect<B, E | ConnectionPoolError, R> {
    const { loan } = this
    if (loan.phase === "new" ? this.desk.request(loan) : loan.phase === "granted") return this.desk.begin(loan, this.f)
    if (typeof this.mailbox === "object") return Effect.catchAll(this.mailbox, refuse)
    // It comes here again if its connection has died between the grant and this fiber's turn to run.
    const wait = Effect.async<any, any, any>(this.listen.bind(this))
    if (this.interruptible) return wait
    // The finalizers of a fiber that is already interrupted must still get their turn. The deadline bounds them.
    const windingDown = !Cause.isEmpty(loan.owner.getFiberRef(FiberRef.interruptedCause))
    return Effect.zipRight(windingDown ? wait : Effect.interruptible(wait), this)
  }

  answer(answer: Answer): void {
    const { mailbox } = this
    this.mailbox = Exit.isFailure(answer) ? (answer as Exit.Exit<never, ConnectionPoolError>) : undefined
    if (typeof mailbox === "function") this.wake(mailbox)
  }

  private listen(resume: Resume): void {
    if (this.loan.phase === "waiting") this.mailbox = resume
    else this.wake(resume)
  }

  /** Where only the wait is interruptible, `f` has to start outside it. */
  private wake(resume: Resume): void {
    resume(this.interruptible ? this : Exit.void)
  }
}
