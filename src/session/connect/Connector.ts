import type { Socket } from "node:net"
import { Effect, Exit, Random, type Scope } from "effect"
import { callback, catchAll } from "#effect"
import type { Endpoint, Target } from "../../options/target.js"
import { awaiting, closeOnError, within } from "../../pool/fibers.js"
import { countBytes } from "./countBytes.js"
import { explainFailure } from "./explainFailure.js"
import { addressesOf, firstHost, fitsRole } from "./failover.js"
import type { Logins } from "./Logins.js"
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

/** Slow `credentials` can make a connect late before it has dialled. The server then gets as long as they took, up to this. */
const FIRST_ANSWER = 500
const GOODBYE_TIMEOUT = 1_000
const EVICTION_TIMEOUT = 3_000

type Opening<W extends Wire> = Effect.Effect<Session<W>, unknown, Scope.Scope>

/** Opens and closes sessions. */
export class Connector<W extends Wire> {
  private lastGood: Endpoint | undefined = undefined
  private readonly proxies: ProxyDetector
  /** The open or opening sessions, each with the time before which its silence means nothing. */
  private readonly dialled = new Map<Session, number>()

  constructor(
    private readonly context: SessionContext<W>,
    private readonly target: Target,
    private readonly logins: Logins,
    private readonly canceller: Canceller,
    mayDialTwice: boolean
  ) {
    this.proxies = new ProxyDetector(context.dialect, context.reset !== "never", mayDialTwice)
  }

  /** Whether the server has sent anything to a connection that is open or opening, or has had no time to. */
  get isAnswered(): boolean {
    const hasAnswer = ([{ wire, failure }, dueAt]: [Session, number]): boolean =>
      !failure && (wire.socket.bytesRead > 0 || this.context.now() < dueAt)
    return this.logins.pendingFetches > 0 || [...this.dialled].some(hasAnswer)
  }

  /** A session on a host that has the wanted role. */
  open(): Opening<W> {
    const attempt = closeOnError(Effect.suspend(() => this.openOnce()))
    return Effect.catchIf(
      attempt,
      (error) => error instanceof ConnectAgain,
      () => attempt
    )
  }

  private openOnce(): Opening<W> {
    return Effect.tap(this.choose(), ({ server, endpoint, ask, wire, runOwn }) => {
      const second = Effect.map(this.dial(server.info.peer), (other) => other.ask)
      const isDirect = server.info.identity !== undefined || wire.isConsole
      const link = isDirect ? Effect.succeed("direct" as const) : this.proxies.ofProxy(endpoint, ask, second)
      return Effect.flatMap(link, (link) => awaiting(() => wire.adopt(runOwn, link, [])))
    })
  }

  private choose(): Opening<W> {
    const { endpoints, role, prefersWritable, looksUpHosts } = this.target
    const fitting = new Map<Session, ServerState>()
    const check = async (session: Session): Promise<void> => {
      const state = await this.identify(session)
      if (!fitsRole(state, role)) throw new Error(`the server is not ${role}`)
      fitting.set(session, state)
    }
    const isPreferred = (session: Session): boolean =>
      fitsRole(fitting.get(session)!, role === "prefer-standby" ? "standby" : prefersWritable ? "read-write" : "any")
    const firstOf = (all: ReadonlyArray<Endpoint>, attempt: (endpoint: Endpoint) => Opening<W>): Opening<W> =>
      Effect.flatMap(this.inOrder(all), (ordered) => firstHost(ordered, attempt, isPreferred))
    const tryAddress = (endpoint: Endpoint): Opening<W> =>
      Effect.tap(this.dial(endpoint), (session) => awaiting(() => check(session)))
    const tryHost = (endpoint: Endpoint): Opening<W> =>
      looksUpHosts ? Effect.flatMap(addressesOf(endpoint), (all) => firstOf(all, tryAddress)) : tryAddress(endpoint)
    return Effect.map(firstOf(endpoints, tryHost), (winner) => {
      this.lastGood = winner.endpoint
      winner.server.accept(fitting.get(winner)!)
      for (const session of fitting.keys()) if (session !== winner) session.kill("another host answered first")
      return winner
    })
  }

  private inOrder(endpoints: ReadonlyArray<Endpoint>): Effect.Effect<ReadonlyArray<Endpoint>> {
    const { lastGood: last } = this
    if (this.target.order === "random") return Effect.map(Random.shuffle(endpoints), (all) => [...all])
    const isLast = ({ host, port, address }: Endpoint): boolean =>
      host === last?.host && port === last.port && (!address || address === last.address)
    return Effect.succeed(endpoints.toSorted((a, b) => Number(isLast(b)) - Number(isLast(a))))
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
  dial(to: Endpoint, onSocket?: (socket: Socket) => void): Opening<W> {
    const { now } = this.context
    const fetched = Effect.suspend(() => {
      const begun = now()
      return Effect.map(this.logins.for(to), (login) => ({ login, took: now() - begun }))
    })
    return Effect.flatMap(fetched, ({ login, took }) => {
      const endpoint = { ...to, login }
      let connected = false
      const make = Effect.try({
        try: () => new Session(this.context, endpoint),
        catch: (error) => error
      })
      const connect = async (session: Session): Promise<void> => {
        countBytes(session.wire.socket)
        this.dialled.set(session, now() + Math.min(took, FIRST_ANSWER))
        onSocket?.(session.wire.socket)
        await session.wire.connect().catch((error) => {
          this.logins.failed(endpoint, error)
          explainFailure(error, endpoint)
        })
        this.logins.succeeded()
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
