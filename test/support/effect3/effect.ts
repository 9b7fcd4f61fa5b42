// The suites are written in Effect 3's names, plus these for what has no counterpart. ../effect4 has the same exports.
import * as Metrics from "@effect/opentelemetry/Metrics"
import * as Resource from "@effect/opentelemetry/Resource"
import { PrometheusExporter } from "@opentelemetry/exporter-prometheus"
import { Cause, ConfigProvider, Effect, FiberId, Layer, Logger, Random, Runtime, Scheduler, Supervisor } from "effect"
import { TestClock, TestContext, TestServices } from "effect"
import { freePort } from "../daemon.js"

export * from "effect"

export const version = 3

export const onTestClock = (effect) => Effect.provide(effect, TestContext.TestContext)
export const onLiveClock = TestServices.provideLive

/** Lets every fiber run until it has to wait. */
export const settle = Effect.promise(() => new Promise(setImmediate))

/**
 * `TestClock.adjust`, without its real waits. Before each timer that it fires, Effect 3 waits three real milliseconds
 * for fibers to come to rest. One turn of the event loop is enough for that.
 */
export const adjustClock = (time) =>
  TestClock.testClockWith((clock) => Object.create(clock, { awaitSuspended: { value: () => settle } }).adjust(time))

/** The clock's method that the pool reads the time from, in nanoseconds. */
export const nanosMethod = "unsafeCurrentTimeNanos"

export const exitOf = (fiber) => fiber.unsafePoll()
export const interruptNow = (fiber) => fiber.unsafeInterruptAsFork(FiberId.none)
export const runForkHere = Effect.map(Effect.runtime(), Runtime.runFork)
export const seeded = (seed) => Effect.withRandom(Random.make(seed))
export const withEnv = (variables) =>
  Effect.withConfigProvider(ConfigProvider.fromMap(new Map(Object.entries(variables)), { pathDelim: "_" }))

/** `log` gets the level, the message and any cause. */
export const withLogger = (effect, log) => {
  const logger = Logger.make(({ logLevel, message, cause }) =>
    log(logLevel.label, message, Cause.isEmpty(cause) ? undefined : cause)
  )
  return Effect.provide(effect, Logger.replace(Logger.defaultLogger, logger))
}

/** Interrupts the fiber just before its nth operation. */
export const interruptAt = (effect, operation) =>
  Effect.withScheduler(
    effect,
    Scheduler.make(
      (task, priority, fiber) => Scheduler.defaultScheduler.scheduleTask(task, priority, fiber),
      (fiber) => (--operation === 0 && interruptNow(fiber), false)
    )
  )

/** Makes the effect's fibers slow to resume after a wait. */
export const sluggish = (effect) =>
  Effect.withScheduler(
    effect,
    Scheduler.make((task) => void setImmediate(task))
  )

export const onEachFork = (effect, onStart) =>
  Effect.supervised(effect, Object.assign(new (class extends Supervisor.AbstractSupervisor {})(), { onStart }))

/** Gives an Effect of what Prometheus would read. */
export const prometheus = Effect.gen(function* () {
  const port = yield* Effect.promise(freePort)
  const exporter = new PrometheusExporter({ host: "127.0.0.1", port, preventServerStart: true })
  yield* Layer.build(
    Layer.provide(
      Metrics.layer(() => exporter),
      Resource.layer({ serviceName: "test" })
    )
  )
  yield* Effect.promise(() => exporter.startServer())
  return Effect.promise(async () =>
    (await fetch(`http://127.0.0.1:${port}/metrics`, { headers: { connection: "close" } })).text()
  )
})
