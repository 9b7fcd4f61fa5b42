import { PgClient } from "@effect/sql-pg/PgClient"
import { Context, Effect, Function, type Layer, type Scope, Stream } from "effect"
import { type ConfigError, isStream, layerUnwrap } from "#effect"
import type * as Client from "#effect/sql/postgres"
import { PgPool } from "./PgPool.js"
import { lazily } from "./pool/fibers.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { layerFromConfig } from "./pool/readOptions.js"
import { applyWrapper } from "./pool/wrappers.js"
import type { PgBackend } from "./sql/postgres/backend.js"
import type { ChannelEvent } from "./cluster/notifications.js"
import { currentReadOptions, insideReadOnly, type ReadOptions } from "./cluster/readOnly.js"
import type { PgConnection } from "./postgres/start.js"
import { connectionOn, type Transaction, transactionOn } from "./sql/transaction.js"

export type { TransactionOptions } from "./session/transactions/transaction.js"
export { isWriteToken } from "./cluster/readOnly.js"
export { withLane } from "./pool/withLane.js"
export { sandbox } from "./session/sandbox/tests.js"
export { withSettings } from "./session/settings/withSettings.js"
export type { Options } from "#effect/sql/postgres"
export { unwrapPoolError } from "./sql/unwrapPoolError.js"
export type { ChannelEvent, ReadOptions }

/** What `layer` provides. */
export type Services = PgClient | Client.SqlClient | PgPool

const client = lazily(() => import("#effect/sql/postgres"))
const backends = new WeakMap<PgClient, PgBackend<Client.SqlError>>()

const backend = Effect.gen(function* () {
  const found = backends.get(yield* PgClient)
  return found ?? (yield* Effect.die(new Error("This PgClient is a stock one. Provide it with PgSql.layer.")))
})

/**
 * Replaces `PgClient.make`.
 * @example const client = yield* PgSql.make({ url: "postgres://app@localhost/shop" })
 */
export const make = <R = never>(
  options: Client.Options<R>
): Effect.Effect<PgClient & Client.SqlClient, Client.SqlError, R | Scope.Scope | Client.Reactivity> =>
  Effect.map(
    Effect.flatMap(client, ({ make }) => make(options)),
    ({ sql, backend }) => (backends.set(sql, backend), sql)
  )

/**
 * Replaces `PgClient.layer`.
 * @example const SqlLive = PgSql.layer({ url: "postgres://app@localhost/shop", maxConnections: 10 })
 */
export const layer = <R = never>(
  options: Client.Options<R>
): Layer.Layer<Services, Client.SqlError, Exclude<R, Scope.Scope>> =>
  layerUnwrap(
    Effect.map(client, ({ layerOf, make }) =>
      layerOf(make(options), ({ sql, backend }) => {
        backends.set(sql, backend)
        return Context.add(Context.make(PgClient, sql), PgPool, backend.running.pool)
      })
    )
  )

/**
 * Replaces `PgClient.layerConfig`. Plain values may stand beside the `Config`s.
 * @example const SqlLive = PgSql.layerConfig({ url: urlConfig, waitTimeout: "2 seconds" })
 */
export const layerConfig = <R = never>(
  options: Configurable<Client.Options<R>>
): Layer.Layer<Services, Client.SqlError | ConfigError, Exclude<R, Scope.Scope>> => layerFromConfig(options, layer<R>)

/**
 * Runs the statements and transactions inside an effect or stream on the least busy replica that has this client's
 * writes, or else on the primary. A write inside it fails with SQLSTATE 25006 wherever it lands.
 * @example const orders = yield* PgSql.readOnly(sql`SELECT * FROM orders`, { stale: true })
 */
export const readOnly: {
  <A, E, R>(effect: Effect.Effect<A, E, R>, options?: ReadOptions): Effect.Effect<A, E, R>
  <A, E, R>(stream: Stream.Stream<A, E, R>, options?: ReadOptions): Stream.Stream<A, E, R>
  (
    options?: ReadOptions
  ): <Self extends Effect.Effect<any, any, any> | Stream.Stream<any, any, any>>(
    self: Self
  ) => Self extends Effect.Effect<infer A, infer E, infer R> ? Effect.Effect<A, E, R> : Self
} = Function.dual(
  (args) => Effect.isEffect(args[0]) || isStream(args[0]),
  (self: Stream.Stream<unknown>, options?: ReadOptions) =>
    applyWrapper(self, (effect) => currentReadOptions.update(effect, (outer) => insideReadOnly(outer, options)))
)

/**
 * A token for all that this client has committed so far. In any process, `readOnly` with it as `after` sees those writes.
 * @example const orders = yield* PgSql.readOnly(sql`SELECT * FROM orders`, { after: yield* PgSql.writeToken })
 */
export const writeToken: Effect.Effect<string, Client.SqlError, PgClient> = Effect.flatMap(backend, (it) => it.token)

/**
 * Like the client's `listen`, and also tells when listening has begun and when there was a gap.
 * @example yield* Stream.runForEach(PgSql.notifications("prices"), (event) => Effect.log(event._tag))
 */
export const notifications = (channel: string): Stream.Stream<ChannelEvent, Client.SqlError, PgClient> =>
  Stream.unwrap(Effect.map(backend, ({ events }) => events(channel)))

/**
 * The replicas' pools, for their stats and diagnoses.
 * @example const stats = yield* Effect.forEach(yield* PgSql.replicaPools, (replica) => replica.stats)
 */
export const replicaPools: Effect.Effect<ReadonlyArray<PgPool>, never, PgClient> = Effect.map(backend, ({ replicas }) =>
  replicas.map(({ pool }) => pool)
)

/**
 * `withTransaction` with options. Inside another transaction it is a savepoint, and leaves retries to that one.
 * @example yield* PgSql.transaction(sql`UPDATE stock SET count = count - 1`, { isolation: "serializable", retries: 3 })
 */
export const transaction: Transaction<Client.SqlError, PgClient> = transactionOn(PgClient)

/**
 * The connection of the current transaction, so that other libraries can join it, or else a loan in the current `Scope`.
 * @example const { client } = yield* PgSql.connection
 */
export const connection: Effect.Effect<PgConnection, Client.SqlError, PgClient | Scope.Scope> = connectionOn(PgClient)
