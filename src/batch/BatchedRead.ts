// What batching needs from a database. src/session implements it, and src/postgres/batch writes the bytes.
import type { QueryStats } from "./QueryStats.js"

/** A single read-only statement. A loan that is made only to run it may be served by a batch instead. */
export interface Read {
  readonly queryStats: QueryStats
  /** False for a connection that the caller has to prepare first, as by running a `connect` listener. */
  fits(connection: unknown): boolean
}

/** One read in one batch. The connection that runs the batch fills in `outcome` and `result`. */
export interface BatchedRead<R extends Read = Read> {
  readonly read: R
  /** The caller's async context. */
  readonly context: { runInAsyncScope(f: () => unknown): unknown }
  /** The caller's fiber, if it has one. */
  readonly owner: unknown
  readonly estimatedMillis: number
  /** `undefined` until the server has answered this read. `"wrote"` means that it tried to write, and was refused. */
  outcome: "served" | "failed" | "wrote" | undefined
  result: unknown
}

/** How a connection `C`, borrowed as the handle `A`, runs the reads of several callers in one round trip. */
export interface Batching<C, A> {
  canBatch(connection: C): boolean
  /** Calls `done` once the connection has answered or failed, with true if `queryTimeout` has passed. */
  runBatch(handle: A, batchedReads: ReadonlyArray<BatchedRead>, done: (timedOut: boolean) => void): void
  /** Asks the server to stop the batch. The reads that had already ended keep their results. */
  cancel(handle: A): void
  /** The read's SQL, with its literals removed. */
  describe(read: Read): string
}
