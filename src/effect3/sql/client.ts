import * as Reactivity from "@effect/experimental/Reactivity"
import * as SqlClient from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { Context, Effect, Exit, Layer, type Scope } from "effect"
import type { Site } from "../../diagnostics/site.js"
import { describeError } from "../../diagnostics/words.js"
import { QueryError } from "../../session/QueryError.js"
import type { Backend } from "../../sql/Backend.js"
import { RoutedConnection, type Transform } from "../../sql/RoutedConnection.js"
import type { StockOptions } from "../../sql/stockOptions.js"
import { type Borrowers, withSites } from "../../sql/withSites.js"
import { type Fiber, withFiber } from "../fibers.js"
import { runWithoutScope } from "./runWithoutScope.js"
import { transact, transactionOf } from "./transaction.js"

/** A rejected statement has the driver's error as its `cause`, as with the stock clients. */
export const toSqlError = (error: unknown): SqlError =>
  new SqlError({
    message: error instanceof Error ? error.message : describeError(error),
    cause: error instanceof QueryError && error.reason === "rejected" ? error.cause : error
  })

/** A client that has the stock statements and helpers, and borrows and transacts through `backend`. */
export const makeClient = <Extras extends object>(
  backend: Backend<SqlError>,
  options: StockOptions,
  compiler: Statement.Compiler,
  transformRows: Transform,
  extras: Extras
): Effect.Effect<SqlClient.SqlClient & Extras, never, Reactivity.Reactivity> => {
  const spanAttributes = Object.entries({ ...options.spanAttributes, ...backend.attributes })
  const connectionFor = (fiber: Fiber, site: Site | undefined): Connection =>
    new RoutedConnection(backend, backend.routeFor(fiber), site, transactionOf(backend, fiber)?.lent)
  const acquirerAt = (site: Site | undefined): Connection.Acquirer =>
    withFiber((fiber) => Exit.succeed(connectionFor(fiber, site)))

  const borrowers: Borrowers = {
    statements: (site, transforms) => {
      const [ownCompiler, transform] = transforms ? [compiler, transformRows] : [compiler.withoutTransform, undefined]
      const make = Statement.make(acquirerAt(site), ownCompiler, spanAttributes, transform)
      const commit = runWithoutScope(spanAttributes, (fiber, text, values) =>
        connectionFor(fiber, site).execute(text, values, transform)
      )
      const withCommit = (statement: object): object => (
        ((statement as { commit: unknown }).commit = commit),
        statement
      )
      return Object.assign((...template: [TemplateStringsArray]) => withCommit(make(...template)), {
        unsafe: (text: string, values?: ReadonlyArray<unknown>) => withCommit(make.unsafe(text, values))
      })
    },
    backend,
    lentIn: (fiber) => Exit.succeed(transactionOf(backend, fiber)?.lent),
    transact: (site, effect, terms = {}) => transact(backend, spanAttributes, site, effect, terms),
    connect: (route, site, lent) => new RoutedConnection(backend, route, site, lent)
  }
  return Effect.map(SqlClient.make({ acquirer: acquirerAt(undefined), compiler, spanAttributes }), (stock) =>
    withSites(Object.assign(stock, extras), borrowers, transformRows !== undefined)
  )
}

export type Making<Sql, Made, R> = Effect.Effect<
  { sql: Sql; backend: Made },
  SqlError,
  R | Scope.Scope | Reactivity.Reactivity
>

/** Layers are memoized, so an app that provides `Reactivity.layer` too gets the same instance as the client. */
export const layerOf = <Sql extends SqlClient.SqlClient, Made, A, R>(
  make: Making<Sql, Made, R>,
  services: (made: { sql: Sql; backend: Made }) => Context.Context<A>
): Layer.Layer<A | SqlClient.SqlClient, SqlError, Exclude<R, Scope.Scope>> => {
  const context = Effect.map(make, (made) => Context.add(services(made), SqlClient.SqlClient, made.sql))
  return Layer.provide(Layer.scopedContext(context), Reactivity.layer) as Layer.Layer<A | SqlClient.SqlClient, SqlError>
}
