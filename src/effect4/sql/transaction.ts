// Effect 4's `afterCommit` and spans live in private state of its `withTransaction`, so that function has to run the
// transaction. These hooks give it the steps from session/transactions.
import { Context, Effect, Exit } from "effect"
import { Reactivity } from "effect/reactivity/Reactivity"
import * as SqlClient from "effect/sql/SqlClient"
import { isSqlError, type SqlError } from "effect/sql/SqlError"
import type { Site } from "../../diagnostics/site.js"
import type { LentConnection } from "../../session/LentConnection.js"
import { connectionLost } from "../../session/QueryError.js"
import { afterRollback } from "../../session/statements/outcome.js"
import { applyNestedTerms, commit, type Restore, rollBack } from "../../session/transactions/transaction.js"
import type { Terms } from "../../session/Wire.js"
import type { Route } from "../../session/Route.js"
import { enclosingLoan, enterLoan } from "../lineage.js"
import { type Backend4, Connection } from "./Connection.js"

type AnyEffect = Effect.Effect<unknown, unknown, unknown>

interface Call {
  readonly site: Site | undefined
  readonly terms: Terms
}

/** Carries the caller's line and options through the stock code, which has no parameters for them, to our hooks. */
export const CurrentCall = Context.Reference<Call>("effect-connection-pool/Call", {
  defaultValue: () => ({ site: undefined, terms: {} })
})

/** The connection that the stock code passes to each hook, with the state of its transaction. */
class TransactionConnection extends Connection {
  restore: Restore = (effect) => effect

  constructor(
    backend: Backend4,
    readonly route: Route,
    site: Site | undefined,
    readonly lent: LentConnection,
    readonly terms: Terms,
    /** Something is to run after the commit, so even an interrupted caller must wait for the server's answer. */
    public hasAfterCommit: boolean
  ) {
    super(backend, route, site, lent)
  }
}

const ours = (connection: object): TransactionConnection => connection as TransactionConnection

/** On MySQL this statement only configures the next transaction, so a BEGIN must follow it. */
const setTransaction = /^\s*set\s+transaction\b/i

export const transactionHooks = (backend: Backend4): Partial<SqlClient.SqlClient.MakeOptions> => {
  const { toSqlError } = backend
  const asHook = (step: Effect.Effect<unknown, unknown>): Effect.Effect<void, SqlError> =>
    Effect.mapBoth(step, { onFailure: toSqlError, onSuccess: () => undefined })
  return {
    transactionAcquirer: Effect.withFiber((fiber) => {
      const route = backend.routeFor(fiber)
      const { site, terms } = fiber.getRef(CurrentCall)
      // `Reactivity` defers its invalidations until after the commit.
      const hasAfterCommit = Context.getOrUndefined(fiber.context, Reactivity) !== undefined
      return Effect.mapBoth(route.get(site, true), {
        onFailure: toSqlError,
        onSuccess: (lent) => new TransactionConnection(backend, route, site, lent, terms, hasAfterCommit)
      })
    }),
    // `text` is the user's own `BeginTransaction` statement, if there is one.
    begin: (connection, text, restore) => {
      const { lent, route, terms } = ours(connection)
      ours(connection).restore = restore
      lent.enterTransaction(terms)
      if (text === undefined) return asHook(restore(route.begin(lent, terms)))
      const own = route.run(lent, { text })
      const needsBegin = lent.session.context.dialect.syntax === "mysql" && setTransaction.test(text)
      return asHook(restore(needsBegin ? Effect.andThen(own, route.begin(lent, {})) : own))
    },
    commit: (connection) => {
      const { lent, restore, hasAfterCommit } = ours(connection)
      return asHook(hasAfterCommit ? commit(lent) : restore(commit(lent)))
    },
    // A failure is dropped, because the stock code would turn it into a defect.
    rollback: (connection) => {
      const { lent, restore } = ours(connection)
      return Effect.asVoid(Effect.exit(restore(rollBack(lent))))
    },
    isTransaction: (connection) => {
      const { failure } = ours(connection).lent.session
      return !failure || toSqlError(connectionLost(failure.cause, "not-sent"))
    },
    releaseSavepoint: (name) => `RELEASE SAVEPOINT ${name}`
  }
}

/** The connection of a transaction. Fails if that has ended, as it has for a fiber that outlives it. */
export const lentOf = (transaction: SqlClient.TransactionConnection.Service): Effect.Effect<LentConnection, SqlError> =>
  Effect.map(SqlClient.activeTransactionConnection(transaction), (connection) => ours(connection).lent)

/** A statement that timed out may have run. Once its whole transaction is rolled back, its error is safe to retry. */
const markRolledBack = ({ toSqlError }: Backend4, lent: LentConnection, body: AnyEffect): AnyEffect => {
  const undone = (error: unknown): unknown => isSqlError(error) && afterRollback(error.reason.cause, lent.session)
  return Effect.catchIf(
    body,
    (error) => Boolean(undone(error)),
    (error) => Effect.fail(toSqlError(undone(error)))
  )
}

/** The stock members from before we replaced them. */
type Stock = Pick<SqlClient.SqlClient, "withTransaction" | "afterCommit" | "transactionService">

export const transact = (backend: Backend4, stock: Stock, call: Call, effect: AnyEffect): AnyEffect => {
  const body = Effect.withFiber((fiber) => {
    const [connection, depth] = Context.getUnsafe(fiber.context, stock.transactionService)
    const { lent } = ours(connection)
    const work =
      depth === 0
        ? markRolledBack(backend, lent, effect)
        : Effect.andThen(Effect.mapError(applyNestedTerms(lent, call.terms), backend.toSqlError), effect)
    // The stock code drops the context in which the loan was made, and fibers forked by the body must know of the loan.
    const loan = enclosingLoan(fiber)
    return Effect.andThen((loan && enterLoan(fiber, loan)) ?? Exit.void, work)
  })
  const whole = Effect.provideService(stock.withTransaction(body), CurrentCall, call)
  return Effect.withFiber((fiber) => {
    const [outer] = Context.getOrUndefined(fiber.context, stock.transactionService) ?? []
    return outer ? ours(outer).lent.savepoints.nest(() => whole) : whole
  })
}

export const afterCommit = <R>(stock: Stock, effect: Effect.Effect<void, never, R>): Effect.Effect<void, never, R> =>
  Effect.withFiber((fiber) => {
    const [connection] = Context.getOrUndefined(fiber.context, stock.transactionService) ?? []
    if (connection) ours(connection).hasAfterCommit = true
    return stock.afterCommit(effect)
  })
