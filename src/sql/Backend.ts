import type { EventEmitter } from "node:events"
import type { SqlError } from "@effect/sql/SqlError"
import type { Effect, Scope, Stream } from "effect"
import type { LentConnection } from "../session/LentConnection.js"
import type { Remedies } from "../session/standalone.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import type { Statement } from "../session/Wire.js"
import type { Site } from "../diagnostics/site.js"
import type { ConnectionPoolError } from "../pool/errors.js"
import type { QueryError } from "../session/QueryError.js"
import type { AnyFiber } from "../pool/FiberLoan.js"

/** Where statements go, and on what terms. */
export interface Route<Client extends EventEmitter, Result> {
  readonly use: <A, E, R>(
    site: Site | undefined,
    f: (lent: LentConnection<Client, Result>) => Effect.Effect<A, E, R>
  ) => Effect.Effect<A, E | ConnectionPoolError | SqlError, R>
  readonly get: (
    site: Site | undefined
  ) => Effect.Effect<LentConnection<Client, Result>, ConnectionPoolError | SqlError, Scope.Scope>
  readonly begin: (lent: LentConnection<Client, Result>) => Effect.Effect<unknown, QueryError>
  readonly run: (lent: LentConnection<Client, Result>, statement: Statement) => Effect.Effect<Result, QueryError>
}

/** What an `@effect/sql` client needs from one family of servers. */
export interface Backend<Client extends EventEmitter, Result> {
  readonly captureSites: boolean
  /** The error for a statement that makes no sense outside a transaction or a reserved connection. */
  readonly checkStandalone: (text: string, site: Site | undefined) => QueryError | undefined
  readonly spanAttributes: ReadonlyArray<readonly [string, unknown]>
  readonly routeFor: (fiber: AnyFiber) => Route<Client, Result>
  readonly rows: (result: Result) => ReadonlyArray<any>
  readonly raw: (result: Result) => unknown
  /** `last` is set on the statement when the stream has the loan to itself. */
  readonly stream: (
    lent: LentConnection<Client, Result>,
    statement: Statement,
    route: Route<Client, Result>
  ) => Stream.Stream<any, QueryError>
}

export const remedies: Remedies = {
  transaction: "sql.withTransaction",
  session: "sql.reserve, in a scope that lasts for as long as it is needed"
}

export const directRoute = <Client extends EventEmitter, Result>({
  lender,
  engine
}: DatabasePool<Client, Result>): Route<Client, Result> => ({
  use: (site, f) => lender.use(site, f, engine.settings.dropInTimeout),
  get: (site) => lender.get(site, engine.settings.dropInTimeout),
  begin: (lent) => lent.begin(false),
  run: (lent, statement) => lent.run(statement)
})
