import { Redacted } from "effect"
import type { DurationInput } from "#effect"
import { readAll } from "../options/rules.js"
import { stockRules } from "../options/settings.js"
import type { PoolOptions } from "../pool/PoolOptions.js"

/** The options that both stock clients have, and the pool does not. */
export interface StockOptions {
  readonly username?: string | undefined
  /** The stock name of `maxSize`. */
  readonly maxConnections?: number | undefined
  readonly connectionTTL?: DurationInput | undefined
  readonly spanAttributes?: Record<string, unknown> | undefined
  readonly transformResultNames?: ((name: string) => string) | undefined
  readonly transformQueryNames?: ((name: string) => string) | undefined
}

/**
 * Turns the stock options into the pool's, and keeps the stock defaults: check the server at start-up, connect on demand,
 * and let the pool run empty. So a serverless database can sleep, and a layer left by hot reload costs next to nothing.
 */
export const readStock = (plain: PoolOptions): { readonly sizes: PoolOptions; readonly ttl: number | undefined } => {
  const { maxConnections, minConnections, connectionTTL, acquireTimeout } = readAll(stockRules, plain)
  const { maxSize = maxConnections, minSize = minConnections, waitTimeout = acquireTimeout } = plain
  const failFast = plain.failFast ?? (plain.minSize !== 0 && !plain.budget)
  return { sizes: { maxSize, minSize, waitTimeout, failFast }, ttl: connectionTTL === 0 ? Infinity : connectionTTL }
}

/** For the client's `config`, from which the migrators build their dump commands. */
export const redacted = (secret: unknown): Redacted.Redacted | undefined =>
  typeof secret === "string"
    ? Redacted.make(secret)
    : Redacted.isRedacted(secret)
      ? (secret as Redacted.Redacted)
      : undefined
