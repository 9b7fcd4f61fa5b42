// Transactions and savepoints, for the pools and the SQL clients. `enclose` decides between commit and rollback.
import { type Cause, Effect, Exit } from "effect"
import { hasDies, hasFails, withFiber } from "#effect"
import { checkOwnOptions } from "../../options/names.js"
import { choice, count, read } from "../../options/rules.js"
import { awaiting } from "../../pool/fibers.js"
import { handlesAround } from "../../pool/lineage.js"
import { readOptions } from "../../pool/readOptions.js"
import { LentConnection } from "../LentConnection.js"
import { type QueryError, refused } from "../QueryError.js"
import type { SessionContext } from "../Session.js"
import type { Isolation, Terms, Wire } from "../Wire.js"
import { retryConflicts } from "./retry.js"

export interface TransactionOptions {
  /** Default: the server's. */
  readonly isolation?: Isolation | undefined
  readonly readOnly?: boolean | undefined
  /** How often it is run again after a serialization failure or a deadlock. Default: 0. */
  readonly retries?: number | undefined
}

/** From the weakest to the strictest. */
const isolations = ["read committed", "repeatable read", "serializable"] as const

/** Checks the options, and throws `PoolConfigError` for a bad one. */
export const readTerms = (options: TransactionOptions | null = null): Terms & { readonly retries: number } =>
  readOptions({}, () => {
    checkOwnOptions("a transaction", options, ["isolation", "readOnly", "retries"])
    return {
      isolation: read("isolation", options?.isolation, {
        ...choice<Isolation | undefined>(...isolations),
        fallback: undefined
      }),
      readOnly: read("readOnly", options?.readOnly, choice(false, true)),
      retries: read("retries", options?.retries, count(0, 0))
    }
  })

type Step = Effect.Effect<unknown, QueryError>

/** On PostgreSQL, BEGIN goes in the same write as the first statement, so there is nothing to wait for. */
export const begin = (lent: LentConnection, terms: Terms): Step => {
  const { wire } = lent.session
  if (wire.beginLater) {
    if (!lent.revoked) wire.beginLater(terms)
    return Exit.void
  }
  const start = lent.run({ text: terms.readOnly ? "START TRANSACTION READ ONLY" : "BEGIN" })
  if (!terms.isolation) return start
  return Effect.andThen(lent.run({ text: `SET TRANSACTION ISOLATION LEVEL ${terms.isolation}` }), start)
}

// The loan ends after either of these. If one fails or its caller is interrupted, the pool rolls back what is open.
export const commit = (lent: LentConnection): Step => lent.run({ text: "COMMIT", last: true })
export const rollBack = (lent: LentConnection): Step => lent.run({ text: "ROLLBACK", last: true })

/**
 * Runs first under a nested transaction's savepoint. Isolation cannot change there, so it must be strict enough already.
 * PostgreSQL can turn read-only until the savepoint is released, and MySQL cannot.
 */
export const applyNestedTerms = (lent: LentConnection, { isolation, readOnly }: Terms): Step =>
  Effect.gen(function* () {
    const { dialect } = lent.session.context
    if (readOnly && dialect.syntax === "mysql" && !lent.terms?.readOnly) {
      return yield* Effect.fail(refused("On MySQL a nested transaction cannot be read-only unless the outer one is."))
    }
    if (isolation) {
      const ask = awaiting(() => lent.session.ask(dialect.isolationSql)) as Effect.Effect<Array<string>, QueryError>
      const outer = lent.terms?.isolation ?? (yield* ask).at(-1)!.toLowerCase().replace("-", " ")
      if (isolations.indexOf(outer as Isolation) < isolations.indexOf(isolation)) {
        const problem = `A nested transaction cannot be ${isolation} inside one that is ${outer}.`
        return yield* Effect.fail(refused(`${problem} Give that isolation to the outermost one.`))
      }
    }
    if (readOnly && dialect.syntax === "postgres") yield* lent.run({ text: "SET TRANSACTION READ ONLY" })
  })

/** How one API reports a transaction to its users. `X` is its type of error. */
export interface Reporter<X> {
  /** For the errors of BEGIN, COMMIT and the like. The body's own errors pass unchanged. */
  readonly toError: (error: QueryError) => X
  /** What to fail with when the body has failed and then its rollback has too. */
  readonly addRollbackError: <E>(cause: Cause.Cause<E>, error: QueryError) => Cause.Cause<E | X>
  readonly beforeEnd?: (end: "commit" | "rollback") => void
}

/** Makes a step as interruptible as the transaction's caller was. */
export type Restore = <A, E>(effect: Effect.Effect<A, E>) => Effect.Effect<A, E>

/** What differs between a transaction and a savepoint. */
interface Steps {
  readonly begin: Step
  readonly commit: (restore: Restore) => Step
  readonly rollBack: (restore: Restore) => Step
  /** Takes the place of `rollBack` for an interrupted caller, who does not wait for the server. */
  readonly abandon?: () => void
}

const enclose = <A, E, R, X>(
  steps: Steps,
  body: Effect.Effect<A, E, R>,
  reporter: Reporter<X>
): Effect.Effect<A, E | X, R> =>
  Effect.uninterruptibleMask((restore) => {
    const fail = (error: QueryError): Exit.Exit<never, X> => Exit.fail(reporter.toError(error))
    const onSuccess = (value: A): Effect.Effect<A, X> => {
      reporter.beforeEnd?.("commit")
      return Effect.matchEffect(steps.commit(restore), { onFailure: fail, onSuccess: () => Exit.succeed(value) })
    }
    const onFailure = (cause: Cause.Cause<E>): Effect.Effect<never, E | X> => {
      reporter.beforeEnd?.("rollback")
      const isInterruption = !hasFails(cause) && !hasDies(cause)
      if (isInterruption) {
        steps.abandon?.()
        return Exit.failCause(cause)
      }
      return Effect.matchEffect(steps.rollBack(restore), {
        onFailure: (error) => Exit.failCause(reporter.addRollbackError(cause, error)),
        onSuccess: () => Exit.failCause(cause)
      })
    }
    const run = Effect.matchCauseEffect(restore(body), { onFailure, onSuccess })
    if (steps.begin === Exit.void) return run
    return Effect.matchEffect(restore(steps.begin), { onFailure: fail, onSuccess: () => run })
  })

/** Runs `body` in a transaction that takes up the rest of the loan. `open` is `begin`, or a variant of it. */
export const runOutermost = <A, E, R, X>(
  lent: LentConnection,
  terms: Terms,
  body: Effect.Effect<A, E, R>,
  reporter: Reporter<X>,
  open = begin
): Effect.Effect<A, E | X, R> => {
  lent.enterTransaction(terms)
  const steps: Steps = {
    begin: open(lent, terms),
    commit: (restore) => restore(commit(lent)),
    rollBack: (restore) => restore(rollBack(lent))
  }
  return enclose(steps, body, reporter)
}

/** Runs `body` in a nested transaction. Unless it `releases` its savepoint, that stays until the outer one ends. */
export const runNested = <A, E, R, X>(
  lent: LentConnection,
  terms: Terms,
  body: Effect.Effect<A, E, R>,
  reporter: Reporter<X>,
  releases = true
): Effect.Effect<A, E | X, R> =>
  lent.savepoints.nest((name) => {
    const release = releases ? [`RELEASE SAVEPOINT ${name}`] : []
    const undo = [`ROLLBACK TO SAVEPOINT ${name}`, ...release]
    const runAll = (texts: Array<string>): Step => Effect.forEach(texts, (text) => lent.run({ text }))
    // No interruption may drop the rollback, or the outer transaction would commit this one's work.
    const steps: Steps = {
      begin: lent.run({ text: `SAVEPOINT ${name}` }),
      // PostgreSQL refuses RELEASE if the body has caught an error. The rollback then rescues the outer transaction.
      commit: () => Effect.onError(runAll(release), () => Effect.exit(runAll(undo))),
      rollBack: () => runAll(undo),
      abandon: () => {
        if (!lent.revoked) for (const text of undo) lent.session.post({ text })
      }
    }
    const applyTerms = Effect.mapError(applyNestedTerms(lent, terms), reporter.toError)
    return enclose(steps, Effect.andThen(applyTerms, body), reporter)
  })

/** The pools fail with a plain `QueryError`, and after a failed rollback with the body's error alone. */
const poolReporter: Reporter<QueryError> = { toError: (error) => error, addRollbackError: (cause) => cause }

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
    const body = (lent: LentConnection<W>): Effect.Effect<A, E, R> => Effect.suspend(() => f(lent))
    const hasTransaction = (handle: unknown): handle is LentConnection<W> =>
      handle instanceof LentConnection && handle.session.context === context && handle.terms !== undefined
    const outer = handlesAround(fiber).find(hasTransaction)
    if (outer) return runNested(outer, terms, body(outer), poolReporter)
    const attempt = use((lent) => runOutermost(lent, terms, body(lent), poolReporter))
    return retryConflicts(attempt, terms.retries)
  })
