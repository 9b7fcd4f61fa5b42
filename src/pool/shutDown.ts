import { Effect } from "effect"
import type { Engine } from "./Engine.js"
import { within } from "./fibers.js"
import { FINALIZER_GRACE, type Keepers } from "./Keepers.js"

/** Waits for borrowers until `closeTimeout`, and then closes their connections under them. */
export const shutDown = <C, A>(engine: Engine<C, A>, keepers: Keepers<C, A>): Effect.Effect<void> =>
  Effect.gen(function* () {
    const close = (force: boolean, patience: number): Effect.Effect<unknown> =>
      Effect.zipRight(
        engine.transition((state) => state.shutDown(force)),
        Effect.suspend(() =>
          engine.state.slots.size === 0 ? Effect.void : within(patience, "The close", keepers.drained.await)
        )
      )
    yield* close(false, engine.settings.closeTimeout)
    const { lent } = engine.state
    if (lent === 0) return
    yield* Effect.exit(
      Effect.logWarning(`closeTimeout has passed; closing the connections that are still borrowed (${lent}).`)
    )
    yield* close(true, FINALIZER_GRACE)
  })
