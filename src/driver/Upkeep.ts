import type { EventEmitter } from "node:events"
import { Effect } from "effect"
import type { Disposition } from "../core/model.js"
import type { Outcome } from "../runtime/Driver.js"
import type { Session } from "./Session.js"

/** A connection that was read-only from the start is not replaced more often than this. */
const READ_ONLY_PATIENCE = 5_000

/** Decides what a returned session needs before its next loan, and does it. */
export class Upkeep<Client extends EventEmitter, Result> {
  /** Until the pool has seen a writable server, it is taken to be pointed at a read-only one on purpose. */
  private sawWritable = false

  opened(session: Session<Client, Result>): void {
    this.sawWritable ||= session.baseline?.readOnly === false
  }

  assess(session: Session<Client, Result>, outcome: Outcome): Disposition {
    // The ping fails at once, and so casts doubt on the other connections.
    if (session.failure) return "ping"
    if (session.spoiled || session.rawStatements > 1 || session.wire.paused) return "close"
    if (session.running && outcome === "cut-short") session.cancelRunning()
    session.writeRefused &&= this.sawWritable
    return session.busy || session.dirty || session.writeRefused || session.wire.transaction !== "none"
      ? "reset"
      : "keep"
  }

  reset(session: Session<Client, Result>): Effect.Effect<void, unknown> {
    return Effect.gen(this, function* () {
      const { wire, ask } = session
      yield* session.idle
      if (session.failure) return yield* Effect.fail(session.failure.cause)
      if (wire.transaction !== "none") yield* ask("ROLLBACK")
      const { dirty } = session
      if (dirty) {
        yield* wire.wipe(ask)
        for (const statement of session.setUp) yield* session.run({ ...statement, internal: true })
        session.dirty = false
      }
      if (session.writeRefused || (dirty && session.baseline?.fingerprint !== undefined)) yield* this.ping(session)
    })
  }

  /** Also fails when the server has been demoted, or the session is not as it was when first lent. */
  ping(session: Session<Client, Result>): Effect.Effect<void, unknown> {
    return Effect.flatMap(session.wire.readState(session.ask), (state) => {
      const { baseline, writeRefused } = session
      const age = session.context.host.now() - session.openedAt
      // After a fail-over by DNS, a new connection can still reach the old primary.
      const demoted = !baseline?.readOnly || (writeRefused && this.sawWritable && age >= READ_ONLY_PATIENCE)
      if (state.readOnly && demoted) return Effect.fail(new Error("the server has become read-only"))
      if (state.fingerprint !== baseline?.fingerprint) return Effect.fail(new Error("its database or role has changed"))
      session.writeRefused = false
      session.baseline = state
      this.opened(session)
      return Effect.void
    })
  }
}
