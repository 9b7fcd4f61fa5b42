import * as E from "effect"
import { Clock, Context, Effect, type Exit, Metric, MutableHashMap, Option, type Tracer } from "effect"
import type { OpenSeries } from "../diagnostics/Monitor.js"
import type { Fiber } from "./fibers.js"

export const spanOf = (fiber: Fiber): Tracer.AnySpan | undefined => fiber.currentSpan

/** Adds a span that ends now to the fiber's trace, if it has one. */
export const addPastSpan = (
  fiber: Fiber,
  name: string,
  nanos: bigint,
  attribute: readonly [string, string],
  exit: Exit.Exit<void, unknown>
): void => {
  if (!fiber.getFiberRef(E.FiberRef.currentTracerEnabled)) return
  const end = Context.get(fiber.currentDefaultServices, Clock.Clock).unsafeCurrentTimeNanos()
  const parent = Option.fromNullable(fiber.currentSpan)
  const span = fiber.currentTracer.span(name, parent, Context.empty(), [], end - nanos, "internal")
  span.attribute(...attribute)
  span.end(end, exit)
}

type Key = E.MetricKey.MetricKey<E.MetricKeyType.MetricKeyType<number, unknown>>

export const metrics: Effect.Effect<OpenSeries> = Effect.succeed(({ kind, name, description, labels, buckets }) => {
  const plain =
    kind === "histogram"
      ? E.MetricKey.histogram(name, E.MetricBoundaries.fromIterable(buckets), description)
      : E.MetricKey[kind](name, { description, incremental: true })
  const list = Object.entries(labels).map(([name, value]) => E.MetricLabel.make(name, value))
  const key = E.MetricKey.taggedWithLabels(plain as Key, list)
  const registry = Metric.globalMetricRegistry
  // Effect has no public way to drop a series. test/diagnostics/metrics.test.ts guards this one.
  const { map } = registry as unknown as { map: MutableHashMap.MutableHashMap<Key, unknown> }
  return { hooks: registry.get(key), remove: () => MutableHashMap.remove(map, key) }
})
