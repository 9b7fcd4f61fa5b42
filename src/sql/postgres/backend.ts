import { Effect, Function, type Scope, Stream } from "effect"
import { streamOf } from "#effect"
import { checkOptions } from "../../pool/readOptions.js"
import type { PgWire } from "../../postgres/PgWire.js"
import type { PgExtras } from "../../postgres/connect/plan.js"
import { type PgOptions, type RunningPg, startPg } from "../../postgres/start.js"
import { type Backend, directRoute } from "../Backend.js"
import { readStock, redacted, type StockOptions } from "../stockOptions.js"
import { cursorStream } from "./cursorStream.js"
import { type ChannelEvent, makeNotifications, pullEvents, type Subscribe } from "./notifications.js"
import { currentReadOptions, makeReadRoutes } from "./readOnly.js"
import { type Replica, startReplica } from "./replicas.js"
import { formatPosition, WalPositions } from "./WalPositions.js"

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
  { replicas: standbys = [], ...given }: PgSqlOptions<R> & PgExtras,
  toSqlError: (error: unknown) => E
): Effect.Effect<PgBackend<E>, E, R | Scope.Scope> =>
  Effect.gen(function* () {
    const { sizes, ttl } = yield* checkOptions(given, readStock)
    const options: PgOptions<R> = {
      ...given,
      ...sizes,
      idleTimeout: given.idleTimeout ?? 10_000,
      maxLifetime: given.maxLifetime ?? ttl,
      user: given.user ?? given.username,
      application_name: given.application_name ?? given.applicationName
    }
    const running = yield* startPg(options, { watchesWrites: standbys.length > 0 })
    const { plan } = running
    const replicas = yield* Effect.forEach(standbys, (replica, index) => startReplica(replica, index, options, plan), {
      concurrency: "unbounded"
    })
    running.sites.others = replicas.map(({ sites }) => sites)
    const positions = new WalPositions(running)
    const [writeRoute, readRoute] = [directRoute(running), makeReadRoutes(running, replicas, positions)]
    const subscribe = yield* makeNotifications(options)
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
      routeFor: (fiber) => {
        const reading = currentReadOptions.get(fiber)
        return reading ? readRoute(reading) : writeRoute
      },
      rows: (result) => (Array.isArray(result) ? result.map(({ rows }) => rows) : result.rows),
      raw: Function.identity,
      stream: cursorStream,
      token: Effect.mapBoth(positions.token, { onFailure: toSqlError, onSuccess: formatPosition }),
      subscribe,
      events: (channel) => Stream.mapError(streamOf(pullEvents(subscribe, channel)), toSqlError)
    } satisfies PgBackend<E>
  }).pipe(Effect.mapError(toSqlError))
