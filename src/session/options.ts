import type { Duration, Effect, Redacted } from "effect"
import { numericOptions } from "../options/rules.js"
import type { PoolOptions } from "../pool/PoolOptions.js"
import type { ServerRole } from "../options/target.js"

export type Secret = string | Redacted.Redacted

/** The options that `PgPool` and `MysqlPool` share. */
export interface DatabaseOptions<Connection, R = never> extends PoolOptions {
  /** What it states overrides the driver's own fields, except `password`, and what `ssl` adds to its TLS settings. */
  readonly url?: Secret | undefined
  /** An Effect is run for each connect. */
  readonly password?: Secret | Effect.Effect<Secret, unknown, R> | undefined
  /** Runs once, before a connection is first lent. What it leaves in the session is there for every loan. */
  readonly onConnect?: ((connection: Connection) => Effect.Effect<unknown, unknown, R>) | undefined
  /** Which host to use. Default: `"read-write"` when there are several, otherwise `"any"`. */
  readonly targetSessionAttrs?: ServerRole | undefined
  /**
   * `"auto"`, the default, cleans the session after every loan. `"always"` does the same without the short cuts that
   * the server shows to be safe. `"never"` only rolls back, so each borrower inherits what the last one set.
   */
  readonly reset?: "auto" | "always" | "never" | undefined
  /** Functions that leave nothing in the session, so that a loan need not keep a pooler's session after calling them. */
  readonly harmlessFunctions?: ReadonlyArray<string> | undefined
  /** Cancels a statement that runs longer than this. Default: off. */
  readonly queryTimeout?: Duration.DurationInput | undefined
  /** How often the server is asked about statements that have had no reply. Default: 5 seconds. */
  readonly silenceCheckInterval?: Duration.DurationInput | undefined
  /** How many pools like this one share the server. Start-up warns if they cannot all fit. */
  readonly instances?: number | undefined
}

const ownOptions = new Set([
  ...numericOptions,
  ..."name captureSites failFast url password onConnect targetSessionAttrs reset harmlessFunctions".split(" ")
])

export const definedFields = <A extends object>(record: A): A =>
  Object.fromEntries(Object.entries(record).filter(([, value]) => value !== undefined)) as A

/** The fields that are meant for the driver library. */
export const driverFields = (options: object): Record<string, unknown> =>
  Object.fromEntries(Object.entries(options).filter(([key, value]) => value !== undefined && !ownOptions.has(key)))
