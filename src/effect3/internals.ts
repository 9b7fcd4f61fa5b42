// Every use of Effect 3's private API. `checkInternals` runs when a pool starts.
import { Context, Effect, Exit, type Fiber, Metric, type MetricKey, MutableHashMap, Predicate } from "effect"
import type { Routed } from "../effect/shapes.js"
import { unsupportedEffect } from "../effect/unsupported.js"

const TESTED = "3.22.6"

interface FiberInternals {
  readonly _steps: ReadonlyArray<unknown>
}

interface RegistryInternals {
  readonly map: MutableHashMap.MutableHashMap<unknown, unknown>
}

const seriesMap = (): RegistryInternals["map"] => (Metric.globalMetricRegistry as unknown as RegistryInternals).map

/** Whether an enclosing `Effect.step` collects this fiber's requests, to batch them with those of other fibers. */
export const isCollectingRequests = (fiber: Fiber.RuntimeFiber<unknown, unknown>): boolean =>
  (fiber as unknown as FiberInternals)._steps.length > 0

/** Effect has no public way to drop a series from its registry. */
export const removeSeries = (key: MetricKey.MetricKey.Untyped): void => void MutableHashMap.remove(seriesMap(), key)

/**
 * The router's service, by its key, so that a pool need not import @effect/platform. For that reason only a test can
 * check it. With a wrong key, diagnoses would name no route.
 */
export const RouteContext = Context.GenericTag<never, Routed>("@effect/platform/HttpRouter/RouteContext")

const findChangedField = (fiber: object): string | undefined => {
  if (!Array.isArray((fiber as FiberInternals)._steps)) return "FiberRuntime._steps"
  if (!Predicate.isIterable(seriesMap())) return "MetricRegistry.map"
  return undefined
}

/** Dies, with a message that names the version, if Effect lacks a field that this file uses. */
export const checkInternals: Effect.Effect<void> = Effect.withFiberRuntime((fiber) => {
  const field = findChangedField(fiber)
  return field ? Exit.die(unsupportedEffect(3, field, TESTED)) : Exit.void
})
