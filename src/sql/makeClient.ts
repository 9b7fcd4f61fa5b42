import type { EventEmitter } from "node:events"
import * as Reactivity from "@effect/experimental/Reactivity"
import * as SqlClient from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { Effect, Exit, type Scope } from "effect"
import { captureSite, type Site } from "../insight/site.js"
import type { Backend } from "./Backend.js"
import { toSqlError } from "./errors.js"
import { RoutedConnection } from "./RoutedConnection.js"
import { transact, transactionOf } from "./transaction.js"

type Transform = SqlClient.SqlClient.MakeOptions["transformRows"]

/** Enough to see past `pipe`. */
const SITE_DEPTH = 4

/** An `@effect/sql` client that has the stock statements and helpers, and borrows and transacts through `backend`. */
export const makeClient = <Client extends EventEmitter, Result, Extras extends object>(
  backend: Backend<Client, Result>,
  compiler: Statement.Compiler,
  transformRows: Transform,
  extras: Extras
): Effect.Effect<SqlClient.SqlClient & Extras> =>
  Effect.gen(function* () {
    const { spanAttributes } = backend
    const siteOf = (entryPoint: (...args: Array<any>) => unknown): Site | undefined =>
      backend.captureSites ? captureSite(entryPoint, SITE_DEPTH) : undefined

    const acquirerAt = (site: Site | undefined): Connection.Acquirer =>
      Effect.withFiberRuntime((fiber) =>
        Exit.succeed(new RoutedConnection(backend, backend.routeFor(fiber), site, transactionOf(backend, fiber)?.lease))
      )
    const withTransaction: SqlClient.SqlClient["withTransaction"] = (effect) =>
      transact(backend, siteOf(withTransaction), effect)
    const reserve = (): Connection.Acquirer => {
      const site = siteOf(reserve)
      return Effect.withFiberRuntime<Connection, SqlError, Scope.Scope>((fiber) => {
        const route = backend.routeFor(fiber)
        return Effect.mapBoth(route.get(site), {
          onFailure: toSqlError,
          onSuccess: (lease) => new RoutedConnection(backend, route, site, lease)
        })
      })
    }
    const stock = yield* SqlClient.make({ acquirer: acquirerAt(undefined), compiler, spanAttributes })

    const build = (compiler: Statement.Compiler, transform: Transform): SqlClient.SqlClient & Extras => {
      const statementsAt = (site: Site | undefined): Statement.Constructor =>
        Statement.make(acquirerAt(site), compiler, spanAttributes, transform)
      // A template's strings are one object for each place in the source, so its line is captured only once.
      const byTemplate = new WeakMap<TemplateStringsArray, Statement.Constructor>()
      const sql = (strings: TemplateStringsArray | string, ...values: Array<unknown>): unknown => {
        if (typeof strings === "string") return stock(strings)
        let statements = byTemplate.get(strings)
        if (!statements) byTemplate.set(strings, (statements = statementsAt(siteOf(sql))))
        return statements(strings, ...values)
      }
      const unsafe: Statement.Constructor["unsafe"] = (text, values) =>
        statementsAt(siteOf(unsafe)).unsafe(text, values)
      const withoutTransforms = (): unknown => (transform ? untransformed : sql)
      Object.assign(sql, stock, extras, { unsafe, withTransaction, withoutTransforms, safe: sql })
      return Object.defineProperty(sql, "reserve", { get: reserve }) as unknown as SqlClient.SqlClient & Extras
    }
    const untransformed = build(compiler.withoutTransform, undefined)
    return build(compiler, transformRows)
  }).pipe(Effect.provide(Reactivity.layer))
