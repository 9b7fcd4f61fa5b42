import type { EventEmitter } from "node:events"
import * as Reactivity from "@effect/experimental/Reactivity"
import * as SqlClient from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { Effect, Exit, Layer, type Scope } from "effect"
import { Site } from "../diagnostics/site.js"
import type { AnyFiber } from "../pool/FiberLoan.js"
import type { Backend } from "./Backend.js"
import { commitWithoutScope, type Execute } from "./commit.js"
import { toSqlError } from "./errors.js"
import { RoutedConnection } from "./RoutedConnection.js"
import { transact, transactionOf } from "./transaction.js"

type Transform = SqlClient.SqlClient.MakeOptions["transformRows"]

interface Template {
  readonly make: Statement.Constructor
  readonly commit: unknown
}

/** Enough to see past `pipe`. */
const SITE_DEPTH = 3

/** An `@effect/sql` client that has the stock statements and helpers, and borrows and transacts through `backend`. */
export const makeClient = <Client extends EventEmitter, Result, Extras extends object>(
  backend: Backend<Client, Result>,
  compiler: Statement.Compiler,
  transformRows: Transform,
  extras: Extras
): Effect.Effect<SqlClient.SqlClient & Extras, never, Reactivity.Reactivity> =>
  Effect.gen(function* () {
    const { spanAttributes, captureSites } = backend

    const connectionFor = (fiber: AnyFiber, site: Site | undefined): Connection =>
      new RoutedConnection(backend, backend.routeFor(fiber), site, transactionOf(backend, fiber)?.lent)
    const acquirerAt = (site: Site | undefined): Connection.Acquirer =>
      Effect.withFiberRuntime((fiber) => Exit.succeed(connectionFor(fiber, site)))
    const withTransaction: SqlClient.SqlClient["withTransaction"] = (effect) =>
      transact(backend, captureSites ? new Site(SITE_DEPTH) : undefined, effect)
    const reserve = (): Connection.Acquirer => {
      const site = captureSites ? new Site(SITE_DEPTH) : undefined
      return Effect.withFiberRuntime<Connection, SqlError, Scope.Scope>((fiber) => {
        const route = backend.routeFor(fiber)
        return Effect.mapBoth(route.get(site), {
          onFailure: toSqlError,
          onSuccess: (lent) => new RoutedConnection(backend, route, site, lent)
        })
      })
    }
    const stock = yield* SqlClient.make({ acquirer: acquirerAt(undefined), compiler, spanAttributes })

    const build = (compiler: Statement.Compiler, transform: Transform): SqlClient.SqlClient & Extras => {
      const statementsAt = (site: Site | undefined): Template => {
        const make = Statement.make(acquirerAt(site), compiler, spanAttributes, transform)
        const execute: Execute = (fiber, text, values) => connectionFor(fiber, site).execute(text, values, transform)
        return { make, commit: commitWithoutScope(spanAttributes, execute) }
      }
      // A template's strings are one object for each place in the source, so its line is captured only once.
      const templates = new WeakMap<TemplateStringsArray, Template>()
      const sql = (strings: TemplateStringsArray | string, ...values: Array<unknown>): unknown => {
        if (typeof strings === "string") return stock(strings)
        let template = templates.get(strings)
        if (!template)
          templates.set(strings, (template = statementsAt(captureSites ? new Site(SITE_DEPTH) : undefined)))
        return Object.assign(template.make(strings, ...values), { commit: template.commit })
      }
      const unsafe: Statement.Constructor["unsafe"] = (text, values) => {
        const { make, commit } = statementsAt(captureSites ? new Site(SITE_DEPTH) : undefined)
        return Object.assign(make.unsafe<any>(text, values), { commit })
      }
      const withoutTransforms = (): unknown => (transform ? untransformed : sql)
      Object.assign(sql, stock, extras, { unsafe, withTransaction, withoutTransforms, safe: sql })
      return Object.defineProperty(sql, "reserve", { get: reserve }) as unknown as SqlClient.SqlClient & Extras
    }
    const untransformed = build(compiler.withoutTransform, undefined)
    return build(compiler, transformRows)
  })

/** A layer is built once however often it is named, so the client shares this service with the app that names it too. */
export const withReactivity = <A, E, R>(
  layer: Layer.Layer<A, E, Exclude<R | Reactivity.Reactivity, Scope.Scope>>
): Layer.Layer<A, E, Exclude<R, Scope.Scope>> =>
  Layer.provide(layer, Reactivity.layer) as Layer.Layer<A, E, Exclude<R, Scope.Scope>>
