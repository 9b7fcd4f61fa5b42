import type { ServerState } from "./Wire.js"

/** A connection that was read-only from the start is not replaced more often than this. */
const READ_ONLY_PATIENCE = 5_000

/** Whether a connection's server is still what it was when the connection was first lent. */
export class Standing {
  #state: ServerState | undefined = undefined
  private writeRefused = false

  constructor(
    /** Until the pool has seen a writable server, it is taken to be pointed at a read-only one on purpose. */
    private readonly pool: { sawWritable: boolean },
    private readonly openedAt: number
  ) {}

  /** Unknown until it has connected. */
  get state(): ServerState | undefined {
    return this.#state
  }

  get inDoubt(): boolean {
    return this.writeRefused && this.pool.sawWritable
  }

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
