// Every use of Effect 4's private API. `checkInternals` runs when a pool starts.
import { Context, Effect, Exit, type Fiber as Fibers } from "effect"
import type { Routed } from "../effect/shapes.js"
import { unsupportedEffect } from "../effect/unsupported.js"

const TESTED = "4.2.2"

type Fiber = Fibers.Fiber<unknown, unknown>

interface FiberInternals extends Fiber {
  readonly interruptible: boolean
  readonly _interruptedCause: unknown
}

export const isInterruptible = (fiber: Fiber): boolean => (fiber as FiberInternals).interruptible

/** True for a fiber that has been interrupted, and is now running its finalizers. */
export const wasInterrupted = (fiber: Fiber): boolean => (fiber as FiberInternals)._interruptedCause !== undefined

// Two services, by their keys, so that a pool need not load Effect's HTTP and SQL modules. For that reason only tests
// can check them: test/http/PoolHttp.test.ts and test/sql/settings.test.ts.

export const RouteContext = Context.Service<never, Routed>("effect/http/HttpRouter/RouteContext")

/** Names another service. `SqlResolver` batches requests together only if that service has the same value for them. */
export const ResolverGroupKey = Context.Service<never, Context.Key<never, object>>(
  "effect/sql/CurrentTransactionService"
)

const findChangedField = (fiber: Fiber): string | undefined => {
  if ((fiber as FiberInternals).interruptible !== false) return "Fiber.interruptible"
  if (!("_interruptedCause" in fiber)) return "Fiber._interruptedCause"
  return undefined
}

/** Dies, with a message that names the version, if Effect lacks a field that this file uses. */
export const checkInternals: Effect.Effect<void> = Effect.uninterruptible(
  Effect.withFiber((fiber) => {
    const field = findChangedField(fiber)
    return field ? Exit.die(unsupportedEffect(4, field, TESTED)) : Exit.void
  })
)
