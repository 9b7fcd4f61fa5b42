import type { EventEmitter } from "node:events"
import { Effect } from "effect"
import type { QueryError } from "../QueryError.js"
import { type Guard, guardClient } from "./guardClient.js"
import type { Session } from "./Session.js"
import type { Statement } from "./Wire.js"

/** What a borrower holds: a way to the session that closes when the loan ends. */
export class Lease<Client extends EventEmitter, Result> {
  readonly #session: Session<Client, Result>
  #guard: Guard<Client> | undefined = undefined
  #lent = true

  constructor(session: Session<Client, Result>) {
    this.#session = session
  }

  get session(): Session<Client, Result> {
    return this.#session
  }

  get lent(): boolean {
    return this.#lent
  }

  get client(): Client {
    this.#guard ??= guardClient(this.#session)
    if (!this.#lent) this.#guard.revoke()
    return this.#guard.client
  }

  get query(): (text: string, values?: ReadonlyArray<unknown>) => Effect.Effect<any, QueryError> {
    const { preparesQueries: prepare, present } = this.#session.context.dialect
    // Once the borrower has the raw client, its statements could come between a stale one and its second try.
    return (text, values) => Effect.map(this.run({ text, values, prepare: prepare && !this.#guard }), present)
  }

  /** Interrupting it cancels the statement on the server. */
  run(statement: Statement): Effect.Effect<Result, QueryError> {
    return this.#session.run(statement, this)
  }

  revoke(): void {
    this.#lent = false
    this.#guard?.revoke()
    this.#session.endLoan()
  }
}

/** Lends the session for its set-up. The statements that run are recorded, to be run again after each wipe. */
export const setUpSession = <Client extends EventEmitter, Result, E, R>(
  session: Session<Client, Result>,
  setUp: (lease: Lease<Client, Result>) => Effect.Effect<unknown, E, R>
): Effect.Effect<void, E | Error, R> =>
  Effect.acquireUseRelease(
    Effect.sync(() => {
      session.recording = true
      return new Lease(session)
    }),
    (lease) => Effect.zipRight(setUp(lease), session.idle),
    (lease) =>
      Effect.sync(() => {
        session.recording = false
        lease.revoke()
      })
  ).pipe(
    Effect.filterOrFail(
      () => !session.inTransaction(),
      () => new Error("the set-up of a new connection left a transaction open")
    ),
    Effect.zipRight(session.wire.readState(session.ask)),
    Effect.map((state) => {
      session.baseline = state
      session.dirty = false
    })
  )
