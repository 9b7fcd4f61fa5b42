import { setImmediate } from "node:timers"
import { Effect, Exit } from "effect"

/** Ends when the event loop has seen to its sockets. It is real time, whatever the `Clock`. */
export const nextTurn: Effect.Effect<void> = Effect.async((resume) => void setImmediate(resume, Effect.void))

const REFUSALS_IN_A_TURN = 50
let refusals = 0

/**
 * Fails with a refusal, at once unless many have come in this turn of the event loop. A loop that retries at once
 * would otherwise never let a timer, a socket or a signal be heard.
 */
export const refuse = <E>(error: E): Effect.Effect<never, E> =>
  Effect.suspend(() => {
    if (refusals++ === 0) setImmediate(() => (refusals = 0))
    return refusals > REFUSALS_IN_A_TURN ? Effect.zipRight(nextTurn, Exit.fail(error)) : Exit.fail(error)
  })
