import type { EventEmitter } from "node:events"
import { Array as Arr, Effect } from "effect"
import { sleepAwake } from "../runtime/fibers.js"
import { addressOf, type Connector } from "./Connector.js"
import { Quiet } from "./Quiet.js"
import type { Session } from "./Session.js"

/** Time for a reply that was already on its way when the server said that it had finished. */
const REPLY_GRACE = 1_000
/** A probe that has taken this long is joined by pings, since the way may be shut to new connections only. */
const SLOW_PROBE = 2_000

/** What the watch needs of its pool. */
export interface Watched<S> {
  readonly sessions: () => Iterable<S>
  readonly borrows: () => number
  readonly pingIdle: Effect.Effect<void>
  /** Ends with the next loan. */
  readonly stirring: Effect.Effect<void>
}

/**
 * One round of the watch for sockets that have gone silent. Only the server can tell those from slow statements, so a
 * statement is given up only when the server says that it is not working on it, or when nothing at all comes from there.
 */
export const watchSilence = <Client extends EventEmitter, Result>(
  pool: Watched<Session<Client, Result>>,
  connector: Connector<Client, Result>,
  interval: number
): Effect.Effect<void> => {
  type S = Session<Client, Result>
  const quiet = new WeakMap<S, Quiet>()
  const isStuck = (session: S): boolean => quiet.get(session)?.lasts(session) === true

  const examine = (session: S, other: S): Effect.Effect<void, unknown> =>
    Effect.gen(function* () {
      const status = yield* connector.statusOf(session, other)
      if (status !== "gone" && !(status === "resting" && quiet.get(session)!.owesReply(session))) return
      if (status === "resting" && (yield* connector.mayRoute(other))) return
      yield* sleepAwake(REPLY_GRACE)
      if (isStuck(session)) session.kill("the server is no longer working on the statement, and its reply never came")
    })

  const probe = (stuck: Arr.NonEmptyArray<S>): Effect.Effect<void> =>
    Effect.gen(function* () {
      const neighbours = [...pool.sessions()].filter(({ peer }) => addressOf(peer) === addressOf(stuck[0].peer))
      const before = neighbours.map(({ wire }) => wire.socket.bytesRead)
      const known = stuck.filter(({ identity }) => identity)
      const asking = connector.probe(stuck[0].peer, (other) =>
        Effect.forEach(known, (session) => examine(session, other), { concurrency: "unbounded", discard: true })
      )
      const pinging = Effect.zipRight(Effect.delay(pool.pingIdle, SLOW_PROBE), Effect.never)
      const answered = yield* Effect.raceFirst(asking, pinging)
      // A connection that the pool has closed meanwhile may have had a word from the proxy in between.
      const heard = neighbours.some(({ wire, failure }, index) => !failure && wire.socket.bytesRead > before[index]!)
      if (answered || heard) return
      for (const session of stuck.filter(isStuck)) session.kill("nothing comes back from the server any more")
    })

  return Effect.gen(function* () {
    const borrows = pool.borrows()
    for (const session of pool.sessions()) quiet.set(session, Quiet.observe(session, quiet.get(session), interval))
    yield* sleepAwake(interval)
    const stuck = [...pool.sessions()].filter(isStuck)
    for (const session of stuck) quiet.get(session)!.add(interval)
    const byServer = Object.values(Arr.groupBy(stuck, ({ peer }) => addressOf(peer)))
    yield* Effect.forEach(byServer, probe, { concurrency: "unbounded", discard: true })
    if (pool.borrows() === borrows && stuck.length === 0) yield* pool.stirring
  })
}
