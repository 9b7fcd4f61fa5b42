import type { Effect, Scope } from "effect"
import type { Site } from "../diagnostics/site.js"
import type { LentConnection } from "./LentConnection.js"
import type { QueryError } from "./QueryError.js"
import type { Session } from "./Session.js"
import type { DatabasePool } from "./startDatabasePool.js"
import { begin } from "./transactions/transaction.js"
import type { ResultOf, Statement, Terms, Wire } from "./Wire.js"

export type Work<A, R> = Effect.Effect<A, unknown, R>

/** How to borrow and run statements: directly on a pool, or inside `readOnly` on the best replica. */
export interface Route<W extends Wire = Wire> {
  readonly isReadOnly?: boolean
  /** Borrows for `f`. If `f` does nothing but run one statement, pass that as `alone`, and it may be batched instead, on a session that `fits`. */
  use<A, R>(
    site: Site | undefined,
    f: (lent: LentConnection<W>) => Work<A, R>,
    alone?: Statement,
    fits?: (session: Session) => boolean
  ): Work<A, R>
  /** Borrows until the scope closes. */
  get(site: Site | undefined, endsWithOwner?: boolean): Effect.Effect<LentConnection<W>, unknown, Scope.Scope>
  begin(this: void, lent: LentConnection<W>, terms: Terms): Effect.Effect<unknown, QueryError>
  run(lent: LentConnection<W>, statement: Statement): Effect.Effect<ResultOf<W>, QueryError>
}

export const directRoute = <W extends Wire>({ use, get, readOf, settings }: DatabasePool<W>): Route<W> => ({
  use: (site, f, alone, fits) => use(site, f, settings.dropInTimeout, alone && readOf(alone, fits)),
  get: (site, endsWithOwner) => get(site, settings.dropInTimeout, endsWithOwner),
  begin,
  run: (lent, statement) => lent.run(statement)
})
