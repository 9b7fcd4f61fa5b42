// A socket that has gone silent looks just like a slow statement, and only the server can tell them apart. So a
// statement is given up only if the server says that it is not working on it, or if nothing at all comes from there.
import { Array as Arr, Effect } from "effect"
import { awaiting, sleepAwake } from "../../pool/fibers.js"
import type { RunningPool } from "../../pool/startPool.js"
import { addressOf, type Canceller, statusOf } from "../cancel/Canceller.js"
import type { Session } from "../Session.js"
import { checkAlive } from "./loss.js"

/** Time for a reply that was already on its way when the server said that it had finished. */
const REPLY_GRACE = 1_000
/** When a probe takes this long the idle connections are pinged too, since a firewall may block only new ones. */
const SLOW_PROBE = 2_000
/** The slowest link on which an upload is waited for: 16 kB a second. */
const MIN_BYTES_PER_MILLI = 16
/** The most that the buffers between our socket and the server can hold. */
const BUFFER_BYTES = 8 * 2 ** 20

/** A server that is still receiving a large statement says that it is idle. This is how long that can be the reason. */
const uploadMillis = ({ upload, wire }: Session): number =>
  Math.min(upload, (wire.socket.writableLength || 0) + BUFFER_BYTES) / MIN_BYTES_PER_MILLI

/** Changes whenever the socket moves. `undefined` while the session expects no reply. */
const trafficOf = ({ wire: { socket, cleaning }, running, failure }: Session): string | undefined =>
  (running || cleaning) && !failure ? `${socket.bytesRead} ${socket.bytesWritten} ${socket.writableLength}` : undefined

/** Gives a test for whether the session has waited for a reply from now until then, without any traffic. */
const silentFromNow = (session: Session): (() => boolean) => {
  const before = trafficOf(session)
  return () => before !== undefined && before === trafficOf(session)
}

interface Silence {
  readonly session: Session
  readonly lasts: () => boolean
  /** Counted in whole intervals rather than by the clock, so that a stall of our own process adds nothing. */
  millis: number
}

const serverOf = ({ server }: Session): string => addressOf(server.info.peer)

/** Asks `other`, a new session on the same server, about the silent one, and ends that if its statement is lost. */
const killIfLost = ({ session, lasts, millis }: Silence, other: Session): Effect.Effect<void, unknown> =>
  Effect.gen(function* () {
    const status = yield* awaiting(() => statusOf(session, other))
    const replyIsDue = !session.wire.paused && millis >= uploadMillis(session)
    const isLost = status === "gone" || (status === "resting" && replyIsDue)
    if (!isLost) return
    yield* sleepAwake(REPLY_GRACE)
    if (lasts()) session.kill("the server is no longer working on the statement, and its reply never came")
  })

/** One round of the check. The pool repeats it for as long as it runs. */
export const watchSilence = (
  pool: Pick<RunningPool<Session, unknown>, "connections" | "stats" | "timers">,
  canceller: Canceller,
  interval: number
): Effect.Effect<void> => {
  const earlier = new WeakMap<Session, Silence>()
  const silenceOf = (session: Session): Silence => {
    const known = earlier.get(session)
    if (known?.lasts()) return known
    const fresh = { session, lasts: silentFromNow(session), millis: 0 }
    earlier.set(session, fresh)
    return fresh
  }

  /** Logs in to the server of these silent sessions, and asks about each. */
  const probe = (silent: Arr.NonEmptyArray<Silence>): Effect.Effect<void> =>
    Effect.gen(function* () {
      const first = silent[0].session
      // If the server is cut off, sessions that have only just begun to wait are lost too.
      const onServer = pool
        .connections()
        .filter((session) => serverOf(session) === serverOf(first))
        .map((session) => ({ session, bytesRead: session.wire.socket.bytesRead, isSilent: silentFromNow(session) }))
      const identified = silent.filter(({ session }) => session.server.info.identity)
      const asking = canceller.probe(first, (other) =>
        Effect.forEach(identified, (each) => killIfLost(each, other), { concurrency: "unbounded", discard: true })
      )
      const pinging = Effect.andThen(Effect.delay(pool.timers.pingIdle, SLOW_PROBE), Effect.never)
      const answered = yield* Effect.raceFirst(asking, pinging)
      // A connection that has closed meanwhile does not count: its last bytes may have been a proxy's.
      const heard = onServer.some(
        ({ session, bytesRead }) => !session.failure && session.wire.socket.bytesRead > bytesRead
      )
      if (answered || heard) return
      const lost = onServer.filter(({ isSilent }) => isSilent())
      for (const { session } of lost) session.kill("nothing comes back from the server any more")
    })

  return Effect.gen(function* () {
    const { borrows } = pool.stats()
    const watched = pool.connections().map(silenceOf)
    yield* sleepAwake(interval)
    const silent = watched.filter(({ lasts }) => lasts())
    for (const silence of silent) silence.millis += interval
    const probes = Object.values(Arr.groupBy(silent, ({ session }) => serverOf(session))).map(probe)
    const listening = pool.connections().filter((session) => session.lent && session.activity.isListening)
    yield* Effect.all([...probes, ...listening.map(checkAlive)], { concurrency: "unbounded", discard: true })
    // An unused pool sets no timers.
    if (pool.stats().borrows === borrows && silent.length === 0) yield* pool.timers.untilActive
  })
}
