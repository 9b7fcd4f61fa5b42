import { Cause, Effect, Exit } from "effect"
import { describeError } from "../diagnostics/words.js"
import { sleepAwake, within } from "../pool/fibers.js"

const CANCEL_TIMEOUT = 5_000
/** How long a cancel may wait for one of the pool's own connections, leaving it time to report why it had to. */
export const CANCEL_WAIT = 4_000
/** A cancel can overtake its statement and do nothing, so it is repeated after these pauses. */
const PAUSES = [100, 200, 400, 800, 1_600]

/** What a cancellation needs of its connection. */
export interface Target {
  /** Stops the statement from another session, unless it has ended. The server confirms this. */
  readonly stop: (stillRunning: () => boolean) => Effect.Effect<void, unknown>
  /** The other way, which needs no login. A proxy may pass it on at any later time. */
  readonly request: Effect.Effect<void, unknown> | undefined
  /** Keeps later statements from the server, since a cancel that is on its way would hit them. */
  readonly hold: () => void
  readonly letGo: () => void
  /** Ends the connection. */
  readonly giveUp: (why: string) => void
}

/** Stops one statement that nobody waits for any more, or else ends its connection. */
export class Cancellation {
  private running = true
  private requests = 0

  constructor(private readonly target: Target) {}

  /** Returns false when a request may still be on its way, so that no other statement is safe on the connection. */
  statementEnded(byCancel: boolean): boolean {
    this.running = false
    return this.requests === (byCancel && this.requests > 0 ? 1 : 0)
  }

  get run(): Effect.Effect<void> {
    const { stop, request, hold, letGo, giveUp } = this.target
    const cancel = Effect.catchAll(
      Effect.suspend(() => stop(() => this.running)),
      (error) => {
        if (!request) return Effect.fail(error)
        if (!this.running) return Effect.void
        this.requests++
        return request
      }
    )
    const fail = (why: string): Effect.Effect<void> => {
      giveUp(`an interrupted statement ${why}`)
      return Effect.logWarning(`An interrupted statement ${why}, so it may commit. Its connection is replaced.`)
    }
    return Effect.gen(this, function* () {
      for (const pause of PAUSES) {
        if (!this.running) return
        hold()
        const sent = yield* within(CANCEL_TIMEOUT, "The cancel", cancel)
        if (Exit.isFailure(sent)) {
          const why = describeError(Cause.squash(sent.cause))
          return yield* fail(`could not be cancelled (${why})`)
        }
        letGo()
        if (this.running) yield* sleepAwake(pause)
      }
      if (this.running) yield* fail("did not stop when it was cancelled")
    })
  }
}
