import { Chunk, Clock, Context, Effect, Exit, FiberRef, HashMap, Option, Tracer } from "effect"
import type { Fiber } from "../fibers.js"

const options = { kind: "client", captureStackTrace: false } as const

/** False if the fiber asks for more of a span than a name, a parent and its times. */
const wantsPlainSpan = (fiber: Fiber): boolean =>
  fiber.getFiberRef(FiberRef.currentTracerEnabled) &&
  fiber.getFiberRef(FiberRef.currentTracerTimingEnabled) &&
  HashMap.isEmpty(fiber.getFiberRef(FiberRef.currentTracerSpanAnnotations)) &&
  Chunk.isEmpty(fiber.getFiberRef(FiberRef.currentTracerSpanLinks)) &&
  !(fiber.currentSpan && Context.get(fiber.currentSpan.context, Tracer.DisablePropagation))

/**
 * `Effect.useSpan` for the running `fiber`. That one copies all of the fiber's refs and takes a dozen steps, which shows
 * in a batched read.
 */
export const withClientSpan = <A, E, R>(
  fiber: Fiber,
  interruptible: boolean,
  name: string,
  f: (span: Tracer.Span) => Effect.Effect<A, E, R>
): Effect.Effect<A, E, R> => {
  if (!wantsPlainSpan(fiber)) return Effect.useSpan(name, options, f)
  const clock = Context.unsafeGet(fiber.currentDefaultServices, Clock.Clock)
  const parent = Option.fromNullable(fiber.currentSpan)
  const start = clock.unsafeCurrentTimeNanos()
  const span = fiber.currentTracer.span(name, parent, Context.empty(), [], start, options.kind, options)
  const end = (exit: Exit.Exit<A, E>): Exit.Exit<A, E> => {
    if (span.status._tag !== "Ended") span.end(clock.unsafeCurrentTimeNanos(), exit)
    return exit
  }
  const body = f(span)
  return Effect.uninterruptible(
    Effect.matchCauseEffect(interruptible ? Effect.interruptible(body) : body, {
      onFailure: (cause) => end(Exit.failCause(cause)),
      onSuccess: (result) => end(Exit.succeed(result))
    })
  )
}
