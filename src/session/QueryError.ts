import { Data } from "effect"

/** A statement did not succeed. Neither this error nor its `cause` prints a query value. */
export class QueryError extends Data.TaggedError("QueryError")<{
  /**
   * - `rejected`: the server or the driver refused the statement, and the connection is still good.
   * - `connection-lost`: the connection is gone, and the statement may or may not have run.
   * - `timeout`: `queryTimeout` passed, and the statement is being cancelled.
   * - `released`: the loan had ended.
   */
  readonly reason: "rejected" | "connection-lost" | "timeout" | "released"
  readonly message: string
  /** The server's code: an SQLSTATE such as `23505` on PostgreSQL, a name such as `ER_DUP_ENTRY` on MySQL. */
  readonly code?: string | undefined
  /** The driver's error. */
  readonly cause?: unknown
}> {}
