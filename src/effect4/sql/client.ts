import { Context, Effect, Exit, Layer, type Scope } from "effect"
import * as Reactivity from "effect/reactivity/Reactivity"
import * as SqlClient from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import * as Statement from "effect/sql/Statement"
import type { Site } from "../../diagnostics/site.js"
import type { Route } from "../../session/Route.js"
import type { Transform } from "../../sql/RoutedConnection.js"
import type { StockOptions } from "../../sql/stockOptions.js"
import { type Borrowers, SITE_DEPTH, withSites } from "../../sql/withSites.js"
import { type Fiber, withFiber } from "../fibers.js"
import { type Backend4, Connection } from "./Connection.js"
import { afterCommit, CurrentCall, lentOf, transact, transactionHooks } from "./transaction.js"

/** Runs `hook` at the start of each loan. A batched read has no loan, so this route batches nothing. */
export const withHook = (route: Route, hook: Effect.Effect<void, never, Scope.Scope>): Route => ({
  ...route,
  use: (site, f) => route.use(site, (lent) => Effect.scoped(Effect.flatMap(hook, () => f(lent)))),
  get: (site, endsWithOwner) => Effect.tap(route.get(site, endsWithOwner), hook)
})

/** Corrects a span's wait time. The stock code records it on getting a `Connection`, and ours borrows only after that. */
const noteWait = Effect.withFiber(({ cache: { span } }) =>
  Effect.clockWith((clock) => {
    if (span?._tag !== "Span" || !span.attributes.has("db.client.connection.wait_time_ms")) return Exit.void
    span.attribute(
      "db.client.connection.wait_time_ms",
      Number(clock.currentTimeNanosUnsafe() - span.status.startTime) / 1e6
    )
    return Exit.void
  })
)

/** A batched read never gets a loan, so its wait is recorded when its result arrives. */
const notingWaits = (route: Route): Route => ({
  ...withHook(route, noteWait),
  use: (site, f, alone) => {
    let lent = false
    const using = route.use(site, (connection) => ((lent = true), Effect.flatMap(noteWait, () => f(connection))), alone)
    return Effect.tap(using, () => (lent ? Exit.void : noteWait))
  }
})

export interface ClientParts {
  readonly driver: string
  readonly compiler: Statement.Compiler
  readonly transformRows: Transform
}

/** A client that has the stock statements, transactions and helpers, and borrows through `given`. */
export const makeClient = <Extras extends object>(
  given: Backend4,
  options: StockOptions,
  { driver, compiler, transformRows }: ClientParts,
  extras: (connectionAt: (site: Site | undefined) => Effect.Effect<Connection, SqlError>) => Extras
): Effect.Effect<SqlClient.SqlClient & Extras, never, Reactivity.Reactivity> =>
  Effect.gen(function* () {
    const routeFor = (fiber: Fiber): Route =>
      fiber.getRef(Statement.SpanPropagationEnabled) ? notingWaits(given.routeFor(fiber)) : given.routeFor(fiber)
    const backend: Backend4 = { ...given, routeFor }
    const spanAttributes = Object.entries({ ...backend.attributes, ...options.spanAttributes })
    const hooks = transactionHooks(backend)

    const withConnection = <A, E, R>(
      site: Site | undefined,
      f: (connection: Connection) => Effect.Effect<A, E, R>
    ): Effect.Effect<A, E | SqlError, R> =>
      withFiber<A, E | SqlError, R>((fiber) => {
        const transaction = Context.getOrUndefined(fiber.context, stock.transactionService)
        return transaction
          ? Effect.flatMap(lentOf(transaction), (lent) => f(new Connection(backend, routeFor(fiber), site, lent)))
          : f(new Connection(backend, routeFor(fiber), site, undefined))
      })
    const connectionAt = (site: Site | undefined): Effect.Effect<Connection, SqlError> =>
      withConnection(site, Exit.succeed)
    const acquirer = Effect.flatMap(CurrentCall, ({ site }) => connectionAt(site))
    const stock: SqlClient.SqlClient = yield* SqlClient.make({ ...hooks, acquirer, driver, compiler, spanAttributes })
    // A copy, since some of these members are replaced below.
    const original = { ...stock }

    const borrowers: Borrowers = {
      statements: (site, transforms) => {
        const connection = connectionAt(site)
        const [ownCompiler, transform] = transforms ? [compiler, transformRows] : [compiler.withoutTransform, undefined]
        return Statement.make(connection, ownCompiler, spanAttributes, transform, (f) => withConnection(site, f))
      },
      backend,
      lentIn: (fiber) => {
        const transaction = Context.getOrUndefined(fiber.context, stock.transactionService)
        return transaction ? lentOf(transaction) : Effect.undefined
      },
      transact: (site, effect, terms = {}) => transact(backend, original, { site, terms }, effect),
      connect: (route, site, lent) => new Connection(backend, route, site, lent)
    }
    const members = Object.assign(stock, extras(connectionAt), {
      afterCommit: (effect: Effect.Effect<void>) => afterCommit(original, effect),
      batch: (statements: Array<Statement.Statement<unknown>>) =>
        Effect.provideService(original.batch(statements), CurrentCall, {
          site: backend.running.sites.capture(SITE_DEPTH),
          terms: {}
        })
    })
    return withSites(members, borrowers, true)
  })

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
  return Layer.provide(Layer.effectContext(context), Reactivity.layer) as Layer.Layer<A | SqlClient.SqlClient, SqlError>
}
