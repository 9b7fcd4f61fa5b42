// The stock client runs the transaction, with its spans, savepoints and `afterCommit`. These are its hooks.
import { Context, Effect, Exit } from "effect"
import { Reactivity } from "effect/reactivity/Reactivity"
import * as SqlClient from "effect/sql/SqlClient"
import { isSqlError, type SqlError } from "effect/sql/SqlError"
import type { Site } from "../../diagnostics/site.js"
import type { LentConnection } from "../../session/LentConnection.js"
import { afterRollback } from "../../session/statements/outcome.js"
import { connectionLost } from "../../session/QueryError.js"
import type { Terms } from "../../session/Wire.js"
import type { Route } from "../../sql/Backend.js"
import { enclosingLoan, enterLoan } from "../lineage.js"
import { type Backend4, Connection } from "./Connection.js"

type Restore = <A, E>(effect: Effect.Effect<A, E>) => Effect.Effect<A, E>
type Level = SqlClient.TransactionConnection.Service

interface Transaction {
  readonly lent: LentConnection
  readonly route: Route
  readonly terms: Terms
  /** Makes a wait as interruptible as the caller was. */
  restore: Restore
  /** Something is to run if it commits, so its caller has to stay for the answer. */
  isAwaited: boolean
}

interface Call {
  readonly site: Site | undefined
  readonly terms: Terms
}

/** How a transaction or a batch was asked for, for the stock code's calls to the hooks. */
export const CurrentCall = Context.Reference<Call>("effect-connection-pool/Call", {
  defaultValue: () => ({ site: undefined, terms: {} })
})

export interface Transactions {
  readonly hooks: Partial<SqlClient.SqlClient.MakeOptions>
  readonly lentIn: (level: Level) => Effect.Effect<LentConnection, SqlError>
  readonly transact: (
    stock: Pick<SqlClient.SqlClient, "withTransaction" | "transactionService">,
    call: Call,
    effect: Effect.Effect<unknown, unknown, unknown>
  ) => Effect.Effect<unknown, unknown, unknown>
  readonly afterCommit: (stock: SqlClient.SqlClient) => SqlClient.SqlClient["afterCommit"]
}

/** MySQL applies it to the next transaction, which is still to be begun. */
const setsNext = /^\s*set\s+transaction\b/i

export const transactions = (backend: Backend4): Transactions => {
  const { toSqlError } = backend
  const open = new WeakMap<object, Transaction>()
  const finished = (work: Effect.Effect<unknown, unknown>): Effect.Effect<void, SqlError> =>
    Effect.mapBoth(work, { onFailure: toSqlError, onSuccess: () => undefined })

  /** A statement that timed out may have run, so it can be repeated only along with its whole transaction. */
  const rollingBack = <A, R>(
    body: Effect.Effect<A, unknown, R>,
    lent: LentConnection
  ): Effect.Effect<A, unknown, R> => {
    const undone = (error: unknown): unknown => isSqlError(error) && afterRollback(error.reason.cause, lent.session)
    return Effect.catchIf(
      body,
      (error) => Boolean(undone(error)),
      (error) => Effect.fail(toSqlError(undone(error)))
    )
  }

  const hooks: Transactions["hooks"] = {
    transactionAcquirer: Effect.withFiber((fiber) => {
      const [route, { site, terms }] = [backend.routeFor(fiber), fiber.getRef(CurrentCall)]
      // The app's `Reactivity` puts its invalidations off until the commit.
      const isAwaited = Context.getOrUndefined(fiber.context, Reactivity) !== undefined
      return Effect.mapBoth(route.get(site, true), {
        onFailure: toSqlError,
        onSuccess: (lent) => {
          const connection = new Connection(backend, route, site, lent)
          open.set(connection, { lent, route, terms, restore: (effect) => effect, isAwaited })
          return connection
        }
      })
    }),
    begin: (connection, text, restore) => {
      const { lent, route, terms } = Object.assign(open.get(connection)!, { restore })
      lent.enterTransaction(terms)
      if (text === undefined) return finished(restore(route.begin(lent, terms)))
      const own = route.run(lent, { text })
      const isMysql = lent.session.context.dialect.syntax === "mysql"
      return finished(restore(isMysql && setsNext.test(text) ? Effect.andThen(own, route.begin(lent)) : own))
    },
    // An interrupted caller returns at once. What it has sent runs to its end, and the pool rolls back the rest.
    commit: (connection) => {
      const { lent, restore, isAwaited } = open.get(connection)!
      const commit = lent.run({ text: "COMMIT", last: true })
      return finished(isAwaited ? commit : restore(commit))
    },
    // The stock client would make a defect of a failure, though the pool rolls back in any case.
    rollback: (connection) => {
      const { lent, restore } = open.get(connection)!
      return Effect.asVoid(Effect.exit(restore(lent.run({ text: "ROLLBACK", last: true }))))
    },
    isTransaction: (connection) => {
      const { failure } = open.get(connection)!.lent.session
      return !failure || toSqlError(connectionLost(failure.cause, false))
    },
    releaseSavepoint: (name) => `RELEASE SAVEPOINT ${name}`
  }

  return {
    hooks,
    lentIn: (level) =>
      Effect.map(SqlClient.activeTransactionConnection(level), (connection) => open.get(connection)!.lent),
    transact: (stock, call, effect) => {
      // The stock client drops the context in which the loan was made, and the fibers forked inside must know of it.
      const body = Effect.withFiber((fiber) => {
        const loan = enclosingLoan(fiber)
        const [connection, depth] = Context.getUnsafe(fiber.context, stock.transactionService)
        const work = depth === 0 ? rollingBack(effect, open.get(connection)!.lent) : effect
        return Effect.andThen((loan && enterLoan(fiber, loan)) ?? Exit.void, work)
      })
      const whole = Effect.provideService(stock.withTransaction(body), CurrentCall, call)
      return Effect.withFiber((fiber) => {
        const [connection] = Context.getOrUndefined(fiber.context, stock.transactionService) ?? []
        return connection ? open.get(connection)!.lent.savepoints.watch(whole) : whole
      })
    },
    afterCommit:
      ({ afterCommit, transactionService }) =>
      (effect) =>
        Effect.withFiber((fiber) => {
          const [connection] = Context.getOrUndefined(fiber.context, transactionService) ?? []
          if (connection) open.get(connection)!.isAwaited = true
          return afterCommit(effect)
        })
  }
}
