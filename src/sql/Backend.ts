import type { Effect, Scope } from "effect"
import type { Fiber } from "#effect"
import type { Site } from "../diagnostics/site.js"
import type { Pull } from "../effect/shapes.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { QueryError } from "../session/QueryError.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import { begin } from "../session/transactions/transaction.js"
import type { ResultOf, Statement, Terms, Wire } from "../session/Wire.js"

export type Work<A, R> = Effect.Effect<A, unknown, R>

/** How an SQL client borrows and runs statements: directly on its pool, or inside `readOnly` on the best replica. */
export interface Route<W extends Wire = Wire> {
  readonly isReadOnly?: boolean
  /** Borrows for `f`. If `f` does nothing but run one statement, pass that as `alone`, and it may be batched instead. */
  use<A, R>(site: Site | undefined, f: (lent: LentConnection<W>) => Work<A, R>, alone?: Statement): Work<A, R>
  /** Borrows until the scope closes. */
  get(site: Site | undefined, endsWithOwner?: boolean): Effect.Effect<LentConnection<W>, unknown, Scope.Scope>
  begin(this: void, lent: LentConnection<W>, terms: Terms): Effect.Effect<unknown, QueryError>
  run(lent: LentConnection<W>, statement: Statement): Effect.Effect<ResultOf<W>, QueryError>
}

/** Opens a stream of rows. */
export type Rows = Effect.Effect<Pull<any, QueryError>, QueryError, Scope.Scope>

/** What an SQL client of either Effect version needs from one family of servers. `E` is that version's `SqlError`. */
export interface Backend<E, W extends Wire = Wire> {
  readonly running: DatabasePool<W>
  /** For the client's spans. */
  readonly attributes: Readonly<Record<string, unknown>>
  readonly toSqlError: (error: unknown) => E
  routeFor(this: void, fiber: Fiber): Route<W>
  rows(this: void, result: ResultOf<W>): ReadonlyArray<any>
  raw(this: void, result: ResultOf<W>): unknown
  /** `last` is set on the statement when the stream has the loan to itself. */
  stream(lent: LentConnection<W>, statement: Statement, route: Route<W>): Rows
}

export const directRoute = <W extends Wire>({ use, get, readOf, settings }: DatabasePool<W>): Route<W> => ({
  use: (site, f, alone) => use(site, f, settings.dropInTimeout, alone && readOf(alone)),
  get: (site, endsWithOwner) => get(site, settings.dropInTimeout, endsWithOwner),
  begin,
  run: (lent, statement) => lent.run(statement)
})
