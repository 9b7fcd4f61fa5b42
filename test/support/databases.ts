import { MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool } from "effect-connection-pool/pg"
import mysql from "mysql2/promise"
import pg from "pg"
import { startMariadb } from "./mariadb.js"
import { startPostgres } from "./postgres.js"

/** The two drivers, with what a test has to say differently to each one's server. */
export const postgres = {
  name: "PostgreSQL",
  start: () => startPostgres(),
  Pool: PgPool,
  tag: PgPool.PgPool,
  parameter: (n: number) => `$${n}`,
  sessionId: "SELECT pg_backend_pid() AS value",
  sleep: (seconds: number) => `SELECT 0 AS value FROM pg_sleep(${seconds})`,
  kill: (id: unknown) => `SELECT pg_terminate_backend(${Number(id)})`,
  sessions:
    "SELECT pid AS id, CASE state WHEN 'active' THEN query END AS running FROM pg_stat_activity WHERE usename = 'app'",
  idleTimeout: "SET idle_session_timeout = '1s'",
  readOnly: (on: boolean) => [
    `ALTER SYSTEM SET default_transaction_read_only = ${on}`,
    "SELECT pg_reload_conf(), pg_sleep(0.2)"
  ],
  setPassword: (password: string) => `ALTER USER app PASSWORD '${password}'`,
  limitConnections: (count: number | undefined) => `ALTER USER app CONNECTION LIMIT ${count ?? -1}`,
  usesTls: "SELECT ssl AS value FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
  setVariable: (value: string) => `SET app.x = '${value}'`,
  getVariable: "SELECT nullif(current_setting('app.x', true), '') AS value",
  codes: { duplicate: "23505", wrongPassword: "28P01" },
  connectAs: async (connectionString: string, application_name: string) => {
    const client = new pg.Client({ connectionString, application_name })
    await client.connect()
    return client
  },
  rawQuery: (client: any, sql: string): Promise<unknown> => client.query(sql)
}

/** Oracle's MySQL too, where the environment chooses that. */
export const mariadb = {
  name: "MariaDB",
  start: () => startMariadb(),
  Pool: MysqlPool,
  tag: MysqlPool.MysqlPool,
  parameter: () => "?",
  sessionId: "SELECT CONNECTION_ID() AS value",
  sleep: (seconds: number) => `SELECT SLEEP(${seconds}) AS value`,
  kill: (id: unknown) => `KILL ${Number(id)}`,
  sessions: "SELECT ID AS id, INFO AS running FROM information_schema.PROCESSLIST WHERE USER = 'app'",
  idleTimeout: "SET wait_timeout = 1",
  readOnly: (on: boolean) => [`SET GLOBAL read_only = ${on}`],
  setPassword: (password: string) => `ALTER USER app IDENTIFIED BY '${password}'`,
  // MariaDB stops counting a connection against MAX_USER_CONNECTIONS once it has been reset.
  limitConnections: (count: number | undefined) =>
    `ALTER USER app WITH MAX_CONNECTIONS_PER_HOUR ${count ?? 0}; FLUSH USER_RESOURCES`,
  usesTls: `SELECT VARIABLE_VALUE <> '' AS value
    FROM /*M! information_schema.SESSION_STATUS */ /*!80000 performance_schema.session_status */
    WHERE VARIABLE_NAME = 'Ssl_cipher'`,
  setVariable: (value: string) => `SET @x = '${value}'`,
  getVariable: "SELECT CAST(@x AS CHAR) AS value",
  codes: { duplicate: "ER_DUP_ENTRY", wrongPassword: "ER_ACCESS_DENIED_ERROR" },
  connectAs: (uri: string, program_name: string) =>
    mysql.createConnection({ uri, connectAttributes: { program_name } }),
  rawQuery: (client: any, sql: string): Promise<unknown> =>
    new Promise((resolve, reject) =>
      client.query(sql, (error: unknown, rows: unknown) => (error ? reject(error) : resolve(rows)))
    )
}
