// A named import that Effect 4 lacks would fail before the check below could say why.
import * as E from "effect"
import { Cause, Context, type Duration, Effect, Layer, Option, Predicate, Scope, type Stream } from "effect"
import { wrongVersion } from "../diagnostics/words.js"

if (!("async" in Effect)) throw wrongVersion(3)

export type DurationInput = Duration.DurationInput
export type Key<Id, Service> = Context.Tag<Id, Service>
export type Tag<Id, Service> = Context.Tag<Id, Service>
export type Semaphore = Effect.Semaphore

export type UnknownError = Cause.UnknownException

export const catchAll = Effect.catchAll
export const catchCause = Effect.catchAllCause
export const forkChild = Effect.fork
export const forkDetach = Effect.forkDaemon
export const inScope = Scope.extend
export const makeSemaphore = Effect.unsafeMakeSemaphore
export const layerScoped = Layer.scoped
export const layerUnwrap = Layer.unwrapEffect
export const TimeoutError = Cause.TimeoutException
export const isTimeoutError = Cause.isTimeoutException
export const hasFails = Cause.isFailure
export const hasInterrupts = Cause.isInterrupted
export const hasDies = Cause.isDie

/** Every `Effect` has the mark of a `Stream` too. */
export const isStream = (value: unknown): value is Stream.Stream<unknown, unknown> =>
  Predicate.hasProperty(value, E.Stream.StreamTypeId) && !Effect.isEffect(value)

export const makeTag = <Service>(name: string): Tag<Service, Service> => Context.GenericTag(name)

export const forkScope = (parent: Scope.Scope): Effect.Effect<Scope.CloseableScope> =>
  Scope.fork(parent, E.ExecutionStrategy.sequential)

/** What failed, which can be any value at all, and without the wrapper that holds its span. */
export const errorOf = (cause: Cause.Cause<unknown>): unknown => {
  const error = Cause.squash(cause)
  return Option.getOrElse(Option.liftThrowable(Cause.originalError)(error), () => error)
}

/** Failures and defects alike. */
export const errorsOf = (cause: Cause.Cause<unknown>): Array<unknown> => [
  ...Cause.failures(cause),
  ...Cause.defects(cause)
]

/** The errors in what `Effect.runPromise` rejects with. */
export const thrownBy = (wrapper: unknown): Array<unknown> =>
  E.Runtime.isFiberFailure(wrapper) ? errorsOf(wrapper[E.Runtime.FiberFailureCauseId]) : []
