// Effect 4 under the names in which the suites are written. Nothing here reaches the source.
import * as E from "effect"
import * as PrometheusMetrics from "effect/observability/PrometheusMetrics"
import * as Clock4 from "effect/testing/TestClock"

export * from "effect"

export const version = 4

const { dual } = E.Function
const provide = (reference) => dual(2, (effect, value) => E.Effect.provideService(effect, reference, value))

export const Effect = {
  ...E.Effect,
  async: E.Effect.callback,
  catchAll: E.Effect.catch,
  clock: E.Effect.clockWith(E.Effect.succeed),
  either: (effect) =>
    E.Effect.match(effect, {
      onFailure: (left) => ({ _tag: "Left", left }),
      onSuccess: (right) => ({ _tag: "Right", right })
    }),
  fork: (effect) => E.Effect.forkChild(effect),
  forkDaemon: (effect) => E.Effect.forkDetach(effect),
  once: E.Effect.cached,
  repeatN: dual(2, (effect, times) => E.Effect.map(E.Effect.replicateEffect(effect, times + 1), (all) => all.at(-1))),
  unsafeMakeLatch: E.Latch.makeUnsafe,
  withClock: provide(E.Clock.Clock),
  withFiberRuntime: E.Effect.withFiber,
  withMaxOpsBeforeYield: provide(E.References.MaxOpsBeforeYield),
  yieldNow: () => E.Effect.yieldNow,
  zipLeft: E.Effect.tap,
  zipRight: E.Effect.andThen
}
export const Cause = {
  ...E.Cause,
  failures: (cause) => cause.reasons.filter(E.Cause.isFailReason).map(({ error }) => error),
  isDie: E.Cause.hasDies
}
const { Duration, Int, Redacted, String } = E.Config
export const Config = { ...E.Config, duration: Duration, integer: Int, redacted: Redacted, string: String }
export const Context = { ...E.Context, Tag: (name) => () => E.Context.Service()(name) }
export const Exit = { ...E.Exit, isInterrupted: E.Exit.hasInterrupts }
export const Fiber = {
  ...E.Fiber,
  interrupt: (fiber) => E.Effect.andThen(E.Fiber.interrupt(fiber), E.Fiber.await(fiber)),
  interruptFork: (fiber) => E.Effect.sync(() => fiber.interruptUnsafe())
}
export const Scope = { ...E.Scope, extend: E.Scope.provide }
export const Stream = {
  ...E.Stream,
  interruptAfter: (stream, time) => E.Stream.interruptWhen(stream, E.Effect.sleep(time)),
  runForEachChunk: E.Stream.runForEachArray
}
export const TestClock = {
  ...Clock4,
  sleeps: () => Clock4.testClockWith((clock) => E.Effect.sync(() => clock.stateUnsafe().sleeps))
}
export const Tracer = { ...E.Tracer, make: ({ span }) => E.Tracer.make({ span }) }

/** How many turns this test's fibers have asked for and not yet had. */
const Pending = E.Context.Reference("test/Pending", { defaultValue: () => ({ turns: 0 }) })

export const onTestClock = (effect) =>
  E.Effect.suspend(() => {
    const pending = { turns: 0 }
    const counting = new E.Scheduler.MixedScheduler("async", (task) => {
      pending.turns++
      setImmediate(() => (pending.turns--, task()))
      return () => {}
    })
    const timed = E.Effect.provide(effect, Clock4.layer({ warningDelay: "1 hour" }))
    return provide(Pending)(provide(E.References.Scheduler)(timed, counting), pending)
  })
export const onLiveClock = Clock4.withLive

/** Each step of a fiber can take a turn of the event loop here, so one turn is not enough. */
export const settle = E.Effect.flatMap(Pending, (pending) =>
  E.Effect.promise(async () => {
    do await new Promise(setImmediate)
    while (pending.turns > 0)
  })
)

export const adjustClock = Clock4.adjust
export const nanosMethod = "monotonicTimeNanosUnsafe"

export const exitOf = (fiber) => fiber.pollUnsafe() ?? null
export const interruptNow = (fiber) => fiber.interruptUnsafe()
export const runForkHere = E.Effect.map(E.Effect.context(), E.Effect.runForkWith)
export const seeded = E.Random.withSeed
export const withEnv = (env) => provide(E.ConfigProvider.ConfigProvider)(E.ConfigProvider.fromEnv({ env }))

export const withLogger = (effect, log) => {
  const logger = E.Logger.make(({ logLevel, message, cause }) =>
    log(logLevel.toUpperCase(), message, cause.reasons.length > 0 ? cause : undefined)
  )
  return E.Effect.provide(effect, E.Logger.layer([logger]))
}

const yielding = (effect, shouldYield) =>
  E.Effect.flatMap(E.References.Scheduler, (scheduler) =>
    provide(E.References.Scheduler)(effect, Object.create(scheduler, { shouldYield: { value: shouldYield } }))
  )

export const interruptAt = (effect, operation) =>
  yielding(effect, (fiber) => --operation === 0 && (queueMicrotask(() => fiber.interruptUnsafe()), true))

export const sluggish = (effect) => yielding(effect, (fiber) => fiber.currentOpCount === 1)

export const onEachFork = (effect, onStart) =>
  provide(E.Supervisor.Supervisor)(effect, { onStart, onEnd() {}, onBlock() {}, onUnblock() {} })

export const prometheus = E.Effect.succeed(PrometheusMetrics.format())
