import { Effect, Exit, type Scope } from "effect"
import { catchAll, type DurationInput, type Fiber, inScope, makeLocal, toMillis } from "#effect"
import type { Site } from "../../diagnostics/site.js"
import type { Local } from "../../effect/shapes.js"
import { read, time } from "../../options/rules.js"
import { isConnectionPoolError } from "../../pool/errors.js"
import { closeOnError, refuse } from "../../pool/fibers.js"
import { checkOptions } from "../../pool/readOptions.js"
import type { PgWire } from "../../postgres/PgWire.js"
import type { LentPg, RunningPg } from "../../postgres/start.js"
import { type QueryError, refused } from "../../session/QueryError.js"
import { begin } from "../../session/transactions/transaction.js"
import type { Route, Work } from "../Backend.js"
import { admits, isKnownToAdmit, type Need } from "./admit.js"
import { BEYOND, hasRoom, loadOf, parsePosition, type Recent, type WalPositions } from "./WalPositions.js"

export type PgRoute = Route<PgWire>

export interface ReadOptions {
  /** Accept a replica that has not caught up with this client's writes. */
  readonly stale?: boolean | undefined
  /** Skip a replica that lacks what was committed longer ago than this. */
  readonly maxLag?: DurationInput | undefined
  /** A token from `writeToken`, perhaps another process's. The read sees the writes that it stands for. */
  readonly after?: string | undefined
}

/** Set inside `readOnly`. */
export const currentReadOptions: Local<ReadOptions, Fiber> = makeLocal("effect-connection-pool/ReadOptions")

const inReadOnlyTransaction = new WeakSet<LentPg>()

const isUp = (replica: RunningPg): boolean => replica.stats().total > 0

const liftsReadOnly = ({ session }: LentPg, text: string): boolean =>
  /\bread\s+write\b|transaction_read_only\s*(=|to)/i.test(text) && !session.context.classify(text).isQuery

const asksToWrite = (): QueryError => refused("A transaction inside readOnly cannot be made READ WRITE.", "25006")

const badToken = (): QueryError =>
  refused("The `after` option of readOnly is not a token. Pass what PgSql.writeToken gave, unchanged.")

class Behind {}

/** The longest pause before the replicas are tried again, while the primary has no connection either. */
const CATCHING_UP = 200

type Admit = (lent: LentPg) => Effect.Effect<void, Behind>
type Borrow<A, R> = (server: RunningPg, admit: Admit, need?: Need) => Work<A, R>
const anybody: Admit = () => Effect.void
type Getting = Effect.Effect<LentPg, unknown, Scope.Scope>

/** Goes to the least busy replica that is up and has caught up, or else to the primary. */
export const makeReadRoutes = (
  primary: RunningPg,
  replicas: ReadonlyArray<RunningPg>,
  positions: WalPositions
): ((options: ReadOptions) => PgRoute) => {
  // Replicas that are equally busy take turns.
  const rotation = [...replicas]

  const wanted = ({ stale, after, maxLag }: ReadOptions): Effect.Effect<Need, unknown> =>
    Effect.suspend((): Effect.Effect<Need, unknown> => {
      const token = after === undefined ? 0n : parsePosition(after)
      if (token === undefined) return Effect.fail(badToken())
      const own = stale ? Effect.succeed(0n) : positions.required
      const need = (recent?: Recent): Effect.Effect<Need> =>
        Effect.map(own, (own) => ({ position: own > token ? own : token, recent }))
      const withLag = (millis: number): Effect.Effect<Need> => {
        if (!replicas.some(isUp)) return Effect.succeed({ position: BEYOND })
        return millis === Infinity ? need() : Effect.flatMap(positions.recent(millis), need)
      }
      if (maxLag === undefined) return withLag(Infinity)
      const millis = checkOptions({}, () => read("maxLag", toMillis(maxLag) ?? maxLag, time("above zero", Infinity)))
      return Effect.flatMap(millis, withLag)
    })

  /** `borrow` runs `admit` on the lent first. Only what happens before that has passed moves on to the next replica. */
  const onReplica = <A, R>(need: Need, borrow: Borrow<A, R>): Work<A, R> =>
    Effect.suspend(() => {
      rotation.push(...rotation.splice(0, 1))
      const candidates = need.position === BEYOND ? [] : rotation.filter(isUp)
      const attempt = (): Work<A, R> => {
        const replica = candidates.sort((a, b) => loadOf(a) - loadOf(b)).shift()
        if (!replica) return Effect.fail(new Behind())
        let admitted = false
        const admit: Admit = ({ session }) =>
          Effect.flatMap(admits(replica, session, need), (fits) => {
            admitted = fits
            return fits ? Exit.void : Exit.fail(new Behind())
          })
        // A replica that is merely full turns callers away, rather than passing its load to the primary.
        const movesOn = (error: unknown): boolean => !admitted && !(isConnectionPoolError(error) && isUp(replica))
        return Effect.catchIf(borrow(replica, admit, need), movesOn, attempt)
      }
      return attempt()
    })

  const getting =
    (site: Site | undefined): Borrow<LentPg, Scope.Scope> =>
    ({ get, settings }, admit) =>
      closeOnError(Effect.tap(get(site, settings.dropInTimeout), admit))

  /** A replica is often a moment behind, and then the quicker way than the queue of a full primary. */
  const whicheverComesFirst = (site: Site | undefined, need: Need): Getting => {
    const caughtUp = (pause: number): Getting =>
      catchAll(onReplica(need, getting(site)), () => Effect.delay(caughtUp(Math.min(2 * pause, CATCHING_UP)), pause))
    return Effect.raceFirst(Effect.interruptible(getting(site)(primary, anybody)), Effect.interruptible(caughtUp(2)))
  }

  const onBestServer = <A, R>(
    options: ReadOptions,
    site: Site | undefined,
    borrow: Borrow<A, R>,
    withLent: (lent: Getting) => Work<A, R>
  ): Work<A, R> =>
    Effect.flatMap(wanted(options), (need) =>
      catchAll(onReplica(need, borrow), (error) => {
        if (!(error instanceof Behind)) return Effect.fail(error)
        const isRace = need.position !== BEYOND && !hasRoom(primary)
        return isRace ? withLent(whicheverComesFirst(site, need)) : borrow(primary, anybody)
      })
    )

  return (options) => ({
    use: (site, f, alone) =>
      onBestServer(
        options,
        site,
        ({ use, readOf, settings }, admit, need) => {
          const read = alone && readOf(alone, (session) => need === undefined || !!isKnownToAdmit(session, need))
          return use(site, (lent) => Effect.flatMap(admit(lent), () => f(lent)), settings.dropInTimeout, read)
        },
        (lent) => Effect.scopedWith((scope) => Effect.flatMap(inScope(lent, scope), f))
      ),
    get: (site) => onBestServer(options, site, getting(site), (lent) => lent),
    isReadOnly: true,
    begin: (lent, terms) => {
      inReadOnlyTransaction.add(lent)
      return begin(lent, { ...terms, readOnly: true })
    },
    // On a replica too: it may be promoted at any moment.
    run: (lent, statement) =>
      liftsReadOnly(lent, statement.text)
        ? refuse(asksToWrite())
        : lent.run({ ...statement, readOnly: !(inReadOnlyTransaction.has(lent) && lent.session.inTransaction()) })
  })
}
