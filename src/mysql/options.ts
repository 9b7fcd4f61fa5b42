import type { ConnectionOptions } from "node:tls"
import { type Effect, Option } from "effect"
import type mysql from "mysql2"
import { badOption, readOption } from "../options/rules.js"
import { definedFields, driverFields, type DatabaseOptions } from "../session/options.js"
import type { Plan } from "../session/startDatabasePool.js"
import { readTarget } from "../options/target.js"
import { isTlsParam, mergeTls, readTlsParams } from "../options/tls.js"
import { type DatabaseUrl, parseUrl, urlLimit } from "../options/url.js"
import type { QueryError } from "../session/QueryError.js"
import { mysqlDialect, type QueryResult } from "./dialect.js"
import { tlsProfile } from "./internals.js"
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
  | keyof DatabaseOptions<unknown>
  | "uri"
  | "pipelining"
  | "connectionLimit"
  | "maxIdle"
  | "queueLimit"
  | "waitForConnections"
>

export interface MysqlOptions<R = never> extends DatabaseOptions<MysqlConnection, R>, ClientFields {}

export interface MysqlPlan extends Plan<mysql.Connection, MysqlResult> {
  readonly config: mysql.ConnectionOptions
}

/** The parameters that are the pool's business. The rest are mysql2's fields. */
const ownParams =
  /^(host|port|socket|socketPath|user|password|database|uri|target_session_attrs|connectionLimit|queueLimit|idleTimeout)$/

/** As mysql2 reads a parameter. */
const fieldValue = (text: string): unknown => Option.getOrElse(Option.liftThrowable(JSON.parse)(text), () => text)

const readSsl = (params: Readonly<Record<string, string>>, option: unknown): mysql.SslOptions | false => {
  // Beside a mode, `ssl` can be an object or the name of one of mysql2's built-in profiles.
  const expand = (ssl: unknown): unknown => (typeof ssl === "string" ? tlsProfile(ssl) : ssl)
  const inUrl = params.ssl === undefined ? undefined : expand(fieldValue(params.ssl))
  const given = expand(option)
  if (typeof option === "string" && !given)
    throw badOption("ssl", "is not one of mysql2's profiles. Set it to an object.")
  const isObject = typeof inUrl === "object"
  const { mode, fields } = readTlsParams({ ...params, ...(isObject && { ssl: undefined }) })
  const merged = (isObject ? { ...inUrl, ...(given as object) } : given) as
    (ConnectionOptions & mysql.SslOptions) | undefined
  if (fields.crl) throw badOption("sslcrl", "is a TLS setting that not every mysql2 honours. Give it as ssl.crl.")
  // Without a key, sslcert is the server's certificate, as Prisma means it.
  const isServers = fields.cert && !fields.key && !merged?.key && !fields.ca
  const tls = mergeTls({ mode, fields: isServers ? { ...fields, ca: fields.cert, cert: undefined } : fields }, merged)
  return tls
    ? ({ ...tls.options, verifyIdentity: tls.checksHost || merged?.verifyIdentity === true } as mysql.SslOptions)
    : false
}

/** mysql2's `uri` differs from `url` in that the fields beside it win. */
const readUrl = (options: MysqlOptions<unknown> & { readonly uri?: string }): DatabaseUrl | undefined => {
  const text = options.url ?? options.uri
  const url = text === undefined ? undefined : parseUrl(text, /mysql|mariadb/, "mysql")
  if (!url || options.url !== undefined) return url
  const fields = definedFields(options)
  return {
    ...url,
    hosts: options.socketPath
      ? []
      : url.hosts.map(({ host, port }) => ({ host: options.host ?? host, port: String(options.port ?? port) })),
    user: options.user ?? url.user,
    database: options.database ?? url.database,
    params: Object.fromEntries(Object.entries(url.params).filter(([name]) => !(name in fields)))
  }
}

export const planMysql = (options: MysqlOptions<unknown>): MysqlPlan => {
  const url = readUrl(options)
  const params = url?.params ?? {}
  const stated = Object.entries(params).filter(([name]) => !ownParams.test(name) && !isTlsParam(name))
  const config = definedFields<object>({
    keepAliveInitialDelay: 10_000,
    ...driverFields(options),
    maxPreparedStatements: readOption(options, "maxPreparedStatements", 0) || 500,
    ...Object.fromEntries(stated.map(([name, text]) => [name, fieldValue(text)])),
    user: url?.user || options.user,
    database: url?.database || options.database,
    ssl: readSsl(params, options.ssl),
    uri: undefined,
    socketPath: undefined,
    connectTimeout: 0,
    pipelining: undefined
  }) as mysql.ConnectionOptions
  const socket = params.socket ?? params.socketPath ?? (url?.hosts.length ? undefined : options.socketPath)
  return {
    config,
    dialect: mysqlDialect(config),
    urlPassword: url?.password,
    urlOptions: {
      maxSize: urlLimit(params.connectionLimit),
      maxWait: urlLimit(params.queueLimit),
      connectTimeout: urlLimit(params.connectTimeout),
      idleTimeout: urlLimit(params.idleTimeout)
    },
    target: readTarget(url && socket ? { ...url, hosts: [] } : url, {
      host: socket ?? options.host ?? "localhost",
      port: options.port ?? 3306,
      role: options.targetSessionAttrs
    })
  }
}
