import * as E from "effect"
import { Clock, Context, Effect, type Exit, Metric, Option, type Tracer } from "effect"
import { type OpenSeries, POOL_NAME } from "../diagnostics/metrics.js"
import type { Log } from "../effect/shapes.js"
import type { Fiber } from "./fibers.js"
import { removeSeries, RouteContext } from "./internals.js"

export const spanOf = (fiber: Fiber): Tracer.AnySpan | undefined => fiber.currentSpan

export const routeAround = (fiber: Fiber): string | undefined => {
  const route = Option.getOrUndefined(Context.getOption(fiber.currentContext, RouteContext))?.route
  return route && `${route.method} ${route.path}`
}

/** Adds a wait that ends now to the fiber's trace. */
export const traceWait = (fiber: Fiber, millis: number, pool: string, exit: Exit.Exit<void, unknown>): void => {
  if (!fiber.getFiberRef(E.FiberRef.currentTracerEnabled)) return
  const end = Context.get(fiber.currentDefaultServices, Clock.Clock).unsafeCurrentTimeNanos()
  const [start, parent] = [end - BigInt(Math.round(millis * 1e6)), Option.fromNullable(fiber.currentSpan)]
  const span = fiber.currentTracer.span("pool.wait", parent, Context.empty(), [], start, "internal")
  span.attribute(POOL_NAME, pool)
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
  return { hooks: Metric.globalMetricRegistry.get(key), remove: () => removeSeries(key) }
})

/** Sends all that `effect` logs to `log` alone. */
export const withLog = <A, E>(effect: Effect.Effect<A, E>, log: Log): Effect.Effect<A, E> => {
  const logger = E.Logger.make(({ logLevel: { label }, message, cause }) =>
    log(
      label === "INFO" ? "info" : label === "DEBUG" ? "debug" : "warn",
      [message, E.Cause.isEmpty(cause) ? [] : E.Cause.pretty(cause)].flat().join(" ")
    )
  )
  return E.Logger.withMinimumLogLevel(
    Effect.locally(effect, E.FiberRef.currentLoggers, E.HashSet.make(logger)),
    E.LogLevel.Debug
  )
}
