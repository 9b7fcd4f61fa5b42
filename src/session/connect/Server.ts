import type { Endpoint } from "../../options/target.js"
import type { ServerState, TextRow } from "../Wire.js"

/** What a session found when it connected. */
export interface ServerInfo {
  /** The very server that it reached. Its name may lead elsewhere by now. */
  readonly peer: Endpoint
  /** From `Dialect.identitySql`. Unknown behind a proxy, where the server's session may not be ours. */
  readonly identity?: TextRow | undefined
  /** How long a question and its answer took. */
  readonly roundTrip: number
}

/** The pool's side of a refused write. */
interface RefusedWrites {
  readonly count: number
  note(): void
  /** Finds out whether a new connection would reach a writable server. */
  probe(): Promise<unknown> | undefined
  report(isReplaced: boolean): void
}

/** What is known of a session's server, and whether that is still what it was when the session was first lent. */
export class Server {
  #info: ServerInfo
  #state: ServerState | undefined = undefined
  /** Before its set-up, which may have made the session read-only on purpose. */
  private wasReadOnlyAtLogin = false
  private refusals: RefusedWrites | undefined = undefined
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

  /** From now on it tells the pool of refused writes, other than those that the pool itself has asked for. */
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
    if (state.readOnly) {
      const isDemoted = !this.#state?.readOnly
      // After a fail-over by DNS, the name may lead to a writable server by now.
      const mayHaveMoved = !isDemoted && this.inDoubt && this.wasReadOnlyAtLogin
      if (mayHaveMoved && !this.pool.sawWritable) await this.refusals!.probe()
      const isReplaced = isDemoted || (mayHaveMoved && this.pool.sawWritable)
      if (this.inDoubt && (isDemoted || mayHaveMoved)) this.refusals!.report(isReplaced)
      if (isReplaced)
        return isDemoted ? "the server has become read-only" : "the server is read-only, and another is not"
    }
    if (state.fingerprint !== this.#state?.fingerprint) return "its database or role has changed"
    this.accept(state)
    return undefined
  }
}
