import { Effect, Exit, Fiber as Fibers } from "effect"
import { catchAll, exitOf, type Fiber } from "#effect"
import { UNNAMED } from "../core/Lane.js"
import { describeError, property } from "../diagnostics/words.js"
import { awaiting, within } from "../pool/fibers.js"
import type { RunningPg } from "../postgres/start.js"
import type { Session } from "../session/Session.js"

/** A position that no replica can have reached. */
export const PRIMARY_ONLY = 2n ** 64n - 1n
/** A server that has refused to tell its position is not asked again for this long. */
const REFUSAL_MEMORY = 60_000

/** Reads PostgreSQL's spelling of a WAL position, such as `0/16B3748`. Cookie libraries write its slash as `%2F`. */
export const parsePosition = (text: string | null | undefined): bigint | undefined => {
  const [, high, low] = /^([\dA-F]{1,8})(?:\/|%2F)([\dA-F]{1,8})$/i.exec(text ?? "") ?? []
  return high && low ? (BigInt(`0x${high}`) << 32n) + BigInt(`0x${low}`) : undefined
}

export const formatPosition = (position: bigint): string =>
  `${(position >> 32n).toString(16)}/${(position & 0xffffffffn).toString(16)}`.toUpperCase()

/** The server lacks the function, or does not let this user call it. */
export const isUnsupported = (error: unknown): boolean =>
  property(error, "reason") === "rejected" && /^(42|0A|55)/.test(String(property(error, "code")))

export const hasRoom = (running: RunningPg, lane: string = UNNAMED): boolean =>
  !running.stats().suspended && running.loadFor(lane) < 1

/** A replica is recent enough if it has replayed this position, or a commit from this time on the primary's clock. */
export interface Recent {
  readonly position: bigint
  readonly time: number
}

/** Asks the primary for its WAL position, which tells how far a replica must have replayed to serve a read. */
export class WalPositions {
  /** The last answer. `writes` is how many of our writes it covers. `askedAt` is on our clock, `clock` on the primary's. */
  private known = { writes: 0, position: 0n, askedAt: -Infinity, clock: NaN }
  private askingSince = 0
  private asking: Fiber | undefined = undefined
  private refusedAt = -Infinity

  constructor(private readonly primary: RunningPg) {}

  /** The position that covers this client's writes. After a write, concurrent reads wait for one question to the primary. */
  get required(): Effect.Effect<bigint> {
    return Effect.orElseSucceed(this.token, () => PRIMARY_ONLY)
  }

  /** Like `required`, but it can fail. Without replicas, writes are not counted, so each call assumes a new one. */
  get token(): Effect.Effect<bigint, unknown> {
    const { seen, watchesWrites } = this.primary.context
    return Effect.suspend(() => this.covering(watchesWrites ? seen.writes : ++seen.writes))
  }

  private covering(writes: number): Effect.Effect<bigint, unknown> {
    if (this.known.writes >= writes) return Effect.succeed(this.known.position)
    if (this.primary.context.now() - this.refusedAt < REFUSAL_MEMORY) return Effect.succeed(PRIMARY_ONLY)
    return Effect.flatMap(Fibers.await(this.ask()), (exit) =>
      Exit.isSuccess(exit) ? this.covering(writes) : Exit.failCause(exit.cause)
    )
  }

  /** Both tests are needed: an idle primary has no recent commit, and a busy one's position is always ahead. */
  recent(maxLag: number): Effect.Effect<Recent> {
    const { context, settings } = this.primary
    const read = Effect.sync((): Recent => {
      const { position, askedAt, clock } = this.known
      const age = context.now() - askedAt
      return { position: age <= maxLag ? position : PRIMARY_ONLY, time: clock + age - maxLag }
    })
    return Effect.suspend(() => {
      const age = context.now() - this.known.askedAt
      if (age <= maxLag / 2 || context.now() - this.refusedAt < REFUSAL_MEMORY) return read
      const asking = this.ask()
      // The wait counts from when the question was sent, so a silent primary delays reads for one `pingTimeout` in all.
      const patience = age <= maxLag ? 0 : this.askingSince + settings.pingTimeout - context.now()
      return patience > 0 ? Effect.andThen(within(patience, "The primary", Fibers.await(asking)), read) : read
    })
  }

  private ask(): Fiber {
    if (this.asking && !exitOf(this.asking)) return this.asking
    this.askingSince = this.primary.context.now()
    return (this.asking = this.primary.background.fork(this.askPrimary()))
  }

  private askPrimary(): Effect.Effect<void, unknown> {
    const { use, context, canceller, settings, connections } = this.primary
    const ask = (session: Session): Effect.Effect<void, unknown> =>
      awaiting(() => {
        const [{ writes }, askedAt] = [context.seen, context.now()]
        // The insert position, because with synchronous_commit off a commit returns before it is written.
        return session.ask("SELECT pg_current_wal_insert_lsn(), extract(epoch FROM clock_timestamp())").then(
          ([text, clock]) =>
            void (this.known = { writes, position: parsePosition(text)!, askedAt, clock: Number(clock) * 1_000 }),
          (error) => (isUnsupported(error) ? this.refused(error) : Promise.reject(error))
        )
      })
    const inPool = use(undefined, ({ session }) => ask(session))
    // A full primary is asked from outside its pool, so that reads for the replicas do not wait in its queue.
    const peer = connections()[0]?.server.info.peer
    if (hasRoom(this.primary) || !peer) return inPool
    const outsidePool = Effect.flatten(
      within(settings.pingTimeout, "The primary", canceller.withSideSession(peer, ask))
    )
    return catchAll(outsidePool, () => inPool)
  }

  private refused(error: unknown): void {
    const { context } = this.primary
    this.refusedAt = context.now()
    const advice =
      "Reads that must see this client's writes go to the primary. Pass stale: true to readOnly for those that need not."
    context.warnOnce("WAL", () => `The primary does not tell its WAL position: ${describeError(error)}. ${advice}`)
  }
}
