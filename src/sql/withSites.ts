import { Effect } from "effect"
import { type Fiber, withFiber } from "#effect"
import { captureSite, sharedSites, type Site } from "../diagnostics/site.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { Terms } from "../session/Wire.js"
import type { Route } from "../session/Route.js"
import type { Backend } from "./Backend.js"

type AnyEffect = Effect.Effect<unknown, unknown, unknown>

/** How many stack frames to capture, so that the user's line is among them even behind `pipe`. */
export const SITE_DEPTH = 3

export interface Statements {
  (strings: TemplateStringsArray, ...values: Array<any>): unknown
  readonly unsafe: (text: string, values?: ReadonlyArray<any>) => unknown
}

/** What each Effect version supplies for the members of a client that borrow. `site` is the user's line. */
export interface Borrowers {
  readonly statements: (site: Site | undefined, transforms: boolean) => Statements
  readonly transact: (site: Site | undefined, effect: AnyEffect, terms?: Terms) => AnyEffect
  /** The connection of the transaction that the fiber is in. */
  readonly lentIn: (fiber: Fiber) => Effect.Effect<LentConnection | undefined, unknown>
  readonly backend: Backend<unknown>
  /** That version's `Connection`, on a loan. */
  readonly connect: (route: Route, site: Site | undefined, lent: LentConnection) => unknown
}

export const borrowersOf = new WeakMap<object, Borrowers>()

/** Copies `stock`, and replaces the members that borrow with ones that record the user's line for diagnoses. */
export const withSites = <Client extends (name: string) => unknown>(
  stock: Client,
  borrowers: Borrowers,
  hasTransforms: boolean
): Client => {
  const { statements, transact, backend, connect } = borrowers
  const { sites, settings } = backend.running
  const reserve = (site: Site | undefined): AnyEffect =>
    withFiber((fiber) => {
      const route = backend.routeFor(fiber)
      return Effect.mapBoth(route.get(site), {
        onFailure: backend.toSqlError,
        onSuccess: (lent) => connect(route, site, lent)
      })
    })
  const build = (transforms: boolean): Client => {
    // JavaScript passes the same `strings` object on every run of a template, so its line is captured only once.
    const templates = new WeakMap<TemplateStringsArray, Statements>()
    const sql = (strings: TemplateStringsArray | string, ...values: Array<unknown>): unknown => {
      if (typeof strings === "string") return stock(strings)
      let make = templates.get(strings)
      if (!make) {
        const site = settings.captureSites ? captureSite(SITE_DEPTH) : undefined
        if (site) sharedSites.add(site)
        templates.set(strings, (make = statements(site, transforms)))
      }
      return make(strings, ...values)
    }
    Object.assign(sql, stock, {
      safe: sql,
      unsafe: (text: string, values?: ReadonlyArray<unknown>) =>
        statements(sites.capture(SITE_DEPTH, text), transforms).unsafe(text, values),
      withTransaction: (effect: Effect.Effect<unknown>) => transact(sites.capture(SITE_DEPTH), effect),
      withoutTransforms: () => (transforms && hasTransforms ? untransformed : sql)
    })
    borrowersOf.set(sql, borrowers)
    const get = (): unknown => reserve(sites.capture(SITE_DEPTH))
    return Object.defineProperty(sql, "reserve", { get }) as unknown as Client
  }
  const untransformed = build(false)
  return build(true)
}
