import type { ConnectionOptions } from "node:tls"
import type mysql from "mysql2"
import { BadOption, read } from "../../options/rules.js"
import { definedFields, driverFields, type poolRules, stockRules } from "../../options/settings.js"
import { type Address, readTarget } from "../../options/target.js"
import { isTlsParam, mergeTls, readTlsParams } from "../../options/tls.js"
import { type DatabaseUrl, parseUrl, sizeOf, urlLimit } from "../../options/url.js"
import type { Plan } from "../../session/Wire.js"
import { mysqlDialect } from "../dialect.js"
import { tlsProfile } from "../compat/internals.js"
import type { MysqlWire } from "../MysqlWire.js"

/** mysql2's fields, less those that a pool option replaces. */
export type MysqlFields = {
  [K in Exclude<keyof mysql.ConnectionOptions, keyof typeof poolRules | Replaced>]?:
    mysql.ConnectionOptions[K] | undefined
}
type Replaced = "password" | "uri" | "pipelining" | "connectionLimit" | "maxIdle" | "queueLimit" | "waitForConnections"

/** What `createPool` adds. */
export interface MysqlExtras {
  /** What the program has assigned to the pool's `connectionConfig`. It is read at each connect, and overrides the other options. */
  readonly amendments?: mysql.ConnectionOptions
}

export interface MysqlPlan extends Plan<MysqlWire> {
  readonly config: mysql.ConnectionOptions
}

/** The URL's parameters that the pool reads itself. The rest are passed to mysql2. */
const ownParams =
  /^(host|port|socket|socketPath|user|password|database|uri|target_session_attrs|load_balance_hosts|connectionLimit|queueLimit|idleTimeout)$/

/** mysql2 reads a URL's parameter as JSON where it can. */
const fieldValue = (text: string): unknown => {
  try {
    return JSON.parse(text)
  } catch {
    return text
  }
}

const readSsl = (params: Readonly<Record<string, string>>, option: unknown): mysql.SslOptions | false => {
  // Beside a mode, `ssl` can be an object or the name of one of mysql2's built-in profiles.
  const expand = (ssl: unknown): unknown => (typeof ssl === "string" ? tlsProfile(ssl) : ssl)
  const inUrl = params.ssl === undefined ? undefined : expand(fieldValue(params.ssl))
  const given = expand(option)
  if (typeof option === "string" && !given)
    throw new BadOption("ssl", "is not one of mysql2's profiles. Set it to an object.")
  const isObject = typeof inUrl === "object"
  const { mode, fields } = readTlsParams({ ...params, ...(isObject && { ssl: undefined }) })
  const merged = (isObject ? { ...inUrl, ...(given as object) } : given) as
    (ConnectionOptions & mysql.SslOptions) | undefined
  if (fields.crl) throw new BadOption("sslcrl", "is a TLS setting that not every mysql2 honours. Give it as ssl.crl.")
  // Without a key, sslcert is the server's certificate, as Prisma means it.
  const isServers = fields.cert && !fields.key && !merged?.key && !fields.ca
  const tls = mergeTls({ mode, fields: isServers ? { ...fields, ca: fields.cert, cert: undefined } : fields }, merged)
  return tls
    ? ({ ...tls.options, verifyIdentity: tls.checksHost || merged?.verifyIdentity === true } as mysql.SslOptions)
    : false
}

/** mysql2's `uri` differs from `url` in that the fields beside it win. */
const readUrl = (options: MysqlFields & Address & { readonly uri?: string }): DatabaseUrl | undefined => {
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

export const planMysql = ({ amendments, ...options }: MysqlFields & MysqlExtras & Address): MysqlPlan => {
  const url = readUrl(options)
  const params = url?.params ?? {}
  const stated = Object.entries(params).filter(([name]) => !ownParams.test(name) && !isTlsParam(name))
  const config = definedFields<object>({
    keepAliveInitialDelay: 10_000,
    ...driverFields(options),
    maxPreparedStatements:
      read("maxPreparedStatements", options.maxPreparedStatements, stockRules.maxPreparedStatements) || 500,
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
    dialect: mysqlDialect(config, amendments),
    urlPassword: url?.password,
    assigned: amendments && (() => ({ user: amendments.user, password: amendments.password })),
    urlOptions: {
      maxSize: sizeOf(urlLimit(params.connectionLimit)),
      maxWait: urlLimit(params.queueLimit),
      connectTimeout: urlLimit(params.connectTimeout),
      idleTimeout: urlLimit(params.idleTimeout)
    },
    target: readTarget(url && socket ? { ...url, hosts: [] } : url, {
      host: socket ?? options.host ?? "localhost",
      port: options.port ?? 3306,
      role: options.targetSessionAttrs,
      order: options.loadBalanceHosts,
      stream: options.stream
    })
  }
}
