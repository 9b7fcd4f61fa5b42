import { AsyncResource } from "node:async_hooks"
import { awaiting } from "../pool/fibers.js"
import { abortErrorOf, reasonIn } from "../session/cancel/signals.js"
import { retryConflicts } from "../session/transactions/retry.js"
import { begin, readTerms, type TransactionOptions } from "../session/transactions/transaction.js"
import type { Terms } from "../session/Wire.js"
import type { Request } from "./Request.js"
import { run } from "./run.js"

/** What differs between the Promise pools. */
export interface Transactor<Client extends { release(): void }> {
  /** Borrows as a user would, so that events and tracers see it. */
  borrow(): { readonly request: Request; readonly client: Promise<Client> }
  /** Sends a statement through the driver's own client. */
  send(client: any, text: string): Promise<unknown>
}

const refuseRelease = (): never => {
  throw new Error("pool.transaction releases its client itself, when your function has ended.")
}

const attempt = async <Client extends { release(): void }, A>(
  transactor: Transactor<Client>,
  work: (client: Client) => A | PromiseLike<A>,
  asked: Terms
): Promise<A> => {
  const { request, client: borrowing } = transactor.borrow()
  const client = await borrowing
  const { connection, signals } = request
  const lent = connection!
  const terms = request.terms.reading ? { ...asked, readOnly: true } : asked
  const release = client.release.bind(client)
  // Work that is still under way would go on after the transaction, and each statement would then commit by itself.
  const end = (text: string): Promise<unknown> => {
    lent.renewClient()
    lent.enterTransaction(undefined)
    return transactor.send(lent.client, text)
  }
  try {
    client.release = refuseRelease
    lent.enterTransaction(terms)
    await run(begin(lent, terms)).catch((error) => Promise.reject(reasonIn(abortErrorOf(signals) ?? error)))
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

export const runTransaction = async <Client extends { release(): void }, A>(
  transactor: Transactor<Client>,
  work: (client: Client) => A | PromiseLike<A>,
  options: TransactionOptions | undefined
): Promise<A> => {
  if (typeof work !== "function") throw new TypeError("pool.transaction needs a function, and then its options.")
  const { retries, ...terms } = readTerms(options)
  const once = (): Promise<A> => attempt(transactor, work, terms)
  return retries === 0 ? once() : run(retryConflicts(awaiting(AsyncResource.bind(once)), retries))
}
