// What a signal does to the calls that a borrower has made on the driver's client.
import type { Session } from "../Session.js"
import type { RawCall } from "../Wire.js"

/**
 * Takes a raw call out of the queue, or sets about stopping it. True if its caller may be told at once, because nothing of the
 * running statement can last. Otherwise the caller waits for the server, and gets the real result if it was too late to stop.
 */
export const abortRaw = (session: Session, raw: RawCall, error: Error): boolean => {
  session.withdrawRaw(raw, error)
  const { running, beganInTransaction } = session
  if (running?.raw !== raw) return false
  const { isQuery, mayWrite, copiesOutOfWrite } = session.context.classify(running.text)
  const leavesNothing = isQuery && (!mayWrite || (session.isAborted && beganInTransaction))
  // A cursor or COPY that waits for its user would not hear of a cancel, and cannot commit either.
  const commitsUnread = copiesOutOfWrite && !beganInTransaction
  const isHeldUp = session.wire.paused && !raw.stream?.writableEnded && !commitsUnread
  const endsWithConnection = raw.streams && (leavesNothing || isHeldUp)
  raw.abort(error, leavesNothing || endsWithConnection === true)
  if (endsWithConnection) session.kill(error, true)
  else session.interruptRunning()
  return leavesNothing
}

/** The same for all the loan's raw calls, except a ROLLBACK. Its transaction will be rolled back. */
export const abortLoan = (session: Session, error: Error): void => {
  for (const { raw, text } of session.refuseRaw(error))
    if (!session.context.classify(text).rollsBack) abortRaw(session, raw!, error)
}
