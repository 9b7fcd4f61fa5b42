import type { ConnectionOptions } from "node:tls"
import type { Effect } from "effect"
import type mysql from "mysql2"
import { readOption } from "../config/rules.js"
import { driverFields, type DriverOptions } from "../driver/options.js"
import type { Plan } from "../driver/startDriver.js"
import { readTarget, readTls } from "../driver/target.js"
import { parseUrl } from "../driver/url.js"
import type { QueryError } from "../QueryError.js"
import { mysqlDialect, type QueryResult } from "./dialect.js"
import type { MysqlResult } from "./MysqlWire.js"

/** A borrowed connection. Both members refuse work once the loan has ended. */
export interface MysqlConnection {
  /** Fills in `?` as mysql2's `query` does. Interrupting it cancels the statement on the server. */
  readonly query: <Row = any>(
    text: string,
    values?: ReadonlyArray<unknown>
  ) => Effect.Effect<QueryResult<Row>, QueryError>
  /** mysql2's own callback-style connection, for libraries that need it. `client.promise()` works too. */
  readonly client: mysql.Connection
}

/** mysql2's fields, less those that a pool option replaces. */
type ClientFields = Omit<
  mysql.ConnectionOptions,
  | keyof DriverOptions<unknown>
  | "uri"
  | "pipelining"
  | "connectionLimit"
  | "maxIdle"
  | "queueLimit"
  | "waitForConnections"
>

export interface MysqlOptions<R = never> extends DriverOptions<MysqlConnection, R>, ClientFields {}

export interface MysqlPlan extends Plan<mysql.Connection, MysqlResult> {
  readonly config: mysql.ConnectionOptions
}

/** The spellings of the MySQL client, Connector/J and Prisma, in libpq's terms. */
const sslModes: Record<string, string> = {
  disabled: "disable",
  preferred: "prefer",
  required: "require",
  verify_ca: "verify-ca",
  verify_identity: "verify-full",
  strict: "verify-full",
  accept_invalid_certs: "no-verify",
  true: "require",
  false: "disable"
}
/** The parameters that are read here. mysql2 reads the rest. */
const ownParams = /^(ssl.+|host|port|socket|socketPath|user|password|target_session_attrs)$/

export const planMysql = (options: MysqlOptions<unknown>): MysqlPlan => {
  const url = options.url === undefined ? undefined : parseUrl(options.url, /mysql|mariadb/, "mysql")
  const params = url?.params ?? {}
  const spelled = params["ssl-mode"] ?? params.sslmode ?? params.sslMode ?? params.sslaccept
  const mode = (spelled ?? (params.ssl && params.ssl in sslModes ? params.ssl : undefined))?.toLowerCase()
  const sslmode = mode && (sslModes[mode] ?? mode)
  const tls = {
    sslmode,
    sslrootcert: params["ssl-ca"] ?? params.sslrootcert,
    sslcert: params["ssl-cert"],
    sslkey: params["ssl-key"]
  }
  // A string names one of mysql2's built-in profiles.
  const ssl = typeof options.ssl === "string" ? options.ssl : readTls(tls, options.ssl as ConnectionOptions | undefined)
  const rest = Object.entries(params).filter(([name]) => !ownParams.test(name) && !(name === "ssl" && sslmode))
  const config = {
    keepAliveInitialDelay: 10_000,
    ...driverFields(options),
    uri: `mysql://localhost/?${new URLSearchParams(rest).toString()}`,
    user: url?.user || options.user,
    database: url?.database || options.database,
    ssl: typeof ssl === "object" ? { verifyIdentity: sslmode === "verify-full", ...ssl } : ssl,
    maxPreparedStatements: readOption(options, "maxPreparedStatements", 0) || 500,
    socketPath: undefined,
    connectTimeout: 0,
    pipelining: undefined
  }
  const socket = params.socket ?? params.socketPath ?? (url?.hosts.length ? undefined : options.socketPath)
  const defined = Object.fromEntries(Object.entries(config).filter(([, value]) => value !== undefined))
  return {
    config: defined,
    dialect: mysqlDialect(defined),
    urlPassword: url?.password,
    target: readTarget(url && socket ? { ...url, hosts: [] } : url, {
      host: socket ?? options.host ?? "localhost",
      port: options.port ?? 3306,
      role: options.targetSessionAttrs
    })
  }
}
