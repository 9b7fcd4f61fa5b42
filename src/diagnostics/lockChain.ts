// Finds the root of a lock chain in what the server has said about who waits for whom.
import type { LockChainLink, LockHolder } from "./Diagnosis.js"

const MOST_LINKS = 20

/** A session that waits for a lock, or that another waits for. */
export interface LockedSession extends LockHolder {
  readonly waits: boolean
  /** Empty if it does not wait, or if the server does not say for whom. */
  readonly blockedBy: ReadonlyArray<number>
  /** How long its statement has run. */
  readonly runningMillis: number | undefined
}

export interface LockChain {
  readonly blocker: LockHolder
  readonly links: ReadonlyArray<LockChainLink>
  /** A statement that waits for the blocker, and that the pool's own statements queue behind, as they do behind a migration. */
  readonly between: LockHolder | undefined
}

const holderOf = ({ pid, site, applicationName, client, statement, idleMillis }: LockHolder): LockHolder => ({
  pid,
  site,
  applicationName,
  client,
  statement,
  idleMillis
})

/** All who wait behind `root`, nearest first, each with the one that it waits for on the shortest way there. */
const treeUnder = (
  root: LockedSession,
  waitersFor: ReadonlyMap<number, ReadonlyArray<LockedSession>>
): Map<LockedSession, LockedSession | undefined> => {
  const parents = new Map<LockedSession, LockedSession | undefined>([[root, undefined]])
  for (const parent of parents.keys())
    for (const waiter of waitersFor.get(parent.pid) ?? []) if (!parents.has(waiter)) parents.set(waiter, parent)
  return parents
}

/** A queue for one row is many sessions that do the same, so those become one link. */
const linksOf = (tree: ReadonlyMap<LockedSession, LockedSession | undefined>): Array<LockChainLink> => {
  const links = new Map<string, LockChainLink>()
  const keys = new Map<LockedSession | undefined, string>()
  for (const [session, parent] of tree) {
    const key = JSON.stringify([!parent, session.applicationName, session.site, session.statement])
    const known = links.get(key)
    keys.set(session, key)
    const waitsFor = links.get(keys.get(parent)!)?.pid
    links.set(key, known ? { ...known, count: known.count + 1 } : { ...holderOf(session), waitsFor, count: 1 })
  }
  return [...links.values()].slice(0, MOST_LINKS)
}

/** The chain that holds up most of the sessions `ours`. None if the server hides its root, or it is a deadlock. */
export const findLockChain = (
  sessions: ReadonlyArray<LockedSession>,
  ours: ReadonlySet<number>
): LockChain | undefined => {
  const waitersFor = new Map<number, Array<LockedSession>>()
  for (const session of sessions)
    for (const pid of session.blockedBy) (waitersFor.get(pid) ?? waitersFor.set(pid, []).get(pid)!).push(session)

  // Of several transactions that hold up a migration, the one that has been idle longest is the likeliest to be at fault.
  const [worst] = sessions
    .filter(({ waits }) => !waits)
    .map((root) => ({ root, tree: treeUnder(root, waitersFor) }))
    .map((it) => ({ ...it, victims: [...it.tree.keys()].filter(({ pid, waits }) => waits && ours.has(pid)) }))
    .sort((a, b) => b.victims.length - a.victims.length || (b.root.idleMillis ?? 0) - (a.root.idleMillis ?? 0))
  if (!worst?.victims.length) return undefined

  const { root, tree, victims } = worst
  const typical = victims[Math.floor(victims.length / 2)]!
  let between = tree.get(typical)!
  while (between !== root && between.statement === typical.statement) between = tree.get(between)!
  return { blocker: holderOf(root), links: linksOf(tree), between: between === root ? undefined : holderOf(between) }
}
