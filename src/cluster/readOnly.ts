import { Effect, Exit, type Scope } from "effect"
import { catchAll, type DurationInput, type Fiber, inScope, makeLocal, withFiber } from "#effect"
import type { Site } from "../diagnostics/site.js"
import type { Local } from "../effect/shapes.js"
import { checkOwnOptions } from "../options/names.js"
import { read, time } from "../options/rules.js"
import { isConnectionPoolError } from "../pool/errors.js"
import { closeOnError, refuse } from "../pool/fibers.js"
import { checkOptions, millisOf, readOptions } from "../pool/readOptions.js"
import { laneOf } from "../pool/withLane.js"
import type { PgWire } from "../postgres/PgWire.js"
import type { LentPg, PgSession, RunningPg } from "../postgres/start.js"
import { asksToWrite, liftsReadOnly } from "../session/statements/readOnly.js"
import { type QueryError, refused } from "../session/QueryError.js"
import { begin } from "../session/transactions/transaction.js"
import type { Route, Work } from "../session/Route.js"
import type { Terms } from "../session/Wire.js"
import { admits, isKnownToAdmit, type Need } from "./admit.js"
import { formatPosition, PRIMARY_ONLY, hasRoom, parsePosition, type Recent, type WalPositions } from "./WalPositions.js"

export type PgRoute = Route<PgWire>

export interface ReadOptions {
  /** Accept a replica that has not caught up with this client's writes. */
  readonly stale?: boolean | undefined
  /** Skip a replica that lacks what was committed longer ago than this. */
  readonly maxLag?: DurationInput | undefined
  /** A token from `writeToken`, perhaps another process's. The read sees all that was committed before it. */
  readonly after?: string | undefined
}

/** The options of a `readOnly` that is inside another. */
export const insideReadOnly = (outer: ReadOptions | undefined, own: ReadOptions | null = null): ReadOptions => {
  readOptions({}, () => checkOwnOptions("readOnly", own, ["after", "stale", "maxLag"]))
  return { ...own, after: own?.after ?? outer?.after, maxLag: own?.maxLag ?? outer?.maxLag }
}

/** A standby cannot run a serializable transaction, so that needs a position which only the primary has. */
export const forTransaction = (reading: ReadOptions | undefined, { isolation }: Terms): ReadOptions | undefined =>
  reading && isolation === "serializable" ? { ...reading, after: formatPosition(PRIMARY_ONLY) } : reading

/**
 * Whether `after` would take this. Use it on a cookie, which may have been changed.
 * @example const after = ["0/16B3748"].find(PgSql.isWriteToken)
 */
export const isWriteToken = (text: unknown): text is string =>
  typeof text === "string" && parsePosition(text) !== undefined

/** Set inside `readOnly`. */
export const currentReadOptions: Local<ReadOptions, Fiber> = makeLocal("effect-connection-pool/ReadOptions")

/** Loans whose transaction was begun read-only here, so that its statements need no guard of their own. */
const inReadOnlyTransaction = new WeakSet<LentPg>()

const isUp = (replica: RunningPg): boolean => replica.stats().total > 0

const badToken = (): QueryError =>
  refused(
    "The `after` option of readOnly is not a token. Pass what writeToken gave, unchanged, and check a cookie with isWriteToken."
  )

/** Internal: the replica, or every replica, is down or has not caught up. */
class NoFitReplica {}

/** The longest pause before the replicas are tried again, while a read waits for a full primary. */
const LONGEST_RETRY_PAUSE = 200

type Admit = (lent: LentPg) => Effect.Effect<void, NoFitReplica>
type Borrow<A, R> = (server: RunningPg, admit: Admit, need?: Need) => Work<A, R>
const admitAlways: Admit = () => Effect.void
type ScopedLoan = Effect.Effect<LentPg, unknown, Scope.Scope>

/** Goes to the least busy replica that is up and has caught up, or else to the primary. */
export const makeReadRoutes = (
  primary: RunningPg,
  replicas: ReadonlyArray<RunningPg>,
  positions: WalPositions,
  connectReplicas: Effect.Effect<void>
): ((options: ReadOptions) => PgRoute) => {
  // Replicas that are equally busy take turns.
  const rotation = [...replicas]

  const needOf = ({ stale, after, maxLag }: ReadOptions): Effect.Effect<Need, unknown> =>
    withFiber((fiber): Effect.Effect<Need, unknown> => {
      const token = after === undefined ? 0n : parsePosition(after)
      if (token === undefined) return Effect.fail(badToken())
      // No replica has what a sandbox has written.
      if (primary.sandboxes.covers(fiber)) return Effect.succeed({ position: PRIMARY_ONLY })
      const own = stale ? Effect.succeed(0n) : positions.required
      const need = (recent?: Recent): Effect.Effect<Need> =>
        Effect.map(own, (own) => ({ position: own > token ? own : token, recent }))
      const withLag = (millis: number): Effect.Effect<Need> => {
        if (!replicas.some(isUp)) return Effect.succeed({ position: PRIMARY_ONLY })
        return millis === Infinity ? need() : Effect.flatMap(positions.recent(millis), need)
      }
      if (maxLag === undefined) return withLag(Infinity)
      const millis = checkOptions({}, () => read("maxLag", millisOf(maxLag), time("above zero", Infinity)))
      return Effect.flatMap(millis, withLag)
    })

  /** Tries each replica in turn. `borrow` must run `admit` before its work. A failure after that is the caller's own. */
  const onReplica = <A, R>(need: Need, borrow: Borrow<A, R>): Work<A, R> =>
    withFiber((fiber) => {
      const lane = laneOf(fiber)
      rotation.push(...rotation.splice(0, 1))
      const candidates = need.position === PRIMARY_ONLY ? [] : rotation.filter(isUp)
      const attempt = (): Work<A, R> => {
        const replica = candidates.sort((a, b) => a.loadFor(lane) - b.loadFor(lane)).shift()
        if (!replica) return Effect.fail(new NoFitReplica())
        let admitted = false
        const admit: Admit = ({ session }) =>
          Effect.flatMap(admits(replica, session, need), (fits) => {
            admitted = fits
            return fits ? Exit.void : Exit.fail(new NoFitReplica())
          })
        // A replica that is merely full turns callers away, rather than passing its load to the primary.
        const triesNext = (error: unknown): boolean => !admitted && !(isConnectionPoolError(error) && isUp(replica))
        return Effect.catchIf(borrow(replica, admit, need), triesNext, attempt)
      }
      return attempt()
    })

  const borrowInScope =
    (site: Site | undefined): Borrow<LentPg, Scope.Scope> =>
    ({ get, settings }, admit) =>
      closeOnError(Effect.tap(get(site, settings.dropInTimeout), admit))

  /** When the primary is full, a replica that is a moment behind often catches up before the primary has a connection. */
  const whicheverComesFirst = (site: Site | undefined, need: Need): ScopedLoan => {
    const caughtUp = (pause: number): ScopedLoan =>
      catchAll(onReplica(need, borrowInScope(site)), () =>
        Effect.delay(caughtUp(Math.min(2 * pause, LONGEST_RETRY_PAUSE)), pause)
      )
    return Effect.raceFirst(
      Effect.interruptible(borrowInScope(site)(primary, admitAlways)),
      Effect.interruptible(caughtUp(2))
    )
  }

  const onBestServer = <A, R>(
    options: ReadOptions,
    site: Site | undefined,
    borrow: Borrow<A, R>,
    withLent: (lent: ScopedLoan) => Work<A, R>
  ): Work<A, R> =>
    Effect.flatMap(Effect.andThen(connectReplicas, needOf(options)), (need) =>
      catchAll(onReplica(need, borrow), (error) => {
        if (!(error instanceof NoFitReplica)) return Effect.fail(error)
        return withFiber((fiber) => {
          const isRace = need.position !== PRIMARY_ONLY && !hasRoom(primary, laneOf(fiber))
          return isRace ? withLent(whicheverComesFirst(site, need)) : borrow(primary, admitAlways)
        })
      })
    )

  return (options) => ({
    use: (site, f, alone, fitsCaller) =>
      onBestServer(
        options,
        site,
        ({ use, readOf, settings }, admit, need) => {
          const fits = (session: PgSession): boolean =>
            (need === undefined || !!isKnownToAdmit(session, need)) && (fitsCaller?.(session) ?? true)
          const read = alone && readOf({ ...alone, readOnly: true }, fits)
          return use(site, (lent) => Effect.flatMap(admit(lent), () => f(lent)), settings.dropInTimeout, read)
        },
        (lent) => Effect.scopedWith((scope) => Effect.flatMap(inScope(lent, scope), f))
      ),
    get: (site) => onBestServer(options, site, borrowInScope(site), (lent) => lent),
    isReadOnly: true,
    begin: (lent, terms) => {
      inReadOnlyTransaction.add(lent)
      return begin(lent, { ...terms, readOnly: true })
    },
    // Statements are made read-only on a replica too, since it may be promoted at any moment.
    run: (lent, statement) =>
      liftsReadOnly(statement.text, lent.session)
        ? refuse(asksToWrite())
        : lent.run({ ...statement, readOnly: !(inReadOnlyTransaction.has(lent) && lent.session.inTransaction()) })
  })
}
