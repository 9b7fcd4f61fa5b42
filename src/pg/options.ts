import type { Effect } from "effect"
import type pg from "pg"
import { readOption } from "../config/rules.js"
import { driverFields, type DriverOptions, type Secret } from "../driver/options.js"
import type { Plan } from "../driver/startDriver.js"
import { readTarget, readTls, type TlsParams } from "../driver/target.js"
import { type DatabaseUrl, parseUrl } from "../driver/url.js"
import type { QueryError } from "../QueryError.js"
import { pgDialect } from "./dialect.js"
import type { PgResult } from "./PgWire.js"

/** A borrowed connection. Both members refuse work once the loan has ended. */
export interface PgConnection {
  /** Interrupting it cancels the statement on the server. Of several statements, it gives the last one's result. */
  readonly query: <Row extends pg.QueryResultRow = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<pg.QueryResult<Row>, QueryError>
  /** pg's own client, for libraries that need it. */
  readonly client: pg.Client
}

/** pg's fields, less those that a pool option replaces. */
type ClientFields = Omit<
  pg.ClientConfig,
  "password" | "connectionString" | "connectionTimeoutMillis" | "query_timeout" | "pipeline"
>

export interface PgOptions<R = never> extends DriverOptions<PgConnection, R>, ClientFields {
  /** The most statements that one connection keeps prepared; 0 turns preparing off. Default: 100. */
  readonly maxPreparedStatements?: number | undefined
}

/** What `Pool` adds. */
export interface PgExtras {
  readonly Client?: typeof pg.Client | undefined
}

export interface PgPlan extends Plan<pg.Client, PgResult> {
  readonly config: pg.ClientConfig
}

/** Those of a URL's parameters that pg acts on. Others, such as Prisma's `schema`, are ignored, as pg ignores them. */
const passedParams = new Set(
  `application_name fallback_application_name options client_encoding sslnegotiation
  statement_timeout lock_timeout idle_in_transaction_session_timeout`.split(/\s+/)
)

const sslParamModes: Record<string, string> = { true: "require", 1: "require", false: "disable", 0: "disable" }

const tlsParams = (params: Readonly<Record<string, string>>, option: unknown): TlsParams => {
  const { env } = process
  const stated = params.sslmode ?? sslParamModes[params.ssl ?? ""] ?? params.ssl
  const mode = stated ?? (option === undefined ? env.PGSSLMODE || undefined : undefined)
  // Files named in the environment may be meant for another server, so they do not turn TLS on.
  const file = (name: string): string | undefined =>
    params[name] ?? (mode || option ? env[`PG${name.toUpperCase()}`] : undefined)
  const sslrootcert = file("sslrootcert")
  const asLibpq = params.uselibpqcompat === "true" && (mode === "require" || mode === "prefer")
  const sslmode = asLibpq ? (sslrootcert ? "verify-ca" : "no-verify") : mode
  return { sslmode, sslrootcert, sslcert: file("sslcert"), sslkey: file("sslkey") }
}

export const parsePgUrl = (url: Secret | undefined): DatabaseUrl | undefined =>
  url === undefined ? undefined : parseUrl(url, /postgres|^pg$/, "postgres")

/** A URL's settings come first, then the options, then the `PG*` variables. pg reads the rest of those itself. */
export const planPg = (options: PgOptions<unknown> & PgExtras): PgPlan => {
  const { env } = process
  const url = parsePgUrl(options.url)
  const params = url?.params ?? {}
  const config = {
    keepAlive: true,
    keepAliveInitialDelayMillis: 10_000,
    ...driverFields(options),
    ...Object.fromEntries(Object.entries(params).filter(([name]) => passedParams.has(name))),
    ...(params.channel_binding === "require" && { enableChannelBinding: true }),
    user: url?.user || options.user,
    database: params.dbname || url?.database || options.database,
    ssl: readTls(tlsParams(params, options.ssl), options.ssl),
    connectionString: undefined,
    pipeline: false
  }
  return {
    config,
    dialect: pgDialect(config, readOption(options, "maxPreparedStatements", 100), options.Client),
    urlPassword: url?.password,
    target: readTarget(url, {
      host: options.host || env.PGHOST || "localhost",
      port: options.port ?? (env.PGPORT || 5432),
      role: options.targetSessionAttrs ?? (env.PGTARGETSESSIONATTRS || undefined)
    })
  }
}
