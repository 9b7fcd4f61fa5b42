import { unescape } from "node:querystring"
import pg from "pg"
import { timeFromText } from "../../options/rules.js"
import { driverFields } from "../../options/settings.js"
import { type Address, readTarget } from "../../options/target.js"
import { isTlsParam } from "../../options/tls.js"
import { type DatabaseUrl, parseUrl, urlLimit } from "../../options/url.js"
import type { Plan } from "../../session/Wire.js"
import { pgDialect } from "../dialect.js"
import type { PgWire } from "../PgWire.js"
import type { PgConfig } from "./PgConfig.js"
import { readSecurity } from "./tls.js"

/** pg's fields, less those that a pool option replaces. */
export type PgFields = Omit<
  pg.ClientConfig,
  "password" | "connectionString" | "connectionTimeoutMillis" | "query_timeout" | "pipeline"
>

/** What `Pool`, `PgSql` and replicas add. */
export interface PgExtras extends Pick<PgConfig, "Client" | "allowsPlaintext" | "startupSettings"> {
  readonly assigned?: PgPlan["assigned"]
  /** In the form of a URL's parameters, and stronger than those. */
  readonly overrides?: Readonly<Record<string, string>> | undefined
  /** The primary's, for the TLS settings that a replica leaves out. */
  readonly inherits?: PgConfig | undefined
}

export interface PgPlan extends Plan<PgWire> {
  readonly config: PgConfig
}

/** Those of a URL's parameters that pg acts on. Others, such as Prisma's `schema`, are ignored, as pg ignores them. */
const passedParams = new Set(
  `application_name fallback_application_name options client_encoding sslnegotiation
  statement_timeout lock_timeout idle_in_transaction_session_timeout`.split(/\s+/)
)

/** pg's two forms for a Unix socket: `socket://user:password@/folder?db=name`, and `/folder name`. */
const socketForm = /^(?:socket:(?:\/\/([^/]*@)?)?(\/[^?]*)(\?.*)?|(\/\S*)(?: (\S+))?)$/

export const parsePgUrl = (given: string | undefined): DatabaseUrl | undefined => {
  if (given === undefined) return undefined
  const [matched, credentials = "", path, query = "", folder = path, name] = socketForm.exec(given.trim()) ?? []
  const url = parseUrl(matched ? `postgres://${credentials}/${query}` : given, /postgres|^pg$/, "postgres")
  if (!matched) return url
  const { db = name ?? "", encoding, ...params } = url.params
  return {
    ...url,
    database: db,
    params: { ...params, ...(encoding && { client_encoding: encoding }), host: unescape(folder!) }
  }
}

/** pg skips a field such as `sslmode`, and connects in the clear. */
const tlsFields = (options: object): Record<string, string> =>
  Object.fromEntries(
    Object.entries(options).filter(([name, value]) => name !== "ssl" && isTlsParam(name) && typeof value === "string")
  )

/** pg reads only the digits of these, so that "2s" would be 2 ms. They stay text, since pg skips the number 0. */
const inMillis = <Config extends object>(config: Config): Config => {
  const isTimeout = ([name, value]: [string, unknown]): boolean =>
    passedParams.has(name) && name.endsWith("_timeout") && typeof value === "string"
  const timeouts = Object.entries(config).filter(isTimeout)
  return {
    ...config,
    ...Object.fromEntries(timeouts.map(([name, text]) => [name, String(timeFromText(String(text).trim()))]))
  }
}

/** A URL's settings come first, then the options, then the `PG*` variables. pg reads the rest of those itself. */
export const planPg = ({ assigned, inherits, overrides, ...options }: PgFields & PgExtras & Address): PgPlan => {
  const { env } = process
  const given = parsePgUrl(options.url)
  const url = given && { ...given, user: overrides?.user ?? given.user, params: { ...given.params, ...overrides } }
  const params = url?.params ?? {}
  const config = inMillis({
    keepAlive: true,
    keepAliveInitialDelayMillis: 10_000,
    ...driverFields(options),
    ...Object.fromEntries(Object.entries(params).filter(([name]) => passedParams.has(name))),
    user: url?.user || options.user,
    database: params.dbname || url?.database || options.database,
    ...readSecurity({ ...tlsFields(options), ...params }, options.ssl, inherits),
    statedMode: params.sslmode,
    connectionString: undefined,
    pipeline: false
  })
  return {
    config,
    dialect: pgDialect(config),
    urlPassword: url?.password,
    assigned,
    urlOptions: {
      queryTimeout: urlLimit(params.query_timeout),
      connectTimeout: urlLimit(params.connect_timeout, 1_000)
    },
    target: readTarget(url, {
      host: options.host || env.PGHOST || pg.defaults.host || "localhost",
      port: options.port ?? (env.PGPORT || pg.defaults.port || 5432),
      role: options.targetSessionAttrs ?? (env.PGTARGETSESSIONATTRS || undefined),
      order: options.loadBalanceHosts ?? (env.PGLOADBALANCEHOSTS || undefined),
      stream: options.stream
    })
  }
}
