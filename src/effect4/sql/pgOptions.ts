import { connect } from "node:net"
import type { PgPoolConfig } from "@effect/sql-pg/PgClient"
import { BadOption } from "../../options/rules.js"
import { definedFields, poolRules } from "../../options/settings.js"
import type { PgExtras } from "../../postgres/connect/plan.js"
import type { PgSqlOptions } from "../../sql/postgres/backend.js"
import { toMillis } from "../config.js"
import { asSocket } from "./asSocket.js"

/** The pool prepares nothing and shares connections in its own way, so it takes these and has no use for them. */
type Unused = "prepare" | "preparedStatementCacheSize" | "multiplex" | "multiplexConcurrency" | "maxMessageSize"
/** pg has these names too, for other things. */
type Renamed = "types" | "keepAlive" | "stream"
type Added = "startupParameters" | "startupOptions" | "onAcquire" | "acquireTimeout" | "connectRetrySchedule"

/** The options of `PgClient.layer`, and those of `PgPool`. Where both name one thing, the pool's wins. */
export interface Options<R = never>
  extends Omit<PgSqlOptions<R>, Renamed>, Pick<PgPoolConfig<R>, Unused | Renamed | Added> {}

const readStartup = (given: Readonly<Record<string, string>> = {}): Record<string, string> =>
  Object.fromEntries(
    Object.entries(given).map(([name, value]) => {
      const key = name.toLowerCase()
      const changesEncoding = key === "client_encoding" && !/^utf-?8$/i.test(value)
      if (/^(|user|database|replication|options)$/.test(key) || changesEncoding || `${name}${value}`.includes("\0")) {
        throw new BadOption(
          "startupParameters",
          `cannot have this ${JSON.stringify(name)}. Remove it, or use its own option.`
        )
      }
      return [key, value]
    })
  )

export const toPoolOptions = <R>({
  types,
  keepAlive,
  stream,
  path,
  ...options
}: Options<R>): PgSqlOptions<R> & PgExtras => {
  const { application_name, ...startup } = readStartup(options.startupParameters)
  const delay = keepAlive === undefined ? undefined : toMillis(keepAlive)
  if (keepAlive !== undefined && !(delay! >= 1_000 && delay! < Infinity)) {
    throw new BadOption("keepAlive", 'is not a time of a second or more. Set it to one such as "10 seconds".')
  }
  const [, host = options.host, port = options.port] = /^(\/.*)\/\.s\.PGSQL\.(\d+)$/.exec(path ?? "") ?? []
  const open = stream ?? (path && host === options.host && !host?.startsWith("/") ? () => connect(path) : undefined)
  const named = {
    host,
    port: port?.toString(),
    user: options.user ?? options.username,
    application_name: options.application_name ?? options.applicationName ?? application_name,
    options: options.options ?? options.startupOptions
  }
  const sslmode = options.ssl === undefined ? undefined : options.ssl ? "require" : "disable"
  return {
    ...options,
    ...named,
    port: port === undefined ? undefined : Number(port),
    // The stock client lets its fields win over the URL, and connects on first use.
    overrides: definedFields({ ...named, dbname: options.database, sslmode }) as Record<string, string>,
    failFast: options.failFast ?? false,
    // It takes these two, where the pool would see a mistake.
    idleTimeout: toMillis(options.idleTimeout ?? NaN) === 0 ? 1 : options.idleTimeout,
    minConnections:
      options.minConnections &&
      Math.min(options.minConnections, options.maxSize ?? options.maxConnections ?? poolRules.maxSize.fallback),
    keepAliveInitialDelayMillis: delay ?? options.keepAliveInitialDelayMillis,
    ...(open && { stream: () => asSocket(open()) }),
    startupSettings: startup,
    allowsPlaintext: true
  }
}
