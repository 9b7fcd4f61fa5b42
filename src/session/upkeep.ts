import type { Disposition } from "../core/model.js"
import type { Outcome } from "../pool/ConnectionKind.js"
import type { Session } from "./Session.js"

/** Decides what a returned session needs. Most are kept at once, and their cleaning goes with the next statement. */
export const takeBack = (session: Session, outcome: Outcome): Disposition => {
  const { wire } = session
  session.endLoan()
  // The ping will fail at once, and a failed ping has the pool check its other connections too.
  if (session.failure) return "ping"
  if (session.fate === "close-now") return "close"
  if ((session.fate !== "reuse" && !session.busy) || (session.hasWaiting && outcome === "cut-short") || wire.paused)
    return "close"
  if (outcome === "cut-short") session.interruptRunning()
  // Raw statements that were sent in time run to their end.
  if (session.busy) return "reset"
  const cleaningCanWait = wire.endLoan()
  if (!cleaningCanWait || session.server.inDoubt) return "reset"
  session.cleanSoon()
  return "keep"
}

/** A session in a sandbox serves one loan. Its wire rolls back what that has left open. */
export const takeBackInSandbox = (session: Session, outcome: Outcome): Disposition => {
  if (takeBack(session, outcome) === "close") session.kill("the pool closed it", true)
  else session.whenIdle(() => session.wire.endLoan())
  return "close"
}

/** Also fails when the server has been demoted, or the session is not as it was when first lent. */
export const ping = async ({ wire, server, ask }: Session): Promise<void> => {
  const problem = await server.review(await wire.readState(ask))
  if (problem) throw new Error(problem)
}

export const idle = (session: Session): Promise<void> => new Promise((resolve) => session.whenIdle(resolve))

/** Finishes a session's statements and cleaning, where those must not be left to the next borrower. */
export const reset = async (session: Session): Promise<void> => {
  const { wire, server } = session
  await idle(session)
  if (session.failure) throw session.failure.cause
  if (session.fate !== "reuse") throw new Error("its client was changed for good")
  const canWait = wire.endLoan()
  if (canWait) session.cleanSoon()
  const mayDiffer = !canWait && (await wire.clean(session.runOwn))
  if (mayDiffer || server.inDoubt) await ping(session)
}
