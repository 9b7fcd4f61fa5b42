import type { EventEmitter } from "node:events"
import { Effect, Exit } from "effect"
import type { QueryError } from "./QueryError.js"
import { type Guard, guardClient } from "./guardClient.js"
import { refused } from "./queryErrors.js"
import type { Session } from "./Session.js"
import type { Statement } from "./Wire.js"

/** What a borrower holds: a way to the session that closes when the loan ends. */
export class LentConnection<Client extends EventEmitter, Result> {
  readonly #session: Session<Client, Result>
  #guard: Guard<Client> | undefined = undefined
  #revoked = false

  constructor(session: Session<Client, Result>) {
    this.#session = session
  }

  get session(): Session<Client, Result> {
    return this.#session
  }

  get revoked(): boolean {
    return this.#revoked
  }

  get client(): Client {
    this.#guard ??= guardClient(this.#session)
    if (this.#revoked) this.#guard.revoke()
    return this.#guard.client
  }

  get query(): (text: string, values?: ReadonlyArray<unknown>) => Effect.Effect<any, QueryError> {
    const { present } = this.#session.context.dialect
    return (text, values) => this.run({ text, values }, present)
  }

  /** Interrupting it cancels the statement on the server. */
  run<A = Result>(statement: Statement, present?: (result: Result) => A): Effect.Effect<A, QueryError> {
    return typeof statement.text === "string"
      ? this.#session.run(statement, this, present)
      : Effect.fail(refused("The statement is not a string. Call query(text, values), or use client for other forms."))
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
