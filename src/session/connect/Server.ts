import type { Endpoint } from "../../options/target.js"
import type { ServerState, TextRow } from "../Wire.js"

/** What a session found when it connected. */
export interface ServerInfo {
  /** The server that it reached, with its IP address, since the host name may lead elsewhere by now. */
  readonly peer: Endpoint
  /** From `Dialect.identitySql`. Unknown behind a proxy, where the server's session may not be ours. */
  readonly identity?: TextRow | undefined
  /** In milliseconds. */
  readonly roundTrip: number
}

/** What a session needs of its pool's `RefusedWrites`. Declared here, because imports may only point down. */
interface RefusedWrites {
  readonly count: number
  note(): void
  probe(): Promise<unknown> | undefined
  report(isReplaced: boolean): void
}

/** What one session knows of its server, and whether that has changed, as it does in a fail-over. */
export class Server {
  #info: ServerInfo
  #state: ServerState | undefined = undefined
  /** Read before `onConnect`, which may make the session read-only on purpose. */
  private wasReadOnlyAtLogin = false
  private refusals: RefusedWrites | undefined = undefined
  /** The pool's count of refused writes when this session was last checked. */
  private refusalsChecked = 0
  private isExpected = (): boolean => false

  constructor(
    peer: Endpoint,
    /** `sawWritable` is whether the pool's latest connect reached a writable server. */
    private readonly pool: { sawWritable: boolean }
  ) {
    this.#info = { peer, roundTrip: 0 }
  }

  get info(): ServerInfo {
    return this.#info
  }

  identify(info: ServerInfo): void {
    this.#info = info
  }

  /** Unknown until it has connected. */
  get state(): ServerState | undefined {
    return this.#state
  }

  /** Starts reporting refused writes. One `isExpected` when the pool itself has made the statement read-only. */
  watchWrites(refusals: RefusedWrites, isExpected: () => boolean): void {
    this.refusals = refusals
    this.refusalsChecked = refusals.count
    this.isExpected = isExpected
  }

  /** A write has been refused, on any of the pool's connections, since this one was checked. */
  get inDoubt(): boolean {
    return this.refusals !== undefined && this.refusalsChecked < this.refusals.count
  }

  /** The server has refused a write because it, or the transaction, is read-only. */
  refusedWrite(): void {
    if (!this.isExpected()) this.refusals?.note()
  }

  /** Records the state with which later checks compare. */
  accept(state: ServerState): void {
    if (!this.#state) {
      this.wasReadOnlyAtLogin = state.readOnly
      this.pool.sawWritable = !state.readOnly
    }
    this.#state = state
    this.refusalsChecked = this.refusals?.count ?? 0
  }

  /** Accepts `state`, or says why the connection must be replaced. */
  async review(state: ServerState): Promise<string | undefined> {
    if (state.readOnly && !this.#state?.readOnly) {
      if (this.inDoubt) this.refusals!.report(true)
      return "the server has become read-only"
    }
    // It has always been read-only, but after a fail-over by DNS its name may lead to a writable server.
    if (state.readOnly && this.inDoubt && this.wasReadOnlyAtLogin) {
      if (!this.pool.sawWritable) await this.refusals!.probe()
      this.refusals!.report(this.pool.sawWritable)
      if (this.pool.sawWritable) return "the server is read-only, and another is not"
    }
    if (state.fingerprint !== this.#state?.fingerprint) return "its database or role has changed"
    this.accept(state)
    return undefined
  }
}
