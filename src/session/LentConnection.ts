import { AsyncResource } from "node:async_hooks"
import { Effect, Exit } from "effect"
import { callback } from "#effect"
import { refuse } from "../pool/fibers.js"
import { Guard } from "./guardClient.js"
import { connectionLost, type QueryError, refused, released } from "./QueryError.js"
import type { Session } from "./Session.js"
import { type Answer, Job } from "./StatementQueue.js"
import type { ResultOf, Statement, Wire } from "./Wire.js"

type Query<W extends Wire> = (
  text: string,
  values?: ReadonlyArray<unknown>
) => Effect.Effect<ReturnType<W["present"]>, QueryError>

/** What a borrower holds: a way to the session that closes when the loan ends. */
export class LentConnection<W extends Wire = Wire> {
  readonly #session: Session<W>
  #guard: Guard<W> | undefined = undefined
  #revoked = false

  constructor(session: Session<W>) {
    this.#session = session
  }

  get session(): Session<W> {
    return this.#session
  }

  get revoked(): boolean {
    return this.#revoked
  }

  get client(): W["client"] {
    this.#guard ??= new Guard(this.#session)
    if (this.#revoked) this.#guard.revoke()
    return this.#guard.client
  }

  /** After a set-up, so that `client` has the methods which that has left. */
  renewClient(): void {
    this.#guard?.revoke()
    this.#guard = undefined
  }

  get query(): Query<W> {
    return (text, values) => this.run({ text, values }, this.#session.wire.present as () => ReturnType<W["present"]>)
  }

  /** Where a statement begins. Interrupting it cancels the statement on the server. */
  run<A = ResultOf<W>>(statement: Statement, present?: (result: ResultOf<W>) => A): Effect.Effect<A, QueryError> {
    const session = this.#session
    if (typeof statement.text !== "string") {
      return Effect.fail(
        refused("The statement is not a string. Call query(text, values), or use client for other forms.")
      )
    }
    const send = (resume: (answer: Effect.Effect<A, QueryError>) => void): Job | void => {
      if (this.#revoked) return resume(refuse(released()))
      if (session.failure) return resume(refuse(connectionLost(session.failure.cause, false)))
      const answer: Answer = (error, result) =>
        resume(error ? Exit.fail(error) : Exit.succeed(present ? present(result) : (result as A)))
      const job = new Job(statement, answer, new AsyncResource("pool.statement"))
      session.submit(job)
      return job
    }
    // The end of the loan, which comes next, cancels it just as well.
    if (statement.last) return callback((resume) => void send(resume))
    // A callback's own canceller would miss an interruption in the instant after sending.
    return Effect.suspend(() => {
      let job: Job | void
      const answer = callback<A, QueryError>((resume) => void (job = send(resume)))
      return Effect.onError(answer, () => Effect.sync(() => job && session.abandon(job)))
    })
  }

  /** Opens a transaction. Where its BEGIN can travel with the first statement, the call itself is all it takes. */
  begin(readOnly: boolean): Effect.Effect<unknown, QueryError> {
    const { wire } = this.#session
    if (!wire.beginLater) return this.run({ text: readOnly ? "START TRANSACTION READ ONLY" : "BEGIN" })
    if (!this.#revoked) wire.beginLater(readOnly)
    return Exit.void
  }

  revoke(): void {
    if (this.#revoked) return
    this.#revoked = true
    this.#guard?.revoke()
    this.#session.revoke()
  }
}
