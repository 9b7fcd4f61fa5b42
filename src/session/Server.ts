import type { Endpoint } from "../options/target.js"
import type { ServerState, TextRow } from "./Wire.js"

/** A connection that was read-only from the start is not replaced more often than this. */
const READ_ONLY_PATIENCE = 5_000

/** What a session found when it connected. */
export interface Meeting {
  /** The very server that it reached. Its name may lead elsewhere by now. */
  readonly peer: Endpoint
  /** From `Dialect.identitySql`. Unknown behind a proxy, where the server's session may not be ours. */
  readonly identity?: TextRow | undefined
  /** How long a question and its answer took. */
  readonly roundTrip: number
}

/** What is known of a session's server, and whether that is still what it was when the session was first lent. */
export class Server {
  #met: Meeting
  #state: ServerState | undefined = undefined
  private writeRefused = false

  constructor(
    peer: Endpoint,
    /** Until the pool has seen a writable server, it is taken to be pointed at a read-only one on purpose. */
    private readonly pool: { sawWritable: boolean },
    private readonly openedAt: number
  ) {
    this.#met = { peer, roundTrip: 0 }
  }

  get met(): Meeting {
    return this.#met
  }

  meet(meeting: Meeting): void {
    this.#met = meeting
  }

  /** Unknown until it has connected. */
  get state(): ServerState | undefined {
    return this.#state
  }

  get inDoubt(): boolean {
    return this.writeRefused && this.pool.sawWritable
  }

  /** The server has refused a write because it is read-only. */
  refusedWrite(): void {
    this.writeRefused = true
  }

  accept(state: ServerState): void {
    this.#state = state
    this.writeRefused = false
    this.pool.sawWritable ||= !state.readOnly
  }

  /** Accepts `state`, or says why the connection must be replaced. */
  review(state: ServerState, now: number): string | undefined {
    // After a fail-over by DNS, a new connection can still reach the old primary.
    const demoted = !this.#state?.readOnly || (this.inDoubt && now - this.openedAt >= READ_ONLY_PATIENCE)
    if (state.readOnly && demoted) return "the server has become read-only"
    if (state.fingerprint !== this.#state?.fingerprint) return "its database or role has changed"
    this.accept(state)
    return undefined
  }
}
