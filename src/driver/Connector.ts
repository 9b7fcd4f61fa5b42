import type { EventEmitter } from "node:events"
import { Effect, Exit, type Scope } from "effect"
import { closeOnError, within } from "../runtime/fibers.js"
import { firstHost, fitsRole } from "./failover.js"
import { Session, type SessionContext } from "./Session.js"
import type { ServerRole, Target } from "./target.js"
import { type Endpoint, property, type TextRow } from "./Wire.js"

const GOODBYE_TIMEOUT = 1_000
const EVICTION_TIMEOUT = 3_000

export const isCertificateError = (error: unknown): boolean =>
  /certificate/i.test(String(property(error, "message"))) && property(error, "severity") === undefined

const explainTls = (error: unknown): void => {
  if (error instanceof Error && isCertificateError(error)) {
    error.message += " (if the server has a private CA, give it as ssl.ca or sslrootcert)"
  }
}

/** Opens and closes sessions: the pool's own, and short-lived ones on the side for asking about those. */
export class Connector<Client extends EventEmitter, Result> {
  private lastGood: Endpoint

  constructor(
    private readonly context: SessionContext<Client, Result>,
    private readonly target: Target,
    private readonly password: Effect.Effect<string | undefined, unknown>
  ) {
    this.lastGood = target.endpoints[0]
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
      if (identity[0] === session.wire.sessionId && !identity.includes(null)) session.identity = identity
      return session
    })
  }

  aside<A>(
    endpoint: Endpoint,
    f: (side: Session<Client, Result>) => Effect.Effect<A, unknown>
  ): Effect.Effect<A, unknown> {
    return Effect.scoped(
      this.password.pipe(
        Effect.flatMap((password) => this.dial(endpoint, password)),
        Effect.flatMap(f)
      )
    )
  }

  /** Stops the session's running statement, without a connection from the pool. */
  cancel(session: Session<Client, Result>): Effect.Effect<void, unknown> {
    return session.wire.requestCancel ?? this.stop(session, "statement")
  }

  private stop(
    { identity, endpoint }: Session<Client, Result>,
    what: "statement" | "session"
  ): Effect.Effect<void, unknown> {
    const { dialect } = this.context
    if (!identity) return Effect.fail("the session cannot be found on the server")
    // After a restart or behind a load balancer, the same id may be somebody else's.
    return this.aside(endpoint, (side) =>
      Effect.flatMap(side.ask(dialect.statusSql(identity)), ([status]): Effect.Effect<void, unknown> =>
        status === "working" || status === "resting"
          ? Effect.asVoid(side.ask(dialect.stopSql(Number(identity[0]), what)))
          : Effect.fail("the session is not on the server that answered")
      )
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
          session.baseline = yield* session.wire.readState(session.ask)
          if (!fitsRole(session.baseline, role)) return yield* Effect.fail(new Error(`the server is not ${role}`))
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
      session.retired = !session.failure
      session.died(closed)
      const goodbye = Effect.async<void>((resume) => {
        wire.socket.once("close", () => resume(Effect.void))
        wire.end()
      })
      const parted = healthy && Exit.isSuccess(yield* within(GOODBYE_TIMEOUT, "The close", goodbye))
      // Closing the socket is not enough. A statement would run on and commit, and a server that never hears of the
      // close would keep the session's locks.
      const leftRunning = session.failure?.leftRunning
      if (!parted && (leftRunning || session.dirty || wire.transaction !== "none")) {
        wire.socket.cork()
        const cancel = (leftRunning && wire.requestCancel) || Effect.void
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
