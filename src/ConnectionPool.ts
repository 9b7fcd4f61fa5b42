import { type ConfigError, type Context, Effect, Layer, type Scope } from "effect"
import { layerFromConfig } from "./pool/layerFromConfig.js"
import { badOption } from "./options/rules.js"
import { checkOptions, readSettings } from "./options/settings.js"
import type { ConnectionPool } from "./pool/api.js"
import type { ConnectError, PoolConfigError } from "./pool/errors.js"
import type { Configurable, Lifecycle, PoolOptions } from "./pool/PoolOptions.js"
import { genericKind } from "./pool/ConnectionKind.js"
import { expose } from "./pool/expose.js"
import { makeBackground } from "./pool/Background.js"
import { startPool } from "./pool/startPool.js"

export type { Diagnosis, Holder, LoanReport, Sizing, Verdict } from "./diagnostics/Diagnosis.js"
export type { ConnectionPool, Observable } from "./pool/api.js"
export type { Configurable, Lifecycle, PoolOptions } from "./pool/PoolOptions.js"
export type { Stats } from "./diagnostics/Stats.js"

export interface Options<A, E = never, R = never> extends Lifecycle<A, E, R>, PoolOptions {}

/** Makes a pool that lasts until the scope closes. Unless it is lazy, it waits for its first connection. */
export const make = <A, E = never, R = never>(
  options: Options<A, E, R>
): Effect.Effect<ConnectionPool<A>, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const settings = yield* checkOptions(() => readSettings(options))
    if (!Effect.isEffect(options.acquire)) {
      return yield* badOption("acquire", "is not an Effect. Set it to Effect.acquireRelease(open, close).")
    }
    // The background runs the lifecycle in the present context, which has R.
    const kind = genericKind(options as Lifecycle<A, E>)
    return expose(yield* startPool(settings, kind, yield* makeBackground(settings.name)))
  })

/** Provides a pool under `tag`. */
export const layer = <I, A, E = never, R = never>(
  tag: Context.Tag<I, ConnectionPool<A>>,
  options: Options<A, E, R>
): Layer.Layer<I, ConnectError | PoolConfigError, Exclude<R, Scope.Scope>> => Layer.scoped(tag, make(options))

/** Like `layer`, where any option may be a `Config`. */
export const layerConfig = <I, A, E = never, R = never>(
  tag: Context.Tag<I, ConnectionPool<A>>,
  options: Lifecycle<A, E, R> & Exclude<Configurable<PoolOptions>, Effect.Effect<unknown, unknown>>
): Layer.Layer<I, ConnectError | PoolConfigError | ConfigError.ConfigError, Exclude<R, Scope.Scope>> =>
  layerFromConfig(options as Configurable<Options<A, E, R>>, (loaded) => layer(tag, loaded))
