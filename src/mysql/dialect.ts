import mysql from "mysql2"
import { property } from "../diagnostics/words.js"
import type { Dialect } from "../session/Wire.js"
import { isCancelled } from "./compat/internals.js"
import { imitateError, kindOfError } from "./errors.js"
import { readLockWaits } from "./lockWaits.js"
import { MysqlWire } from "./MysqlWire.js"

/** Access denied, no such database, an unsupported login, an expired password, a locked account. */
const permanentErrors = new Set<unknown>([1044, 1045, 1049, 1251, 1698, 1820, 1862, 3118, 4151])
/** Errors whose messages quote data: duplicate entries, syntax errors, and values of the wrong form. */
const quotingErrors = new Set<unknown>([1062, 1064, 1105, 1366, 1411, 1525, 1586, 1761, 1762, 1859])

const server = "CONCAT(@@hostname, ':', @@port)"

/** When the server started. After a restart another session can have our id, and through a socket file or proxy our address too. */
const serverStart = `(SELECT UNIX_TIMESTAMP() - VARIABLE_VALUE
  FROM /*M! information_schema.GLOBAL_STATUS */ /*!50706 performance_schema.global_status */ WHERE VARIABLE_NAME = 'Uptime')`

export const mysqlDialect = (
  config: mysql.ConnectionOptions,
  amendments?: mysql.ConnectionOptions
): Dialect<MysqlWire> => ({
  cancelsByLogin: true,
  syntax: "mysql",
  createWire: (endpoint, events, context) => {
    const name = context.applicationName()
    const named = name && { connectAttributes: { program_name: name, ...config.connectAttributes } }
    return new MysqlWire({ ...config, ...named, ...amendments, ...endpoint.login }, endpoint, events, context)
  },
  identitySql: (
    select
  ) => `SELECT ID, @@max_connections, HOST, ${server}, ${serverStart}, ${select.slice("SELECT".length)}
    FROM (SELECT 1) one LEFT JOIN information_schema.PROCESSLIST ON ID = CONNECTION_ID()`,
  statusSql: (identity, silentSeconds) => {
    const [id, , clientAddress, ourServer, ourStart] = identity.map((value) => mysql.escape(value))
    return `SELECT CASE WHEN ${server} <> ${ourServer} THEN 'unknown'
      WHEN ABS(${serverStart} - ${ourStart}) >= 1 THEN IF(UNIX_TIMESTAMP() - ${serverStart} <= ${silentSeconds}, 'gone', 'unknown')
      ELSE COALESCE((
        SELECT IF(COMMAND = 'Sleep' OR STATE IN ('Writing to net', 'Sending to client'), 'resting', 'working')
        FROM information_schema.PROCESSLIST WHERE ID = ${id} AND HOST = ${clientAddress} AND ID <> CONNECTION_ID()), 'gone')
      END`
  },
  isolationSql: "SHOW SESSION VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')",
  readLockWaits,
  stopSql: (id, what) => `KILL ${what === "session" ? "CONNECTION" : "QUERY"} ${id}`,
  isPermanent: (error) =>
    permanentErrors.has(property(error, "errno")) || property(error, "code") === "HANDSHAKE_NO_SSL_SUPPORT",
  isCancelled,
  kindOfError,
  imitateError,
  sleepSql: (seconds) => `SELECT SLEEP(${seconds})`,
  quoting: (error) =>
    quotingErrors.has(property(error, "errno")) || String(property(error, "sqlState")).startsWith("22")
      ? "data"
      : undefined,
  promiseMethods: [],
  rolledBack: () => ({ fieldCount: 0, affectedRows: 0, insertId: 0, info: "", warningStatus: 0, changedRows: 0 }),
  helpers: ["escape", "escapeId", "format"],
  settingsField: "config"
})
