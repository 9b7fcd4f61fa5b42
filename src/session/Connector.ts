import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import { Cause, Effect, Exit, type Scope } from "effect"
import { closeOnError, within } from "../pool/fibers.js"
import { firstHost, fitsRole } from "./failover.js"
import { Links } from "./Links.js"
import { Session, type SessionContext } from "./Session.js"
import { SideSessions } from "./SideSessions.js"
import type { ServerRole, Target } from "../options/target.js"
import { type Ask, type Endpoint, IDENTITY_LENGTH, property, type ServerState, type TextRow } from "./Wire.js"

const GOODBYE_TIMEOUT = 1_000
const EVICTION_TIMEOUT = 3_000
const PROBE_TIMEOUT = 10_000
/** For the drift between our clock and the server's. */
const CLOCK_SLACK = 1_000
const noWayThere = /^(EHOSTUNREACH|ENETUNREACH|EHOSTDOWN|ENETDOWN|ETIMEDOUT)$/

export const isCertificateError = (error: unknown): boolean =>
  /certificate/i.test(String(property(error, "message"))) && property(error, "severity") === undefined

const explainTls = (error: unknown): void => {
  if (error instanceof Error && isCertificateError(error)) {
    error.message += " (if the server has a private CA, give it as ssl.ca or sslrootcert)"
  }
}

export const addressOf = ({ host, port, address }: Endpoint): string => `${address ?? host} ${port}`

/** Runs `f` on some session of the pool. */
export type Borrow<S> = (f: (session: S) => Effect.Effect<void, unknown>) => Effect.Effect<void, unknown>

/** Opens and closes sessions: the pool's own, and those on the side for asking about them. */
export class Connector<Client extends EventEmitter, Result> {
  readonly sides: SideSessions<Session<Client, Result>>
  private lastGood: Endpoint
  /** The servers that a probe got nothing from, until a login succeeds there. */
  private readonly silent = new Set<string>()
  private readonly links: Links
  private readonly dialled = new Set<Session<Client, Result>>()

  constructor(
    private readonly context: SessionContext<Client, Result>,
    private readonly target: Target,
    private readonly password: Effect.Effect<string | undefined, unknown>,
    private readonly borrow: Borrow<Session<Client, Result>>
  ) {
    this.lastGood = target.endpoints[0]
    this.links = new Links(context.dialect, context.reset !== "never")
    this.sides = new SideSessions(context.background)
  }

  /** Whether a connection that is open or opening has had a word from its server. */
  get isAnswered(): boolean {
    return [...this.dialled].some(({ wire, failure }) => !failure && wire.socket.bytesRead > 0)
  }

  /** A session on a host that has the wanted role. */
  get open(): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> {
    const { role } = this.target
    return Effect.gen(this, function* () {
      const password = yield* this.password
      const session = yield* role === "prefer-standby"
        ? Effect.orElse(this.choose("standby", password), () => this.choose("any", password))
        : this.choose(role, password)
      const second = Effect.map(this.dial(session.peer, password), ({ ask }) => ask)
      const link = session.identity ? "direct" : yield* this.links.ofProxy(session.endpoint, session.ask, second)
      yield* session.wire.adopt(session.runOwn, link, [])
      return session
    })
  }

  aside<A>(peer: Endpoint, f: (side: Session<Client, Result>) => Effect.Effect<A, unknown>): Effect.Effect<A, unknown> {
    const dial = Effect.flatMap(this.password, (password) => this.dial(peer, password))
    return this.sides.use(addressOf(peer), dial, f)
  }

  /** Logs in afresh, and runs `f`. False when nothing at all came back: a refusal is an answer too. */
  probe(
    { peer, wire }: Session<Client, Result>,
    f: (other: Session<Client, Result>) => Effect.Effect<void, unknown>
  ): Effect.Effect<boolean> {
    return Effect.gen(this, function* () {
      let socket: Socket | undefined
      const dial = Effect.flatMap(this.password, (password) => this.dial(peer, password, (made) => (socket = made)))
      const result = yield* within(PROBE_TIMEOUT, "The probe", Effect.scoped(Effect.flatMap(dial, f)))
      const error = Exit.isFailure(result) && Cause.squash(result.cause)
      const unreached = Cause.isTimeoutException(error) || noWayThere.test(String(property(error, "code")))
      // A router that is full accepts a connection, and leaves it waiting.
      if (socket?.bytesRead !== 0 || !unreached || (wire.link === "routed" && socket.bytesWritten > 0)) return true
      this.silent.add(addressOf(peer))
      return false
    })
  }

  /** What the server that `other` has reached says of `session`. */
  statusOf(
    session: Session<Client, Result>,
    other: Session<Client, Result>
  ): Effect.Effect<string | null | undefined, unknown> {
    const sql = this.context.dialect.statusSql(
      session.identity!,
      Math.ceil((session.silentMillis + CLOCK_SLACK) / 1_000)
    )
    return Effect.map(other.ask(sql), ([status]) => status)
  }

  /** Stops the session, or its running statement, from another session. */
  stop(
    session: Session<Client, Result>,
    what: "statement" | "session",
    stillNeeded: () => boolean = () => true
  ): Effect.Effect<void, unknown> {
    const { dialect } = this.context
    const { identity, peer, wire } = session
    if (!identity) return Effect.fail("the session cannot be found on the server")
    // After a restart or behind a load balancer, the same id may be somebody else's.
    const stopFrom = (other: Session<Client, Result>): Effect.Effect<void, unknown> =>
      Effect.flatMap(this.statusOf(session, other), (status): Effect.Effect<void, unknown> => {
        if (!stillNeeded()) return Effect.void
        return status === "working" || status === "resting"
          ? Effect.asVoid(other.ask(dialect.stopSql(Number(identity[0]), what)))
          : Effect.fail("the session is not on the server that answered")
      })
    // A server at its connection limit refuses the login. Where no cancel works without one, the pool has some.
    let loggedIn = false
    return Effect.catchIf(
      this.aside(peer, (side) => ((loggedIn = true), stopFrom(side))),
      () => !loggedIn && !wire.requestCancel && stillNeeded(),
      (error) => Effect.orElseFail(this.borrow(stopFrom), () => error)
    )
  }

  private choose(
    role: ServerRole,
    password: string | undefined
  ): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> {
    return Effect.gen(this, function* () {
      const fitting: Array<Session<Client, Result>> = []
      const attempt = (endpoint: Endpoint): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> =>
        Effect.gen(this, function* () {
          const session = yield* this.dial(endpoint, password)
          const state = yield* this.meet(session)
          if (!fitsRole(state, role)) return yield* Effect.fail(new Error(`the server is not ${role}`))
          session.standing.accept(state)
          fitting.push(session)
          return session
        }).pipe(closeOnError)
      const winner = yield* firstHost([...new Set([this.lastGood, ...this.target.endpoints])], attempt)
      this.lastGood = winner.endpoint
      for (const session of fitting) if (session !== winner) session.kill("another host answered first")
      return winner
    })
  }

  /** Asks what the server is and which session we have there, in one round trip. */
  private meet(session: Session<Client, Result>): Effect.Effect<ServerState, unknown> {
    const { dialect, now } = this.context
    return Effect.gen(this, function* () {
      const begun = now()
      let identity: TextRow = []
      const askBoth: Ask = (sql) =>
        Effect.map(session.ask(dialect.identitySql(sql)), (row) => {
          identity = row.slice(0, IDENTITY_LENGTH)
          return row.slice(IDENTITY_LENGTH)
        })
      // A server that hides its sessions can still be used; only questions about them cannot be asked.
      const state = yield* Effect.catchIf(
        session.wire.readState(askBoth),
        (error) => error.reason === "rejected",
        () => session.wire.readState(session.ask)
      )
      const roundTrip = now() - begun
      const routed = state.relayed && (yield* this.links.isRouted(session.endpoint, session.ask))
      session.identify(routed ? [] : identity, roundTrip)
      return state
    })
  }

  /** The session is in the scope before it connects, so that a connect which is given up leaves no socket. */
  private dial(
    endpoint: Endpoint,
    password: string | undefined,
    onSocket?: (socket: Socket) => void
  ): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> {
    return Effect.gen(this, function* () {
      let connected = false
      const session = yield* Effect.acquireRelease(
        Effect.sync(() => new Session(this.context, endpoint, password)),
        (session) => this.close(session, connected)
      )
      this.dialled.add(session)
      onSocket?.(session.wire.socket)
      yield* Effect.tapError(session.wire.connect, (error) => Effect.sync(() => explainTls(error)))
      connected = true
      this.silent.delete(addressOf({ ...endpoint, address: session.wire.socket.remoteAddress }))
      return session
    })
  }

  private close(session: Session<Client, Result>, connected: boolean): Effect.Effect<void> {
    return Effect.gen(this, function* () {
      const { wire } = session
      const closed = new Error("the pool closed it")
      this.dialled.delete(session)
      // Work of our own is about to end, and is no reason to have the server end the session by force.
      const isOwnWork = session.running ? session.running.internal && wire.dirty : wire.cleaning
      if (isOwnWork) yield* within(GOODBYE_TIMEOUT, "The close", session.ask("SELECT 1"))
      const healthy = connected && !session.failure && !session.busy
      session.retire(closed)
      const goodbye = Effect.async<void>((resume) => {
        wire.socket.once("close", () => resume(Effect.void))
        wire.end()
      })
      const parted = healthy && Exit.isSuccess(yield* within(GOODBYE_TIMEOUT, "The close", goodbye)) && !wire.cleaning
      // Closing the socket is not enough. A statement would run on and commit, and a server that never hears of the
      // close would keep the session's locks.
      const leftRunning = session.failure?.leftRunning
      // To wait for a silent server would keep the session's place from one on another host.
      if (
        !parted &&
        !this.silent.has(addressOf(session.peer)) &&
        (leftRunning || wire.dirty || wire.transaction !== "none")
      ) {
        wire.socket.cork()
        const cancel = (leftRunning && wire.requestCancel?.(session.peer)) || Effect.void
        yield* within(
          EVICTION_TIMEOUT,
          "The close",
          Effect.orElse(this.stop(session, "session"), () => cancel)
        )
      }
      wire.destroy(closed)
    })
  }
}
