import { SqlError } from "@effect/sql/SqlError"
import { Cause, Effect, Exit, Fiber } from "effect"
import { property } from "../../session/Wire.js"
import { describeError } from "../../diagnostics/words.js"
import type { PgSession, RunningPg } from "../../postgres/start.js"
import { within } from "../../pool/fibers.js"

/** Further than any replica can be, so that only the primary will do. */
export const BEYOND = 2n ** 64n - 1n
/** A server that has refused to tell its position is not asked again for this long. */
const REFUSAL_MEMORY = 60_000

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

export const isRefusal = (error: unknown): boolean =>
  property(error, "reason") === "rejected" && /^(42|0A|55)/.test(String(property(error, "code")))

export const hasRoom = ({ engine: { state } }: RunningPg): boolean =>
  !state.suspended && state.lent + state.waiters.size < state.limits.maxSize

/** How far a replica must have replayed to show this client's writes. */
export class WalPositions {
  private known = { writes: 0, position: 0n }
  private asking: Fiber.RuntimeFiber<void, SqlError> | undefined = undefined
  private refusedAt = -Infinity

  constructor(private readonly primary: RunningPg) {}

  /** The first read after a write asks the primary, and reads that come together share that. */
  get required(): Effect.Effect<bigint> {
    return Effect.orElseSucceed(this.token, () => BEYOND)
  }

  /** Without replicas writes are not counted, so the primary is always asked. */
  get token(): Effect.Effect<bigint, SqlError> {
    const { seen, watchesWrites } = this.primary.context
    return Effect.suspend(() => this.covering(watchesWrites ? seen.writes : ++seen.writes))
  }

  private covering(writes: number): Effect.Effect<bigint, SqlError> {
    if (this.known.writes >= writes) return Effect.succeed(this.known.position)
    if (this.primary.context.now() - this.refusedAt < REFUSAL_MEMORY) return Effect.succeed(BEYOND)
    if (this.asking?.unsafePoll() !== null) this.asking = this.primary.engine.background.fork(this.askPrimary())
    return Effect.flatMap(Effect.flatten(Fiber.await(this.asking)), () => this.covering(writes))
  }

  private askPrimary(): Effect.Effect<void, SqlError> {
    const { lender, context, connector, engine } = this.primary
    const ask = (session: PgSession): Effect.Effect<void, unknown> => {
      const { writes } = context.seen
      // The insert position, because with synchronous_commit off a commit returns before it is written.
      return session.ask("SELECT pg_current_wal_insert_lsn()").pipe(
        Effect.map(([text]) => void (this.known = { writes, position: parsePosition(text)! })),
        Effect.catchIf(isRefusal, (error) => Effect.sync(() => this.refused(error)))
      )
    }
    const inPool = lender.use(undefined, ({ session }) => ask(session))
    // Reads that replicas could serve must not queue behind the primary's work.
    const [open] = engine.connections.values()
    const aside = (peer: PgSession["peer"]): Effect.Effect<void, unknown> =>
      Effect.flatten(within(engine.settings.pingTimeout, "The primary", connector.aside(peer, ask)))
    const asking = hasRoom(this.primary) || !open ? inPool : Effect.orElse(aside(open.peer), () => inPool)
    return Effect.catchAllCause(asking, (failure) => {
      const cause = Cause.squash(failure)
      return Exit.fail(new SqlError({ cause, message: describeError(cause) }))
    })
  }

  private refused(error: unknown): void {
    const { context } = this.primary
    this.refusedAt = context.now()
    context.warnOnce(
      "WAL position",
      () =>
        `The primary does not tell its WAL position: ${describeError(error)}. Reads that must see this client's ` +
        "writes go to the primary. Pass stale: true to readOnly for those that need not."
    )
  }
}
