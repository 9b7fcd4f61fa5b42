import pg from "pg"
import { property } from "../diagnostics/words.js"
import type { Dialect, WireContext } from "../session/Wire.js"
import type { Quoting } from "../sqltext/redact.js"
import { isCancelled } from "./connect/cancel.js"
import { UNBOUND } from "./connect/Login.js"
import type { PgConfig } from "./connect/PgConfig.js"
import { imitateError, kindOfError } from "./errors.js"
import { readLockWaits } from "./lockWaits.js"
import { PgWire } from "./PgWire.js"
import { Proofs } from "./proofs/Proofs.js"
import type { Findings } from "./reset/tryCleaning.js"

const serverStart = "extract(epoch FROM pg_postmaster_start_time())::text"
const serverAddress = "concat(inet_server_addr(), ':', inet_server_port())"
const sessionStart = "extract(epoch FROM backend_start)::text"

/** Wrong credentials, no such database, no right to it. */
const permanentCodes = /^(28|3D000|42501)/
/** The same from PgBouncer, and from pg itself when it has no password or the server no TLS. */
const permanentMessages = /authentication failed|^SASL:|does not support SSL/

const quoting = (error: unknown): Quoting => {
  const code = String(property(error, "code"))
  // `where` shows an error in reading a parameter, which can have any code.
  if (code.startsWith("22") || /portal .*parameter \$\d/.test(String(property(error, "where")))) return "data"
  return /^(42|3[DF]|0A)/.test(code) ? "names" : undefined
}

const common: Omit<Dialect<PgWire>, "createWire"> = {
  syntax: "postgres",
  batchesReads: true,
  // A server in single-user mode, as PGlite is, has one session for all its clients.
  identitySql: (select) => `SELECT pid,
      current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0),
      ${sessionStart}, ${serverStart}, ${serverAddress}, asked.*
    FROM (${select}) asked
      LEFT JOIN pg_stat_activity ON pid = pg_backend_pid() AND backend_type <> 'standalone backend'`,
  routerSql: "SHOW pool_version /* effect-connection-pool: an error only means that this is not Pgpool-II */",
  sessionMarkSql: `SELECT concat(pg_backend_pid(), ' ', ${serverStart})`,
  statusSql: (identity, silentSeconds) => {
    const [pid, , ourStart, ourServerStart, ourAddress] = identity.map((value) => pg.escapeLiteral(value ?? ""))
    return `SELECT CASE
      WHEN ${serverStart} = ${ourServerStart} THEN coalesce((
        SELECT CASE WHEN state LIKE 'idle%' OR wait_event IN ('ClientRead', 'ClientWrite') THEN 'resting' ELSE 'working' END
        FROM pg_stat_activity WHERE pid = ${pid} AND coalesce(${sessionStart} = ${ourStart}, true)), 'gone')
      WHEN ${serverAddress} = ${ourAddress} AND ${serverStart}::numeric > ${ourStart}
        AND extract(epoch FROM now() - pg_postmaster_start_time()) < ${silentSeconds} THEN 'gone'
      ELSE 'unknown' END`
  },
  isolationSql: "SHOW transaction_isolation",
  readLockWaits,
  stopSql: (id, what) => `SELECT pg_${what === "session" ? "terminate" : "cancel"}_backend(${id})`,
  isPermanent: (error) =>
    permanentCodes.test(String(property(error, "code"))) ||
    permanentMessages.test(String(property(error, "message"))) ||
    property(error, "message") === UNBOUND,
  holdingsSql: `SELECT (SELECT pg_catalog.count(*) FROM pg_catalog.pg_listening_channels()) + pg_catalog.count(*)
    FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()`,
  isCancelled,
  kindOfError,
  imitateError,
  sleepSql: (seconds) => `SELECT pg_catalog.pg_sleep(${seconds})`,
  quoting,
  promiseMethods: ["query", "connect", "end"],
  rolledBack: () => ({ command: "ROLLBACK", rowCount: null, oid: null, rows: [], fields: [] }),
  helpers: ["escapeLiteral", "escapeIdentifier", "getTypeParser"]
}

/** pg prefers any other name to this one. The server would prefer it to one in `options`, so it is left out beside that. */
const nameFor = (config: PgConfig, context: WireContext): PgConfig | undefined => {
  const { fallback_application_name: given, options } = { ...pg.defaults, ...config }
  const hasName = given || /application[_-]name/.test(options ?? process.env.PGOPTIONS ?? "")
  return hasName ? undefined : { fallback_application_name: context.applicationName() }
}

export const pgDialect = (config: PgConfig): Dialect<PgWire> => {
  const findings: Findings = { garblesCleaning: false }
  const proofs = new Proofs()
  const createWire: Dialect<PgWire>["createWire"] = (endpoint, events, context) =>
    new PgWire(
      { ...config, ...nameFor(config, context), password: undefined, ...endpoint.login },
      endpoint,
      events,
      context,
      findings,
      proofs
    )
  // Inherited, because a copy of `common` would add 5% to the size of an idle pool.
  return Object.assign(Object.create(common) as typeof common, { createWire })
}
