// The state that batching keeps on a loan. Only this folder changes it.
import type { Loan, Slot } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Monitor } from "../diagnostics/Monitor.js"
import type { Site } from "../diagnostics/site.js"
import type { BatchedRead, Read } from "./BatchedRead.js"

/** One caller's read, from its request until it has run, alone or in a batch. */
export class PendingRead {
  /** `running`, `late` and `ended` are for a run on a connection of its own. `served` means that a batch ran it. */
  status: "waiting" | "running" | "late" | "ended" | "served" = "waiting"
  /** How many more batches it may join. It runs alone once that is 0. */
  attemptsLeft = 2
  /** The process's total of stalled time when it began to run alone. */
  stalledBefore = 0
  /** One of these is set when it is `served`. */
  result: unknown = undefined
  error: Error | undefined = undefined

  constructor(readonly read: Read) {}
}

/** The reads of several callers, running on one connection. */
export interface Batch<T> {
  /** The callers of a `late` batch have gone back to the queue, while the server still works on it. */
  status: "running" | "late" | "ended"
  /** The callers' loans, and their reads in the same order. */
  readonly callers: ReadonlyArray<T>
  readonly reads: ReadonlyArray<BatchedRead>
  /** The process's total of stalled time when it began. */
  readonly stalledBefore: number
  /** While it is late: how long it had run at the last look, and who was first in the pool's queue. */
  lastLook?: { readonly runMillis: number; readonly oldestWaiter: T | undefined }
}

/** What batching needs to know of a loan. */
export interface ReadLoan extends Loan {
  readonly site: Site | undefined
  readonly context: BatchedRead["context"] | undefined
  readonly lent: { readonly connection: unknown; readonly handle: unknown } | undefined
  /** Set on a loan that is made only to run one read. */
  readonly pendingRead: PendingRead | undefined
  /** Set on the loan that holds a connection for a batch. */
  batch: Batch<this> | undefined
}

/** What batching needs from the pool. */
export interface BatchingPool<T extends Loan> {
  readonly state: PoolState<T>
  readonly monitor: Monitor
  readonly connections: ReadonlyMap<Slot<T>, unknown>
  now(): number
  /** Changes the state, carries out the actions that follow, and sets the alarm anew. */
  transition(change: (now: number) => void): void
  /** The time that the connection's current loan has spent in queries. */
  queryMillis(connection: unknown, now: number): number
  /** The round trip that was measured while it connected. */
  roundTrip(connection: unknown): number
  /** Makes the loan that holds `connection` for a batch whose first caller is `first`. */
  lendToBatch(first: T, connection: unknown): T
  /** Ends that loan. If it `isCutShort`, the server is asked to stop the batch. */
  releaseBatch(loan: T, isCutShort: boolean, now: number): void
  /** Adds a caller's wait to its trace. */
  traceWait(loan: T, waited: number): void
  /** Resumes a caller whose read has been served. */
  wake(loan: T): void
  /** `Batcher.due` has moved closer. */
  resetAlarm(): void
}
