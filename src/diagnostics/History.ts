import type { Holder, LockChainLink, LockHolder, Verdict } from "./Diagnosis.js"

/** A stretch of a pool's past. */
export interface Sample {
  /** Its start, in milliseconds since 1970, and its length. */
  readonly at: number
  readonly millis: number
  /** The most connections that were open, the most that were borrowed, and the most callers that waited. */
  readonly total: number
  readonly active: number
  readonly pending: number
  readonly borrows: number
  readonly timeouts: number
  readonly refusals: number
  /** The most of those in any one second. */
  readonly mostTimeouts: number
  readonly mostRefusals: number
  /** Includes waits that ended in a timeout, and the longest that was still going on. Absent if nobody asked. */
  readonly meanWaitMillis: number | undefined
  readonly longestWaitMillis: number
  /** Includes the loans that had not ended yet. Absent if there was none. */
  readonly meanHoldMillis: number | undefined
  readonly longestHoldMillis: number
}

/** A time in which, for one cause, callers were turned away or kept waiting, connects failed, or a loan had leaked. */
export interface Incident {
  /** Counts up from 1, and is in the log lines of its start and end. */
  readonly id: number
  /** In milliseconds since 1970. `endedAt` is absent while it lasts. */
  readonly startedAt: number
  readonly endedAt: number | undefined
  /** These are from its worst moment. */
  readonly verdict: Verdict
  readonly message: string
  readonly holders: ReadonlyArray<Holder>
  readonly blocker?: LockHolder
  readonly lockChain?: ReadonlyArray<LockChainLink>
  readonly timeouts: number
  readonly refusals: number
  /** Callers that gave up after waiting for 100 ms or more. */
  readonly abandoned: number
}

/** Both lists begin with the oldest. */
export interface History {
  readonly samples: ReadonlyArray<Sample>
  readonly incidents: ReadonlyArray<Incident>
}
