import { Effect } from "effect"
import { awaiting } from "../../pool/fibers.js"
import { LentConnection } from "../LentConnection.js"
import type { Session } from "../Session.js"
import { idle } from "../upkeep.js"
import type { Statement, Wire } from "../Wire.js"

const LEFT_OPEN =
  "the set-up of a new connection left a transaction open. End the set-up with COMMIT: with autocommit off, any write opens one."

/** Each session's set-up statements. There can be two set-ups: `onConnect`, and the hooks of a `Pool` on the same pool. */
const records = new WeakMap<Session, Array<Statement>>()

/** Runs a set-up such as `onConnect`. From then on, cleaning returns the session to the state that this has left. */
export const setUpSession = <W extends Wire>(
  session: Session<W>,
  setUp: (lent: LentConnection<W>) => Effect.Effect<unknown, unknown>
): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const { wire } = session
    const record = records.get(session) ?? []
    const recordedBefore = record.length
    records.set(session, record)
    session.recordInto(record)
    const lent = new LentConnection(session)
    yield* Effect.suspend(() => setUp(lent)).pipe(
      Effect.andThen(awaiting(() => idle(session))),
      Effect.ensuring(Effect.sync(() => (session.recordInto(undefined), lent.revoke())))
    )
    yield* awaiting(async () => {
      if (session.inTransaction()) throw new Error(LEFT_OPEN)
      if (record.length === recordedBefore) return
      await wire.adopt(session.runOwn, wire.link, record)
      session.server.accept(await wire.readState(session.ask))
    })
  })
