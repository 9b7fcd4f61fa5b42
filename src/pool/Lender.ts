// A borrow, from top to bottom. It runs on every loan, so it uses as few Effect operations as it can.
import { AsyncResource } from "node:async_hooks"
import { type Cause, Effect, Exit, Scope } from "effect"
import { callback, enclosingLoan, enterLoan, type Fiber, onExitSync } from "#effect"
import { spanOf, suspendWith, traceWait, wasInterrupted, withFiber } from "#effect"
import type { Disposition, Timeout } from "../core/model.js"
import type { Read } from "../batch/BatchedRead.js"
import { Batcher } from "../batch/Batcher.js"
import { PendingRead } from "../batch/model.js"
import { Loops, type Tally } from "../diagnostics/Loops.js"
import { MANY_STATEMENTS } from "../diagnostics/RecentLoad.js"
import { describeSite, type Site } from "../diagnostics/site.js"
import { formatMillis } from "../diagnostics/words.js"
import { type Activity, isGivingUp, loanOutcome, type Outcome } from "./ConnectionKind.js"
import { Admission } from "./Admission.js"
import { BatchHost } from "./BatchHost.js"
import type { ConnectionPoolError } from "./errors.js"
import { refuse, refuseSoon } from "./fibers.js"
import type { ConnectionWorkers } from "./ConnectionWorkers.js"
import { type AnyEffect, type Borrower, CallerLoan, type Parts } from "./parts.js"
import { LONG_WAIT } from "./Recorder.js"
import type { Rejections } from "./Rejections.js"
import { requestSpan } from "./spans.js"
import type { Timers } from "./Timers.js"
import { laneOf } from "./withLane.js"

const LEFT_OPEN = "with its transaction still open, so the transaction is rolled back. End it with COMMIT or ROLLBACK."

/** `gaveUp` when the caller has lost interest, which load shedding learns from. */
export type End = (outcome: Outcome, gaveUp?: boolean) => void

/** A caller without a fiber. Exactly one of its methods is called, once, unless it has left before. */
export interface Taker<A> {
  readonly site: Site | undefined
  readonly lane: string
  /** The pool sets it, and the taker passes it to `noteAnswer` as its caller goes on. */
  tally: Tally | undefined
  /** `end` must be called, once. Before that, `returnPermit` may stop the caller from counting against `maxWait`. */
  lent(handle: A, end: End, returnPermit: () => void): void
  /** A batch has run its read, so it gets the error or the result, and no connection. */
  batched(error: Error | undefined, result: unknown): void
  refused(error: ConnectionPoolError): void
}

/** True once a batch has run the loan's read, so that the loan needs no connection. */
const wasBatched = (loan: CallerLoan): boolean => loan.pendingRead?.status === "served"

/** True once a waiter has a connection, an error or its rows. */
const isAnswered = (loan: CallerLoan): boolean =>
  loan.phase === "granted" || loan.refusal !== undefined || wasBatched(loan)

const leftTransactionOpen = (activity: Activity | undefined, outcome: Outcome): boolean =>
  outcome === "success" && activity?.inTransaction() === true && !activity.runningStatement()

const exitOf = ({ error, result }: PendingRead): AnyEffect => (error ? Exit.fail(error) : Exit.succeed(result))

const loanOf = (
  fiber: Fiber,
  site: Site | undefined,
  borrower: Borrower,
  interruptible: boolean,
  timeout: Timeout,
  endsWithOwner: boolean
): CallerLoan =>
  new CallerLoan(site, borrower, interruptible, timeout, fiber, endsWithOwner, enclosingLoan(fiber), laneOf(fiber))

export class Lender<A> {
  readonly admission: Admission | undefined
  readonly batcher: Batcher<CallerLoan> | undefined
  /** Made when a caller first waits. A generic pool cannot see statements, so it has none. */
  private loops: Loops | undefined = undefined
  private flushing = false

  constructor(
    private readonly parts: Parts,
    private readonly workers: ConnectionWorkers,
    private readonly timers: Timers,
    private readonly rejections: Rejections
  ) {
    this.admission = parts.settings.maxWait < Infinity ? new Admission(parts) : undefined
    const { batching } = parts.kind
    this.batcher =
      batching && new Batcher(new BatchHost(parts, workers.connections, timers, this.trace, this.wake), batching)
  }

  /** Borrows for the length of `f`. If `f` does nothing but run `read`, a batch may run that instead of `f`. */
  readonly use = <B, E, R>(
    site: Site | undefined,
    f: (handle: A) => Effect.Effect<B, E, R>,
    timeout: Timeout = "usual",
    read?: Read,
    leakTimeout?: number
  ): Effect.Effect<B, E | ConnectionPoolError, R> =>
    withFiber((fiber, interruptible) => {
      const loan = loanOf(fiber, site, f as Borrower, interruptible, timeout, true)
      loan.pendingRead = read && new PendingRead(read)
      if (leakTimeout !== undefined) loan.leakTimeout = leakTimeout
      // A grant is recorded on the loan, so an interruption in the instant of a hand-off cannot lose the connection.
      return onExitSync<B, E, R, CallerLoan>(suspendWith(this.step, loan), interruptible, this.release, loan)
    })

  /** Borrows until the scope closes. `endsWithOwner` when no other fiber can close that scope. */
  readonly get = (
    site: Site | undefined,
    timeout: Timeout = "usual",
    endsWithOwner = false
  ): Effect.Effect<A, ConnectionPoolError, Scope.Scope> => {
    const borrow = withFiber<A, ConnectionPoolError, Scope.Scope>((fiber) => {
      const loan = loanOf(fiber, site, Exit.succeed, false, timeout, endsWithOwner)
      const release = (exit: Exit.Exit<unknown, unknown>): Effect.Effect<void> =>
        Effect.suspend(() => {
          const complaint = this.release(loan, Exit.isFailure(exit) ? exit.cause : undefined)
          return complaint ? Effect.logWarning(complaint.message) : Effect.void
        })
      const releaseWithScope = Effect.flatMap(Effect.scope, (scope) => Scope.addFinalizerExit(scope, release))
      return Effect.matchCauseEffect(suspendWith(this.step, loan), {
        onFailure: (cause) => {
          this.release(loan, cause)
          return Exit.failCause(cause)
        },
        onSuccess: (handle: A) => Effect.as(releaseWithScope, handle)
      })
    })
    return Effect.uninterruptible(borrow)
  }

  /**
   * The same steps for Promise code, which has no fiber. `taker` is told on a later tick. Until then it may leave, by calling
   * the result.
   */
  readonly take = (timeout: Timeout, read: Read | undefined, taker: Taker<A>): (() => void) => {
    const loan = CallerLoan.withoutBorrower(taker.site, timeout, taker.lane)
    loan.pendingRead = read && new PendingRead(read)
    let hasLeft = false
    const end: End = (outcome, gaveUp = false) => {
      const complaint = this.end(loan, outcome, gaveUp)
      if (complaint) this.parts.background.fork(Effect.logWarning(complaint.message))
    }
    const step = (): void => {
      if (hasLeft) return
      if (loan.phase === "granted" || loan.lent)
        return taker.lent(loan.lent ? (loan.lent.handle as A) : this.claim(loan), end, () =>
          this.admission?.leave(loan)
        )
      if (!isAnswered(loan)) return void (loan.resume = stepSoon)
      end("failure")
      if (loan.refusal) refuseSoon((error) => hasLeft || taker.refused(error), loan.refusal)
      else taker.batched(loan.pendingRead!.error, loan.pendingRead!.result)
    }
    const stepSoon = (): void => process.nextTick(step)
    this.request(loan)
    taker.tally = loan.tally
    if (loan.phase === "lent") this.claim(loan)
    if (loan.lent || isAnswered(loan)) stepSoon()
    else loan.resume = stepSoon
    return () => {
      hasLeft = true
      end("failure", true)
    }
  }

  /** 1. Asks, and is lent a connection, refused, or kept waiting. It comes here again after a wait. */
  private readonly step = (loan: CallerLoan): AnyEffect => {
    if (loan.phase === "new") this.request(loan)
    if (loan.phase === "lent" || loan.phase === "granted") return this.lend(loan)
    if (loan.refusal) return refuse(loan.refusal)
    if (wasBatched(loan)) return exitOf(loan.pendingRead!)
    const wait = callback<any, any, any>((resume) => this.wait(loan, resume))
    if (loan.interruptible) return wait
    // The finalizers of a fiber that is already interrupted must still be served. The deadline bounds them.
    return Effect.flatMap(wasInterrupted(loan.owner!) ? wait : Effect.interruptible(wait), () => this.step(loan))
  }

  /** 2. A caller beyond `maxWait` is refused. For any other, the core lends an idle connection, or puts the loan in its queue. */
  private request(loan: CallerLoan): void {
    const { background, kind, monitor, state } = this.parts
    const diverted = kind.divert?.(loan.owner)
    if (diverted) return this.awaitDiverted(loan, diverted)
    const now = background.now()
    monitor.arrived(now)
    if (this.admission?.admit(loan) === false) {
      loan.refusal = this.rejections.errorFor(loan, "full")
      return this.timers.wakeIfStarved()
    }
    if (state.request(loan, now)) monitor.lent(0, loan.lane)
    else loan.context = new AsyncResource("pool.wait")
    if (loan.context || this.loops) this.countInRequest(loan)
    this.flush()
  }

  private countInRequest(loan: CallerLoan): void {
    if (!this.parts.kind.activity) return
    const [loops, { owner }, waits] = [(this.loops ??= new Loops()), loan, loan.context !== undefined]
    if (owner && !waits) return
    const span = owner && requestSpan(spanOf(owner))
    loan.tally = span
      ? loops.ofSpan(span, span.kind === "server")
      : owner
        ? loops.ofFiber(owner)
        : loops.ofPromise(waits)
    if (loan.tally) loan.tally.borrows++
  }

  noteAnswer(tally: Tally): void {
    this.loops!.noteAnswer(tally)
  }

  /** 3. The fiber sleeps. It has no timer: the alarm looks after its deadline. */
  private wait(loan: CallerLoan, resume: (next: AnyEffect) => void): void {
    loan.resume = resume
    if (isAnswered(loan)) this.wake(loan)
  }

  /** 4. After each change of the state, its actions are carried out. A grant or a rejection ends a wait. */
  flush(): void {
    const { state, monitor, background } = this.parts
    // An action may change the state again. The loop that is already running then carries out the new actions too.
    if (this.flushing) return
    this.flushing = true
    try {
      for (const action of state.actions) {
        if (action.type === "grant") {
          if (action.waited >= LONG_WAIT) this.timers.recorder.touch(background.now())
          if (action.loan.pendingRead && this.batcher!.startBatch(action.loan)) continue
          monitor.lent(action.waited, action.loan.lane)
          this.trace(action.loan, action.waited)
          this.wake(action.loan)
        } else if (action.type === "reject") {
          action.loan.refusal = this.rejections.errorFor(action.loan, action.why)
          this.trace(action.loan, background.now() - action.loan.since, Exit.fail(action.loan.refusal))
          this.wake(action.loan)
        } else {
          this.workers.perform(action)
        }
      }
    } finally {
      // Unlike setting its length, this leaves the array its storage for the next hand-off.
      while (state.actions.length > 0) state.actions.pop()
      this.flushing = false
    }
    monitor.changed()
    this.timers.review()
    this.parts.budget?.settle()
  }

  /** Adds a finished wait to the caller's trace. Doing so afterwards means that a waiter holds no span in memory. */
  private readonly trace = (
    { owner }: CallerLoan,
    waited: number,
    exit: Exit.Exit<void, unknown> = Exit.void
  ): void => {
    const { settings, background } = this.parts
    try {
      if (owner && spanOf(owner)) traceWait(owner, waited, settings.name, exit)
    } catch (defect) {
      // This runs in whichever caller released the connection, which must not fail because of another caller's tracer.
      background.fork(Effect.logDebug("The tracer failed to record a wait.", defect))
    }
  }

  private readonly wake = (loan: CallerLoan): void => {
    const { resume } = loan
    loan.resume = undefined
    // An uninterruptible caller was made interruptible for the wait alone, so `step` goes on outside that region.
    const next = !loan.interruptible
      ? Exit.void
      : wasBatched(loan)
        ? exitOf(loan.pendingRead!)
        : suspendWith(this.step, loan)
    // Without this, the caller would go on in the async context of whoever released the connection.
    if (resume) loan.context!.runInAsyncScope(resume, undefined, next)
  }

  /** 5. The borrower runs. */
  private lend(loan: CallerLoan): AnyEffect {
    const handle = this.claim(loan)
    const entering = enterLoan(loan.owner!, loan)
    return entering ? Effect.flatMap(entering, () => loan.borrower(handle)) : loan.borrower(handle)
  }

  private claim(loan: CallerLoan): A {
    const { kind, state } = this.parts
    if (loan.diverted) loan.phase = "lent"
    else state.claim(loan)
    const connection = loan.diverted?.connection ?? this.workers.connections.get(loan.slot!)!
    const handle = kind.lend(connection, loan.owner)
    loan.lent = { connection, handle, span: loan.owner && spanOf(loan.owner) }
    if (loan.pendingRead) this.batcher!.startAlone(loan.pendingRead)
    if (loan.leakTimeout !== undefined) this.timers.watchForLeak(loan.since + loan.leakTimeout)
    return handle as A
  }

  /** 6. Ends a loan in any phase, and passes its connection on. Returns an error if it left a transaction open. */
  private readonly release = (loan: CallerLoan, cause: Cause.Cause<unknown> | undefined): Error | undefined => {
    if (loan.phase === "waiting")
      this.trace(loan, this.parts.background.now() - loan.since, cause && Exit.failCause(cause))
    return this.end(loan, loanOutcome(cause), cause !== undefined && isGivingUp(cause))
  }

  private end(loan: CallerLoan, outcome: Outcome, gaveUp: boolean): Error | undefined {
    if (loan.diverted) return this.endDiverted(loan, outcome)
    const { background, kind, monitor, state } = this.parts
    const { lent } = loan
    this.admission?.leave(loan)
    if (wasBatched(loan)) return undefined
    if (loan.phase === "waiting") this.rejections.abandoned(loan)
    const now = background.now()
    monitor.advance(now)
    if (loan.phase === "waiting") monitor.waitedInVain(now - loan.since)
    if (lent?.leaked || (loan.phase === "waiting" && now - loan.since >= LONG_WAIT)) this.timers.recorder.touch(now)
    let disposition: Disposition = "keep"
    let leftOpen = false
    loan.lent = loan.resume = undefined
    if (loan.phase === "granted") monitor.returned(loan, 0, 0, now)
    if (lent) {
      const activity = kind.activity?.(lent.connection)
      leftOpen = leftTransactionOpen(activity, outcome)
      const statements = activity?.statements ?? 0
      const repeats =
        statements < MANY_STATEMENTS ? undefined : { statements, repeatedStatement: activity!.repeatedStatement() }
      monitor.returned(loan, now - loan.since, activity?.queryMillis(now) ?? 0, now, repeats)
      if (lent.leaked) background.fork(Effect.logInfo(this.describe(loan, `after ${formatMillis(now - loan.since)}.`)))
      disposition = kind.takeBack(lent.connection, lent.handle, outcome)
      if (loan.pendingRead)
        this.batcher!.finishAlone(loan.pendingRead, lent.connection, outcome === "success", disposition === "ping", now)
    }
    state.release(loan, disposition, gaveUp, now)
    this.flush()
    return leftOpen ? new Error(this.describe(loan, LEFT_OPEN)) : undefined
  }

  // A borrow that a test has diverted passes the core by, and counts in no statistics.

  private awaitDiverted(loan: CallerLoan, connection: Promise<unknown>): void {
    loan.diverted = {}
    loan.phase = "waiting"
    loan.pendingRead = undefined
    loan.context = new AsyncResource("pool.wait")
    const grant = (connection: unknown): void => {
      if (loan.phase === "waiting") Object.assign(loan, { phase: "granted", diverted: { connection } })
    }
    void connection.then(grant, (error: ConnectionPoolError) => (loan.refusal = error)).then(() => this.wake(loan))
  }

  private endDiverted(loan: CallerLoan, outcome: Outcome): Error | undefined {
    const { kind } = this.parts
    const { lent } = loan
    loan.phase = "over"
    loan.lent = loan.resume = undefined
    if (!lent) return undefined
    const leftOpen = leftTransactionOpen(kind.activity?.(lent.connection), outcome)
    kind.takeBack(lent.connection, lent.handle, outcome)
    return leftOpen ? new Error(this.describe(loan, LEFT_OPEN)) : undefined
  }

  private describe({ site }: CallerLoan, how: string): string {
    return `The connection that ${describeSite(site)} borrowed is back in pool "${this.parts.settings.name}" ${how}`
  }
}
