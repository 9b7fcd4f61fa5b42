import pg from "pg"
import { words } from "../driver/classify.js"
import { makeLexer, quoted, type Syntax } from "../driver/tokens.js"
import { type Dialect, property } from "../driver/Wire.js"
import { lastResult, type PgResult, PgWire } from "./PgWire.js"

export const pgSyntax: Syntax = {
  lexer: makeLexer({
    // Comments nest. One that may have another inside it is left as unsure.
    gap: String.raw`--[^\r\n]*|/\*(?:(?!/\*)[^])*?\*/`,
    literal: String.raw`${quoted("'")}|(?<tag>\$(?:[A-Za-z_\u0080-\uffff][\w\u0080-\uffff]*)?\$)[^]*?\k<tag>`,
    quotedName: `"[^"]*"`,
    unsure: String.raw`\$(?!\d)`
  }),
  plainVerbs: words(`select with values table insert update delete merge show lock
    begin start commit end rollback abort savepoint release set-local set-transaction set-constraints`)
}

const serverStart = "extract(epoch FROM pg_postmaster_start_time())::text"
const serverAddress = "concat(inet_server_addr(), ':', inet_server_port())"
const sessionStart = "extract(epoch FROM backend_start)::text"

/** Wrong credentials, no such database, no right to it. */
const permanentCodes = /^(28|3D000|42501)/
/** The same from PgBouncer, and from pg itself when it has no password or the server no TLS. */
const permanentMessages = /authentication failed|^SASL:|does not support SSL/

export const pgDialect = (
  config: pg.ClientConfig,
  maxPreparedStatements: number,
  Client?: typeof pg.Client
): Dialect<pg.Client, PgResult> => ({
  syntax: pgSyntax,
  createWire: ({ host, port }, password, events) =>
    new PgWire({ ...config, host, port, password }, events, maxPreparedStatements, Client),
  identitySql: `SELECT pid,
      current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0),
      ${sessionStart}, ${serverStart}, ${serverAddress}
    FROM pg_stat_activity WHERE pid = pg_backend_pid()`,
  statusSql: (identity) => {
    const [pid, , ourStart, ourServerStart, ourAddress] = identity.map((value) => pg.escapeLiteral(value ?? ""))
    return `SELECT CASE
      WHEN ${serverStart} = ${ourServerStart} THEN coalesce((
        SELECT CASE WHEN state LIKE 'idle%' OR wait_event IN ('ClientRead', 'ClientWrite') THEN 'resting' ELSE 'working' END
        FROM pg_stat_activity WHERE pid = ${pid} AND coalesce(${sessionStart} = ${ourStart}, true)), 'gone')
      WHEN ${serverAddress} = ${ourAddress} AND ${serverStart}::numeric > ${ourStart} THEN 'gone'
      ELSE 'unknown' END`
  },
  stopSql: (id, what) => `SELECT pg_${what === "session" ? "terminate" : "cancel"}_backend(${id})`,
  preparesQueries: true,
  present: lastResult,
  isPermanent: (error) =>
    permanentCodes.test(String(property(error, "code"))) || permanentMessages.test(String(property(error, "message"))),
  quotesData: (error) => String(property(error, "code")).startsWith("22"),
  promiseMethods: ["query", "connect", "end"]
})
