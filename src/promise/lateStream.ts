// A borrower may release its client while a cursor, stream or COPY is still open, and on the drivers' own pools that
// goes on working. So it does here, until it looks abandoned.
import type { EventEmitter } from "node:events"
import { Effect } from "effect"
import { sleepAwake } from "../pool/fibers.js"
import type { Session } from "../session/Session.js"

const STEP = 100
/** How long a stream that nobody reads may keep its connection while callers are waiting. */
const PATIENCE = 1_000
/** `pipe`, `pipeline` and `for await` each listen for one of these. */
const signsOfUse = ["data", "readable", "unpipe", "finish"]

interface Stream extends EventEmitter {
  readonly destroyed?: boolean
  readonly readableFlowing?: boolean | null
  readonly writableEnded?: boolean
}

/**
 * Ends with true once the session's statement has rested for too long, or with false once it `isOut` no more. A stream that
 * somebody attends to, or that keeps nobody waiting, may rest for `longest`.
 */
export const awaitAbandoned = (
  session: Session,
  isOut: () => boolean,
  longest: number = PATIENCE,
  keepsWaiting: () => boolean = () => true
): Effect.Effect<boolean> =>
  Effect.gen(function* () {
    const { wire } = session
    let [traffic, rested] = [NaN, 0]
    while (isOut()) {
      yield* sleepAwake(STEP)
      const stream: Stream | undefined = session.running?.raw?.stream
      const isAlive = !stream?.destroyed
      const bytes = wire.socket.bytesRead + wire.socket.bytesWritten
      const waitsForServer = !wire.paused || (isAlive && (stream?.readableFlowing || stream?.writableEnded))
      rested = waitsForServer || (bytes !== traffic && isAlive) ? 0 : rested + STEP
      traffic = bytes
      const isAttended = !stream || (isAlive && signsOfUse.some((event) => stream.listenerCount(event) > 0))
      if (rested >= (isAttended || !keepsWaiting() ? longest : PATIENCE)) return isOut()
    }
    return false
  })
