import type pg from "pg"

/** What a connection is opened with: pg's own fields, and these. */
export interface PgConfig extends pg.ClientConfig {
  readonly requireChannelBinding?: boolean
  /** The URL's `sslmode`. */
  readonly statedMode?: string | undefined
  /** With `sslmode=prefer`, go on without TLS where the server has none, as Effect 4's client does. pg gives up. */
  readonly allowsPlaintext?: boolean | undefined
  /** Settings for the StartupMessage, beyond the few that pg knows. */
  readonly startupSettings?: Readonly<Record<string, string>> | undefined
  readonly Client?: typeof pg.Client | undefined
  /** Its sockets do not hold the process open. */
  readonly allowExitOnIdle?: boolean | undefined
}

/** TLS begins at once, with no SSLRequest before it. */
export const negotiatesDirectly = (config: PgConfig): boolean =>
  (config.sslnegotiation || process.env.PGSSLNEGOTIATION) === "direct"
