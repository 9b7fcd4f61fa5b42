// A named import that Effect 3 lacks would fail before the check below could say why.
import * as E from "effect"
import { Cause, Context, type Duration, Effect, Layer, Scope, type Stream } from "effect"
import { wrongVersion } from "../diagnostics/words.js"

if (!("callback" in Effect)) throw wrongVersion(4)

export type DurationInput = Duration.Input
export type Key<Id, Service> = Context.Key<Id, Service>
export type Tag<Id, Service> = Context.Service<Id, Service>
export type Semaphore = E.Semaphore.Semaphore

export type UnknownError = Cause.UnknownError

export const catchAll = Effect.catch
export const catchCause = Effect.catchCause
export const forkChild = Effect.forkChild
export const forkDetach = Effect.forkDetach
export const forkScope = Scope.fork
export const inScope = Scope.provide
export const makeSemaphore = E.Semaphore.makeUnsafe
export const layerScoped = Layer.effect
export const layerUnwrap = Layer.unwrap
export const TimeoutError = Cause.TimeoutError
export const isTimeoutError = Cause.isTimeoutError
export const hasFails = Cause.hasFails
export const hasInterrupts = Cause.hasInterrupts
export const hasDies = Cause.hasDies
export const errorOf = Cause.squash

export const isStream = (value: unknown): value is Stream.Stream<unknown, unknown> => E.Stream.isStream(value)

export const makeTag = <Service>(name: string): Tag<Service, Service> => Context.Service(name)

/** Failures and defects alike. */
export const errorsOf = ({ reasons }: Cause.Cause<unknown>): Array<unknown> =>
  reasons.flatMap((reason) => (reason._tag === "Fail" ? [reason.error] : reason._tag === "Die" ? [reason.defect] : []))

/** `Effect.runPromise` rejects with the error itself. */
export const thrownBy = (_wrapper: unknown): Array<unknown> => []
