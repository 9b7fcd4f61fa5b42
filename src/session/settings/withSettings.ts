import { Effect, Function, type Stream } from "effect"
import { type Fiber, keepRequestsApart, makeLocal, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"
import { handlesAround } from "../../pool/lineage.js"
import { applyWrapper } from "./wrappers.js"
import { type GivenSettings, RequestSettings } from "./requestSettings.js"

export const currentSettings: Local<RequestSettings, Fiber> = makeLocal("effect-connection-pool/Settings")

/** A loan, or the settings of a view of one, which has to know when a part of it has others. */
interface Enclosing {
  innerSettings?: number
}

const inside = <A, E, R>(effect: Effect.Effect<A, E, R>, settings: RequestSettings): Effect.Effect<A, E, R> =>
  withFiber((fiber) => {
    const run = currentSettings.update(keepRequestsApart(fiber, effect), (outer) =>
      RequestSettings.merge(outer, settings)
    )
    const loans = handlesAround(fiber).filter((handle) => (handle as Enclosing | null)?.innerSettings !== undefined)
    if (loans.length === 0) return run
    loans.push(currentSettings.get(fiber) ?? { innerSettings: 0 })
    const count = (change: number): Effect.Effect<void> =>
      Effect.sync(() => (loans as Array<Enclosing>).forEach((loan) => (loan.innerSettings! += change)))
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
  return applyWrapper(self, (effect) => inside(effect, settings))
})
