import type { EventEmitter } from "node:events"
import { Effect } from "effect"
import type { Disposition } from "../core/model.js"
import type { Outcome } from "../pool/ConnectionKind.js"
import type { Session } from "./Session.js"

/** Decides what a returned session needs. Most are kept at once, and their cleaning goes with the next statement. */
export const takeBack = <Client extends EventEmitter, Result>(
  session: Session<Client, Result>,
  outcome: Outcome
): Disposition => {
  const { wire } = session
  session.endLoan()
  // The ping fails at once, and so casts doubt on the other connections.
  if (session.failure) return "ping"
  if ((session.spoiled && !session.busy) || (session.hasWaiting && outcome === "cut-short") || wire.paused)
    return "close"
  if (outcome === "cut-short") session.interruptRunning()
  // Raw statements that were sent in time run to their end.
  if (session.busy || !wire.endLoan() || session.standing.inDoubt) return "reset"
  session.cleanSoon()
  return "keep"
}

/** Also fails when the server has been demoted, or the session is not as it was when first lent. */
export const ping = <Client extends EventEmitter, Result>(
  session: Session<Client, Result>
): Effect.Effect<void, unknown> =>
  Effect.flatMap(session.wire.readState(session.ask), (state) => {
    const problem = session.standing.review(state, session.context.now())
    return problem ? Effect.fail(new Error(problem)) : Effect.void
  })

/** For a session that must be seen to before anybody else has it. */
export const reset = <Client extends EventEmitter, Result>(
  session: Session<Client, Result>
): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const { wire, standing } = session
    yield* session.idle
    if (session.failure) return yield* Effect.fail(session.failure.cause)
    if (session.spoiled) return yield* Effect.fail(new Error("its client was changed for good"))
    const travels = wire.endLoan()
    if (travels) session.cleanSoon()
    const mayDiffer = !travels && (yield* wire.clean(session.runOwn))
    if (mayDiffer || standing.inDoubt) yield* ping(session)
  })
