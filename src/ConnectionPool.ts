import { Effect, type Layer, type Scope } from "effect"
import { type ConfigError, type Key, layerScoped } from "#effect"
import { checkNames, poolNames } from "./options/names.js"
import { BadOption } from "./options/rules.js"
import { readSettings } from "./options/settings.js"
import type { ConnectionPool } from "./pool/api.js"
import { makeBackground } from "./pool/Background.js"
import { genericKind } from "./pool/ConnectionKind.js"
import type { ConnectError, PoolConfigError } from "./pool/errors.js"
import type { Configurable, Lifecycle, PoolOptions } from "./pool/PoolOptions.js"
import { checkOptions, layerFromConfig } from "./pool/readOptions.js"
import { type ConnectionBudget, SharedBudget } from "./pool/SharedBudget.js"
import { labelFor, startPool } from "./pool/startPool.js"

export type {
  Diagnosis,
  Holder,
  LaneReport,
  LoanReport,
  LockChainLink,
  LockHolder,
  Sizing,
  Spender,
  Verdict
} from "./diagnostics/Diagnosis.js"
export type { History, Incident, Sample } from "./diagnostics/History.js"
export type { Stats } from "./diagnostics/Stats.js"
export type { Observable } from "./pool/api.js"
export { withLane } from "./pool/withLane.js"
export type { ConnectionBudget as Budget, Configurable, ConnectionPool, Lifecycle, PoolOptions }

export interface Options<A, E = never, R = never> extends Lifecycle<A, E, R>, PoolOptions {}

/**
 * Makes a pool that lasts until the scope closes. Unless it is lazy, it waits for its first connection.
 * @example const sockets = yield* ConnectionPool.make({ acquire: Effect.acquireRelease(open, close), maxSize: 5 })
 */
export const make = <A, E = never, R = never>(
  options: Options<A, E, R>
): Effect.Effect<ConnectionPool<A>, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const settings = yield* checkOptions(options, (plain) => {
      checkNames(plain, [...poolNames, "acquire", "ping", "reset", "awaitDeath", "isPermanent"])
      if (Effect.isEffect(options.acquire)) return readSettings(plain)
      throw new BadOption("acquire", "is not an Effect. Set it to Effect.acquireRelease(open, close).")
    })
    // The background runs the lifecycle in the present context, which has R.
    const kind = genericKind(options as Lifecycle<A, E>)
    return (yield* startPool(settings, kind, yield* makeBackground(settings.name), yield* labelFor(settings))).pool
  })

/**
 * Provides a pool under `key`.
 * @example const SocketsLive = ConnectionPool.layer(Sockets, { acquire: Effect.acquireRelease(open, close) })
 */
export const layer = <I, A, E = never, R = never>(
  key: Key<I, ConnectionPool<A>>,
  options: Options<A, E, R>
): Layer.Layer<I, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> => layerScoped(key, make(options))

/**
 * Like `layer`, where any option may be a `Config`.
 * @example const SocketsLive = ConnectionPool.layerConfig(Sockets, { acquire: open, maxSize: Config.succeed(5) })
 */
export const layerConfig = <I, A, E = never, R = never>(
  key: Key<I, ConnectionPool<A>>,
  options: Lifecycle<A, E, R> & Exclude<Configurable<PoolOptions>, Effect.Effect<unknown, unknown>>
): Layer.Layer<I, ConnectError | PoolConfigError | ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options as Configurable<Options<A, E, R>>, (loaded) => layer(key, loaded))

/**
 * Makes one limit on the open connections of all the pools that are given it as `budget`.
 * @example const tenant = yield* PgPool.make({ database: "acme", budget: yield* ConnectionPool.makeBudget({ maxSize: 20 }) })
 */
export const makeBudget = (options: { readonly maxSize: number }): Effect.Effect<ConnectionBudget, PoolConfigError> =>
  checkOptions(options, ({ maxSize }) => SharedBudget.make(maxSize))
