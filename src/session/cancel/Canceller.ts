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
/** How long a cancel may wait to borrow from the pool. Below `CANCEL_TIMEOUT`, so that the real error gets reported. */
export const CANCEL_WAIT = 4_000
/** A cancel can overtake its statement and do nothing, so it is repeated after these pauses. */
const PAUSES = [100, 200, 400, 800, 1_600]
const PROBE_TIMEOUT = 10_000
const PROBE_PERMIT_WAIT = 1_000
const CANCEL_PERMIT_WAIT = 1_500
/** How long an unused side session stays open. Cancels come in bursts, and a login for each would add to the overload. */
const LINGER = 1_000
/** Under a budget, another pool may need its permit. */
const SHORT_LINGER = 25
const NO_PERMIT = "the budget has no permit for a login"
/** For the drift between our clock and the server's. */
const CLOCK_SLACK = 1_000
const unreachableCodes = /^(EHOSTUNREACH|ENETUNREACH|EHOSTDOWN|ENETDOWN|ETIMEDOUT)$/

export const addressOf = ({ host, port, address }: Endpoint): string => `${address ?? host} ${port}`

type Task<A = void> = Effect.Effect<A, unknown>

/** Where the canceller gets a second session from. */
export interface SessionSources {
  readonly dial: (peer: Endpoint, onSocket?: (socket: Socket) => void) => Effect.Effect<Session, unknown, Scope.Scope>
  /** Under a budget, a login needs a permit. False if none comes in time. */
  readonly takePermit: (patience: number, isCancel?: boolean) => Effect.Effect<boolean, never, Scope.Scope>
  readonly hasBudget: boolean
  readonly borrow: (f: (session: Session) => Task) => Task
}

/** Asks through `other` what `session` is doing. `Dialect.statusSql` lists the answers. */
export const statusOf = async (session: Session, other: Session): Promise<string | null | undefined> => {
  const silentSeconds = Math.ceil((session.silentMillis + CLOCK_SLACK) / 1_000)
  return (await other.ask(session.context.dialect.statusSql(session.server.info.identity!, silentSeconds)))[0]
}

/** PostgreSQL's CancelRequest, which needs no login. Nothing confirms it, and a proxy may deliver it late. */
export const requestCancel = ({ wire, server }: Session): Task =>
  Effect.tryPromise({ try: async (signal) => wire.requestCancel?.(server.info.peer, signal), catch: (error) => error })

/** Opens a TCP connection without logging in, which takes no session on the server. */
const checkReachable = (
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

/** Checks on a session, or stops it, from a second session on the same server. */
export class Canceller {
  #isClosed = false
  private readonly sides: SideSessions
  /** The servers that did not answer a probe. The next successful login removes one. */
  private readonly silentServers = new Set<string>()

  constructor(
    private readonly background: Background,
    private readonly sources: SessionSources
  ) {
    this.sides = new SideSessions(background, sources.hasBudget ? SHORT_LINGER : LINGER)
  }

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => ((this.#isClosed = true), this.sides.close))
  }

  get isClosed(): boolean {
    return this.#isClosed
  }

  isSilent(peer: Endpoint): boolean {
    return this.silentServers.has(addressOf(peer))
  }

  heardFrom(peer: Endpoint): void {
    this.silentServers.delete(addressOf(peer))
  }

  /** Runs `f` on a session outside the pool. Under a budget that needs a permit, which only a cancel waits for. */
  withSideSession<A>(peer: Endpoint, f: (side: Session) => Task<A>, isCancel = false): Task<A> {
    const { takePermit, dial } = this.sources
    const dialling = Effect.flatMap(takePermit(isCancel ? CANCEL_PERMIT_WAIT : 0, isCancel), (hasPermit) =>
      hasPermit ? dial(peer) : Effect.fail(NO_PERMIT)
    )
    return this.sides.use(`${addressOf(peer)} ${peer.login?.user}`, dialling, f)
  }

  /** Logs in afresh, and runs `f`. False when nothing at all came back: a refusal is an answer too. */
  probe({ server, wire }: Session, f: (other: Session) => Task): Effect.Effect<boolean> {
    let socket: Socket | undefined
    const { peer } = server.info
    const login = Effect.flatMap(
      this.sources.dial(peer, (made) => (socket = made)),
      f
    )
    // MySQL counts a connection without a login as an error, and blocks the host after a hundred.
    const withoutLogin = wire.requestCancel ? checkReachable(peer, (made) => (socket = made)) : Effect.void
    const asking = Effect.flatMap(this.sources.takePermit(PROBE_PERMIT_WAIT), (hasPermit) =>
      hasPermit ? login : withoutLogin
    )
    return Effect.map(within(PROBE_TIMEOUT, "The probe", Effect.scoped(asking)), (result) => {
      const error = Exit.isFailure(result) && errorOf(result.cause)
      const unreached = isTimeoutError(error) || unreachableCodes.test(String(property(error, "code")))
      // A full router such as Pgpool-II accepts a connection and leaves it waiting, so its silence proves nothing.
      if (socket?.bytesRead !== 0 || !unreached || (wire.link === "routed" && socket.bytesWritten > 0)) return true
      this.silentServers.add(addressOf(peer))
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
    // MySQL has no CancelRequest, and a statement that is not stopped may commit after its caller has had an error. So
    // if the server refuses a login there, one of the pool's own connections is used.
    const needsLogin = !session.wire.requestCancel
    let loggedIn = false
    const otherwise = (error: unknown): Task => {
      if (error !== NO_PERMIT) return Effect.mapError(this.sources.borrow(stopFrom), () => error)
      if (what === "statement") return Effect.fail(error)
      // The session is being closed, so its own permit will do once its socket is gone.
      session.wire.destroy(new Error("the pool closed it"))
      return Effect.scoped(Effect.flatMap(this.sources.dial(peer), stopFrom))
    }
    return Effect.catchIf(
      this.withSideSession(peer, (side) => ((loggedIn = true), stopFrom(side)), needsLogin),
      () => needsLogin && !loggedIn && stillNeeded(),
      otherwise
    )
  }

  /** Stops one statement that nobody waits for any more, or else ends its connection. */
  readonly cancel: SessionContext["cancel"] = (session, queue) => {
    let running = true
    let unconfirmedRequests = 0
    const confirmed = Effect.suspend(() => this.stop(session, "statement", () => running))
    const attempt = catchAll(confirmed, (error) => {
      if (!session.wire.requestCancel) return Effect.fail(error)
      if (!running) return Effect.void
      unconfirmedRequests++
      return requestCancel(session)
    })
    const giveUp = (why: string): Effect.Effect<void> => {
      session.kill(`an interrupted statement ${why}`, true)
      return Effect.logWarning(`An interrupted statement ${why}, so it may commit. Its connection is replaced.`)
    }
    const repeatUntilStopped = Effect.gen(function* () {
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
    this.background.fork(repeatUntilStopped)
    return (endedByCancel) => {
      running = false
      // The connection is safe to reuse only if no request can still arrive: none was sent, or the only one has hit.
      return unconfirmedRequests === 0 || (unconfirmedRequests === 1 && endedByCancel)
    }
  }
}
