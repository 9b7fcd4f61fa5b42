import type { EventEmitter } from "node:events"
import { Array as Arr, Effect } from "effect"
import { within } from "../runtime/fibers.js"
import { addressOf, type Connector } from "./Connector.js"
import type { Session } from "./Session.js"

/** Time for a reply that was already on its way when the server said that it had finished. */
const REPLY_GRACE = 1_000
const PROBE_TIMEOUT = 10_000

/** Changes whenever the session gets anywhere. `undefined` while no reply is due. */
const progressOf = <Client extends EventEmitter, Result>(session: Session<Client, Result>): string | undefined => {
  const { socket, paused, cleaning } = session.wire
  const awaitsReply = (session.running || cleaning) && !session.failure && !paused && socket.writableLength === 0
  return awaitsReply ? `${socket.bytesRead} ${socket.bytesWritten}` : undefined
}

/**
 * One round of the watch for sockets that have gone silent. Only the server can tell those from slow statements, so
 * it is asked, on one extra connection, and a socket is closed only on a clear answer.
 */
export const watchSilence = <Client extends EventEmitter, Result>(
  sessions: () => Iterable<Session<Client, Result>>,
  connector: Connector<Client, Result>,
  interval: number
): Effect.Effect<void> =>
  Effect.gen(function* () {
    const before = new Map([...sessions()].map((session) => [session, progressOf(session)]))
    const isStuck = (session: Session<Client, Result>): boolean =>
      before.get(session) !== undefined && before.get(session) === progressOf(session)
    yield* Effect.sleep(interval)
    const stuck = [...before.keys()].filter((session) => session.identity && isStuck(session))

    const examine = (session: Session<Client, Result>, side: Session<Client, Result>): Effect.Effect<void, unknown> =>
      Effect.gen(function* () {
        const { dialect } = session.context
        const [status] = yield* side.ask(dialect.statusSql(session.identity!))
        if (status !== "resting" && status !== "gone") return
        yield* Effect.sleep(REPLY_GRACE)
        if (isStuck(session)) session.kill("the server is no longer working on the statement, and its reply never came")
      })

    for (const onHost of Object.values(Arr.groupBy(stuck, ({ peer }) => addressOf(peer)))) {
      const probe = connector.aside(onHost[0].peer, (side) =>
        Effect.forEach(onHost, (session) => examine(session, side), { concurrency: "unbounded" })
      )
      yield* within(PROBE_TIMEOUT, "The probe", probe)
    }
  })
