// A standalone statement, such as `pool.query`, has a loan to itself. Whatever it leaves in the session is cleaned away
// before its caller can use it, so these checks refuse or warn about statements that count on the session.
import { describeSite, type Site } from "../../diagnostics/site.js"
import type { Traits } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { type QueryError, refused } from "../QueryError.js"
import type { Session, SessionContext } from "../Session.js"

/** What the messages advise instead, such as `pool.transaction` or `sql.withTransaction`. */
export interface Remedies {
  readonly transaction: string
  readonly session: string
}

/** A loan that stays idle for longer than this after taking a lock, or after LISTEN, has made use of it. */
const BRIEF_HOLD = 1_000

const problemWhenAlone = (traits: Traits): string | undefined =>
  traits.readsSession
    ? "sees no earlier statement"
    : traits.leadsWithSetConfig || traits.setsInComment
      ? "has no lasting effect"
      : undefined

/** The error for a standalone statement that has opened a transaction, although its text did not show that. */
export const leftOpen = ({ transaction }: Remedies): Error =>
  new Error(
    `This statement left a transaction open, as a write does with autocommit off. It has a connection to itself, so that transaction is rolled back. Use ${transaction}.`
  )

/** Returns an error if the caller would count on a lock, a transaction or a setting that is gone by then. */
export const checkStandalone = (
  { classify, dialect, reset, warnOnce }: SessionContext,
  text: string,
  site: Site | undefined,
  remedies: Remedies
): QueryError | undefined => {
  const traits = classify(text)
  const alone = "This statement has a connection to itself, which is cleaned as soon as it ends"
  if (traits.transaction === "open") {
    return refused(`${alone}, so its transaction would be rolled back. Use ${remedies.transaction}.`)
  }
  if (reset === "never") return undefined
  if (traits.takesLock) {
    return refused(`${alone}, so its lock would be released at once. Take the lock with ${remedies.session}.`)
  }
  const forRequest = dialect.syntax === "postgres" && traits.maySet ? "withSettings for one request, " : ""
  const advice = `Use ${forRequest}onConnect for every connection, or ${remedies.session}.`
  if (traits.settingsUse === "unused") {
    return refused(`${alone}, so what it sets for the session would have no effect, and it did not run. ${advice}`)
  }
  const problem = problemWhenAlone(traits)
  if (problem) {
    const statement = redact(text, dialect.syntax)
    const line = describeSite(site)
    const message = `${JSON.stringify(statement)} at ${line} ${problem}. ${alone}. ${advice}`
    warnOnce(site ? line : statement, () => message)
  }
  return undefined
}

/** Query builders borrow for each statement. That shows only when the loan ends, which is too late to refuse. */
export const warnOfLostEffect = (session: Session, site: Site | undefined): void => {
  const { context } = session
  const { latestText } = session.activity
  if (latestText === undefined || context.reset === "never") return
  const problem = problemAtLoanEnd(session, latestText)
  if (!problem) return
  const statement = redact(latestText, context.dialect.syntax)
  const line = describeSite(site)
  const advice = "Use onConnect, or keep the connection for as long as it is needed, as Kysely's db.connection() does."
  context.warnOnce(line + statement, () => `${JSON.stringify(statement)} at ${line} ${problem}. ${advice}`)
}

const problemAtLoanEnd = (session: Session, latestText: string): string | undefined => {
  const traits = session.context.classify(latestText)
  if (traits.holdings > 0 && session.silentMillis > BRIEF_HOLD) return undefined
  if (traits.takesLock) return "ends its loan, so its lock excludes nobody"
  if (session.activity.settingsUse === "unused") return "ends its loan, and so has no lasting effect"
  const problem = session.activity.statements === 1 ? problemWhenAlone(traits) : undefined
  return problem && `has a loan to itself, and ${problem}`
}
