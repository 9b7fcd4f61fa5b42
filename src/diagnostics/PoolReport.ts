import type { Diagnosis } from "./Diagnosis.js"
import type { History } from "./History.js"
import type { Stats } from "./Stats.js"

/** What the status page is sent for each pool. */
export interface PoolReport {
  readonly stats: Stats
  readonly diagnosis: Diagnosis
  readonly history: History
  /** The present, on the clock of `history`. */
  readonly now: number
  /** Tells this process from others that answer at the same address. */
  readonly instance: string
}
