import type { SqlError } from "@effect/sql/SqlError"
import { Cause, Clock, Context, Effect, Exit, FiberRef, Tracer } from "effect"
import type { Site } from "../../diagnostics/site.js"
import type { LentConnection } from "../../session/LentConnection.js"
import type { Terms } from "../../session/Wire.js"
import type { Backend } from "../../sql/Backend.js"
import type { Fiber } from "../fibers.js"
import { addTransaction, findTransaction } from "./transactionContext.js"

interface Transaction {
  readonly lent: LentConnection
  readonly depth: number
  /** Transactions nested side by side run one at a time: rolling one back would undo the other's work too. */
  siblings?: Effect.Semaphore
}

export const transactionOf = (backend: Backend<SqlError>, fiber: Fiber): Transaction | undefined =>
  findTransaction(fiber.currentContext, backend) as Transaction | undefined

/** Runs `effect` in a transaction, or under a savepoint when this client already has one. */
export const transact = <A, E, R>(
  backend: Backend<SqlError>,
  spanAttributes: ReadonlyArray<readonly [string, unknown]>,
  site: Site | undefined,
  effect: Effect.Effect<A, E, R>,
  terms: Terms
): Effect.Effect<A, E | SqlError, R> =>
  Effect.useSpan("sql.transaction", { kind: "client", captureStackTrace: false }, (span) =>
    Effect.withFiberRuntime<A, E | SqlError, R>((fiber) => {
      for (const [key, value] of spanAttributes) span.attribute(key, value)
      const clock = Context.get(fiber.currentDefaultServices, Clock.Clock)
      const route = backend.routeFor(fiber)
      const { toSqlError } = backend
      const failAsSqlError = (error: unknown): Exit.Exit<never, SqlError> => Exit.fail(toSqlError(error))

      const enter = (lent: LentConnection, depth: number): Effect.Effect<A, E | SqlError, R> => {
        const savepoint = `SAVEPOINT effect_sql_${depth}`
        const context = addTransaction(fiber.currentContext, backend, { lent, depth })
        const body = Effect.locally(effect, FiberRef.currentContext, Context.add(context, Tracer.ParentSpan, span))

        return Effect.uninterruptibleMask((restore) => {
          // An interrupted caller returns at once. What it has sent runs to its end, and the pool rolls back the rest.
          const commit = (value: A): Effect.Effect<A, SqlError> => {
            span.event(depth > 0 ? "db.transaction.savepoint" : "db.transaction.commit", clock.unsafeCurrentTimeNanos())
            if (depth > 0) return Exit.succeed(value)
            return Effect.matchEffect(restore(lent.run({ text: "COMMIT", last: true })), {
              onFailure: failAsSqlError,
              onSuccess: () => Exit.succeed(value)
            })
          }
          const rollBack = (cause: Cause.Cause<E>): Effect.Effect<never, E | SqlError> => {
            span.event("db.transaction.rollback", clock.unsafeCurrentTimeNanos())
            const statement = depth > 0 ? { text: `ROLLBACK TO ${savepoint}` } : { text: "ROLLBACK", last: true }
            if (Cause.isInterruptedOnly(cause)) {
              if (depth > 0 && !lent.revoked) lent.session.post(statement)
              return Exit.failCause(cause)
            }
            // A savepoint's rollback must not be dropped, or the outer transaction would commit its work.
            return Effect.matchEffect(depth > 0 ? lent.run(statement) : restore(lent.run(statement)), {
              onFailure: (error) => Exit.failCause(Cause.sequential(cause, Cause.fail(toSqlError(error)))),
              onSuccess: () => Exit.failCause(cause)
            })
          }
          const run = Effect.matchCauseEffect(restore(body), { onFailure: rollBack, onSuccess: commit })
          const begin = depth > 0 ? lent.run({ text: savepoint }) : route.begin(lent, terms)
          if (begin === Exit.void) return run
          return Effect.matchEffect(restore(begin), { onFailure: failAsSqlError, onSuccess: () => run })
        })
      }

      const outer = transactionOf(backend, fiber)
      if (outer) {
        outer.siblings ??= Effect.unsafeMakeSemaphore(1)
        return outer.siblings.withPermits(1)(outer.lent.savepoints.watch(enter(outer.lent, outer.depth + 1)))
      }
      // A pool error from the body is the user's own, and passes through as it is.
      let borrowed = false
      const loan = route.use(site, (lent) => {
        borrowed = true
        return enter(lent, 0)
      })
      return Effect.catchAllCause(loan, (cause) =>
        Exit.failCause(borrowed ? cause : Cause.map(cause, toSqlError))
      ) as Effect.Effect<A, E | SqlError, R>
    })
  )
