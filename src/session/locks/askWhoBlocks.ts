// One question to the server about the statements that a pool is running, and what its answer means for them.
import type { SitedLoan } from "../../diagnostics/judge.js"
import { findLockChain, type LockChain, type LockedSession } from "../../diagnostics/lockChain.js"
import { redact } from "../../sqltext/redact.js"
import { statusOf } from "../cancel/Canceller.js"
import type { Session } from "../Session.js"
import { findOwnSession } from "./ownSessions.js"

export interface Answer {
  /** For each session that was running a statement: when that began, and whether it waited for a lock. */
  readonly runs: ReadonlyMap<Session, { readonly since: number | undefined; readonly isBlocked: boolean }>
  readonly blocked: number
  readonly chain?: LockChain | undefined
  /** The root, if it is this process's. */
  readonly root?: Session | undefined
  readonly longestWaiter?: LockedSession | undefined
  readonly unseen?: string | undefined
}

const pidOf = ({ server }: Session): number => Number(server.info.identity![0])

export const unanswered = (why: string): Answer => ({
  runs: new Map(),
  blocked: 0,
  unseen: `whether they wait for a lock, because ${why}`
})

/** `lent` are the pool's borrowed sessions on the server that `side` has logged in to. */
export const askWhoBlocks = async (lent: ReadonlyArray<Session>, side: Session): Promise<Answer> => {
  const first = lent[0]!
  const { dialect, now } = first.context
  if ((await statusOf(first, side)) === "unknown") return unanswered("another server answered its question")

  const askedAt = now()
  const began = new Map(lent.map((session) => [session, session.activity.runningSince]))
  const loansBefore = new Map(lent.map((session) => [session, findOwnSession(first, pidOf(session))?.report()]))
  const { sessions: given, unseen } = await dialect.readLockWaits(side.runOwn)

  const withOwnKnowledge = (given: LockedSession): LockedSession => {
    const statement = given.statement && redact(given.statement, dialect.syntax)
    const own = findOwnSession(first, given.pid)
    if (!own) return { ...given, statement }
    // In a queue for one row, the connection may have gone to another borrower by the time that the answer is here.
    // If it had none when the question was asked, the server saw a later one.
    const present = own.report()
    const isSameLoan = present !== undefined && present.heldMillis >= now() - askedAt
    const loan: SitedLoan | undefined = isSameLoan ? present : (loansBefore.get(own.session) ?? present)
    const { activity, context } = own.session
    const isIdle = isSameLoan && given.idleMillis !== undefined && activity.runningSince === undefined
    return {
      ...given,
      site: loan?.site,
      applicationName: given.applicationName ?? context.applicationName(),
      // MySQL does not show an idle session's last statement, and counts its rest in whole seconds.
      statement: isIdle ? activity.latestStatement() : (statement ?? loan?.statement),
      idleMillis: isIdle ? own.session.silentMillis : given.idleMillis
    }
  }
  const sessions = given.map(withOwnKnowledge)
  const waiters = sessions.filter(({ waits }) => waits)
  const waiting = new Set(waiters.map(({ pid }) => pid))
  const chain = findLockChain(sessions, new Set(lent.map(pidOf)))
  return {
    runs: new Map(lent.map((it) => [it, { since: began.get(it), isBlocked: waiting.has(pidOf(it)) }])),
    blocked: lent.filter((session) => waiting.has(pidOf(session))).length,
    chain,
    root: chain && findOwnSession(first, chain.blocker.pid)?.session,
    longestWaiter: waiters.toSorted((a, b) => (b.runningMillis ?? 0) - (a.runningMillis ?? 0))[0],
    unseen
  }
}
