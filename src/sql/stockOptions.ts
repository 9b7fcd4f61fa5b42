import { Duration, Option, Redacted } from "effect"
import { readOption } from "../options/rules.js"
import type { DatabaseOptions, Secret } from "../session/options.js"
import type { PoolOptions } from "../pool/PoolOptions.js"

/** The options that both stock clients have, and the pool does not. */
export interface StockOptions {
  readonly username?: string | undefined
  /** The stock name of `maxSize`. */
  readonly maxConnections?: number | undefined
  readonly connectionTTL?: Duration.DurationInput | undefined
  readonly spanAttributes?: Record<string, unknown> | undefined
  readonly transformResultNames?: ((name: string) => string) | undefined
  readonly transformQueryNames?: ((name: string) => string) | undefined
}

/**
 * The stock clients check the server at start-up, open connections as they are needed, and let the pool run empty. So a
 * serverless database can sleep, and a layer that hot reload has left behind costs next to nothing.
 */
export const stockSizes = (
  options: PoolOptions & StockOptions & { readonly minConnections?: number | undefined },
  idleTimeout: Duration.DurationInput
): PoolOptions => ({
  maxSize: options.maxSize ?? readOption(options, "maxConnections", undefined),
  minSize: options.minSize ?? readOption(options, "minConnections", 0),
  failFast: options.failFast ?? options.minSize !== 0,
  idleTimeout
})

/** For the client's `config`, from which the migrators build their dump commands. */
export const redacted = (secret: DatabaseOptions<never, unknown>["password"]): Redacted.Redacted | undefined =>
  typeof secret === "string"
    ? Redacted.make(secret)
    : Redacted.isRedacted(secret)
      ? (secret as Exclude<Secret, string>)
      : undefined

/** The stock clients take a `connectionTTL` of zero for none. */
export const readTtl = (options: StockOptions): number | undefined => {
  const { connectionTTL: ttl } = options
  const isZero = Option.exists(Duration.decodeUnknown(ttl), Duration.isZero) && !/^-|NaN/.test(String(ttl))
  return isZero ? Infinity : readOption(options, "connectionTTL", undefined)
}
