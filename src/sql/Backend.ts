import type { Effect, Scope } from "effect"
import type { Fiber } from "#effect"
import type { Pull } from "../effect/shapes.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { QueryError } from "../session/QueryError.js"
import type { Route } from "../session/Route.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import type { ResultOf, Statement, Wire } from "../session/Wire.js"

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
