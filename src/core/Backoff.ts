const FIRST_DELAY = 100
/** Short enough that service returns within two seconds of the server. */
const LONGEST_DELAY = 1_000
/** Repeated bad logins can lock an account. */
export const DELAY_AFTER_PERMANENT_FAILURE = 5_000
export const PARALLEL_CONNECTS = 3

export interface ConnectFailure {
  readonly cause: unknown
  readonly permanent: boolean
  readonly at: number
}

/** Slows the whole pool's connects down while they are failing. */
export class Backoff {
  /** The latest failure, until a connect succeeds. */
  failure: ConnectFailure | undefined = undefined
  retryAt = -Infinity
  /** One connect at a time until the server has accepted one. */
  parallel = 1
  private failuresInARow = 0

  succeeded(): void {
    this.failure = undefined
    this.failuresInARow = 0
    this.parallel = PARALLEL_CONNECTS
    this.retryAt = -Infinity
  }

  /** `random` is in [0, 1); it keeps many instances from retrying in step. */
  failed(failure: ConnectFailure, random: number): void {
    const delay = failure.permanent
      ? DELAY_AFTER_PERMANENT_FAILURE
      : Math.min(FIRST_DELAY * 2 ** this.failuresInARow++, LONGEST_DELAY)
    this.failure = failure
    this.parallel = 1
    this.retryAt = failure.at + delay * (1 - random / 4)
  }
}
