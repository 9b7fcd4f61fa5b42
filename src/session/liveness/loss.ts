import { Effect, Exit } from "effect"
import { callback } from "#effect"
import { awaiting, sleepAwake } from "../../pool/fibers.js"
import { type QueryError, released, sessionLost } from "../QueryError.js"
import type { Session } from "../Session.js"

/** Calls the listener when the loan ends, unless what it returns is called first. */
type WhenReleased = (listener: () => void) => () => void

/** A holder that only waits sends nothing, so a socket that has gone silent would never show. This asks for it. */
export const checkAlive = (session: Session): Effect.Effect<unknown> =>
  Effect.suspend(() => {
    const interval = session.context.silenceCheckInterval
    if (session.busy || session.silentMillis < interval / 2) return Effect.void
    const silence = Effect.map(sleepAwake(interval), () => session.kill("the server has stopped answering"))
    return Effect.raceFirst(Effect.exit(awaiting(() => session.ask("SELECT 1"))), silence)
  })

const keepAsking = (session: Session): Effect.Effect<never> =>
  Effect.forever(Effect.andThen(sleepAwake(session.context.silenceCheckInterval), checkAlive(session)))

/** Fails when the session dies or its loan ends. Either way, what it held on the server is gone. */
export const awaitLoss = (session: Session, whenReleased: WhenReleased): Effect.Effect<never, QueryError> => {
  const loss = callback<never, QueryError>((resume) => {
    const stop = (): void => {
      for (const each of stops.splice(0)) each()
    }
    const fail = (): void => (
      stop(),
      resume(Exit.fail(session.failure ? sessionLost(session.failure.cause) : released()))
    )
    const stops: Array<() => unknown> = [() => session.watchers--]
    session.watchers++
    stops.push(session.whenDead(fail), whenReleased(fail))
    return Effect.sync(stop)
  })
  if (session.context.silenceCheckInterval === Infinity) return loss
  return Effect.raceFirst(Effect.interruptible(loss), Effect.interruptible(keepAsking(session)))
}
