import type pg from "pg"
import { activeQueryOf, internalsOf, type Submittable } from "../compat/internals.js"

type Callback = (error: unknown, result: unknown) => void

/**
 * The reads of a packet that have had no reply. Those behind a failure never get one, and run again. Their queries
 * must end all the same, since a tracer holds back a whole trace for one span that is still open.
 */
export class Unanswered {
  private readonly queries = new Map<Callback, Submittable>()

  constructor(private readonly client: pg.Client) {}

  /** `ask` hands one query to the client, inside `takeQueries`. */
  add(ask: (callback: Callback) => void, callback: Callback): void {
    ask((error, result) => this.queries.delete(callback) && callback(error, result))
    const query = activeQueryOf(this.client)
    if (query) this.queries.set(callback, query)
  }

  /** Ends the queries, without calling the callbacks that `add` was given. */
  end(): void {
    const queries = [...this.queries.values()]
    this.queries.clear()
    for (const query of queries) query.handleReadyForQuery(internalsOf(this.client).connection)
  }
}
