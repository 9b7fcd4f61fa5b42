// What batching needs from a database. src/session implements it, and src/postgres/batch writes the bytes.
import type { QueryStats } from "./QueryStats.js"

/** A single read-only statement. A loan that is made only to run it may be served by a batch instead. */
export interface Read {
  readonly queryStats: QueryStats
  /** False for a connection that the caller has to prepare first, as by running a `connect` listener. */
  fits(connection: unknown): boolean
}

/** One read in one batch. The connection that runs the batch fills in its last three fields. */
export interface BatchedRead<R extends Read = Read> {
  readonly read: R
  /** The caller's async context. */
  readonly context: { runInAsyncScope(f: () => unknown): unknown }
  /** The caller's fiber, if it has one. */
  readonly owner: unknown
  readonly estimatedMillis: number
  /** `undefined` until the server has answered this read. One that has `failed` runs again, alone. */
  outcome: "served" | "failed" | undefined
  result: unknown
  /** Set if it is `served` with the server's error. */
  error: unknown
}

/** How a connection `C`, borrowed as the handle `A`, runs the reads of several callers in one round trip. */
export interface Batching<C, A> {
  /** Says of each waiting read in turn whether it may join one batch. `undefined` if the connection takes none. */
  admitting(connection: C): ((read: Read, owner: unknown) => boolean) | undefined
  /** Calls `done` once the connection has answered or failed, with true if `queryTimeout` has passed. */
  runBatch(handle: A, batchedReads: ReadonlyArray<BatchedRead>, done: (timedOut: boolean) => void): void
  /** The read's `error`, as its caller would have had it without a batch. */
  errorOf(batchedRead: BatchedRead): Error
  /** The read's SQL, with its literals removed. */
  describe(read: Read): string
}
