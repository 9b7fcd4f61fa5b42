import { AsyncResource } from "node:async_hooks"
import { awaiting } from "../pool/fibers.js"
import { abortErrorOf, reasonIn } from "../session/cancel/signals.js"
import { markOutcome } from "../session/outcomeMarks.js"
import { retryConflicts } from "../session/transactions/retry.js"
import { begin, readTerms, type TransactionOptions } from "../session/transactions/transaction.js"
import type { Terms } from "../session/Wire.js"
import { awaitAbandoned } from "./lateStream.js"
import type { Loan, Request } from "./Request.js"
import { run } from "./run.js"

/** What differs between the Promise pools. */
export interface Transactor<Client> {
  /** Borrows as a user would, so that events and tracers see it. */
  borrow(terms: Terms): { readonly request: Request; readonly client: Promise<Client> }
  /** Sends a statement through the driver's own client. */
  send(client: any, text: string): Promise<unknown>
}

const LEFT_OPEN =
  "The function of pool.transaction ended with a cursor, stream or COPY still open, so the transaction is rolled back. " +
  "Read it to its end, or close it."

/** Gives what `ending` does, unless that is stuck behind a stream that nobody reads. Then the connection is closed. */
const unlessStuck = (loan: Loan, ending: Promise<unknown>): Promise<unknown> => {
  const { session } = loan.connection
  const isStuck = run(awaitAbandoned(session, () => session.mayStream))
  return Promise.race([
    ending,
    isStuck.then((isStuck) => {
      if (!isStuck) return ending
      loan.release(true)
      // At once, or the stream could yet end and let the COMMIT through.
      session.kill(LEFT_OPEN, true)
      throw markOutcome(new Error(LEFT_OPEN), "not-stored")
    })
  ])
}

const attempt = async <Client, A>(
  transactor: Transactor<Client>,
  work: (client: Client) => A | PromiseLike<A>,
  asked: Terms
): Promise<A> => {
  const { request, client: borrowing } = transactor.borrow(asked)
  const client = await borrowing
  const lent = request.loan!.connection
  const terms = request.terms.reading ? { ...asked, readOnly: true } : asked
  const { release } = lent.client as unknown as { readonly release: () => void }
  // A query builder that is given this client releases it after each query.
  Object.assign(lent.client, { release: () => {} })
  const end = (text: string): Promise<unknown> => {
    // Work that is still under way would go on after the transaction, and each statement would then commit by itself.
    lent.renewClient()
    lent.enterTransaction(undefined)
    const ending = transactor.send(lent.client, text)
    return lent.session.mayStream ? unlessStuck(request.loan!, ending) : ending
  }
  try {
    lent.enterTransaction(terms)
    await run(begin(lent, terms)).catch((error) => Promise.reject(reasonIn(abortErrorOf(request.signals) ?? error)))
    let value: A
    try {
      value = await work(client)
    } catch (error) {
      // If this fails, the pool rolls back or closes the connection.
      await end("ROLLBACK").catch(() => {})
      throw error
    }
    await end("COMMIT")
    return value
  } finally {
    release()
  }
}

export const runTransaction = async <Client, A>(
  transactor: Transactor<Client>,
  work: (client: Client) => A | PromiseLike<A>,
  options: TransactionOptions | undefined
): Promise<A> => {
  if (typeof work !== "function") throw new TypeError("pool.transaction needs a function, and then its options.")
  const { retries, ...terms } = readTerms(options)
  const once = (): Promise<A> => attempt(transactor, work, terms)
  return retries === 0 ? once() : run(retryConflicts(awaiting(AsyncResource.bind(once)), retries))
}
