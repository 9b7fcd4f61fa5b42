import mysql from "mysql2"
import { words } from "../driver/classify.js"
import { makeLexer, quoted, type Syntax } from "../driver/tokens.js"
import { type Dialect, property } from "../driver/Wire.js"
import { type MysqlResult, MysqlWire } from "./MysqlWire.js"

export const mysqlSyntax: Syntax = {
  lexer: makeLexer({
    // The server runs what is inside /*! and /*M! comments, so those are left as unsure.
    gap: String.raw`(?:--(?=\s)|#)[^\n]*|/\*(?!M?!)[^]*?\*/`,
    // Under ANSI_QUOTES a double-quoted string is a name, and a bracket after it makes a call.
    literal: String.raw`${quoted("'")}|${quoted('"')}(?!\s*\()`,
    quotedName: "`[^`]*`",
    unsure: "`"
  }),
  plainVerbs: words(
    "select with values table insert update delete replace show begin start commit rollback savepoint release"
  ),
  variableMark: "@"
}

/** What `query` gives. Of several results, as from a CALL, `rows` are those of the last that has any. */
export interface QueryResult<Row> {
  readonly rows: Array<Row>
  readonly fields: ReadonlyArray<mysql.FieldPacket>
  readonly affectedRows: number
  readonly insertId: number | string
}

const present = ({ result, fields }: MysqlResult): QueryResult<unknown> => {
  const several = Array.isArray(fields) && fields.some((item) => item === undefined || Array.isArray(item))
  const results = (several ? result : [result]) as Array<unknown>
  const index = results.findLastIndex((item) => Array.isArray(item))
  const header = results.findLast((item) => !Array.isArray(item)) as mysql.ResultSetHeader | undefined
  return {
    rows: (results[index] ?? []) as Array<unknown>,
    fields: ((several ? fields[index] : fields) ?? []) as Array<mysql.FieldPacket>,
    affectedRows: header?.affectedRows ?? 0,
    insertId: header?.insertId ?? 0
  }
}

/** Access denied, no such database, an unsupported login, an expired password, a locked account. */
const permanentErrors = new Set<unknown>([1044, 1045, 1049, 1251, 1698, 1820, 1862, 3118, 4151])
/** Duplicate entries, syntax errors, and values of the wrong form. */
const quotingErrors = new Set<unknown>([1062, 1064, 1105, 1366, 1411, 1525, 1586, 1761, 1762, 1859])

const server = "CONCAT(@@hostname, ':', @@port)"

export const mysqlDialect = (config: mysql.ConnectionOptions): Dialect<mysql.Connection, MysqlResult> => ({
  syntax: mysqlSyntax,
  createWire: ({ host, port }, password, events) =>
    new MysqlWire(
      { ...config, ...(host.startsWith("/") ? { socketPath: host } : { host, port }), ...(password && { password }) },
      events
    ),
  identitySql: `SELECT ID, @@max_connections, HOST, ${server} FROM information_schema.PROCESSLIST WHERE ID = CONNECTION_ID()`,
  statusSql: (identity) => {
    const [id, , clientAddress, ourServer] = identity.map((value) => mysql.escape(value))
    return `SELECT IF(${server} <> ${ourServer}, 'unknown', COALESCE((
      SELECT IF(COMMAND = 'Sleep' OR STATE IN ('Writing to net', 'Sending to client'), 'resting', 'working')
      FROM information_schema.PROCESSLIST WHERE ID = ${id} AND HOST = ${clientAddress} AND ID <> CONNECTION_ID()), 'gone'))`
  },
  stopSql: (id, what) => `KILL ${what === "session" ? "CONNECTION" : "QUERY"} ${id}`,
  preparesQueries: false,
  present,
  isPermanent: (error) =>
    permanentErrors.has(property(error, "errno")) || property(error, "code") === "HANDSHAKE_NO_SSL_SUPPORT",
  quotesData: (error) =>
    quotingErrors.has(property(error, "errno")) || String(property(error, "sqlState")).startsWith("22"),
  promiseMethods: []
})
