import { once } from "node:events"
import { connect, type Socket } from "node:net"
import { Effect, Exit, type Scope } from "effect"
import { catchAll, errorOf, isTimeoutError } from "#effect"
import { describeError, property } from "../../diagnostics/words.js"
import type { Endpoint } from "../../options/target.js"
import type { Background } from "../../pool/Background.js"
import { awaiting, sleepAwake, within } from "../../pool/fibers.js"
import type { Session, SessionContext } from "../Session.js"
import { SideSessions } from "./SideSessions.js"

const CANCEL_TIMEOUT = 5_000
/** How long a cancel may wait for one of the pool's own connections, leaving it time to report why it had to. */
export const CANCEL_WAIT = 4_000
/** A cancel can overtake its statement and do nothing, so it is repeated after these pauses. */
const PAUSES = [100, 200, 400, 800, 1_600]
const PROBE_TIMEOUT = 10_000
const PLACE_WAIT = 1_000
const VITAL_WAIT = 250
/** For the drift between our clock and the server's. */
const CLOCK_SLACK = 1_000
const noWayThere = /^(EHOSTUNREACH|ENETUNREACH|EHOSTDOWN|ENETDOWN|ETIMEDOUT)$/

export const addressOf = ({ host, port, address }: Endpoint): string => `${address ?? host} ${port}`

type Task<A = void> = Effect.Effect<A, unknown>

/** Where other sessions come from. */
export interface Others {
  readonly dial: (peer: Endpoint, onSocket?: (socket: Socket) => void) => Effect.Effect<Session, unknown, Scope.Scope>
  /** Under a budget they need a place in it. False if none comes in this time. */
  readonly takePermit: (patience: number, insists?: boolean) => Effect.Effect<boolean, never, Scope.Scope>
  readonly borrow: (f: (session: Session) => Task) => Task
}

/** What the server that `other` has reached says of `session`. */
export const statusOf = async (session: Session, other: Session): Promise<string | null | undefined> => {
  const silentSeconds = Math.ceil((session.silentMillis + CLOCK_SLACK) / 1_000)
  return (await other.ask(session.context.dialect.statusSql(session.server.info.identity!, silentSeconds)))[0]
}

/** The way to cancel that needs no login. A proxy may pass it on at any later time. */
export const requestCancel = ({ wire, server }: Session): Task =>
  Effect.tryPromise({ try: async (signal) => wire.requestCancel?.(server.info.peer, signal), catch: (error) => error })

/** Only sees whether the server can be reached, which opens no session there. */
const knock = (
  { host, port, address }: Endpoint,
  onSocket: (socket: Socket) => void
): Effect.Effect<unknown, unknown, Scope.Scope> => {
  const open = Effect.sync(() => connect(port, address ?? host).on("error", () => {}))
  if (host.startsWith("/")) return Effect.void
  return Effect.flatMap(
    Effect.acquireRelease(open, (socket) => Effect.sync(() => socket.destroy())),
    (socket) => (onSocket(socket), awaiting(() => once(socket, "connect")))
  )
}

/** Asks about a session, and stops it, from another session on its server. */
export class Canceller {
  private readonly sides: SideSessions
  /** The servers that a probe got nothing from, until a login succeeds there. */
  private readonly silent = new Set<string>()

  constructor(
    private readonly background: Background,
    private readonly others: Others
  ) {
    this.sides = new SideSessions(background)
  }

  get close(): Effect.Effect<void> {
    return this.sides.close
  }

  isSilent(peer: Endpoint): boolean {
    return this.silent.has(addressOf(peer))
  }

  heardFrom(peer: Endpoint): void {
    this.silent.delete(addressOf(peer))
  }

  /** Unless it is `vital`, it takes a place only if one is free. */
  withSideSession<A>(peer: Endpoint, f: (side: Session) => Task<A>, vital = false): Task<A> {
    const { takePermit, dial } = this.others
    const dialling = Effect.flatMap(takePermit(vital ? VITAL_WAIT : 0, vital), (has) =>
      has ? dial(peer) : Effect.fail("the budget has no place for a login")
    )
    return this.sides.use(addressOf(peer), dialling, f)
  }

  /** Logs in afresh, and runs `f`. False when nothing at all came back: a refusal is an answer too. */
  probe({ server, wire }: Session, f: (other: Session) => Task): Effect.Effect<boolean> {
    let socket: Socket | undefined
    const { peer } = server.info
    const login = Effect.flatMap(
      this.others.dial(peer, (made) => (socket = made)),
      f
    )
    // MySQL would count a knock as a failed login, and block the host after a hundred.
    const instead = wire.requestCancel ? knock(peer, (made) => (socket = made)) : Effect.void
    const asking = Effect.flatMap(this.others.takePermit(PLACE_WAIT), (has) => (has ? login : instead))
    return Effect.map(within(PROBE_TIMEOUT, "The probe", Effect.scoped(asking)), (result) => {
      const error = Exit.isFailure(result) && errorOf(result.cause)
      const unreached = isTimeoutError(error) || noWayThere.test(String(property(error, "code")))
      // A router that is full accepts a connection, and leaves it waiting.
      if (socket?.bytesRead !== 0 || !unreached || (wire.link === "routed" && socket.bytesWritten > 0)) return true
      this.silent.add(addressOf(peer))
      return false
    })
  }

  /** Stops the session, or its running statement. The server confirms this. */
  stop(session: Session, what: "statement" | "session", stillNeeded: () => boolean = () => true): Task {
    const { identity, peer } = session.server.info
    if (!identity) return Effect.fail("the session cannot be found on the server")
    // After a restart or behind a load balancer, the same id may be somebody else's.
    const stopFrom = (other: Session): Task =>
      awaiting(async () => {
        const status = await statusOf(session, other)
        if (!stillNeeded()) return
        if (status !== "working" && status !== "resting")
          throw new Error("the session is not on the server that answered")
        await other.ask(session.context.dialect.stopSql(Number(identity[0]), what))
      })
    // A server at its connection limit refuses the login. Where no cancel works without one, the pool has some.
    let loggedIn = false
    return Effect.catchIf(
      // Without that login MySQL cannot stop a statement, which would then commit after its caller has had an error.
      this.withSideSession(peer, (side) => ((loggedIn = true), stopFrom(side)), !session.wire.requestCancel),
      () => !loggedIn && !session.wire.requestCancel && stillNeeded(),
      (error) => Effect.mapError(this.others.borrow(stopFrom), () => error)
    )
  }

  /** Stops one statement that nobody waits for any more, or else ends its connection. */
  readonly cancel: SessionContext["cancel"] = (session, queue) => {
    let [running, requests] = [true, 0]
    const confirmed = Effect.suspend(() => this.stop(session, "statement", () => running))
    const attempt = catchAll(confirmed, (error) => {
      if (!session.wire.requestCancel) return Effect.fail(error)
      return running ? (requests++, requestCancel(session)) : Effect.void
    })
    const giveUp = (why: string): Effect.Effect<void> => {
      session.kill(`an interrupted statement ${why}`, true)
      return Effect.logWarning(`An interrupted statement ${why}, so it may commit. Its connection is replaced.`)
    }
    const persist = Effect.gen(function* () {
      for (const pause of PAUSES) {
        if (!running) return
        // A cancel that is on its way would hit any later statement.
        queue.hold()
        const sent = yield* within(CANCEL_TIMEOUT, "The cancel", attempt)
        if (Exit.isFailure(sent)) return yield* giveUp(`could not be cancelled (${describeError(errorOf(sent.cause))})`)
        queue.letGo()
        if (running) yield* sleepAwake(pause)
      }
      if (running) yield* giveUp("did not stop when it was cancelled")
    })
    this.background.fork(persist)
    return (endedByCancel) => {
      running = false
      return requests === (endedByCancel && requests > 0 ? 1 : 0)
    }
  }
}
