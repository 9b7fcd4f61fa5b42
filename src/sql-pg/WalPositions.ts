import { SqlError } from "@effect/sql/SqlError"
import { Effect, Fiber } from "effect"
import type { PgLease, RunningPg } from "../pg/start.js"
import { toSqlError } from "../sql/errors.js"

/** Reads PostgreSQL's spelling of a WAL position, such as `0/16B3748`. */
export const parsePosition = (text: string | null | undefined): bigint | undefined => {
  const [, high, low] = /^([\dA-F]{1,8})\/([\dA-F]{1,8})$/i.exec(text ?? "") ?? []
  return high && low ? (BigInt(`0x${high}`) << 32n) + BigInt(`0x${low}`) : undefined
}

export const formatPosition = (position: bigint): string =>
  `${(position >> 32n).toString(16)}/${(position & 0xffffffffn).toString(16)}`.toUpperCase()

export const badToken = (): SqlError =>
  new SqlError({
    message: "The `after` option of readOnly is not a token. Pass what PgSql.writeToken gave, unchanged."
  })

/** How far a replica must have replayed to show this client's writes, and whether it has. */
export class WalPositions {
  private known = { writes: 0, position: 0n }
  private asking: Fiber.RuntimeFiber<void, SqlError> | undefined = undefined
  /** By connection, because one address may lead to several servers. */
  private readonly replayed = new WeakMap<object, bigint>()

  constructor(private readonly primary: RunningPg) {}

  /** Writers pay nothing: the first read after a write asks the primary, and reads that come together share that. */
  get required(): Effect.Effect<bigint, SqlError> {
    return Effect.suspend(() => this.covering(this.primary.context.writes))
  }

  hasReplayed({ session }: PgLease, position: bigint): Effect.Effect<boolean> {
    if ((this.replayed.get(session) ?? 0n) >= position) return Effect.succeed(true)
    return session.ask("SELECT pg_last_wal_replay_lsn() WHERE pg_is_in_recovery()").pipe(
      Effect.map(([text]) => {
        const replayed = parsePosition(text) ?? 0n
        this.replayed.set(session, replayed)
        return replayed >= position
      }),
      Effect.interruptible,
      Effect.timeout(this.primary.engine.settings.pingTimeout),
      Effect.orElseSucceed(() => false)
    )
  }

  private covering(writes: number): Effect.Effect<bigint, SqlError> {
    if (this.known.writes >= writes) return Effect.succeed(this.known.position)
    if (this.asking?.unsafePoll() !== null) this.asking = this.primary.engine.host.fork(this.askPrimary())
    return Effect.flatMap(Effect.flatten(Fiber.await(this.asking)), () => this.covering(writes))
  }

  private askPrimary(): Effect.Effect<void, SqlError> {
    const { lender, context } = this.primary
    const ask = lender.use(undefined, ({ session }) => {
      const { writes } = context
      // The insert position, because with synchronous_commit off a commit returns before it is written.
      return Effect.map(session.ask("SELECT pg_current_wal_insert_lsn()"), ([text]) => {
        this.known = { writes, position: parsePosition(text)! }
      })
    })
    return Effect.mapError(ask, toSqlError)
  }
}
