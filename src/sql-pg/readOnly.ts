import type { SqlError } from "@effect/sql/SqlError"
import { Effect, Exit, FiberRef } from "effect"
import type pg from "pg"
import type { Statement } from "../driver/Wire.js"
import type { PgResult } from "../pg/PgWire.js"
import type { PgLease, RunningPg } from "../pg/start.js"
import { isConnectionPoolError } from "../PoolError.js"
import type { QueryError } from "../QueryError.js"
import { closeOnError } from "../runtime/fibers.js"
import type { Route } from "../sql/Backend.js"
import { badToken, parsePosition, type WalPositions } from "./WalPositions.js"

export type PgRoute = Route<pg.Client, PgResult>

export interface ReadOptions {
  /** Accept a replica that has not caught up with this client's writes. */
  readonly stale?: boolean | undefined
  /** A token from `writeToken`, perhaps another process's. The read sees the writes that it stands for. */
  readonly after?: string | undefined
}

/** Set inside `readOnly`. */
export const currentReadOptions: FiberRef.FiberRef<ReadOptions | undefined> = FiberRef.unsafeMake<
  ReadOptions | undefined
>(undefined, { join: (parent) => parent })

const inReadOnlyTransaction = new WeakSet<PgLease>()

/** Makes the primary refuse a write just as a replica would. */
const runReadOnly = (lease: PgLease, statement: Statement): Effect.Effect<PgResult, QueryError> =>
  lease.run({
    ...statement,
    around: () => {
      if (lease.session.baseline?.standby) return undefined
      if (!lease.session.inTransaction()) return ["BEGIN READ ONLY", "ROLLBACK"]
      if (inReadOnlyTransaction.has(lease)) return undefined
      // Releasing the savepoint makes the transaction writable again.
      return ["SAVEPOINT read_only; SET TRANSACTION READ ONLY", "RELEASE read_only"]
    }
  })

const load = ({ engine: { state } }: RunningPg): number => (state.lent + state.waiters.size) / state.limits.maxSize
const isUp = (replica: RunningPg): boolean => replica.engine.state.open > 0

class Behind {}

/** Goes to the least busy replica that is up and has caught up, or else to the primary. */
export const makeReadRoutes = (
  primary: RunningPg,
  replicas: ReadonlyArray<RunningPg>,
  positions: WalPositions
): ((options: ReadOptions) => PgRoute) => {
  // Replicas that are equally busy take turns.
  const rotation = [...replicas]

  const wanted = ({ stale, after }: ReadOptions): Effect.Effect<bigint, SqlError> => {
    const token = after === undefined ? 0n : parsePosition(after)
    if (token === undefined) return Effect.fail(badToken())
    if (stale || !replicas.some(isUp)) return Effect.succeed(token)
    return Effect.map(positions.required, (own) => (own > token ? own : token))
  }

  /** `borrow` runs `admit` on the lease first. Only what happens before that has passed moves on to the next server. */
  const onBestServer = <A, E, R>(
    options: ReadOptions,
    borrow: (
      server: RunningPg,
      admit: (lease: PgLease) => Effect.Effect<void, Behind>
    ) => Effect.Effect<A, E | Behind, R>
  ): Effect.Effect<A, E | SqlError, R> =>
    Effect.suspend(() => {
      rotation.push(...rotation.splice(0, 1))
      const candidates = rotation.filter(isUp)
      const attempt = (position: bigint): Effect.Effect<A, E | Behind, R> => {
        const replica = candidates.sort((a, b) => load(a) - load(b)).shift()
        if (!replica) return borrow(primary, () => Effect.void)
        let admitted = false
        const admit = (lease: PgLease): Effect.Effect<void, Behind> =>
          Effect.flatMap(positions.hasReplayed(lease, position), (caughtUp) => {
            admitted = caughtUp
            return caughtUp ? Exit.void : Exit.fail(new Behind())
          })
        // A replica that is merely full turns callers away, rather than passing its load to the primary.
        const movesOn = (error: unknown): boolean => !admitted && !(isConnectionPoolError(error) && isUp(replica))
        return Effect.catchIf(borrow(replica, admit), movesOn, () => attempt(position))
      }
      return Effect.flatMap(wanted(options), attempt) as Effect.Effect<A, E | SqlError, R>
    })

  return (options) => ({
    use: (site, f) =>
      onBestServer(options, ({ lender }, admit) =>
        lender.use(site, (lease) => Effect.flatMap(admit(lease), () => f(lease)))
      ),
    get: (site) => onBestServer(options, ({ lender }, admit) => closeOnError(Effect.tap(lender.get(site), admit))),
    begin: (lease) => {
      inReadOnlyTransaction.add(lease)
      return lease.run({ text: "BEGIN READ ONLY" })
    },
    run: runReadOnly
  })
}
