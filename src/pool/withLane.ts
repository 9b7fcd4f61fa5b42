import { type Effect, Function, type Stream } from "effect"
import { type Fiber, makeLocal } from "#effect"
import { UNNAMED } from "../core/Lane.js"
import type { Local } from "../effect/shapes.js"
import { readLaneName } from "../options/lanes.js"
import { applyWrapper } from "./wrappers.js"

const currentLane: Local<string, Fiber> = makeLocal("effect-connection-pool/Lane")

/** Spares each borrow the look-up in a program that has no lanes. */
let isInUse = false

export const laneOf = (fiber: Fiber): string => (isInUse ? (currentLane.get(fiber) ?? UNNAMED) : UNNAMED)

/** For work that serves all callers, whichever of them starts it. */
export const withoutLane = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  currentLane.update(effect, () => undefined)

export interface WithLane {
  <A, E, R>(effect: Effect.Effect<A, E, R>, name: string): Effect.Effect<A, E, R>
  <A, E, R>(stream: Stream.Stream<A, E, R>, name: string): Stream.Stream<A, E, R>
  (
    name: string
  ): <Self extends Effect.Effect<any, any, any> | Stream.Stream<any, any, any>>(
    self: Self
  ) => Self extends Effect.Effect<infer A, infer E, infer R> ? Effect.Effect<A, E, R> : Self
}

/**
 * Every borrow inside waits in this lane, on any pool. Lanes take fair turns, and the option `lanes` gives them limits.
 * @example const total = yield* PgSql.withLane(sql`SELECT sum(total) FROM orders`, "reports")
 */
export const withLane: WithLane = Function.dual(2, (self: Stream.Stream<unknown>, given: string) => {
  const name = readLaneName(given)
  isInUse = true
  return applyWrapper(self, (effect) => currentLane.update(effect, () => name))
})
