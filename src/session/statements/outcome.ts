// Whether a statement that failed may have stored something all the same, and so must not be repeated blindly.
import type { Traits } from "../../sqltext/classify.js"
import type { Syntax } from "../../sqltext/tokens.js"
import { QueryError } from "../QueryError.js"
import type { Session } from "../Session.js"
import type { Statement } from "../Wire.js"

/** Statements that timed out in a transaction. They may have run, and are undone only if that is rolled back. */
const timedOutIn = new WeakMap<object, Session>()

const withOutcome = (error: QueryError, mayBeStored: boolean): QueryError => {
  const { reason, message, code, cause } = error
  return error.mayBeStored === mayBeStored ? error : new QueryError({ reason, message, code, cause, mayBeStored })
}

/** Outside a transaction even a SELECT may, since a view or function can write. On MySQL, DDL commits by itself. */
const mayCommit = (statement: Statement, traits: Traits, syntax: Syntax, inTransaction: boolean): boolean => {
  if (statement.readOnly && !traits.controlsTransaction) return false
  if (inTransaction) return traits.transaction !== "same" || (syntax === "mysql" && !traits.ordinary)
  return !(traits.single && traits.transaction === "open")
}

/** The server's error then says nothing of the parts that came before it. */
const commitsInParts = ({ text }: Statement, traits: Traits, syntax: Syntax): boolean => {
  // A block can commit only by one of these words: a function that it calls may not.
  if (traits.single && traits.verb === "do") return syntax === "postgres" && /\b(commit|call)\b/i.test(text)
  return traits.verb === "call" || (!traits.single && (syntax === "mysql" || traits.controlsTransaction))
}

/** Gives `error` with the `mayBeStored` that follows from where the statement ran. */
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
  if (commits || !error.mayBeStored) return error
  if (error.reason !== "timeout" || !inTransaction || statement.readOnly) return withOutcome(error, false)
  timedOutIn.set(error, session)
  return error
}

/** What `error` becomes when the transaction of `session` is rolled back, if that makes a difference. */
export const afterRollback = (error: unknown, session: Session): QueryError | undefined =>
  error instanceof QueryError && timedOutIn.get(error) === session ? withOutcome(error, false) : undefined
