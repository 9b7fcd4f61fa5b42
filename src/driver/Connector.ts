import type { EventEmitter } from "node:events"
import { Effect, Exit, type Scope } from "effect"
import { closeOnError, within } from "../runtime/fibers.js"
import { firstHost, fitsRole } from "./failover.js"
import { probeLink } from "./link.js"
import { Session, type SessionContext } from "./Session.js"
import { SideSessions } from "./SideSessions.js"
import type { ServerRole, Target } from "./target.js"
import { type Endpoint, type Link, property, type TextRow } from "./Wire.js"

const GOODBYE_TIMEOUT = 1_000
const EVICTION_TIMEOUT = 3_000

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
  private readonly links = new Map<Endpoint, Link>()

  constructor(
    private readonly context: SessionContext<Client, Result>,
    private readonly target: Target,
    private readonly password: Effect.Effect<string | undefined, unknown>,
    private readonly borrow: Borrow<Session<Client, Result>>
  ) {
    this.lastGood = target.endpoints[0]
    this.sides = new SideSessions(context.host)
  }

  /** A session on a host that has the wanted role. */
  get open(): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> {
    const { role } = this.target
    return Effect.gen(this, function* () {
      const password = yield* this.password
      const session = yield* role === "prefer-standby"
        ? Effect.orElse(this.choose("standby", password), () => this.choose("any", password))
        : this.choose(role, password)
      // A server that hides its sessions can still be used; only questions about them cannot be asked.
      const identity = yield* Effect.catchIf(
        session.ask(this.context.dialect.identitySql),
        (error) => error.reason === "rejected",
        () => Effect.succeed<TextRow>([])
      )
      session.identify(identity)
      yield* session.wire.adopt(session.runOwn, yield* this.linkOf(session, password), [])
      return session
    })
  }

  aside<A>(peer: Endpoint, f: (side: Session<Client, Result>) => Effect.Effect<A, unknown>): Effect.Effect<A, unknown> {
    const dial = Effect.flatMap(this.password, (password) => this.dial(peer, password))
    return this.sides.use(addressOf(peer), dial, f)
  }

  /** Stops the session, or its running statement, from another session. */
  stop(
    { identity, peer, wire }: Session<Client, Result>,
    what: "statement" | "session",
    stillNeeded: () => boolean = () => true
  ): Effect.Effect<void, unknown> {
    const { dialect } = this.context
    if (!identity) return Effect.fail("the session cannot be found on the server")
    // After a restart or behind a load balancer, the same id may be somebody else's.
    const stopFrom = (other: Session<Client, Result>): Effect.Effect<void, unknown> =>
      Effect.flatMap(other.ask(dialect.statusSql(identity)), ([status]): Effect.Effect<void, unknown> => {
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

  private linkOf(session: Session<Client, Result>, password: string | undefined): Effect.Effect<Link> {
    const { endpoint } = session
    const { sessionMarkSql } = this.context.dialect
    if (session.identity) return Effect.succeed("direct")
    const known = this.links.get(endpoint)
    if (known || !sessionMarkSql || this.context.reset === "never") return Effect.succeed(known ?? "proxied")
    const probe = probeLink(sessionMarkSql, session.ask, (f) =>
      Effect.scoped(Effect.flatMap(this.dial(session.peer, password), (second) => f(second.ask)))
    )
    return Effect.map(probe, (link) => {
      if (link) this.links.set(endpoint, link)
      return link ?? "proxied"
    })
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
          const state = yield* session.wire.readState(session.ask)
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

  /** The session is in the scope before it connects, so that a connect which is given up leaves no socket. */
  private dial(
    endpoint: Endpoint,
    password: string | undefined
  ): Effect.Effect<Session<Client, Result>, unknown, Scope.Scope> {
    return Effect.gen(this, function* () {
      let connected = false
      const session = yield* Effect.acquireRelease(
        Effect.sync(() => new Session(this.context, endpoint, password)),
        (session) => this.close(session, connected)
      )
      yield* Effect.tapError(session.wire.connect, (error) => Effect.sync(() => explainTls(error)))
      connected = true
      return session
    })
  }

  private close(session: Session<Client, Result>, connected: boolean): Effect.Effect<void> {
    return Effect.gen(this, function* () {
      const { wire } = session
      const healthy = connected && !session.failure && !session.busy
      const closed = new Error("the pool closed it")
      session.retire(closed)
      const goodbye = Effect.async<void>((resume) => {
        wire.socket.once("close", () => resume(Effect.void))
        wire.end()
      })
      const parted = healthy && Exit.isSuccess(yield* within(GOODBYE_TIMEOUT, "The close", goodbye)) && !wire.cleaning
      // Closing the socket is not enough. A statement would run on and commit, and a server that never hears of the
      // close would keep the session's locks.
      const leftRunning = session.failure?.leftRunning
      if (!parted && (leftRunning || wire.dirty || wire.transaction !== "none")) {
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
