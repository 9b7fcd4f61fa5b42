import type { SqlError } from "@effect/sql/SqlError"
import { Effect, Exit, FiberRef, Schedule, Scope } from "effect"
import type pg from "pg"
import { refused } from "../../session/queryErrors.js"
import type { Site } from "../../diagnostics/site.js"
import type { PgResult } from "../../postgres/PgWire.js"
import type { LentPg, RunningPg } from "../../postgres/start.js"
import { type ConnectionPoolError, isConnectionPoolError } from "../../pool/errors.js"
import type { QueryError } from "../../session/QueryError.js"
import { closeOnError } from "../../pool/fibers.js"
import { refuse } from "../../pool/turns.js"
import type { Route } from "../Backend.js"
import { admits } from "./admit.js"
import { badToken, BEYOND, hasRoom, parsePosition, type WalPositions } from "./WalPositions.js"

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

const inReadOnlyTransaction = new WeakSet<LentPg>()

const load = ({ engine: { state } }: RunningPg): number => (state.lent + state.waiters.size) / state.limits.maxSize
const isUp = (replica: RunningPg): boolean => replica.engine.state.open > 0

const liftsReadOnly = ({ session }: LentPg, text: string): boolean =>
  /\bread\s+write\b|transaction_read_only\s*(=|to)/i.test(text) && !session.context.classify(text).isQuery

const asksToWrite = (): QueryError => refused("A transaction inside readOnly cannot be made READ WRITE.", "25006")

class Behind {}

/** How often the replicas are tried again while the primary has no connection either. */
const catchingUp = Schedule.union(Schedule.exponential(2), Schedule.spaced(200))

type Admit = (lent: LentPg) => Effect.Effect<void, Behind>
type Borrow<A, E, R> = (server: RunningPg, admit: Admit) => Effect.Effect<A, E | Behind, R>

/** Goes to the least busy replica that is up and has caught up, or else to the primary. */
export const makeReadRoutes = (
  primary: RunningPg,
  replicas: ReadonlyArray<RunningPg>,
  positions: WalPositions
): ((options: ReadOptions) => PgRoute) => {
  // Replicas that are equally busy take turns.
  const rotation = [...replicas]

  const wanted = ({ stale, after }: ReadOptions): Effect.Effect<bigint, SqlError> =>
    Effect.suspend(() => {
      const token = after === undefined ? 0n : parsePosition(after)
      if (token === undefined) return Effect.fail(badToken())
      if (!replicas.some(isUp)) return Effect.succeed(BEYOND)
      return stale ? Effect.succeed(token) : Effect.map(positions.required, (own) => (own > token ? own : token))
    })

  /** `borrow` runs `admit` on the lent first. Only what happens before that has passed moves on to the next replica. */
  const onReplica = <A, E, R>(position: bigint, borrow: Borrow<A, E, R>): Effect.Effect<A, E | Behind, R> =>
    Effect.suspend(() => {
      rotation.push(...rotation.splice(0, 1))
      const candidates = position === BEYOND ? [] : rotation.filter(isUp)
      const attempt = (): Effect.Effect<A, E | Behind, R> => {
        const replica = candidates.sort((a, b) => load(a) - load(b)).shift()
        if (!replica) return Effect.fail(new Behind())
        let admitted = false
        const admit: Admit = ({ session }) =>
          Effect.flatMap(admits(replica, session, position), (fits) => {
            admitted = fits
            return fits ? Exit.void : Exit.fail(new Behind())
          })
        // A replica that is merely full turns callers away, rather than passing its load to the primary.
        const movesOn = (error: unknown): boolean => !admitted && !(isConnectionPoolError(error) && isUp(replica))
        return Effect.catchIf(borrow(replica, admit), movesOn, attempt)
      }
      return attempt()
    })

  const getting =
    (site: Site | undefined): Borrow<LentPg, ConnectionPoolError, Scope.Scope> =>
    ({ lender, engine }, admit) =>
      closeOnError(Effect.tap(lender.get(site, engine.settings.dropInTimeout), admit))

  /** A replica is often a moment behind, and then the quicker way than the queue of a full primary. */
  const whicheverComesFirst = (
    site: Site | undefined,
    position: bigint
  ): Effect.Effect<LentPg, ConnectionPoolError, Scope.Scope> =>
    Effect.raceFirst(
      Effect.interruptible(closeOnError(primary.lender.get(site, primary.engine.settings.dropInTimeout))),
      Effect.interruptible(Effect.orDie(Effect.retry(onReplica(position, getting(site)), catchingUp)))
    )

  const onBestServer = <A, E, R, R2>(
    options: ReadOptions,
    site: Site | undefined,
    borrow: Borrow<A, E, R>,
    withLent: (lent: Effect.Effect<LentPg, ConnectionPoolError, Scope.Scope>) => Effect.Effect<A, E, R2>
  ): Effect.Effect<A, E | SqlError, R | R2> =>
    Effect.flatMap(wanted(options), (position) =>
      Effect.catchIf(
        onReplica(position, borrow),
        (error) => error instanceof Behind,
        (): Effect.Effect<A, E | Behind, R | R2> =>
          position === BEYOND || hasRoom(primary)
            ? borrow(primary, () => Effect.void)
            : withLent(whicheverComesFirst(site, position))
      )
    ) as Effect.Effect<A, E | SqlError, R | R2>

  return (options) => ({
    use: <A, E, R>(site: Site | undefined, f: (lent: LentPg) => Effect.Effect<A, E, R>) =>
      onBestServer<A, E | ConnectionPoolError, R, R>(
        options,
        site,
        ({ lender, engine }, admit) =>
          lender.use(site, (lent) => Effect.flatMap(admit(lent), () => f(lent)), engine.settings.dropInTimeout),
        (lent) => Effect.scopedWith((scope) => Effect.flatMap(Scope.extend(lent, scope), f))
      ),
    get: (site) => onBestServer(options, site, getting(site), (lent) => lent),
    begin: (lent) => {
      inReadOnlyTransaction.add(lent)
      return lent.begin(true)
    },
    // On a replica too: it may be promoted at any moment.
    run: (lent, statement) =>
      liftsReadOnly(lent, statement.text)
        ? refuse(asksToWrite())
        : lent.run({ ...statement, readOnly: !(inReadOnlyTransaction.has(lent) && lent.session.inTransaction()) })
  })
}
