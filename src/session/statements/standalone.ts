import { describeSite, type Site } from "../../diagnostics/site.js"
import type { Traits } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { type QueryError, refused } from "../QueryError.js"
import type { Session, SessionContext } from "../Session.js"

/** What to use instead, in the words of one entry point. */
export interface Remedies {
  readonly transaction: string
  readonly session: string
}

/** A listener or a leader rests for longer than this before it lets its connection go. */
const BRIEF_HOLD = 1_000

const lostAlone = (traits: Traits): string | undefined =>
  traits.readsSession
    ? "sees no earlier statement"
    : traits.leadsWithSetConfig || traits.setsInComment
      ? "has no lasting effect"
      : undefined

/** For a standalone statement whose text did not show that it would open a transaction. */
export const leftOpen = ({ transaction }: Remedies): Error =>
  new Error(
    `This statement left a transaction open, as a write does with autocommit off. It has a connection to itself, so that transaction is rolled back. Use ${transaction}.`
  )

/**
 * A standalone statement has a loan to itself, so what it leaves in the session is gone before its caller can use it.
 * Gives the error for one whose caller would then count on a lock, a transaction or a setting that does not exist.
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
  const advice = `Use onConnect for every connection, or ${remedies.session}.`
  if (traits.settingsUse === "unused") {
    return refused(`${alone}, so what it sets for the session would have no effect, and it did not run. ${advice}`)
  }
  const lost = lostAlone(traits)
  if (lost) {
    const statement = redact(text, dialect.syntax)
    const line = describeSite(site)
    const message = `${JSON.stringify(statement)} at ${line} ${lost}. ${alone}. ${advice}`
    warnOnce(site ? line : statement, () => message)
  }
  return undefined
}

/** Query builders borrow for each statement, and nothing shows that until the loan ends. */
export const warnOfLostEffect = (session: Session, site: Site | undefined): void => {
  const { context, latestText } = session
  if (latestText === undefined || context.reset === "never") return
  const lost = lostEffect(session, latestText)
  if (!lost) return
  const statement = redact(latestText, context.dialect.syntax)
  const line = describeSite(site)
  const advice = "Use onConnect, or keep the connection for as long as it is needed, as Kysely's db.connection() does."
  context.warnOnce(line + statement, () => `${JSON.stringify(statement)} at ${line} ${lost}. ${advice}`)
}

const lostEffect = (session: Session, latestText: string): string | undefined => {
  const traits = session.context.classify(latestText)
  if (traits.holdings > 0 && session.silentMillis > BRIEF_HOLD) return undefined
  if (traits.takesLock) return "ends its loan, so its lock excludes nobody"
  if (session.settingsUse === "unused") return "ends its loan, and so has no lasting effect"
  const lost = session.begun === 1 ? lostAlone(traits) : undefined
  return lost && `has a loan to itself, and ${lost}`
}
