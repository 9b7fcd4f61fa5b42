// The public `transaction` and `connection` of `PgSql` and `MysqlSql`.
import { Effect, type Scope } from "effect"
import { withFiber } from "#effect"
import { currentReadOptions, forTransaction } from "../cluster/readOnly.js"
import { captureSite, type Site } from "../diagnostics/site.js"
import type { LentConnection } from "../session/LentConnection.js"
import { retryConflicts } from "../session/transactions/retry.js"
import { readTerms, type TransactionOptions } from "../session/transactions/transaction.js"
import { currentSettings } from "../session/settings/withSettings.js"
import { type Borrowers, borrowersOf, SITE_DEPTH } from "./withSites.js"

export interface Transaction<Failure, Client> {
  <A, E, R>(effect: Effect.Effect<A, E, R>, options?: TransactionOptions): Effect.Effect<A, E | Failure, R | Client>
  (options?: TransactionOptions): <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E | Failure, R | Client>
}

const borrowersIn = <R>(client: Effect.Effect<object, never, R>): Effect.Effect<Borrowers, never, R> =>
  Effect.flatMap(client, (sql) => {
    const found = borrowersOf.get(sql)
    return found
      ? Effect.succeed(found)
      : Effect.die(new Error("This SQL client is a stock one. Provide this library's layer."))
  })

export const transactionOn = <Failure, Client>(
  client: Effect.Effect<object, never, Client>
): Transaction<Failure, Client> => {
  const run = (site: Site, effect: Effect.Effect<unknown, unknown, unknown>, options?: TransactionOptions): unknown =>
    Effect.flatMap(borrowersIn(client), ({ backend, transact, lentIn }) => {
      const terms = readTerms(options)
      const at = backend.running.settings.captureSites ? site : undefined
      const once = transact(at, effect, terms)
      const attempt = terms.isolation ? currentReadOptions.update(once, (it) => forTransaction(it, terms)) : once
      return Effect.flatMap(withFiber(lentIn), (outer) => (outer ? attempt : retryConflicts(attempt, terms.retries)))
    })
  return ((first: unknown, options?: TransactionOptions) => {
    const site = captureSite(SITE_DEPTH)
    return Effect.isEffect(first)
      ? run(site, first, options)
      : (effect: typeof Effect.void) => run(site, effect, first as TransactionOptions)
  }) as Transaction<Failure, Client>
}

export const connectionOn = <Connection, Failure, Client>(
  client: Effect.Effect<object, never, Client>
): Effect.Effect<Connection, Failure, Client | Scope.Scope> => {
  const at = (site: Site): Effect.Effect<unknown, unknown, Client | Scope.Scope> =>
    Effect.flatMap(borrowersIn(client), ({ backend, lentIn }) =>
      withFiber((fiber) => {
        const route = backend.routeFor(fiber)
        const borrow = Effect.mapError(
          route.get(backend.running.settings.captureSites ? site : undefined),
          backend.toSqlError
        )
        const lent = Effect.flatMap(lentIn(fiber), (open) => (open ? Effect.succeed(open) : borrow))
        return Effect.map(lent, (lent: LentConnection) =>
          lent.view(currentSettings.get(fiber), route.isReadOnly === true)
        )
      })
    )
  const connection = Effect.suspend(() => at(captureSite(SITE_DEPTH)))
  // `connection` is a constant, so no call shows the user's line. But `yield*` calls its iterator from that line.
  const iterate = (): unknown => at(captureSite(1))[Symbol.iterator]()
  return Object.assign(connection, { [Symbol.iterator]: iterate }) as Effect.Effect<
    Connection,
    Failure,
    Client | Scope.Scope
  >
}
