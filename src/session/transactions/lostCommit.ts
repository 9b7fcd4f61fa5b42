// When the connection dies during a COMMIT, another session asks the server what has become of the transaction.
import { clearTimeout, setTimeout } from "node:timers"
import { Effect } from "effect"
import { catchAll, interruptSoon } from "#effect"
import { property } from "../../diagnostics/words.js"
import type { Background } from "../../pool/Background.js"
import { awaiting, sleepInRealTime } from "../../pool/fibers.js"
import { type Callback, wrapCallback } from "../cancel/abortableCall.js"
import type { Canceller } from "../cancel/Canceller.js"
import { markOutcome } from "../outcomeMarks.js"
import { QueryError } from "../QueryError.js"
import type { Session } from "../Session.js"
import { committed } from "../statements/LostStatement.js"
import { idle } from "../upkeep.js"
import { type CommitCheck, type CommitStatus, isRejected } from "../Wire.js"

/** In real time, since the caller waits for the server, and a `TestClock` would never get there. */
const DEADLINE = 3_000
const FIRST_PAUSE = 10
const LONGEST_PAUSE = 320
/** Once the pauses are this long, the server is taken not to know that its client is gone, and the session is ended. */
const PAUSE_BEFORE_STOP = 160
const LONGEST_COMMIT_TEXT = 1_000
const UNDECIDED = "in progress"

export const settleCommit = (
  session: Session,
  check: CommitCheck,
  canceller: Canceller,
  background: Background
): Promise<CommitStatus> => {
  if (typeof check !== "string") return Promise.resolve(check())
  const ask = canceller.withSideSession(session.server.info.peer, (side) => awaiting(() => side.ask(check)))
  const askUntilDecided = Effect.gen(function* () {
    for (let pause = FIRST_PAUSE; !canceller.isClosed; pause = Math.min(2 * pause, LONGEST_PAUSE)) {
      const [status] = yield* catchAll(ask, (error) => Effect.succeed([isRejected(error) ? "unknown" : undefined]))
      if (status !== UNDECIDED && status !== undefined) return status
      if (status && pause >= PAUSE_BEFORE_STOP) yield* Effect.exit(canceller.stop(session, "session"))
      yield* sleepInRealTime(pause)
    }
    return "unknown"
  })
  return new Promise((resolve) => {
    const settle = (status: string | null): void => {
      clearTimeout(deadline)
      resolve(status === "committed" || status === "aborted" ? status : "unknown")
    }
    const fiber = background.fork(Effect.map(askUntilDecided, settle))
    const deadline = setTimeout(() => (interruptSoon(fiber), settle("unknown")), DEADLINE)
  })
}

export const isCheckedCommit = ({ context }: Session, text: unknown): boolean =>
  context.dialect.syntax === "postgres" &&
  typeof text === "string" &&
  text.length < LONGEST_COMMIT_TEXT &&
  context.classify(text).isCommit

/** Makes a borrower's own call of COMMIT. The driver fails that as the connection dies, so its error is held back. */
export const settlingCommit = (session: Session, args: Array<unknown>, call: () => unknown): unknown => {
  const { dialect } = session.context
  const settle = async (error: unknown): Promise<object> => {
    // The server sends its reason before it closes the connection.
    if (dialect.kindOfError(error) === "fatal") await idle(session)
    const wasSent = !(error instanceof QueryError) || error.mayBeStored
    const status = wasSent && dialect.kindOfError(error) !== "refusal" && (await session.failure?.lost?.commit)
    if (status === "committed") return committed(dialect)
    throw status === "aborted" ? markOutcome(error, "not-stored", true) : error
  }
  const settling = (callback: Callback): Callback =>
    function (error, ...results) {
      if (!error || dialect.kindOfError(error) === "refusal") return callback.call(this, error, ...results)
      const tell = (...given: Array<unknown>): void => process.nextTick(callback.bind(this), ...given)
      void settle(error).then((result) => tell(null, result), tell)
    }
  if (wrapCallback(args, settling) || property(args[0], "submit")) return call()
  return Promise.resolve(call()).catch(settle)
}
