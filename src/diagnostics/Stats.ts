/** The pool at one instant, and its totals since it was made. */
export interface Stats {
  readonly name: string
  /** Open connections: `idle + active + checking`. */
  readonly total: number
  readonly idle: number
  /** Borrowed. */
  readonly active: number
  /** Being pinged or reset. */
  readonly checking: number
  readonly connecting: number
  readonly closing: number
  /** Callers that are waiting. */
  readonly pending: number
  readonly maxSize: number
  readonly minSize: number
  readonly suspended: boolean
  /** False once the pool has closed, and while it has no connection and cannot get one. Being busy does not count. */
  readonly ready: boolean

  readonly borrows: number
  readonly releases: number
  readonly timeouts: number
  readonly refusals: number
  readonly leaks: number
  readonly opened: number
  readonly closed: number
  readonly connectFailures: number
  /** The time that all `borrows` spent waiting. */
  readonly waitMillis: number
  /** The time for which all `releases` had held their connections. */
  readonly holdMillis: number
}
