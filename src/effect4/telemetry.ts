import * as E from "effect"
import { Clock, Context, Effect, type Exit, Metric, Option, Tracer } from "effect"
import { type OpenSeries, POOL_NAME } from "../diagnostics/metrics.js"
import type { Log } from "../effect/shapes.js"
import type { Fiber } from "./fibers.js"
import { RouteContext } from "./internals.js"

export const spanOf = (fiber: Fiber): Tracer.AnySpan | undefined => fiber.cache.span

export const routeAround = (fiber: Fiber): string | undefined => {
  const route = Context.getOrUndefined(fiber.context, RouteContext)?.route
  return route && `${route.method} ${route.path}`
}

/** Adds a wait that ends now to the fiber's trace. */
export const traceWait = (fiber: Fiber, millis: number, pool: string, exit: Exit.Exit<void, unknown>): void => {
  const { span: parent, tracerEnabled } = fiber.cache
  if (!parent || !tracerEnabled) return
  const end = fiber.getRef(Clock.Clock).currentTimeNanosUnsafe()
  const span = fiber.getRef(Tracer.Tracer).span({
    name: "pool.wait",
    parent: Option.some(parent),
    annotations: Context.empty(),
    links: [],
    startTime: end - BigInt(Math.round(millis * 1e6)),
    kind: "internal",
    root: false,
    sampled: parent.sampled
  })
  span.attribute(POOL_NAME, pool)
  span.end(end, exit)
}

/** An update through a `Metric` looks its series up each time, so the pool keeps the series' own hooks. */
export const metrics: Effect.Effect<OpenSeries> = Effect.map(Effect.context(), (context) => {
  const registry = Context.get(context, Metric.MetricRegistry)
  return ({ kind, name, description, labels, buckets }) => {
    const options = { description, attributes: labels, incremental: true, boundaries: [...buckets, Infinity] }
    // Reading it registers it, and an empty registry then shows its key.
    const scratch: typeof registry = new Map()
    const metric =
      kind === "counter"
        ? Metric.counter(name, options)
        : kind === "gauge"
          ? Metric.gauge(name, options)
          : Metric.histogram(name, options)
    metric.valueUnsafe(Context.add(context, Metric.MetricRegistry, scratch))
    const [key, made] = [...scratch][0]!
    if (!registry.has(key)) registry.set(key, made)
    return {
      hooks: registry.get(key)!.hooks as unknown as ReturnType<OpenSeries>["hooks"],
      remove: () => registry.delete(key)
    }
  }
})

/** Sends all that `effect` logs to `log` alone. */
export const withLog = <A, E>(effect: Effect.Effect<A, E>, log: Log): Effect.Effect<A, E> => {
  const logger = E.Logger.make(({ logLevel, message, cause }) =>
    log(
      logLevel === "Info" ? "info" : logLevel === "Debug" ? "debug" : "warn",
      [message, cause.reasons.length === 0 ? [] : E.Cause.pretty(cause)].flat().join(" ")
    )
  )
  return effect.pipe(
    Effect.provideService(E.Logger.CurrentLoggers, new Set([logger])),
    Effect.provideService(E.References.MinimumLogLevel, "Debug")
  )
}
