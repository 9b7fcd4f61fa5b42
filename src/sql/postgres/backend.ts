import { Effect, Function, type Scope, Stream } from "effect"
import { streamOf } from "#effect"
import { startCluster } from "../../cluster/Cluster.js"
import { type ChannelEvent, pullEvents, type Subscribe } from "../../cluster/notifications.js"
import { currentReadOptions } from "../../cluster/readOnly.js"
import { listReplicaOptions, type Replica } from "../../cluster/startReplica.js"
import { checkNames, databaseNames, takenBy } from "../../options/names.js"
import { checkOptions } from "../../pool/readOptions.js"
import type { PgWire } from "../../postgres/PgWire.js"
import type { PgExtras } from "../../postgres/connect/plan.js"
import type { PgOptions, RunningPg } from "../../postgres/start.js"
import type { Backend } from "../Backend.js"
import { readStock, redacted, type StockOptions } from "../stockOptions.js"
import { cursorStream } from "./cursorStream.js"

/** The options of `PgClient.layer`, and those of `PgPool`. Where both name one thing, the pool's wins. */
export interface PgSqlOptions<R = never> extends PgOptions<R>, StockOptions {
  readonly path?: string | undefined
  readonly minConnections?: number | undefined
  readonly applicationName?: string | undefined
  readonly transformJson?: boolean | undefined
  /** Each gets a pool of its own. `readOnly` routes to them. */
  readonly replicas?: ReadonlyArray<Replica<R>> | undefined
}

export interface PgBackend<E> extends Backend<E, PgWire> {
  readonly running: RunningPg
  readonly replicas: ReadonlyArray<RunningPg>
  /** Where it connects, as fields of the stock client's `config`. */
  readonly address: object
  readonly token: Effect.Effect<string, E>
  readonly subscribe: Subscribe
  readonly events: (channel: string) => Stream.Stream<ChannelEvent, E>
}

export const startPgBackend = <E, R>(
  given: PgSqlOptions<R> & PgExtras,
  toSqlError: (error: unknown) => E
): Effect.Effect<PgBackend<E>, E, R | Scope.Scope> =>
  Effect.gen(function* () {
    yield* checkOptions({}, () => {
      checkNames(given, [...databaseNames, "replicas"], takenBy.PgSql)
      for (const own of listReplicaOptions(given.replicas)) checkNames(own, databaseNames, takenBy.PgPool)
    })
    const { sizes, ttl } = yield* checkOptions(given, readStock)
    const options: PgSqlOptions<R> = {
      ...given,
      ...sizes,
      idleTimeout: given.idleTimeout ?? 10_000,
      maxLifetime: given.maxLifetime ?? ttl,
      user: given.user ?? given.username,
      application_name: given.application_name ?? given.applicationName
    }
    const running = yield* startCluster(options)
    const { plan, cluster, replicas = [] } = running
    const { subscribe } = cluster
    yield* cluster.connectReplicas
    const [{ host, port }, { user: username, database, ssl }] = [plan.target.endpoints[0], plan.config]
    const secrets = { url: redacted(given.url), password: redacted(given.password ?? plan.urlPassword) }
    return {
      running,
      replicas,
      toSqlError,
      address: { host, port, username, database, ssl: Boolean(ssl), replicas: undefined, ...secrets },
      attributes: {
        "db.system.name": "postgresql",
        "db.namespace": database ?? username ?? "postgres",
        "server.address": host,
        "server.port": port
      },
      routeFor: (fiber) => cluster.routeFor(currentReadOptions.get(fiber)),
      rows: (result) => (Array.isArray(result) ? result.map(({ rows }) => rows) : result.rows),
      raw: Function.identity,
      stream: cursorStream,
      token: Effect.mapError(cluster.token, toSqlError),
      subscribe,
      events: (channel) => Stream.mapError(streamOf(pullEvents(subscribe, channel)), toSqlError)
    } satisfies PgBackend<E>
  }).pipe(Effect.mapError(toSqlError))
