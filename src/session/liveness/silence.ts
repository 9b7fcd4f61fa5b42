import { randomBytes } from "node:crypto"
import { Array as Arr, Effect } from "effect"
import { awaiting, sleepAwake } from "../../pool/fibers.js"
import type { RunningPool } from "../../pool/startPool.js"
import { addressOf, type Canceller, statusOf } from "../cancel/Canceller.js"
import { checkAlive } from "./loss.js"
import { SilenceTimer, TRUSTED_BYTES_PER_MILLI } from "./SilenceTimer.js"
import type { Session } from "../Session.js"

/** Time for a reply that was already on its way when the server said that it had finished. */
const REPLY_GRACE = 1_000
/** A probe that has taken this long is joined by pings, since the way may be shut to new connections only. */
const SLOW_PROBE = 2_000
/** Any working link carries a smaller statement within one round. */
const SMALL_UPLOAD = 8_000
const SAMPLE_BYTES = 128_000
/** A sample flatters a link that lets bursts through. */
const MARGIN = 4

/** Times an upload, since nothing tells how far one has come that the system has taken. */
const measureSlowness = async ({ ask, context }: Session): Promise<number> => {
  const begun = context.now()
  await ask(`SELECT 1 /* ${randomBytes(SAMPLE_BYTES / 2).toString("hex")} */`)
  return Math.max(1, (MARGIN * (context.now() - begun) * TRUSTED_BYTES_PER_MILLI) / SAMPLE_BYTES)
}

const serverOf = ({ server }: Session): string => addressOf(server.info.peer)

/**
 * One round of the watch for sockets that have gone silent. Only the server can tell those from slow statements, so a
 * statement is given up only when the server says that it is not working on it, or when nothing at all comes from there.
 */
export const watchSilence = (
  pool: Pick<RunningPool<Session, unknown>, "connections" | "stats" | "timers">,
  canceller: Canceller,
  interval: number
): Effect.Effect<void> => {
  const quiet = new WeakMap<Session, SilenceTimer>()
  const isStuck = (session: Session): boolean => quiet.get(session)?.lasts(session) === true

  const isLost = async (session: Session, other: Session): Promise<boolean> => {
    const status = await statusOf(session, other)
    const silence = quiet.get(session)!
    if (status !== "resting" || !silence.owesReply(session)) return status === "gone"
    return session.upload <= SMALL_UPLOAD || silence.owesReply(session, await measureSlowness(other))
  }

  const examine = (session: Session, other: Session): Effect.Effect<void, unknown> =>
    Effect.gen(function* () {
      if (!(yield* awaiting(() => isLost(session, other)))) return
      yield* sleepAwake(REPLY_GRACE)
      if (isStuck(session)) session.kill("the server is no longer working on the statement, and its reply never came")
    })

  const probe = (stuck: Arr.NonEmptyArray<Session>): Effect.Effect<void> =>
    Effect.gen(function* () {
      const neighbours = pool.connections().filter((session) => serverOf(session) === serverOf(stuck[0]))
      const before = neighbours.map(({ wire }) => wire.socket.bytesRead)
      // Those that have only just begun to wait will have done so for the whole probe.
      const waits = neighbours.map((session) => SilenceTimer.observe(session, undefined, 0))
      const known = stuck.filter(({ server }) => server.info.identity)
      const asking = canceller.probe(stuck[0], (other) =>
        Effect.forEach(known, (session) => examine(session, other), { concurrency: "unbounded", discard: true })
      )
      const pinging = Effect.andThen(Effect.delay(pool.timers.pingIdle, SLOW_PROBE), Effect.never)
      const answered = yield* Effect.raceFirst(asking, pinging)
      // A connection that the pool has closed meanwhile may have had a word from the proxy in between.
      const heard = neighbours.some(({ wire, failure }, index) => !failure && wire.socket.bytesRead > before[index]!)
      if (answered || heard) return
      const lost = neighbours.filter((session, index) => waits[index]!.lasts(session))
      for (const session of lost) session.kill("nothing comes back from the server any more")
    })

  return Effect.gen(function* () {
    const borrows = pool.stats().borrows
    for (const session of pool.connections())
      quiet.set(session, SilenceTimer.observe(session, quiet.get(session), interval))
    yield* sleepAwake(interval)
    const stuck = pool.connections().filter(isStuck)
    for (const session of stuck) quiet.get(session)!.add(interval)
    const byServer = Object.values(Arr.groupBy(stuck, serverOf))
    const listening = pool.connections().filter((session) => session.lent && session.isListening)
    yield* Effect.all([...byServer.map(probe), ...listening.map(checkAlive)], {
      concurrency: "unbounded",
      discard: true
    })
    if (pool.stats().borrows === borrows && stuck.length === 0) yield* pool.timers.stirring
  })
}
