import { Cause, Effect, Exit, type Fiber, FiberRef, Scope } from "effect"
import type { Disposition } from "../core/model.js"
import { describeSite, type Site } from "../insight/site.js"
import type { ConnectionPoolError } from "../PoolError.js"
import type { Admission } from "./Admission.js"
import type { Outcome } from "./Driver.js"
import type { Engine } from "./Engine.js"
import { logLeakReturned } from "./leaks.js"
import { Lineage } from "./Lineage.js"
import { Loan } from "./Loan.js"

type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

const outcomeOf = (cause: Cause.Cause<unknown>): Outcome =>
  Cause.isInterrupted(cause) || Cause.isDie(cause) ? "cut-short" : "failure"

/** The borrower's side of the pool. It runs on every borrow, so each Effect operation here has to earn its place. */
export class Lender<C, A> {
  private readonly lineage = new Lineage()

  constructor(
    private readonly engine: Engine<C, A>,
    private readonly admission: Admission
  ) {}

  use<B, E, R>(
    site: Site | undefined,
    f: (handle: A) => Effect.Effect<B, E, R>,
    timeout: number = this.engine.settings.waitTimeout
  ): Effect.Effect<B, E | ConnectionPoolError, R> {
    return this.admission.during(
      Effect.uninterruptibleMask((restore) =>
        Effect.withFiberRuntime<B, E | ConnectionPoolError, R>((fiber) => {
          const loan = this.request(fiber, site, timeout, true)
          const body = restore(this.whenGranted(loan, f))
          // The grant is recorded on the loan and settled here, outside the interruptible region, so that an
          // interruption in the instant of a hand-off cannot lose the connection.
          return Effect.matchCauseEffect(body, {
            onFailure: (cause) => {
              this.end(loan, outcomeOf(cause))
              return Exit.failCause(cause)
            },
            onSuccess: (value) =>
              this.end(loan, "success") ? Exit.die(new Error(this.leftOpen(loan))) : Exit.succeed(value)
          })
        })
      )
    )
  }

  get(site: Site | undefined): Effect.Effect<A, ConnectionPoolError, Scope.Scope> {
    const { engine } = this
    const release = (loan: Loan<C, A>, exit: Exit.Exit<unknown, unknown>): Effect.Effect<void> =>
      Effect.suspend(() =>
        this.end(loan, Exit.isSuccess(exit) ? "success" : outcomeOf(exit.cause))
          ? Effect.logWarning(this.leftOpen(loan))
          : Effect.void
      )
    const borrow = Effect.withFiberRuntime<A, ConnectionPoolError, Scope.Scope>((fiber) => {
      const loan = this.request(fiber, site, engine.settings.waitTimeout, false)
      return Effect.matchCauseEffect(this.whenGranted(loan, Effect.succeed), {
        onFailure: (cause) => Effect.zipRight(release(loan, Exit.void), Exit.failCause(cause)),
        onSuccess: (handle) =>
          Effect.scopeWith((scope) =>
            Effect.as(
              Scope.addFinalizerExit(scope, (exit) => release(loan, exit)),
              handle
            )
          )
      })
    })
    return Effect.uninterruptible(this.admission.scoped(borrow))
  }

  private request(fiber: AnyFiber, site: Site | undefined, timeout: number, endsWithOwner: boolean): Loan<C, A> {
    return this.submit(new Loan(site, timeout, fiber, endsWithOwner, this.lineage.enclosingLoan(fiber)))
  }

  private submit(loan: Loan<C, A>): Loan<C, A> {
    const { engine } = this
    const now = engine.host.now()
    loan.phase = "waiting"
    loan.mailbox = undefined
    engine.load.arrived(now)
    engine.state.request(loan, now)
    engine.flush()
    if (loan.servedAtOnce) engine.meters.waitTime.add(0)
    return loan
  }

  private whenGranted<B, E, R>(
    loan: Loan<C, A>,
    f: (handle: A) => Effect.Effect<B, E, R>
  ): Effect.Effect<B, E | ConnectionPoolError, R> {
    const begin = (): Effect.Effect<B, E | ConnectionPoolError, R> =>
      // The connection can die between the grant and the borrower's turn to run.
      loan.phase === "lent" ? this.begin(loan, f) : this.whenGranted(this.submit(loan), f)
    if (loan.servedAtOnce) return Effect.suspend(begin)
    const answer = Effect.async<void, ConnectionPoolError>((resume) => loan.onAnswer(resume))
    // The finalizers of a fiber that is already interrupted must still get their turn. The deadline bounds them.
    const windingDown = !Cause.isEmpty((loan.owner as AnyFiber).getFiberRef(FiberRef.interruptedCause))
    return Effect.flatMap(windingDown ? answer : Effect.interruptible(answer), begin)
  }

  private begin<B, E, R>(loan: Loan<C, A>, f: (handle: A) => Effect.Effect<B, E, R>): Effect.Effect<B, E, R> {
    const { connections, driver } = this.engine
    const connection = connections.get(loan.slot!)!
    const handle = driver.lend(connection)
    loan.held = { connection, handle }
    const firstLoan = this.lineage.enter(loan)
    return firstLoan ? Effect.flatMap(firstLoan, () => f(handle)) : f(handle)
  }

  /** Returns true when the borrower believes that it succeeded, yet its transaction will be rolled back. */
  private end(loan: Loan<C, A>, outcome: Outcome): boolean {
    const { engine } = this
    const { driver } = engine
    const { held } = loan
    const now = engine.host.now()
    let disposition: Disposition = "keep"
    let leftOpen = false
    if (held) {
      const activity = driver.activity?.(held.connection)
      const heldMillis = now - loan.since
      leftOpen = outcome === "success" && activity?.inTransaction() === true && !activity.runningStatement()
      engine.load.returned(heldMillis, activity?.queryMillis(now) ?? 0, now)
      engine.meters.useTime.add(heldMillis)
      if (loan.reportedAsLeak) logLeakReturned(engine, loan, heldMillis)
      disposition = driver.takeBack(held.connection, held.handle, outcome)
      loan.held = undefined
    }
    engine.state.release(loan, disposition, now)
    engine.flush()
    return leftOpen
  }

  private leftOpen(loan: Loan<C, A>): string {
    return (
      `The connection that ${describeSite(loan.site)} borrowed from pool "${this.engine.settings.name}" came back ` +
      "with its transaction still open, so the transaction is rolled back. End it with COMMIT or ROLLBACK."
    )
  }
}
