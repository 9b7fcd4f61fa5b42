import type { Socket } from "node:net"
import { Effect, Exit, type Scope } from "effect"
import { callback, catchAll } from "#effect"
import { property } from "../../diagnostics/words.js"
import type { Endpoint, ServerRole, Target } from "../../options/target.js"
import { awaiting, closeOnError, within } from "../../pool/fibers.js"
import { countBytes } from "./countBytes.js"
import { firstHost, fitsRole } from "./failover.js"
import { type Canceller, requestCancel } from "../cancel/Canceller.js"
import { ProxyDetector } from "./ProxyDetector.js"
import { Session, type SessionContext } from "../Session.js"
import {
  type Ask,
  ConnectAgain,
  IDENTITY_LENGTH,
  isRejected,
  type ServerState,
  type TextRow,
  type Wire
} from "../Wire.js"

const GOODBYE_TIMEOUT = 1_000
const EVICTION_TIMEOUT = 3_000

export const isCertificateError = (error: unknown): boolean =>
  /certificate/i.test(String(property(error, "message"))) && property(error, "severity") === undefined

const explainTls = (error: unknown): never => {
  if (error instanceof Error && isCertificateError(error)) {
    error.message += " (if the server has a private CA, give it as ssl.ca or sslrootcert)"
  }
  throw error
}

type Opening<W extends Wire> = Effect.Effect<Session<W>, unknown, Scope.Scope>

/** Opens and closes sessions. */
export class Connector<W extends Wire> {
  private lastGood: Endpoint
  private readonly proxies: ProxyDetector
  private readonly dialled = new Set<Session>()

  constructor(
    private readonly context: SessionContext<W>,
    private readonly target: Target,
    private readonly canceller: Canceller,
    mayDialTwice: boolean
  ) {
    this.lastGood = target.endpoints[0]
    this.proxies = new ProxyDetector(context.dialect, context.reset !== "never", mayDialTwice)
  }

  /** Whether the server has sent anything to a connection that is open or opening. */
  get isAnswered(): boolean {
    return [...this.dialled].some(({ wire, failure }) => !failure && wire.socket.bytesRead > 0)
  }

  /** A session on a host that has the wanted role. */
  open(password: string | undefined): Opening<W> {
    const attempt = closeOnError(Effect.suspend(() => this.openOnce(password)))
    return Effect.catchIf(
      attempt,
      (error) => error instanceof ConnectAgain,
      () => attempt
    )
  }

  private openOnce(password: string | undefined): Opening<W> {
    const { role } = this.target
    const chosen =
      role === "prefer-standby"
        ? catchAll(this.choose("standby", password), () => this.choose("any", password))
        : this.choose(role, password)
    return Effect.tap(chosen, ({ server, endpoint, ask, wire, runOwn }) => {
      const second = Effect.map(this.dial(server.info.peer, password), (other) => other.ask)
      const isDirect = server.info.identity !== undefined || wire.isConsole
      const link = isDirect ? Effect.succeed("direct" as const) : this.proxies.ofProxy(endpoint, ask, second)
      return Effect.flatMap(link, (link) => awaiting(() => wire.adopt(runOwn, link, [])))
    })
  }

  private choose(role: ServerRole, password: string | undefined): Opening<W> {
    const fitting: Array<Session> = []
    const check = async (session: Session): Promise<void> => {
      const state = await this.identify(session)
      if (!fitsRole(state, role)) throw new Error(`the server is not ${role}`)
      session.server.accept(state)
      fitting.push(session)
    }
    const attempt = (endpoint: Endpoint): Opening<W> =>
      closeOnError(Effect.tap(this.dial(endpoint, password), (session) => awaiting(() => check(session))))
    return Effect.map(firstHost([...new Set([this.lastGood, ...this.target.endpoints])], attempt), (winner) => {
      this.lastGood = winner.endpoint
      for (const session of fitting) if (session !== winner) session.kill("another host answered first")
      return winner
    })
  }

  /** Asks what the server is and which session we have there, in one round trip. */
  private async identify({ wire, ask, endpoint, server }: Session): Promise<ServerState> {
    const { dialect, now } = this.context
    const begun = now()
    let identity: TextRow = []
    const askBoth: Ask = async (sql) => {
      const row = await ask(dialect.identitySql(sql))
      identity = row.slice(0, IDENTITY_LENGTH)
      return row.slice(IDENTITY_LENGTH)
    }
    // A server that hides its sessions can still be used; only questions about them cannot be asked.
    const state = await wire
      .readState(wire.isConsole ? ask : askBoth)
      .catch((error) => (isRejected(error) ? wire.readState(ask) : Promise.reject(error)))
    const roundTrip = now() - begun
    const routed = state.relayed && (await this.proxies.isRouted(endpoint, ask))
    const isOurs = !routed && identity[0] === wire.sessionId && !identity.includes(null)
    const peer = { ...endpoint, address: wire.socket.remoteAddress }
    server.identify({ peer, identity: isOurs ? identity : undefined, roundTrip })
    return state
  }

  /** The session is in the scope before it connects, so that a connect which is given up leaves no socket. */
  dial(endpoint: Endpoint, password: string | undefined, onSocket?: (socket: Socket) => void): Opening<W> {
    return Effect.suspend(() => {
      let connected = false
      const make = Effect.try({
        try: () => new Session(this.context, endpoint, password),
        catch: (error) => error
      })
      const connect = async (session: Session): Promise<void> => {
        countBytes(session.wire.socket)
        this.dialled.add(session)
        onSocket?.(session.wire.socket)
        await session.wire.connect().catch(explainTls)
        connected = true
        this.canceller.heardFrom({ ...endpoint, address: session.wire.socket.remoteAddress })
      }
      const made = Effect.acquireRelease(make, (session) => this.close(session, connected))
      return Effect.tap(made, (session) => awaiting(() => connect(session)))
    })
  }

  private close(session: Session, connected: boolean): Effect.Effect<void> {
    const { canceller, dialled } = this
    return Effect.gen(function* () {
      const { wire } = session
      const closed = new Error("the pool closed it")
      dialled.delete(session)
      // A cleaning that is on its way will soon end. Waiting for it spares a second login to end the session by force.
      const isOwnWork = session.running ? session.running.internal && wire.dirty : wire.cleaning
      const ownWorkDone = awaiting(() => session.ask("SELECT 1"))
      if (isOwnWork) yield* within(GOODBYE_TIMEOUT, "The close", ownWorkDone)
      const healthy = connected && !session.failure && !session.busy
      session.died(closed, true, true)
      const goodbye = callback<void>((resume) => {
        wire.socket.once("close", () => resume(Effect.void))
        wire.end()
      })
      const isClosed = healthy && Exit.isSuccess(yield* within(GOODBYE_TIMEOUT, "The close", goodbye)) && !wire.cleaning
      // Closing the socket is not enough. A statement would run on and commit, and a server that never hears of the
      // close would keep the session's locks.
      const leftRunning = session.failure?.leftRunning
      const lingers = !isClosed && (leftRunning || wire.dirty || wire.transaction !== "none")
      // Waiting for a silent server would keep this slot from a connection to another host.
      if (lingers && !canceller.isSilent(session.server.info.peer)) {
        // Nothing more may reach the session. A Worker's socket cannot be corked.
        wire.socket.cork?.()
        const evict = catchAll(canceller.stop(session, "session"), () =>
          leftRunning ? requestCancel(session) : Effect.void
        )
        yield* within(EVICTION_TIMEOUT, "The close", evict)
      }
      wire.destroy(closed)
    })
  }
}
