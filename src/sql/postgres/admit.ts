import { Effect } from "effect"
import { awaiting } from "../../pool/fibers.js"
import type { PgSession, RunningPg } from "../../postgres/start.js"
import { isRefusal, parsePosition, type Recent } from "./WalPositions.js"

/** The longest header of a WAL page. The primary's position can be just past one, where no record has yet begun. */
const PAGE_HEADER = 40n

const standbySql = "SELECT pg_is_in_recovery()"
const replayedSql = `${standbySql}, pg_last_wal_replay_lsn(), current_setting('wal_block_size'),
  extract(epoch FROM pg_last_xact_replay_timestamp())`

interface Sighting {
  readonly standby: boolean
  readonly replayed: bigint
  /** When the last commit that it has replayed was made. */
  readonly replayedAt: number
  /** The promotions that its pool had seen by then. */
  readonly promotions: number
  /** The server does not tell how far it has replayed. */
  readonly silent?: boolean
}

/** By connection, because one address may lead to several servers. */
const sightings = new WeakMap<PgSession, Sighting>()

const look = async (session: PgSession, withPosition: boolean): Promise<Sighting> => {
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
    if (!withPosition || !isRefusal(error)) throw error
    return { ...(await look(session, false)), silent: true }
  }
}

/** What a read asks of a replica. */
export interface Need {
  readonly position: bigint
  readonly recent?: Recent | undefined
}

const fitsAt = ({ standby, replayed, replayedAt }: Sighting, { position, recent }: Need): boolean =>
  standby && replayed >= position && (!recent || replayed >= recent.position || replayedAt >= recent.time)

/** The answer of `admits`, where it needs no question to the server. */
export const isKnownToAdmit = (session: PgSession, need: Need): boolean | undefined => {
  // Behind a pooler each loan may reach another server. Asking keeps the loan on the one that answers.
  const last = session.wire.link === "pooled" ? undefined : sightings.get(session)
  if (last?.promotions !== session.context.seen.promotions || last.standby !== session.server.state?.standby) return
  return fitsAt(last, need) || (!last.standby || last.silent ? false : undefined)
}

/** Whether this connection leads to a standby that has replayed what is needed. */
export const admits = (replica: RunningPg, session: PgSession, need: Need): Effect.Effect<boolean> => {
  const { context } = session
  const known = isKnownToAdmit(session, need)
  if (known !== undefined) return Effect.succeed(known)
  return awaiting(() => look(session, need.position > 0n || need.recent !== undefined)).pipe(
    Effect.map((sighting) => {
      sightings.set(session, sighting)
      const { name } = replica.settings
      if (!sighting.standby)
        context.warnOnce("promoted", () => `Replica "${name}" is not a standby, so reads pass it over.`)
      return fitsAt(sighting, need)
    }),
    Effect.interruptible,
    Effect.timeout(replica.settings.pingTimeout),
    Effect.orElseSucceed(() => false)
  )
}
