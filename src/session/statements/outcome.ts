// Decides whether a failed statement may have stored something, and so is unsafe to repeat.
import type { Traits } from "../../sqltext/classify.js"
import type { Syntax } from "../../sqltext/tokens.js"
import { markOf, markOutcome } from "../outcomeMarks.js"
import { connectionLost, QueryError } from "../QueryError.js"
import type { Session } from "../Session.js"
import type { Statement } from "../Wire.js"

/** The errors of statements that timed out in a transaction. Those may have run, until the transaction is rolled back. */
const timedOutIn = new WeakMap<object, Session>()

const withOutcome = (error: QueryError, mayBeStored: boolean): QueryError => {
  const { reason, message, code, cause } = error
  return error.mayBeStored === mayBeStored ? error : new QueryError({ reason, message, code, cause, mayBeStored })
}

/** Outside a transaction even a SELECT may commit a write, through a function. On MySQL, DDL commits inside one too. */
export const mayCommit = (statement: Statement, traits: Traits, syntax: Syntax, inTransaction: boolean): boolean => {
  if (statement.readOnly && !traits.controlsTransaction) return false
  if (inTransaction) return traits.transaction !== "same" || (syntax === "mysql" && !traits.ordinary)
  return !(traits.single && traits.transaction === "open")
}

/** A procedure or script can commit one part and fail in the next, so its error does not mean that nothing was stored. */
const commitsInParts = ({ text }: Statement, traits: Traits, syntax: Syntax): boolean => {
  // A DO block can commit only through COMMIT or CALL, which an escape could hide. The functions that it uses cannot.
  if (traits.single && traits.verb === "do") return syntax === "postgres" && /\b(commit|call)\b|\\|\bu&/i.test(text)
  if (traits.verb === "call" || (traits.verb === "execute" && syntax === "mysql")) return true
  return !traits.single && (syntax === "mysql" || traits.controlsTransaction)
}

/** Marks the driver's own error for `outcomeOf`. */
export const judgeDriverError = (
  error: unknown,
  statement: Statement,
  { context: { classify, dialect }, wire }: Session,
  inTransaction: boolean,
  isLoss: boolean
): void => {
  const [{ syntax }, traits] = [dialect, classify(statement.text)]
  const kind = isLoss ? "fatal" : dialect.kindOfError(error)
  const commits = mayCommit(statement, traits, syntax, inTransaction)
  const hasCommittedEarlier = syntax === "mysql" && inTransaction && !traits.ordinary
  const isRefusedWhole = kind === "refusal" && !hasCommittedEarlier && !commitsInParts(statement, traits, syntax)
  const isSafe = (!commits || isRefusedWhole) && !wire.hasCommittedPart
  if (kind) markOutcome(error, isSafe ? "not-stored" : "unknown")
}

/** Returns `error` with the right `mayBeStored`. `inTransaction` is the state in which the statement started. */
export const judgeOutcome = (
  error: QueryError,
  statement: Statement,
  session: Session,
  inTransaction: boolean
): QueryError => {
  const { classify, dialect } = session.context
  const traits = classify(statement.text)
  const commits = mayCommit(statement, traits, dialect.syntax, inTransaction)
  if (error.reason === "rejected")
    return commits && commitsInParts(statement, traits, dialect.syntax) ? withOutcome(error, true) : error
  if (error.reason === "released") return withOutcome(error, commits)
  if (commits || !error.mayBeStored || markOf(error) === "unknown") return error
  if (error.reason === "connection-lost") return connectionLost(error.cause, "sent-uncommitted")
  if (!inTransaction || statement.readOnly) return withOutcome(error, false)
  timedOutIn.set(error, session)
  return error
}

/** If `error` is a timeout in this session's transaction, which is now being rolled back, returns it as safe to repeat. */
export const afterRollback = (error: unknown, session: Session): QueryError | undefined =>
  error instanceof QueryError && timedOutIn.get(error) === session ? withOutcome(error, false) : undefined
