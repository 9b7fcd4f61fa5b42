import { Effect, Function, Predicate, type Stream } from "effect"
import { type Fiber, keepRequestsApart, makeLocal, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"
import { handlesAround } from "../../pool/lineage.js"
import { applyWrapper } from "../../pool/wrappers.js"
import { type GivenSettings, RequestSettings } from "./requestSettings.js"

export const currentSettings: Local<RequestSettings, Fiber> = makeLocal("effect-connection-pool/Settings")

/**
 * A loan, or the settings under which its `client` was read. A call on a raw client may come from no fiber, so its
 * settings are unknown while a `withSettings` runs further inside. This count lets the loan refuse such a call.
 */
interface CountsInner {
  innerSettings: number
}

const countsInner = (handle: unknown): handle is CountsInner => Predicate.hasProperty(handle, "innerSettings")

const runWith = <A, E, R>(effect: Effect.Effect<A, E, R>, settings: RequestSettings): Effect.Effect<A, E, R> =>
  withFiber((fiber) => {
    const run = currentSettings.update(keepRequestsApart(fiber, effect), (outer) =>
      RequestSettings.merge(outer, settings)
    )
    const loans = handlesAround(fiber).filter(countsInner)
    if (loans.length === 0) return run
    const outer = currentSettings.get(fiber)
    const counters = outer ? [...loans, outer] : loans
    const count = (change: number): Effect.Effect<void> =>
      Effect.sync(() => counters.forEach((counter) => (counter.innerSettings += change)))
    return Effect.acquireUseRelease(
      count(1),
      () => run,
      () => count(-1)
    )
  })

export interface WithSettings {
  <A, E, R, S extends GivenSettings<S>>(effect: Effect.Effect<A, E, R>, settings: S & object): Effect.Effect<A, E, R>
  <A, E, R, S extends GivenSettings<S>>(stream: Stream.Stream<A, E, R>, settings: S & object): Stream.Stream<A, E, R>
  <S extends GivenSettings<S>>(
    settings: S & object
  ): <Self extends Effect.Effect<any, any, any> | Stream.Stream<any, any, any>>(
    self: Self
  ) => Self extends Effect.Effect<infer A, infer E, infer R> ? Effect.Effect<A, E, R> : Self
}

/**
 * Every PostgreSQL statement, transaction, stream and loan inside runs with these settings, and nothing outside does.
 * @example const orders = yield* PgSql.withSettings(sql`SELECT * FROM orders`, { role: "shop", "app.tenant": 7 })
 */
export const withSettings: WithSettings = Function.dual(2, (self: Stream.Stream<unknown>, given: GivenSettings) => {
  const settings = RequestSettings.of(given)
  return applyWrapper(self, (effect) => runWith(effect, settings))
})
