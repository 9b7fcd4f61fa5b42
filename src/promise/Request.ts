import { AsyncResource } from "node:async_hooks"
import type { Site } from "../diagnostics/site.js"
import { type Signals, withSignalOf } from "../session/cancel/signals.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { Session } from "../session/Session.js"
import type { Statement } from "../session/Wire.js"
import type { ViewTerms } from "./view.js"

export type Callback = (...args: Array<any>) => void

/** Enough to reach the user's line from inside a query builder. */
export const SITE_DEPTH = 24

export interface Loan {
  readonly connection: LentConnection
  /** With `drop`, it closes the connection. Only its first call counts. */
  release(drop: boolean): void
}

/** One call on a Promise pool, with the async context in which it was made. */
export class Request extends AsyncResource {
  /** Set if the call is one plain statement, which a batch may then run. */
  statement: Statement | undefined = undefined
  /** The view's, and that of the query's config. */
  readonly signals: Signals | undefined
  /** What it has borrowed. */
  loan: Loan | undefined = undefined
  /** Set if its statement succeeded but left a transaction open, which the pool will roll back. */
  undone: Error | undefined = undefined
  /** Set if the pool itself borrows, for a sandbox or a readiness probe. The drop-in then shows the client to nobody. */
  declare isInternal?: true

  constructor(
    readonly site: Site | undefined,
    readonly terms: ViewTerms,
    /** Set for `pool.query`, whose loan is for this one statement. `query` is its first argument. */
    readonly text?: string,
    query?: unknown
  ) {
    super("pool.request")
    this.signals = withSignalOf(query, terms.signals)
  }

  get session(): Session | undefined {
    return this.loan?.connection.session
  }

  /** As opposed to a borrow, whose caller gets the client. */
  get isPoolQuery(): boolean {
    return this.text !== undefined
  }

  /** Makes `callback` wait for the end of the loan, so that a call which it makes finds the connection free. */
  afterLoan(callback: Callback): Callback {
    return (...args) => {
      const tell = (): void => (this.undone && !args[0] ? callback(this.undone) : callback(...args))
      const answer = (): void => this.runInAsyncScope(() => process.nextTick(tell))
      if (this.session && !args[0]) this.session.whenIdle(answer)
      else answer()
    }
  }
}
