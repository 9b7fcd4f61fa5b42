// What a diagnosis says about locks.
import type { LockHolder } from "./Diagnosis.js"
import { connections, type Evidence, isSuspect, type SitedLoan } from "./judge.js"
import { describeLoan } from "./describeLoan.js"
import { formatMillis, plural } from "./words.js"

/** A holder that rests for less than this is only between two statements. */
const RESTING = 20

const who = ({ site, applicationName, client, pid }: LockHolder): string => {
  const name = applicationName ? JSON.stringify(applicationName) : "another client"
  return site ?? `${name} (pid ${pid}${client ? `, from ${client}` : ""})`
}

const isResting = ({ idleMillis = 0 }: LockHolder): boolean => idleMillis >= RESTING

const doing = (holder: LockHolder): string => {
  const statement = holder.statement === undefined ? undefined : JSON.stringify(holder.statement)
  if (!isResting(holder)) return statement ? `, whose latest statement is ${statement}` : ""
  return `, which has been idle for ${formatMillis(holder.idleMillis!)}${statement ? ` since ${statement}` : ""}`
}

/** Says what could not be seen, and names a transaction of the pool's own that would fit. */
export const describeUnseen = ({ locks, loans }: Evidence): string => {
  if (!locks?.unseen) return ""
  const locker = loans.find((loan) => loan.inTransaction && loan.statement === undefined && isSuspect(loan))
  const mayBe =
    locker &&
    !locks.chain &&
    ` The lock may be that of ${locker.site}, which has held a connection ${describeLoan(locker)}.`
  return ` The pool cannot see ${locks.unseen}.${mayBe || ""}`
}

const remedyFor = (blocker: LockHolder, blocked: ReadonlyArray<SitedLoan>): string => {
  if (!isResting(blocker) && blocked.some(({ site }) => site === blocker.site))
    return "These take turns at the same rows. Take the lock later and commit sooner, spread the writes over more rows, or cap them with a lane."
  if (!blocker.site)
    return "Look at that client's status page or log, and have it end its transaction, or release its lock, sooner."
  return isResting(blocker)
    ? "Move network calls and other slow work out of that transaction, or end it sooner."
    : "Shorten that statement or its transaction."
}

export const explainLockWait = (evidence: Evidence): string => {
  const { loans, locks, maxSize } = evidence
  const blocked = loans.filter((loan) => loan.waitsForLock)
  const example = blocked[Math.floor(blocked.length / 2)]!.statement
  const opening = `${Math.round(connections(blocked))} of ${plural(maxSize, "connection")} wait for a lock, as in ${JSON.stringify(example)}.`
  if (!locks!.chain) {
    const { longestWaiter: first } = locks!
    const longest =
      first && locks!.unseen && first.statement !== example
        ? ` The longest wait is that of ${who(first)}${doing(first)}.`
        : ""
    return `${opening}${longest}${describeUnseen(evidence)} Find the transaction that holds it, and end that sooner.`
  }
  const { blocker, between } = locks!.chain
  const root = loans.find((loan) => loan.isBlocker)
  const where = root?.span === undefined ? "" : `, in span ${JSON.stringify(root.span)}`
  const queue = between
    ? ` They queue behind ${between.statement ? JSON.stringify(between.statement) : "a statement"} of ${who(between)}, which waits for that one. Give a migration a lock timeout.`
    : ""
  return `${opening} The blocker is ${who(blocker)}${where}${doing(blocker)}.${queue}${describeUnseen(evidence)} ${remedyFor(blocker, blocked)}`
}
