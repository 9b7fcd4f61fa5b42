// Whether a connection to a replica may serve a read: is its server a standby that has replayed far enough?
import { Effect } from "effect"
import { awaiting } from "../pool/fibers.js"
import type { PgSession, RunningPg } from "../postgres/start.js"
import { isUnsupported, parsePosition, type Recent } from "./WalPositions.js"

/** At the end of a WAL page, the primary reports a position past the next page's header, and a replica one before it. */
const PAGE_HEADER = 40n

const standbySql = "SELECT pg_is_in_recovery()"
const replayedSql = `${standbySql}, pg_last_wal_replay_lsn(), current_setting('wal_block_size'),
  extract(epoch FROM pg_last_xact_replay_timestamp())`

interface ReplayState {
  readonly standby: boolean
  readonly replayed: bigint
  /** When the last commit that it has replayed was made. */
  readonly replayedAt: number
  /** How many promotions its pool had seen by then. Another one makes this state stale. */
  readonly promotions: number
  /** The server does not tell how far it has replayed. */
  readonly hidesPosition?: boolean
}

/** By connection, because one address may lead to several servers. */
const replayStates = new WeakMap<PgSession, ReplayState>()

const readReplayState = async (session: PgSession, withPosition: boolean): Promise<ReplayState> => {
  const { promotions } = session.context.seen
  try {
    const [standby, text, pageSize, time] = (
      await session.runOwn({ text: withPosition ? replayedSql : standbySql, pins: true })
    )[0]!
    const replayed = parsePosition(text) ?? 0n
    const endsPage = replayed > 0n && replayed % BigInt(pageSize!) === 0n
    return {
      standby: standby === "t",
      replayed: endsPage ? replayed + PAGE_HEADER : replayed,
      replayedAt: Number(time) * 1_000,
      promotions
    }
  } catch (error) {
    if (!withPosition || !isUnsupported(error)) throw error
    return { ...(await readReplayState(session, false)), hidesPosition: true }
  }
}

/** What a read asks of a replica. */
export interface Need {
  readonly position: bigint
  readonly recent?: Recent | undefined
}

const meetsNeed = ({ standby, replayed, replayedAt }: ReplayState, { position, recent }: Need): boolean =>
  standby && replayed >= position && (!recent || replayed >= recent.position || replayedAt >= recent.time)

/** The answer of `admits` if it is known without asking the server, and otherwise `undefined`. */
export const isKnownToAdmit = (session: PgSession, need: Need): boolean | undefined => {
  // Behind a pooler each loan may reach another server, so it always asks. The question pins the loan to that server.
  const last = session.wire.link === "pooled" ? undefined : replayStates.get(session)
  if (last?.promotions !== session.context.seen.promotions || last.standby !== session.server.state?.standby) return
  return meetsNeed(last, need) || (!last.standby || last.hidesPosition ? false : undefined)
}

/** Whether this connection leads to a standby that has replayed what is needed. */
export const admits = (replica: RunningPg, session: PgSession, need: Need): Effect.Effect<boolean> => {
  const { context } = session
  const known = isKnownToAdmit(session, need)
  if (known !== undefined) return Effect.succeed(known)
  return awaiting(() => readReplayState(session, need.position > 0n || need.recent !== undefined)).pipe(
    Effect.map((state) => {
      replayStates.set(session, state)
      const { name } = replica.settings
      if (!state.standby)
        context.warnOnce("promoted", () => `Replica "${name}" is not a standby, so reads pass it over.`)
      return meetsNeed(state, need)
    }),
    Effect.interruptible,
    Effect.timeout(replica.settings.pingTimeout),
    Effect.orElseSucceed(() => false)
  )
}
