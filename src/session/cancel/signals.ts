// What the pool needs of an `AbortSignal`.
import { property } from "../../diagnostics/words.js"

/** A call ends when any one of them aborts. */
export type Signals = ReadonlyArray<AbortSignal>

/** By its shape, since a test runner's sandbox or a polyfill may have a class of its own. */
const isSignal = (value: unknown): value is AbortSignal =>
  typeof property(value, "aborted") === "boolean" && typeof property(value, "addEventListener") === "function"

export const checkSignal = (value: unknown, what: string): AbortSignal => {
  if (isSignal(value)) return value
  throw new TypeError(`${what} needs an AbortSignal, such as the signal of an AbortController.`)
}

/** Adds the `signal` of a query's config, if it has one. */
export const withSignalOf = (query: unknown, signals: Signals | undefined): Signals | undefined => {
  const signal = typeof query === "object" ? property(query, "signal") : undefined
  if (!signal || signals?.includes(signal as AbortSignal)) return signals
  return [...(signals ?? []), checkSignal(signal, "A query's signal")]
}

/** The drivers write a stack into each error, so a reason such as a string passes through them in one of these. */
class AbortError extends Error {
  override readonly name = "AbortError"
}

const errorOf = ({ reason }: AbortSignal): Error =>
  typeof reason === "object" && reason !== null && Object.isExtensible(reason)
    ? (reason as Error)
    : new AbortError("The call was aborted.", { cause: reason })

/** What a promise rejects with, once the driver has seen `error`. */
export const reasonIn = (error: unknown): unknown => (error instanceof AbortError ? error.cause : error)

/** The reason of the first that has aborted, as an error that a driver can pass on. */
export const abortErrorOf = (signals: Signals | undefined): Error | undefined => {
  const signal = signals?.find(({ aborted }) => aborted)
  return signal && errorOf(signal)
}

type Listener = (error: Error) => void

/** One real listener serves all the calls on a signal, since Node warns of a leak at the eleventh. */
const audiences = new WeakMap<AbortSignal, { readonly listeners: Set<Listener>; readonly tell: () => void }>()

const listen = (signal: AbortSignal, listener: Listener): void => {
  if (!audiences.has(signal)) {
    const listeners = new Set<Listener>()
    const tell = (): void => listeners.forEach((each) => each(errorOf(signal)))
    audiences.set(signal, { listeners, tell })
    signal.addEventListener("abort", tell)
  }
  audiences.get(signal)!.listeners.add(listener)
}

const stopListening = (signal: AbortSignal, listener: Listener): void => {
  const audience = audiences.get(signal)
  if (!audience?.listeners.delete(listener) || audience.listeners.size > 0) return
  audiences.delete(signal)
  signal.removeEventListener("abort", audience.tell)
}

/** Calls `listener` at most once, unless the result is called first. */
export const onAbort = (signals: Signals, listener: Listener): (() => void) => {
  const once: Listener = (error) => (stop(), listener(error))
  const stop = (): void => signals.forEach((signal) => stopListening(signal, once))
  for (const signal of signals) listen(signal, once)
  return stop
}
