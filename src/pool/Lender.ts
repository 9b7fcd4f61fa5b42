import { Effect, Exit, RuntimeFlags, Scope } from "effect"
import type { Disposition, Timeout } from "../core/model.js"
import { describeSite, type Site } from "../diagnostics/site.js"
import type { ConnectionPoolError } from "./errors.js"
import type { Admission } from "./Admission.js"
import { type Outcome, outcomeOf } from "./ConnectionKind.js"
import type { Engine } from "./Engine.js"
import { logLeakReturned } from "./leaks.js"
import { enclosingLoan, enterLoan } from "./lineage.js"
import { type AnyFiber, FiberLoan } from "./FiberLoan.js"
import { type Desk, Turn } from "./Turn.js"

/** The borrower's side of the pool. It runs on every borrow, so each Effect operation here has to earn its place. */
export class Lender<C, A> implements Desk<C, A> {
  constructor(
    private readonly engine: Engine<C, A>,
    private readonly admission: Admission
  ) {}

  use<B, E, R>(
    site: Site | undefined,
    f: (handle: A) => Effect.Effect<B, E, R>,
    timeout: Timeout = "usual"
  ): Effect.Effect<B, E | ConnectionPoolError, R> {
    return this.admission.during(
      Effect.withFiberRuntime<B, E | ConnectionPoolError, R>((fiber, { runtimeFlags }) =>
        new Turn(
          this,
          this.newLoan(fiber, site, timeout, true),
          f,
          RuntimeFlags.interruption(runtimeFlags)
        ).thenRelease()
      )
    )
  }

  get(site: Site | undefined, timeout: Timeout = "usual"): Effect.Effect<A, ConnectionPoolError, Scope.Scope> {
    const release = (loan: FiberLoan<C, A>, exit: Exit.Exit<unknown, unknown>): Effect.Effect<void> =>
      Effect.suspend(() => {
        const complaint = this.end(loan, Exit.isSuccess(exit) ? "success" : outcomeOf(exit.cause))
        return complaint ? Effect.logWarning(complaint) : Effect.void
      })
    const borrow = Effect.withFiberRuntime<A, ConnectionPoolError, Scope.Scope>((fiber) => {
      const loan = this.newLoan(fiber, site, timeout, false)
      return Effect.matchCauseEffect(new Turn(this, loan, Effect.succeed, false), {
        onFailure: (cause) => Effect.zipRight(release(loan, Exit.failCause(cause)), Exit.failCause(cause)),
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

  private newLoan(fiber: AnyFiber, site: Site | undefined, timeout: Timeout, endsWithOwner: boolean): FiberLoan<C, A> {
    return new FiberLoan(site, timeout, fiber, endsWithOwner, enclosingLoan(fiber))
  }

  request(loan: FiberLoan<C, A>): boolean {
    const { engine } = this
    const now = engine.background.now()
    engine.load.arrived(now)
    const served = engine.state.request(loan, now)
    if (served) engine.meters.waitTime.add(0)
    engine.flush()
    return served
  }

  begin<B, E, R>(loan: FiberLoan<C, A>, f: (handle: A) => Effect.Effect<B, E, R>): Effect.Effect<B, E, R> {
    const { connections, kind, state } = this.engine
    state.claim(loan)
    const connection = connections.get(loan.slot!)!
    const handle = kind.lend(connection)
    loan.held = { connection, handle, span: loan.owner.currentSpan, reportedAsLeak: false }
    const firstLoan = enterLoan(loan.owner, loan)
    return firstLoan ? Effect.flatMap(firstLoan, () => f(handle)) : f(handle)
  }

  end(loan: FiberLoan<C, A>, outcome: Outcome): string | undefined {
    const { engine } = this
    const { kind } = engine
    const { held } = loan
    const now = engine.background.now()
    let disposition: Disposition = "keep"
    let leftOpen = false
    if (held) {
      const activity = kind.activity?.(held.connection)
      const heldMillis = now - loan.since
      leftOpen = outcome === "success" && activity?.inTransaction() === true && !activity.runningStatement()
      engine.load.returned(heldMillis, activity?.queryMillis(now) ?? 0, now)
      engine.meters.useTime.add(heldMillis)
      if (held.reportedAsLeak) logLeakReturned(engine, loan, heldMillis)
      disposition = kind.takeBack(held.connection, held.handle, outcome)
      loan.held = undefined
    }
    loan.waiter = undefined
    engine.state.release(loan, disposition, outcome === "cut-short", now)
    engine.flush()
    return leftOpen ? this.leftOpen(loan) : undefined
  }

  private leftOpen(loan: FiberLoan<C, A>): string {
    return (
      `The connection that ${describeSite(loan.site)} borrowed from pool "${this.engine.settings.name}" came back ` +
      "with its transaction still open, so the transaction is rolled back. End it with COMMIT or ROLLBACK."
    )
  }
}
