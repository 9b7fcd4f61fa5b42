import { describeSite, type Site } from "../diagnostics/site.js"
import { redact } from "../sqltext/redact.js"
import { type QueryError, refused } from "./QueryError.js"
import type { SessionContext } from "./Session.js"

/** What to use instead, in the words of one entry point. */
export interface Remedies {
  readonly transaction: string
  readonly session: string
}

/**
 * A standalone statement has a loan to itself, so what it leaves in the session is gone before its caller can use it.
 * Gives the error for one whose caller would then go on under a lock or in a transaction that does not exist.
 */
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
  if (traits.setsSession) {
    const statement = redact(text, dialect.syntax)
    const line = describeSite(site)
    const advice = `${alone}. Use onConnect for every connection, or ${remedies.session}.`
    warnOnce(site ? line : statement, () => `${JSON.stringify(statement)} at ${line} has no lasting effect. ${advice}`)
  }
  return undefined
}
