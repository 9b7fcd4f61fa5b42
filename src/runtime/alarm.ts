import { Effect } from "effect"
import type { Engine } from "./Engine.js"
import type { Rejections } from "./Rejections.js"

/** Sleeps until the earliest deadline of any waiter, idle connection or retry. One timer serves them all. */
export const ringAlarm = <C, A>(engine: Engine<C, A>, rejections: Rejections<C, A>): Effect.Effect<void> =>
  Effect.suspend(() => {
    const { state, alarm } = engine
    const now = engine.host.now()
    if ((state.waiters.mostUrgent?.deadline ?? Infinity) <= now) rejections.examine(now)
    state.tick(now)
    engine.alarmAt = state.due
    alarm.unsafeClose()
    engine.flush()
    return state.due === Infinity ? alarm.await : Effect.ignore(Effect.timeout(alarm.await, Math.ceil(state.due - now)))
  })
