// A borrow that may go to a replica, or that belongs to an Effect program, takes the same route as that program's own.
import { Effect, Exit } from "effect"
import { callback, errorOf, hasDies, interruptSoon } from "#effect"
import { describeError } from "../diagnostics/words.js"
import type { Outcome } from "../pool/ConnectionKind.js"
import type { ConnectionPoolError } from "../pool/errors.js"
import type { Taker } from "../pool/startPool.js"
import { withLane } from "../pool/withLane.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { Route } from "../session/Route.js"
import type { Session } from "../session/Session.js"
import { currentSettings } from "../session/settings/withSettings.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import { BatchedError } from "../session/statements/batching.js"
import type { Wire } from "../session/Wire.js"
import type { Request } from "./Request.js"

const endings: Record<Outcome, Effect.Effect<void, unknown>> = {
  success: Exit.void,
  failure: Exit.fail("the borrower has failed"),
  "cut-short": Effect.interrupt
}

/** Keeps the contract of the pool's `take`: `taker` is told once, on a later tick, unless it has left by calling the result. */
export const takeOnFiber = <W extends Wire>(
  { background, sandboxes }: DatabasePool<W, unknown>,
  route: Route<W>,
  request: Request,
  taker: Taker<LentConnection<W>>,
  mayBatch: (session: Session) => boolean
): (() => void) => {
  const { site, statement, terms } = request
  let [isLent, hasLeft] = [false, false]
  const tell = (f: () => void): void => request.runInAsyncScope(() => process.nextTick(() => hasLeft || f()))
  const hold = (lent: LentConnection<W>): Effect.Effect<void, unknown> =>
    callback((resume) => {
      isLent = true
      tell(() =>
        taker.lent(
          lent,
          (outcome) => resume(endings[outcome]),
          () => {}
        )
      )
    })
  const borrow = route.use(site, hold, statement && { ...statement, isOfPromise: true }, mayBatch)
  // A batch runs each read with the settings of its fiber.
  const withTerms = withLane(
    currentSettings.update(borrow, () => terms.settings),
    terms.lane
  )
  const fiber = terms.fork?.(withTerms) ?? background.fork(sandboxes.forPromiseCode(withTerms))
  fiber.addObserver((exit) => {
    const error = Exit.isFailure(exit) ? errorOf(exit.cause) : undefined
    if (isLent) {
      // The pool complains in this way of a transaction that was left open.
      if (Exit.isFailure(exit) && hasDies(exit.cause)) background.fork(Effect.logWarning(`${describeError(error)}.`))
    } else if (Exit.isSuccess(exit)) tell(() => taker.batched(undefined, exit.value))
    else if (error instanceof BatchedError) tell(() => taker.batched(error, undefined))
    else tell(() => taker.refused(error as ConnectionPoolError))
  })
  return () => {
    hasLeft = true
    interruptSoon(fiber)
  }
}
