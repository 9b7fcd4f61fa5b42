import { Data, Option } from "effect"
import { describeError, formatMillis, property } from "../diagnostics/words.js"
import { printAsError } from "../pool/errors.js"
import { type Quoting, redact, redactMessage, type Sent } from "../sqltext/redact.js"
import type { Syntax } from "../sqltext/tokens.js"
import { markOutcome } from "./outcomeMarks.js"
import { SettingsRefusal } from "./settings/requestSettings.js"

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
  /** The statement was sent, and what it wrote or committed may last. To repeat it could store that twice. */
  readonly mayBeStored?: boolean | undefined
  /** The driver's error. */
  readonly cause?: unknown
}> {}
printAsError(QueryError.prototype)

/** Fields in which servers and drivers repeat rows or the statement. They stay readable, but are never printed. */
const fieldsWithData = ["detail", "hint", "where", "internalQuery", "sql"]

/** Takes the statement's values and literals out of a driver's error, in place. */
export const scrub = (
  error: unknown,
  statement: Sent,
  dialect: { readonly syntax: Syntax; quoting(error: unknown): Quoting }
): unknown => {
  if (!(error instanceof Error) || error instanceof SettingsRefusal || Object.isFrozen(error)) return error
  const original = String(error.message)
  // Redaction reads the values, whose getters may throw. The message may then still hold one, so all of it is hidden.
  const message = Option.getOrElse(
    Option.liftThrowable(redactMessage)(original, statement, dialect.syntax, dialect.quoting(error)),
    () => "?"
  )
  if (error.stack) error.stack = error.stack.replace(original, () => message)
  error.message = message
  if ("sqlMessage" in error) error.sqlMessage = message
  for (const field of fieldsWithData) {
    if (Object.hasOwn(error, field)) Object.defineProperty(error, field, { enumerable: false })
  }
  return error
}

const codeOf = (error: unknown): string | undefined => {
  const code = property(error, "code")
  return typeof code === "string" ? code : undefined
}

export const rejected = (cause: unknown, statement: Sent, syntax: Syntax): QueryError =>
  new QueryError({
    reason: "rejected",
    code: codeOf(cause),
    cause,
    message: `${describeError(cause)}. Statement: ${redact(statement.text, syntax)}`
  })

const afterLoss = {
  sent: "The statement may have run, so repeat it only if that is safe.",
  "sent-uncommitted": "Nothing of the statement, or of a transaction that it was in, was stored.",
  "not-sent": "The statement was not sent. Borrow another connection.",
  "rollback-too-late": "The statement before this ROLLBACK may have committed, so repeat the work only if that is safe."
}

export const connectionLost = (cause: unknown, statement: keyof typeof afterLoss): QueryError =>
  new QueryError({
    reason: "connection-lost",
    mayBeStored: statement === "sent" || statement === "rollback-too-late",
    code: codeOf(cause),
    cause,
    message: `The connection was lost: ${describeError(cause)}. ${afterLoss[statement]}`
  })

export const commitAborted = (cause: unknown): QueryError =>
  new QueryError({
    reason: "connection-lost",
    mayBeStored: false,
    code: codeOf(cause),
    cause,
    message: `The connection was lost at COMMIT: ${describeError(cause)}. The server says that the transaction was rolled back, so it is safe to repeat.`
  })

/** For `connection.lost`, where no statement has failed. */
export const sessionLost = (cause: unknown): QueryError =>
  new QueryError({
    reason: "connection-lost",
    code: codeOf(cause),
    cause,
    message: `The connection was lost, and with it its locks and its transaction: ${describeError(cause)}.`
  })

export const timedOut = (millis: number, statement: Sent, syntax: Syntax): QueryError =>
  new QueryError({
    reason: "timeout",
    mayBeStored: true,
    message: `The statement took longer than queryTimeout (${formatMillis(millis)}) and is being cancelled: ${redact(statement.text, syntax)}`
  })

export const released = (): QueryError =>
  new QueryError({
    reason: "released",
    message: "This connection has gone back to the pool. Finish all work on it inside the loan, or borrow again."
  })

/** The pool itself refuses a statement, without sending it. */
export const refused = (message: string, code?: string): QueryError => {
  const cause = markOutcome(Object.assign(new Error(message), code && { code }), "not-stored")
  return new QueryError({ reason: "rejected", message, code, cause })
}
