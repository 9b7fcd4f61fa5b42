import { Effect } from "effect"
import type { Engine } from "./Engine.js"
import { nextTurn } from "./turns.js"
import type { Rejections } from "./Rejections.js"

/** Timers are this imprecise. */
const ON_TIME = 5

/** Sleeps until the earliest deadline of any waiter, connection or retry. One timer serves them all. */
export const ringAlarm = <C, A>(engine: Engine<C, A>, rejections: Rejections<C, A>): Effect.Effect<void> => {
  const { state, alarm, background } = engine
  const ring = Effect.suspend(() => {
    const now = background.now()
    if (state.expired(now)) rejections.examine(now)
    state.tick(now)
    engine.alarmAt = state.due
    alarm.unsafeClose()
    engine.flush()
    return state.due === Infinity ? alarm.await : Effect.ignore(Effect.timeout(alarm.await, Math.ceil(state.due - now)))
  })
  // Timers run before sockets are read, so after any delay the replies that are already there come first.
  return Effect.suspend(() => (background.now() - engine.alarmAt > ON_TIME ? Effect.zipRight(nextTurn, ring) : ring))
}
