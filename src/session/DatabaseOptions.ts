import type { Effect } from "effect"
import type { DurationInput } from "#effect"
import type { HostOrder, ServerRole } from "../options/target.js"
import type { PoolOptions } from "../pool/PoolOptions.js"
import type { Secret } from "../pool/readOptions.js"
import type { CredentialsOption } from "./connect/Logins.js"
import type { Faults } from "./faults/Faults.js"

/** The options that `PgPool` and `MysqlPool` share. */
export interface DatabaseOptions<Connection, R = never> extends PoolOptions {
  /** The URL overrides the driver's own fields, with two exceptions: `password` wins, and `ssl` adds to its TLS settings. */
  readonly url?: Secret | undefined
  /** An Effect is run for each connect. */
  readonly password?: Secret | Effect.Effect<Secret, unknown, R> | undefined
  /** A function or Effect that is run for each connect. Its `user` and `password` win over all others. */
  readonly credentials?: CredentialsOption<R> | undefined
  /** Runs once, before a connection is first lent. What it leaves in the session is there for every loan. */
  readonly onConnect?: ((connection: Connection) => Effect.Effect<unknown, unknown, R>) | undefined
  /** Which host to use. Default: `"read-write"` when there are several, otherwise `"any"`. */
  readonly targetSessionAttrs?: ServerRole | undefined
  /** With `"random"`, each connect tries the hosts and their addresses in a random order. Default: `"disable"`. */
  readonly loadBalanceHosts?: HostOrder | undefined
  /**
   * `"auto"`, the default, cleans the session after every loan. `"always"` does the same without the short cuts that
   * the server shows to be safe. `"never"` only rolls back, so each borrower inherits what the last one set.
   */
  readonly reset?: "auto" | "always" | "never" | undefined
  /** On PostgreSQL, sends quick reads that are waiting anyway as one batch on one connection. Default: true. */
  readonly shareReads?: boolean | undefined
  /** Functions that leave nothing in the session. Behind a pooler, calling one does not tie the loan to a server session. */
  readonly harmlessFunctions?: ReadonlyArray<string> | undefined
  /** Cancels a statement that runs longer than this. Default: off. */
  readonly queryTimeout?: DurationInput | undefined
  /** How often the server is asked about statements that have had no reply. Default: 5 seconds. */
  readonly silenceCheckInterval?: DurationInput | undefined
  /** How many pools like this one use the server. Start-up warns if they cannot all fit. */
  readonly instances?: number | undefined
  /** For tests: `Faults.make()`, through which a test makes the database fail. */
  readonly faults?: Faults | undefined
}
