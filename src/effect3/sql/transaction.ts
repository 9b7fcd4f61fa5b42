// What Effect 3's client adds to session/transactions: the stock span, `SqlError`s, and the stock context tag.
import { TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import { Cause, Clock, Context, Effect, Exit, FiberRef, Tracer } from "effect"
import type { Site } from "../../diagnostics/site.js"
import type { LentConnection } from "../../session/LentConnection.js"
import { currentSavepoint, insideSavepoint, type Savepoint } from "../../session/transactions/Savepoints.js"
import { runNested, runOutermost, type Reporter } from "../../session/transactions/transaction.js"
import type { Terms } from "../../session/Wire.js"
import type { Backend } from "../../sql/Backend.js"
import { type Fiber, withFiber } from "../fibers.js"
import { withClientSpan } from "./withClientSpan.js"

const message =
  "A statement for another SQL client was run inside this client's transaction, and would have reached the " +
  "wrong database. Run it outside withTransaction, or open that client's transaction first."
const refusal = Effect.failSync(() => new SqlError({ message }))

/**
 * `@effect/sql` keeps the transactions of all clients under one tag, and `SqlResolver` carries only that tag into its
 * batches, so ours must live there too. The entries form a chain, in which each of our clients looks for its own. A
 * stock client takes the entry for a connection, so its statements are passed on to a stock transaction further out.
 */
class Entry implements Connection {
  constructor(
    readonly backend: Backend<SqlError>,
    readonly lent: LentConnection,
    readonly savepoint: Savepoint | undefined,
    readonly outer: Connection | undefined
  ) {}

  execute: Connection["execute"] = (...args) => this.outer?.execute(...args) ?? refusal
  executeRaw: Connection["executeRaw"] = (...args) => this.outer?.executeRaw(...args) ?? refusal
  executeValues: Connection["executeValues"] = (...args) => this.outer?.executeValues(...args) ?? refusal
  executeUnprepared: Connection["execute"] = (...args) => this.outer?.executeUnprepared(...args) ?? refusal
  executeStream: Connection["executeStream"] = (...args) => this.outer?.executeStream(...args) ?? refusal
}

type Innermost = Context.Tag.Service<typeof TransactionConnection> | undefined

const innermostOf = (fiber: Fiber): Innermost =>
  fiber.currentContext.unsafeMap.get(TransactionConnection.key) as Innermost

/** This client's innermost transaction, if the fiber is in one. */
export const transactionOf = (backend: Backend<SqlError>, fiber: Fiber): Entry | undefined => {
  let entry = innermostOf(fiber)?.[0]
  while (entry instanceof Entry && entry.backend !== backend) entry = entry.outer
  return entry instanceof Entry ? entry : undefined
}

/** Runs `effect` in a transaction, or under a savepoint when this client already has one. */
export const transact = <A, E, R>(
  backend: Backend<SqlError>,
  spanAttributes: ReadonlyArray<readonly [string, unknown]>,
  site: Site | undefined,
  effect: Effect.Effect<A, E, R>,
  terms: Terms
): Effect.Effect<A, E | SqlError, R> =>
  withFiber((fiber, interruptible) =>
    withClientSpan<A, E | SqlError, R>(fiber, interruptible, "sql.transaction", (span) => {
      for (const [key, value] of spanAttributes) span.attribute(key, value)
      const clock = Context.get(fiber.currentDefaultServices, Clock.Clock)
      const { toSqlError } = backend
      const outer = transactionOf(backend, fiber)
      const reporter: Reporter<SqlError> = {
        toError: toSqlError,
        addRollbackError: (cause, error) => Cause.sequential(cause, Cause.fail(toSqlError(error))),
        beforeEnd: (end) =>
          span.event(`db.transaction.${outer && end === "commit" ? "savepoint" : end}`, clock.unsafeCurrentTimeNanos())
      }
      const bodyOn = (lent: LentConnection, savepoint?: Savepoint): Effect.Effect<A, E, R> => {
        const [innermost, depth = -1] = innermostOf(fiber) ?? []
        const entry = new Entry(backend, lent, savepoint, innermost)
        const context = Context.add(fiber.currentContext, TransactionConnection, [entry, depth + 1])
        return Effect.locally(effect, FiberRef.currentContext, Context.add(context, Tracer.ParentSpan, span))
      }
      if (outer) {
        const body = withFiber((inner) => bodyOn(outer.lent, currentSavepoint.get(inner)))
        // The stock client releases no savepoint, which on MySQL would fail after DDL. Only a release ends `readOnly`.
        const nested = runNested(outer.lent, terms, body, reporter, terms.readOnly === true)
        // A resolver's batch may run on a fiber outside `outer`, which would wait for `outer` to end.
        return insideSavepoint(outer.savepoint, nested)
      }

      const route = backend.routeFor(fiber)
      let borrowed = false
      const loan = route.use(site, (lent) => {
        borrowed = true
        return runOutermost(lent, terms, bodyOn(lent), reporter, route.begin)
      })
      // Only the borrow's own failure is wrapped. A pool error from the body is the user's, and passes unchanged.
      return Effect.catchAllCause(loan, (cause) =>
        Exit.failCause(borrowed ? cause : Cause.map(cause, toSqlError))
      ) as Effect.Effect<A, E | SqlError, R>
    })
  )
