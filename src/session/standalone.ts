import { describeSite, type Site } from "../diagnostics/site.js"
import type { Traits } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { type QueryError, refused } from "./QueryError.js"
import type { Session, SessionContext } from "./Session.js"

/** What to use instead, in the words of one entry point. */
export interface Remedies {
  readonly transaction: string
  readonly session: string
}

const inVain = (traits: Traits): string => (traits.setsSession ? "has no lasting effect" : "sees no earlier statement")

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
  if (traits.setsSession || traits.readsSession) {
    const statement = redact(text, dialect.syntax)
    const line = describeSite(site)
    const advice = `${alone}. Use onConnect for every connection, or ${remedies.session}.`
    warnOnce(site ? line : statement, () => `${JSON.stringify(statement)} at ${line} ${inVain(traits)}. ${advice}`)
  }
  return undefined
}

/** Query builders borrow for each statement, and nothing shows that until the loan ends. */
export const warnOfLostEffect = ({ context, latestText, begun }: Session, site: Site | undefined): void => {
  if (latestText === undefined) return
  const traits = context.classify(latestText)
  const isAlone = begun === 1 && (traits.setsSession || traits.readsSession)
  if (context.reset === "never" || !(isAlone || traits.takesLock)) return
  const statement = redact(latestText, context.dialect.syntax)
  const line = describeSite(site)
  const lost = isAlone ? `has a loan to itself, and ${inVain(traits)}` : "ends its loan, so its lock excludes nobody"
  const advice = "Keep the connection for as long as it is needed, as Kysely's db.connection() does."
  context.warnOnce(line + statement, () => `${JSON.stringify(statement)} at ${line} ${lost}. ${advice}`)
}
