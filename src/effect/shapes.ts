// Types that `#effect` uses on both versions.
import type { Effect } from "effect"

/** A value that a fiber hands down to all that it runs. */
export interface Local<A, Fiber> {
  readonly get: (fiber: Fiber) => A | undefined
  readonly update: <B, E, R>(
    effect: Effect.Effect<B, E, R>,
    f: (outer: A | undefined) => A | undefined
  ) => Effect.Effect<B, E, R>
}

/** Runs fibers in the context in which it was captured. */
export interface Runner<Fiber> {
  /** Monotonic milliseconds: a step of the wall clock must not move a deadline. */
  readonly now: () => number
  /** Milliseconds since 1970, for what people read. */
  readonly wallTime: () => number
  /** Starts a fiber later, so never in the middle of the caller's bookkeeping. */
  readonly fork: (effect: Effect.Effect<unknown, unknown>) => Fiber
}

/** Gives the next items, or `undefined` at the end. */
export type Pull<A, E> = Effect.Effect<ReadonlyArray<A> | undefined, E>

/** What a `Config` read. When it could not parse that, `value` is the text. */
export interface Watched {
  readonly path: ReadonlyArray<string>
  readonly value: unknown
  readonly parsed: boolean
}

export type Log = (level: "warn" | "info" | "debug", message: string) => void

/** What an HTTP router gives to its handlers. */
export interface Routed {
  readonly route: { readonly method: string; readonly path: string }
}
