import { Effect } from "effect"
import { awaiting, sleepAwake } from "../../pool/fibers.js"
import { Latch } from "../../pool/Latch.js"
import { type QueryError, released, sessionLost } from "../QueryError.js"
import type { Session } from "../Session.js"

/** Calls the listener when the loan ends. Returns a function that removes it. */
type WhenReleased = (listener: () => void) => () => void

/** A borrower that only waits, on LISTEN or under a lock, would never notice a silent socket. This sends it a ping. */
export const checkAlive = (session: Session): Effect.Effect<unknown> =>
  Effect.suspend(() => {
    const interval = session.context.silenceCheckInterval
    if (session.busy || session.silentMillis < interval / 2) return Effect.void
    const silence = Effect.map(sleepAwake(interval), () => session.kill("the server has stopped answering"))
    return Effect.raceFirst(Effect.exit(awaiting(() => session.ask("SELECT 1"))), silence)
  })

const keepAsking = (session: Session): Effect.Effect<never> =>
  Effect.forever(Effect.andThen(sleepAwake(session.context.silenceCheckInterval), checkAlive(session)))

/** `connection.lost`: fails when the session dies or the loan ends. Either way, the borrower's locks are gone. */
export const awaitLoss = (session: Session, whenReleased: WhenReleased): Effect.Effect<never, QueryError> => {
  const loss = Effect.acquireUseRelease(
    Effect.sync(() => {
      const ended = new Latch()
      return { ended, stops: [session.activity.watchLoss(ended.open), whenReleased(ended.open)] }
    }),
    ({ ended }) =>
      Effect.flatMap(ended.await, () => Effect.fail(session.failure ? sessionLost(session.failure.cause) : released())),
    ({ stops }) => Effect.sync(() => stops.forEach((stop) => stop()))
  )
  if (session.context.silenceCheckInterval === Infinity) return loss
  return Effect.raceFirst(Effect.interruptible(loss), Effect.interruptible(keepAsking(session)))
}
