import type * as Reactivity from "@effect/experimental/Reactivity"
import * as PgClient from "@effect/sql-pg/PgClient"
import * as SqlClient from "@effect/sql/SqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { type ConfigError, Context, Effect, Function, Layer, Option, type Scope, Stream } from "effect"
import type pg from "pg"
import { layerFromConfig } from "./pool/layerFromConfig.js"
import { checkOptions } from "./options/settings.js"
import { checkStandalone } from "./session/standalone.js"
import { PgPool } from "./PgPool.js"
import type { PgResult } from "./postgres/PgWire.js"
import { startPg } from "./postgres/start.js"
import type { ConnectionPool } from "./pool/api.js"
import type { Configurable } from "./pool/PoolOptions.js"
import { type Backend, directRoute, remedies } from "./sql/Backend.js"
import { toSqlError } from "./sql/errors.js"
import { makeClient, withReactivity } from "./sql/makeClient.js"
import { cursorStream } from "./sql/postgres/cursorStream.js"
import { type ChannelEvent, makeNotifications } from "./sql/postgres/notifications.js"
import { type PgSqlOptions, toClientConfig, toPoolOptions } from "./sql/postgres/options.js"
import { currentReadOptions, makeReadRoutes, type ReadOptions } from "./sql/postgres/readOnly.js"
import { startReplica } from "./sql/postgres/replicas.js"
import { formatPosition, WalPositions } from "./sql/postgres/WalPositions.js"

export { unwrapPoolError } from "./sql/errors.js"
export type { ChannelEvent, PgSqlOptions as Options, ReadOptions }

/** What `layer` provides. */
export type Services = PgClient.PgClient | SqlClient.SqlClient | PgPool

/** What our client has beyond the stock one. */
interface Additions {
  readonly replicas: ReadonlyArray<PgPool>
  readonly positions: WalPositions
  readonly notifications: (channel: string) => Stream.Stream<ChannelEvent, SqlError>
}

const additionsByClient = new WeakMap<PgClient.PgClient, Additions>()

const additions = Effect.flatMap(PgClient.PgClient, (client) => {
  const found = additionsByClient.get(client)
  return found ? Effect.succeed(found) : Effect.dieMessage("This PgClient is a stock one. Provide it with PgSql.layer.")
})

/** The stock `listen` can carry payloads only, so it logs a gap. */
const payloadsOf = (
  events: Stream.Stream<ChannelEvent, SqlError>,
  channel: string
): Stream.Stream<string, SqlError> => {
  const gap = `Listening on ${JSON.stringify(channel)} again after a lost connection; notifications may have been missed. Use PgSql.notifications to act on gaps.`
  return events.pipe(
    Stream.tap((event) => (event._tag === "Gap" ? Effect.logWarning(gap) : Effect.void)),
    Stream.filterMap((event) => (event._tag === "Notification" ? Option.some(event.payload) : Option.none()))
  )
}

const make = <R>(
  options: PgSqlOptions<R>
): Effect.Effect<Context.Context<Services>, SqlError, R | Scope.Scope | Reactivity.Reactivity> =>
  Effect.gen(function* () {
    const poolOptions = yield* checkOptions(() => toPoolOptions(options))
    const primary = yield* startPg(poolOptions, Boolean(options.replicas?.length))
    const replicas = yield* Effect.forEach(
      options.replicas ?? [],
      (replica, index) => startReplica(replica, index, poolOptions, primary.plan),
      { concurrency: "unbounded" }
    )
    const positions = new WalPositions(primary)
    const notifications = yield* makeNotifications(poolOptions)
    const writeRoute = directRoute(primary)
    const readRoute = makeReadRoutes(primary, replicas, positions)
    const config = toClientConfig(options, primary.plan)

    const backend: Backend<pg.Client, PgResult> = {
      captureSites: primary.engine.settings.captureSites,
      checkStandalone: (text, site) => checkStandalone(primary.context, text, site, remedies),
      spanAttributes: Object.entries({
        ...options.spanAttributes,
        "db.system.name": "postgresql",
        "db.namespace": config.database ?? config.username ?? "postgres",
        "server.address": config.host,
        "server.port": config.port
      }),
      routeFor: (fiber) => {
        const reading = fiber.getFiberRef(currentReadOptions)
        return reading ? readRoute(reading) : writeRoute
      },
      rows: (result) => (Array.isArray(result) ? result.map(({ rows }) => rows) : result.rows),
      raw: Function.identity,
      stream: cursorStream
    }
    const { transformQueryNames, transformResultNames, transformJson } = options
    const transformRows = transformResultNames && Statement.defaultTransforms(transformResultNames, transformJson).array
    const json = Statement.custom<PgClient.PgCustom>("PgJson")
    const client: PgClient.PgClient = yield* makeClient(
      backend,
      PgClient.makeCompiler(transformQueryNames, transformJson),
      transformRows,
      {
        [PgClient.TypeId]: PgClient.TypeId,
        config,
        json: (value: unknown) => json(value),
        listen: (channel: string) => payloadsOf(notifications(channel), channel),
        // A replica cannot notify.
        notify: (channel: string, payload: string): Effect.Effect<void, SqlError> =>
          Effect.locally(
            Effect.asVoid(client.unsafe("SELECT pg_notify($1, $2)", [channel, payload])),
            currentReadOptions,
            undefined
          )
      }
    )
    const publicPool = ({ pool }: typeof primary): PgPool => pool as ConnectionPool<any>
    additionsByClient.set(client, { replicas: replicas.map(publicPool), positions, notifications })
    return Context.make(PgClient.PgClient, client).pipe(
      Context.add(SqlClient.SqlClient, client),
      Context.add(PgPool, publicPool(primary))
    )
  }).pipe(Effect.mapError(toSqlError))

/** Replaces `PgClient.layer`. */
export const layer = <R = never>(options: PgSqlOptions<R>): Layer.Layer<Services, SqlError, Exclude<R, Scope.Scope>> =>
  withReactivity<Services, SqlError, R>(Layer.scopedContext(make(options)))

/** Replaces `PgClient.layerConfig`. Plain values may stand beside the `Config`s. */
export const layerConfig = <R = never>(
  options: Configurable<PgSqlOptions<R>>
): Layer.Layer<Services, SqlError | ConfigError.ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options, layer<R>)

/**
 * Runs the statements and transactions inside `effect` on the least busy replica that has this client's writes, or
 * else on the primary. A write inside it fails with SQLSTATE 25006 wherever it lands.
 */
export const readOnly: {
  <A, E, R>(effect: Effect.Effect<A, E, R>, options?: ReadOptions): Effect.Effect<A, E, R>
  (options?: ReadOptions): <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
} = Function.dual(
  (args) => Effect.isEffect(args[0]),
  <A, E, R>(effect: Effect.Effect<A, E, R>, options?: ReadOptions) =>
    Effect.locallyWith(effect, currentReadOptions, (outer) => ({ ...options, after: options?.after ?? outer?.after }))
)

/** Stands for every write that this client has committed so far. Give it to `readOnly` as `after`, in any process. */
export const writeToken: Effect.Effect<string, SqlError, PgClient.PgClient> = Effect.flatMap(
  additions,
  ({ positions }) => Effect.map(positions.token, formatPosition)
)

/** Like the client's `listen`, and also tells when listening has begun and when there was a gap. */
export const notifications = (channel: string): Stream.Stream<ChannelEvent, SqlError, PgClient.PgClient> =>
  Stream.unwrap(Effect.map(additions, (found) => found.notifications(channel)))

/** The replicas' pools, for their stats and diagnoses. */
export const replicaPools: Effect.Effect<ReadonlyArray<PgPool>, never, PgClient.PgClient> = Effect.map(
  additions,
  ({ replicas }) => replicas
)
