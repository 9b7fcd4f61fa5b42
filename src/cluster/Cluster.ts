import { Effect, Exit, Fiber as Fibers, type Scope } from "effect"
import { type Fiber, inScope } from "#effect"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import type { PgExtras } from "../postgres/connect/plan.js"
import { type PgOptions, type PgSession, type RunningPg, startPg } from "../postgres/start.js"
import { directRoute } from "../session/Route.js"
import type { Tuning } from "../session/startDatabasePool.js"
import { makeNotifications, type Subscribe } from "./notifications.js"
import { makeReadRoutes, type PgRoute, type ReadOptions } from "./readOnly.js"
import { type Replica, type StartedReplica, startReplica } from "./startReplica.js"
import { formatPosition, WalPositions } from "./WalPositions.js"

/** What `PgSql` and `Pool` have beyond one pool: routes to replicas, and the connection that listens. */
export class Cluster {
  /** For all that the primary's pool has committed so far. */
  readonly token: Effect.Effect<string, unknown>
  private readonly writeRoute: PgRoute
  private readonly readRoute: (options: ReadOptions) => PgRoute
  private notifications: Fiber<Subscribe, never> | undefined = undefined
  private listening: PgSession | undefined = undefined

  constructor(
    private readonly primary: RunningPg,
    private unconnected: ReadonlyArray<StartedReplica>
  ) {
    const positions = new WalPositions(primary)
    this.token = Effect.map(positions.token, formatPosition)
    this.writeRoute = directRoute(primary)
    this.readRoute = makeReadRoutes(primary, primary.replicas ?? [], positions, this.connectReplicas)
    // After a rotation of credentials, no session may be left with the old ones.
    const invalidateAll = Effect.all(
      [
        ...[primary, ...(primary.replicas ?? [])].map(({ pool }) => pool.invalidateAll),
        Effect.sync(() => this.listening?.kill("it was invalidated", true))
      ],
      { discard: true }
    )
    Object.assign(primary.pool, { invalidateAll })
  }

  /** The first read runs this, if nothing else has. */
  readonly connectReplicas: Effect.Effect<void> = Effect.suspend(() => {
    if (this.unconnected.length === 0) return Exit.void
    const all = Effect.forEach(this.unconnected, ({ connect }) => connect, { concurrency: "unbounded" })
    return Effect.map(all, () => void (this.unconnected = []))
  })

  routeFor(reading: ReadOptions | undefined): PgRoute {
    return reading ? this.readRoute(reading) : this.writeRoute
  }

  readonly subscribe: Subscribe = (subscriber) =>
    Effect.suspend(() => {
      const { background, options, scope } = this.primary
      // In the background, which has the context that the options need.
      this.notifications ??= background.fork(
        inScope(
          makeNotifications(options, (session) => (this.listening = session)),
          scope
        )
      ) as Fiber<Subscribe, never>
      return Effect.flatMap(Effect.flatten(Fibers.await(this.notifications)), (subscribe) => subscribe(subscriber))
    })
}

export type RunningCluster = RunningPg & { readonly cluster: Cluster }

/** A pool that was started by itself is a cluster with no replicas. */
export const withCluster = (running: RunningPg): RunningCluster =>
  "cluster" in running ? (running as RunningCluster) : Object.assign(running, { cluster: new Cluster(running, []) })

export const startCluster = <R>(
  {
    replicas = [],
    ...options
  }: PgOptions<R> & PgExtras & { readonly replicas?: ReadonlyArray<Replica<R>> | undefined },
  tuning: Tuning = {}
): Effect.Effect<RunningCluster, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const primary = yield* startPg<R>(options, { ...tuning, watchesWrites: replicas.length > 0 })
    const started = yield* Effect.forEach(replicas, (replica, index) =>
      startReplica(replica, index, options, primary.plan, tuning)
    )
    Object.assign(primary, { replicas: started.map(({ running }) => running) })
    primary.sites.others = started.map(({ running }) => running.sites)
    return Object.assign(primary, { cluster: new Cluster(primary, started) })
  })
