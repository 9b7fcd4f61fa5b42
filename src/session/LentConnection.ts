import { AsyncResource } from "node:async_hooks"
import { Effect, Exit } from "effect"
import { callback, runningFiber, withFiber } from "#effect"
import { refuse } from "../pool/fibers.js"
import type { Signals } from "./cancel/signals.js"
import { Guard } from "./guardClient.js"
import { awaitLoss } from "./liveness/loss.js"
import { judgeOutcome } from "./statements/outcome.js"
import { asksToWrite, liftsReadOnly } from "./statements/readOnly.js"
import { connectionLost, type QueryError, refused, released } from "./QueryError.js"
import { RequestSettings } from "./settings/requestSettings.js"
import { currentSavepoint, type Savepoint, Savepoints } from "./transactions/Savepoints.js"
import type { Session } from "./Session.js"
import { type Answer, Job } from "./statements/StatementQueue.js"
import type { ResultOf, Statement, Terms, Wire } from "./Wire.js"
import { currentSettings } from "./settings/withSettings.js"

type Query<W extends Wire> = (
  text: string,
  values?: ReadonlyArray<unknown>
) => Effect.Effect<ReturnType<W["present"]>, QueryError>

const unsure = RequestSettings.refusing(
  "withSettings is at work inside this loan, and its client cannot tell which calls are meant. " +
    "Read connection.client inside the innermost withSettings."
)

const NOT_ITS_OWN =
  "This client is inside a transaction already, so it may not begin, commit or roll back one of its own. " +
  "Use a savepoint, or in Effect code a nested transaction of this library."

/** What a borrower holds: a way to the session that closes when the loan ends. */
export class LentConnection<W extends Wire = Wire> {
  /** How many `withSettings` are under way inside the loan. */
  innerSettings = 0
  readonly #session: Session<W>
  #settings: RequestSettings | undefined
  #signals: Signals | undefined = undefined
  #readOnly = false
  /** The loan itself: this object, or the one that it is a view of. */
  #loan: LentConnection<W> = this
  #terms: Terms | undefined = undefined
  #savepoints: Savepoints | undefined = undefined
  /** It is lent to Promise code, whose calls have nothing to do with the fiber that happens to be running. */
  #ignoresFibers = false
  /** Counts the `withSettings` that have begun further in than the place where its client was taken. */
  #enclosing: { readonly innerSettings: number } = this
  #guard: Guard<W> | undefined = undefined
  #nestedGuards: WeakMap<Savepoint, Guard<W>> | undefined = undefined
  #revoked = false
  #whenRevoked: Set<() => void> | undefined = undefined

  constructor(session: Session<W>, settings?: RequestSettings) {
    this.#session = session
    this.#settings = settings
  }

  get session(): Session<W> {
    return this.#session
  }

  get revoked(): boolean {
    return this.#revoked
  }

  /** Read inside a `withSettings`, it has those settings. */
  get client(): W["client"] {
    const fiber = this.#enclosing === this && !this.#ignoresFibers ? runningFiber() : undefined
    const settings = fiber && currentSettings.get(fiber)
    if (settings && settings !== this.#settings && !this.#session.settingUp) return this.view(settings, false).client
    const reader = this.#loan.#savepoints && runningFiber()
    const savepoint = reader && currentSavepoint.get(reader)
    if (savepoint) return this.#guardUnder(savepoint).client
    this.#guard ??= new Guard(this.#session, (statement) => this.#shapeRaw(statement), this.#signals)
    if (this.#revoked) this.#guard.revoke()
    return this.#guard.client
  }

  /** Calls that come from no fiber belong to the nested transaction in which their client was taken. */
  #guardUnder(savepoint: Savepoint): Guard<W> {
    const known = (this.#nestedGuards ??= new WeakMap()).get(savepoint)
    if (known) return known
    const guard = new Guard(this.#session, (statement) => this.#shapeRaw(statement, savepoint))
    this.#nestedGuards.set(savepoint, guard)
    this.#onRevoke(() => guard.revoke())
    return guard
  }

  /** For Promise code: every statement has these terms, whoever sends it. */
  fixTerms(settings: RequestSettings | undefined, signals: Signals | undefined, readOnly: boolean): void {
    this.#readOnly = readOnly
    this.#signals = signals
    this.#settings = settings
    this.#ignoresFibers = true
  }

  /** The present `client` stops working. The next has the methods that a set-up has left. */
  renewClient(): void {
    this.#guard?.revoke()
    this.#guard = undefined
  }

  get query(): Query<W> {
    return (text, values) => this.run({ text, values }, this.#session.wire.present as () => ReturnType<W["present"]>)
  }

  get lost(): Effect.Effect<never, QueryError> {
    return awaitLoss(this.#session, (listener) => this.#onRevoke(listener))
  }

  /** The same loan, whose client has the terms of the place where it was asked for. */
  view(settings: RequestSettings | undefined, readOnly: boolean): LentConnection<W> {
    if (settings === this.#settings && !readOnly) return this
    const view = new LentConnection(this.#session, RequestSettings.merge(this.#settings, settings))
    view.#readOnly = readOnly
    view.#loan = this.#loan
    view.#enclosing = settings ?? this
    this.#onRevoke(() => view.revoke())
    return view
  }

  /** Gives a way to stop listening. */
  #onRevoke(listener: () => void): () => void {
    if (this.#revoked) listener()
    const listeners = (this.#whenRevoked ??= new Set()).add(listener)
    return () => listeners.delete(listener)
  }

  /** Where a statement begins. Interrupting it cancels the statement on the server. */
  run<A = ResultOf<W>>(statement: Statement, present?: (result: ResultOf<W>) => A): Effect.Effect<A, QueryError> {
    const session = this.#session
    if (typeof statement.text !== "string") {
      return Effect.fail(
        refused("The statement is not a string. Call query(text, values), or use client for other forms.")
      )
    }
    return withFiber((fiber) => {
      let job: Job | undefined
      const answered = callback<A, QueryError>((resume) => {
        if (this.#revoked) return resume(refuse(released()))
        if (session.failure) return resume(refuse(connectionLost(session.failure.cause, "not-sent")))
        const savepoints = this.#loan.#savepoints
        const loss = savepoints?.note(session.context.classify((statement.serves ?? statement).text), fiber)
        if (loss) return resume(refuse(loss))
        // If it has to wait, the statements ahead of it may yet open or end a transaction.
        const wasOpen = session.busy ? undefined : session.inTransaction()
        const answer: Answer = (error, result) =>
          resume(
            error
              ? Exit.fail(judgeOutcome(error, job!.statement, session, wasOpen ?? session.wire.transaction === "open"))
              : Exit.succeed(present ? present(result) : (result as A))
          )
        job = new Job(this.#shape(statement, currentSettings.get(fiber)), answer, new AsyncResource("pool.statement"))
        session.submit(job)
      })
      // A last statement needs no finalizer: the end of the loan comes next, and cancels it.
      if (statement.last) return answered
      // A callback's own canceller would miss an interruption in the instant after sending.
      return Effect.onError(answered, () => Effect.sync(() => job && session.abandon(job)))
    })
  }

  #shape(statement: Statement, callers: RequestSettings | undefined): Statement {
    const settings = RequestSettings.merge(this.#settings, callers)
    if (this.#session.settingUp || !(settings || this.#readOnly)) return statement
    return { ...statement, settings, ...(this.#readOnly && { readOnly: true }) }
  }

  #shapeRaw(statement: Statement, savepoint?: Savepoint): Statement | QueryError {
    const session = this.#session
    if (this.#readOnly && !session.settingUp && liftsReadOnly(statement.text, session)) return asksToWrite()
    if (this.terms && /^(open|ended)$/.test(session.context.classify(statement.text).transaction))
      return refused(NOT_ITS_OWN)
    if (this.#ignoresFibers) return this.#shape(statement, undefined)
    // After an `await` no fiber is running, so the caller's settings cannot be looked up.
    const fiber = runningFiber()
    this.#loan.#savepoints?.noteWrite(
      session.context.classify(statement.text),
      fiber ? currentSavepoint.get(fiber) : savepoint
    )
    return this.#shape(
      statement,
      fiber ? currentSettings.get(fiber) : this.#enclosing.innerSettings > 0 ? unsure : undefined
    )
  }

  /** The isolation and access mode of the transaction that this library has opened on the loan, if it has. */
  get terms(): Terms | undefined {
    return this.#loan.#terms
  }

  /** From now on a nested transaction joins this one, and the raw client may not begin or end one of its own. `undefined` ends that. */
  enterTransaction(terms: Terms | undefined): void {
    this.#loan.#terms = terms
  }

  /** The loan's nested transactions. Made on first use, so that other loans pay nothing for them. */
  get savepoints(): Savepoints {
    return (this.#loan.#savepoints ??= new Savepoints())
  }

  revoke(): void {
    if (this.#revoked) return
    this.#revoked = true
    this.#guard?.revoke()
    this.#session.revoke()
    if (this.#whenRevoked) for (const listener of this.#whenRevoked) listener()
  }
}
