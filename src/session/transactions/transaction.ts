// A transaction with options, from top to bottom. The SQL clients run their own, and share the parts.
import { type Cause, Effect, Exit, Random } from "effect"
import { catchCause, errorsOf, type Fiber, hasInterrupts, makeLocal, makeSemaphore, type Semaphore } from "#effect"
import { withFiber } from "#effect"
import { property } from "../../diagnostics/words.js"
import type { Local } from "../../effect/shapes.js"
import { choice, count, read } from "../../options/rules.js"
import { findInside } from "../../pool/errors.js"
import { awaiting } from "../../pool/fibers.js"
import { handlesAround } from "../../pool/lineage.js"
import { readOptions } from "../../pool/readOptions.js"
import { LentConnection } from "../LentConnection.js"
import { Names } from "../statements/Names.js"
import { type QueryError, refused } from "../QueryError.js"
import type { SessionContext } from "../Session.js"
import type { Isolation, Terms, Wire } from "../Wire.js"

export interface TransactionOptions {
  /** Default: the server's. */
  readonly isolation?: Isolation | undefined
  readonly readOnly?: boolean | undefined
  /** How often it is run again after a serialization failure or a deadlock. Default: 0. */
  readonly retries?: number | undefined
}

/** The weakest comes first. */
const isolations = ["read committed", "repeatable read", "serializable"] as const
const FIRST_PAUSE = 10
const LONGEST_PAUSE = 1_000
/** The last is MariaDB's, under `innodb_snapshot_isolation`. */
const conflicts = new Set<unknown>(["40001", "40P01", "ER_LOCK_DEADLOCK", "ER_CHECKREAD"])

/** Throws `PoolConfigError`. */
export const readTerms = (options: TransactionOptions = {}): Terms & { readonly retries: number } =>
  readOptions({}, () => ({
    isolation: read("isolation", options.isolation, {
      ...choice<Isolation | undefined>(...isolations),
      fallback: undefined
    }),
    readOnly: read("readOnly", options.readOnly, choice(false, true)),
    retries: read("retries", options.retries, count(0, 0))
  }))

const isConflict = (cause: Cause.Cause<unknown>): boolean =>
  !hasInterrupts(cause) &&
  errorsOf(cause).some((error) => findInside(error, (it) => conflicts.has(property(it, "code"))))

/** The connection goes back for each pause, whose random length keeps two rivals from meeting again. */
export const retrying = <A, E, R>(
  attempt: Effect.Effect<A, E, R>,
  retries: number,
  longest = FIRST_PAUSE
): Effect.Effect<A, E, R> => {
  if (retries === 0) return attempt
  const pause = Effect.flatMap(Random.next, (random) => Effect.sleep(random * longest))
  return catchCause(attempt, (cause) =>
    isConflict(cause)
      ? Effect.flatMap(pause, () => retrying(attempt, retries - 1, Math.min(2 * longest, LONGEST_PAUSE)))
      : Effect.failCause(cause)
  )
}

/** Sends BEGIN. On PostgreSQL it goes in the same write as the first statement, so there is nothing to wait for. */
export const sendBegin = (lent: LentConnection, terms: Terms): Effect.Effect<unknown, QueryError> => {
  const { wire } = lent.session
  if (wire.beginLater) {
    if (!lent.revoked) wire.beginLater(terms)
    return Exit.void
  }
  const begin = lent.run({ text: terms.readOnly ? "START TRANSACTION READ ONLY" : "BEGIN" })
  if (!terms.isolation) return begin
  return Effect.andThen(lent.run({ text: `SET TRANSACTION ISOLATION LEVEL ${terms.isolation}` }), begin)
}

/** Opens a transaction that nested ones will join. */
export const begin = (lent: LentConnection, terms: Terms): Effect.Effect<unknown, QueryError> => {
  lent.enterTransaction(terms)
  return sendBegin(lent, terms)
}

/** Runs `body` and then `commit`, or else `rollBack`, whose own failure says less than the first. */
const enclose = <A, E, R>(
  begin: Effect.Effect<unknown, QueryError>,
  body: Effect.Effect<A, E, R>,
  commit: Effect.Effect<unknown, QueryError>,
  rollBack: (interrupted: boolean) => Effect.Effect<unknown, QueryError>
): Effect.Effect<A, E | QueryError, R> =>
  Effect.andThen(
    begin,
    Effect.onError(
      Effect.tap(body, () => commit),
      (cause) => Effect.exit(rollBack(hasInterrupts(cause)))
    )
  )

/** A transaction or savepoint. Those inside it take turns, since to roll one back would undo the other's work too. */
interface Level {
  readonly lent: LentConnection
  readonly turns: Semaphore
  /** Shared by all the levels of a loan. */
  readonly names: Names
  readonly outer: Level | undefined
}

const currentLevel: Local<Level, Fiber> = makeLocal("effect-connection-pool/Savepoint")
const outermost = new WeakMap<LentConnection, Level>()

const levelOf = (lent: LentConnection, fiber: Fiber): Level => {
  let level = currentLevel.get(fiber)
  while (level && level.lent !== lent) level = level.outer
  if (!level && !outermost.has(lent))
    outermost.set(lent, { lent, turns: makeSemaphore(1), names: new Names("effect_connection_pool"), outer: undefined })
  return level ?? outermost.get(lent)!
}

/** A nested transaction has the terms of the one round it, which may be stricter than it asks for. */
const checkNested = (lent: LentConnection, { isolation, readOnly }: Terms): Effect.Effect<void, QueryError> =>
  Effect.gen(function* () {
    const { dialect } = lent.session.context
    if (readOnly && !lent.terms?.readOnly && dialect.syntax === "mysql") {
      return yield* Effect.fail(refused("On MySQL a nested transaction cannot be read-only unless the outer one is."))
    }
    if (!isolation) return
    const ask = awaiting(() => lent.session.ask(dialect.isolationSql)) as Effect.Effect<Array<string>, QueryError>
    const given = lent.terms?.isolation ?? (yield* ask).at(-1)!.toLowerCase().replace("-", " ")
    if (isolations.indexOf(given as Isolation) >= isolations.indexOf(isolation)) return
    const advice = "Give that isolation to the outermost one."
    yield* Effect.fail(refused(`A nested transaction cannot be ${isolation} inside one that is ${given}. ${advice}`))
  })

const underSavepoint = <A, E, R>(
  lent: LentConnection,
  terms: Terms,
  body: Effect.Effect<A, E, R>,
  names: Names,
  name: string
): Effect.Effect<A, E | QueryError, R> => {
  const narrows = terms.readOnly && lent.session.context.dialect.syntax === "postgres"
  const narrow = narrows ? lent.run({ text: "SET TRANSACTION READ ONLY" }) : Exit.void
  const release = { text: `RELEASE ${name}` }
  const undoing = [{ text: `ROLLBACK TO ${name}` }, release]
  // These must not be dropped, or the outer transaction would commit its work. An interrupted caller does not wait.
  const rollBack = (interrupted: boolean): Effect.Effect<unknown, QueryError> =>
    interrupted
      ? Effect.sync(() => lent.revoked || undoing.forEach((statement) => lent.session.post(statement)))
      : Effect.forEach(undoing, (statement) => lent.run(statement))
  const begin = Effect.andThen(checkNested(lent, terms), lent.run({ text: name }))
  const inside = currentLevel.update(body, (outer) => ({ lent, turns: makeSemaphore(1), names, outer }))
  const commit = Effect.uninterruptible(lent.run(release))
  return lent.savepoints.watch(enclose(begin, Effect.andThen(narrow, inside), commit, rollBack))
}

/** Runs `body` under a savepoint. */
export const nested = <A, E, R>(
  lent: LentConnection,
  terms: Terms,
  body: Effect.Effect<A, E, R>
): Effect.Effect<A, E | QueryError, R> =>
  withFiber((fiber) => {
    const { turns, names } = levelOf(lent, fiber)
    const whole = Effect.acquireUseRelease(
      Effect.sync(() => names.take()),
      (name) => underSavepoint(lent, terms, body, names, `SAVEPOINT ${name}`),
      (name) => Effect.sync(() => names.giveBack(name))
    )
    return turns.withPermits(1)(whole)
  })

type Use<W extends Wire, X> = <A, E, R>(
  f: (lent: LentConnection<W>) => Effect.Effect<A, E, R>
) => Effect.Effect<A, E | X, R>

/** A pool's `transaction`. Inside another on the same pool it is a savepoint, and leaves retries to that one. */
export const transact = <W extends Wire, X, A, E, R>(
  context: SessionContext<W>,
  use: Use<W, X>,
  f: (lent: LentConnection<W>) => Effect.Effect<A, E, R>,
  options: TransactionOptions | undefined
): Effect.Effect<A, E | X | QueryError, R> =>
  withFiber<A, E | X | QueryError, R>((fiber) => {
    const terms = readTerms(options)
    const isOurs = (it: unknown): it is LentConnection<W> =>
      it instanceof LentConnection && it.session.context === context && it.terms !== undefined
    const open = handlesAround(fiber).find(isOurs)
    if (open)
      return nested(
        open,
        terms,
        Effect.suspend(() => f(open))
      )
    // After an interruption the pool rolls back, so that the caller need not wait.
    const attempt = use((lent) =>
      enclose(
        begin(lent, terms),
        Effect.suspend(() => f(lent)),
        lent.run({ text: "COMMIT", last: true }),
        (interrupted) => (interrupted ? Exit.void : lent.run({ text: "ROLLBACK", last: true }))
      )
    )
    return retrying(attempt, terms.retries)
  })
