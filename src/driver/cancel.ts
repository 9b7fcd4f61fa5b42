import { Effect, Exit } from "effect"
import { within } from "../runtime/fibers.js"

const CANCEL_TIMEOUT = 5_000
/** A cancel can overtake its statement and do nothing, so it is repeated after these pauses. */
const PAUSES = [100, 200, 400, 800, 1_600]

interface Unwanted {
  /** Ends when the server has acted on the cancel. */
  readonly cancel: Effect.Effect<void, unknown>
  readonly stillRunning: () => boolean
  /** Keeps later statements from the server, since a cancel that is on its way would hit them. */
  readonly hold: () => void
  readonly letGo: () => void
  /** Ends the connection. */
  readonly giveUp: (why: string) => void
}

/** Stops a statement that nobody waits for any more, or else ends its connection. */
export const cancelUntilStopped = ({ cancel, stillRunning, hold, letGo, giveUp }: Unwanted): Effect.Effect<void> =>
  Effect.gen(function* () {
    for (const pause of PAUSES) {
      if (!stillRunning()) return
      hold()
      const sent = yield* within(CANCEL_TIMEOUT, "The cancel", cancel)
      if (Exit.isFailure(sent)) return giveUp("an interrupted statement could not be cancelled")
      letGo()
      if (stillRunning()) yield* Effect.sleep(pause)
    }
    if (stillRunning()) giveUp("an interrupted statement did not stop")
  })
