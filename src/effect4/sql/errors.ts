import * as Sql from "effect/sql/SqlError"
import { describeError, property } from "../../diagnostics/words.js"
import { ConnectError, isConnectionPoolError, PoolConfigError } from "../../pool/errors.js"
import { QueryError } from "../../session/QueryError.js"

const classes = { ...Sql }

type Reason = Exclude<Sql.SqlErrorReason["_tag"], "UnknownError">

/** How the stock client for PostgreSQL or MySQL turns error codes into reasons. */
export interface Reasons {
  /** What `patterns` are matched against. */
  readonly codeOf: (error: unknown) => string
  /** The first that matches counts. */
  readonly patterns: { readonly [K in Reason]?: RegExp }
  readonly constraintOf: (error: unknown) => string | undefined
}

const tagOf = ({ codeOf, patterns }: Reasons, error: unknown, cause: unknown): Reason | undefined => {
  if (error instanceof QueryError && error.reason === "timeout") return "StatementTimeoutError"
  const known = (Object.keys(patterns) as Array<Reason>).find((tag) => patterns[tag]!.test(codeOf(cause)))
  if (error instanceof ConnectError) return known
  return isConnectionPoolError(error) || error instanceof PoolConfigError ? "ConnectionError" : known
}

/** A rejected statement has the driver's error as its reason's `cause`, as with the stock clients. */
export const sqlErrors =
  (reasons: Reasons, ifUnanswered: Reason | undefined) =>
  (error: unknown): Sql.SqlError => {
    if (Sql.isSqlError(error)) return error
    const wrapped = error instanceof QueryError || error instanceof ConnectError ? error.cause : error
    const rejected = error instanceof QueryError && error.reason === "rejected"
    const fields = {
      cause: rejected ? wrapped : error,
      message: error instanceof Error ? error.message : describeError(error),
      operation: error instanceof QueryError ? "query" : error instanceof ConnectError ? "connect" : "acquireConnection"
    }
    const unanswered =
      !rejected && property(error, "reason") !== "released" && property(wrapped, "severity") === undefined
    const tag = tagOf(reasons, error, wrapped) ?? (unanswered ? ifUnanswered : undefined) ?? "UnknownError"
    if (tag !== "UniqueViolation") {
      const reason = new classes[tag](fields)
      // `isRetryable` is fixed by the class, so an error that is unsafe to retry has to become an `UnknownError`.
      const isUnsafe = reason.isRetryable && error instanceof QueryError && error.mayBeStored
      return new Sql.SqlError({ reason: isUnsafe ? new Sql.UnknownError(fields) : reason })
    }
    const constraint = reasons.constraintOf(wrapped) ?? "unknown"
    return new Sql.SqlError({ reason: new Sql.UniqueViolation({ ...fields, constraint }) })
  }
