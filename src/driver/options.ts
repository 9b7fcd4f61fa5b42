import type { Duration, Effect, Redacted } from "effect"
import { numericOptions } from "../config/rules.js"
import type { PoolOptions } from "../PoolOptions.js"
import type { ServerRole } from "./target.js"

export type Secret = string | Redacted.Redacted

/** The options that `PgPool` and `MysqlPool` share. */
export interface DriverOptions<Connection, R = never> extends PoolOptions {
  /** What it states overrides the driver's own fields, except `password`, and what `ssl` adds to its TLS settings. */
  readonly url?: Secret | undefined
  /** An Effect is run for each connect. */
  readonly password?: Secret | Effect.Effect<Secret, unknown, R> | undefined
  /** Runs once, before a connection is first lent. Its statements are run again after each reset. */
  readonly onConnect?: ((connection: Connection) => Effect.Effect<unknown, unknown, R>) | undefined
  /** Which host to use. Default: `"read-write"` when there are several, otherwise `"any"`. */
  readonly targetSessionAttrs?: ServerRole | undefined
  /** `"always"` also covers triggers and views that change the session. Default: `"auto"`. */
  readonly reset?: "auto" | "always" | undefined
  /** Functions that leave nothing behind in the session, so that calling them costs no reset. */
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

/** The fields that are meant for the driver library. */
export const driverFields = (options: object): Record<string, unknown> =>
  Object.fromEntries(Object.entries(options).filter(([key, value]) => value !== undefined && !ownOptions.has(key)))
