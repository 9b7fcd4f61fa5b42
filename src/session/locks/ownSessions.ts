// The sessions of all pools in this process, so that a blocker in any of them can be shown by its line.
import type { SitedLoan } from "../../diagnostics/judge.js"
import type { Session } from "../Session.js"

export interface OwnSession {
  readonly session: Session
  /** Its present loan, if it is lent. */
  readonly report: () => SitedLoan | undefined
}

const byKey = new Map<string, OwnSession>()

/** The last two columns of an identity tell servers apart. */
const keyOf = ({ server }: Session, pid: unknown): string =>
  `${String(pid)} ${server.info.identity!.slice(-2).join(" ")}`

export const addOwnSession = (own: OwnSession): void => {
  const { session } = own
  if (!session.server.info.identity) return
  const key = keyOf(session, session.server.info.identity[0])
  byKey.set(key, own)
  session.whenDead(() => byKey.get(key) === own && byKey.delete(key))
}

/** The session that has this id on the same server as `neighbour`. */
export const findOwnSession = (neighbour: Session, pid: number): OwnSession | undefined =>
  byKey.get(keyOf(neighbour, pid))
