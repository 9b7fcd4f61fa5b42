// The MySQL server of a suite. By default it is a throwaway MariaDB, and the environment can choose another:
//   TEST_MYSQL_BINLOG=1  MariaDB with a binary log, and a client that commits about 300 times a second
//   TEST_MYSQLD=path     Oracle's mysqld
//   TEST_MYSQL_URL=url   a running server, as its administrator. Suites must then run one at a time.
import { join, resolve } from "node:path"
import mysql from "mysql2/promise"
import { freePort, makeCertificate, makeServerFolder, type ServerFolder } from "./daemon.js"
import { notRun } from "./external.js"
import { PASSWORD } from "./postgres.js"
import type { Program } from "./programs.js"

const { TEST_MYSQL_BINLOG, TEST_MYSQLD, TEST_MYSQL_URL } = process.env

type AsAdmin = (sql: string) => Promise<Array<any>>

const adminAt =
  (address: mysql.ConnectionOptions): AsAdmin =>
  async (sql) => {
    const connection = await mysql.createConnection({ ...address, multipleStatements: true })
    try {
      return (await connection.query(sql))[0] as Array<any>
    } finally {
      await connection.end()
    }
  }

/** Oracle's MySQL takes a password without TLS or its public key only once it has cached that password. */
const logInOnce = (host: string, port: number, password = PASSWORD) =>
  adminAt({ host, port, user: "app", password, allowPublicKeyRetrieval: true })("DO 0")

/** Makes the user and database `app`, and gives what is the same for every kind of server. */
const prepare = async (asAdmin: AsAdmin, host: string, port: number) => {
  const [{ version }] = await asAdmin("SELECT VERSION() AS version")
  const isMariadb = version.includes("MariaDB")
  await asAdmin(`CREATE DATABASE app; CREATE USER app IDENTIFIED BY '${PASSWORD}'; GRANT ALL ON app.* TO app;
    SET GLOBAL log_bin_trust_function_creators = 1`)
  await logInOnce(host, port)
  return {
    port,
    version: version as string,
    isMariadb,
    url: `mysql://app:${PASSWORD}@${host}:${port}/app`,
    admin: async (sql: string) => {
      const results = await asAdmin(`USE app; ${sql}`)
      const password = /^ALTER USER app IDENTIFIED BY '(.*)'$/.exec(sql)?.[1]
      if (password) await logInOnce(host, port, password)
      return results.at(-1) as Array<any>
    }
  }
}

/** Commits until it is stopped, and outlasts restarts. */
const startWriter = (socketPath: string) => {
  const pool = mysql.createPool({ socketPath, user: "root", connectionLimit: 1, waitForConnections: false })
  const timer = setInterval(() => void pool.query("UPDATE writer.counter SET n = n + 1").catch(() => {}), 3).unref()
  return () => (clearInterval(timer), pool.end().catch(() => {}))
}

const mariadbIn = (folder: ServerFolder) => {
  const common = ["--no-defaults", `--datadir=${join(folder.dir, "data")}`, "--innodb-log-file-size=8M"]
  const binlog = TEST_MYSQL_BINLOG ? ["--log-bin=binlog", "--server-id=1"] : []
  return {
    install: () =>
      folder.initialize("mariadb-install-db", [
        ...common,
        "--auth-root-authentication-method=normal",
        "--skip-test-db"
      ]),
    serve: (args: Array<string>, probe: () => Promise<unknown>) =>
      folder.serve("mariadbd", [...common, "--debug-no-sync", ...binlog, ...args], probe)
  }
}

const mysqldIn = (folder: ServerFolder, program: Program) => {
  const common = [
    "--no-defaults",
    `--datadir=${join(folder.dir, "data")}`,
    "--innodb-redo-log-capacity=8M",
    "--innodb-doublewrite=OFF"
  ]
  const own = ["--mysqlx=OFF", "--secure-file-priv=NULL", "--sync-binlog=0"]
  return {
    install: () => folder.initialize(program, [...common, "--initialize-insecure"]),
    serve: (args: Array<string>, probe: () => Promise<unknown>) =>
      folder.serve(program, [...common, ...own, ...args], probe)
  }
}

const startOwn = async (flags: ReadonlyArray<string> = []) => {
  const folder = makeServerFolder()
  const port = await freePort()
  const socket = join(folder.dir, "mysql.sock")
  const tls = await makeCertificate(folder, "server")
  const daemon = TEST_MYSQLD ? mysqldIn(folder, resolve(TEST_MYSQLD) as Program) : mariadbIn(folder)
  const asAdmin = adminAt({ socketPath: socket, user: "root" })
  const args = [
    `--port=${port}`,
    `--socket=${socket}`,
    `--ssl-cert=${tls.cert}`,
    `--ssl-key=${tls.key}`,
    "--bind-address=127.0.0.1",
    "--character-set-server=utf8mb4",
    "--skip-name-resolve",
    "--max-connect-errors=1000000",
    "--innodb-flush-log-at-trx-commit=2",
    ...flags
  ]
  const start = () => daemon.serve(args, () => asAdmin("SELECT 1"))
  await daemon.install()
  await start()
  if (TEST_MYSQL_BINLOG) await asAdmin("CREATE DATABASE writer; CREATE TABLE writer.counter SELECT 0 AS n")
  const stopWriter = TEST_MYSQL_BINLOG ? startWriter(socket) : undefined
  return {
    ...(await prepare(asAdmin, "127.0.0.1", port)),
    folder,
    socket,
    caFile: tls.cert,
    start: () => start().then(() => logInOnce("127.0.0.1", port)),
    stop: () => folder.stop("SIGTERM"),
    remove: async () => {
      await stopWriter?.()
      await folder.remove("SIGKILL")
    }
  }
}

type Server = Awaited<ReturnType<typeof startOwn>>

let isInUse = false

/** A test that reaches for what only a server of its own has is skipped. */
const useRunning = async (uri: string) => {
  if (isInUse) notRun("it needs a second MySQL server, and TEST_MYSQL_URL names one")
  isInUse = true
  const { hostname, port } = new URL(uri)
  const asAdmin = adminAt({ uri })
  const empty = async () => {
    // A session that was left behind could hold a lock on the database.
    for (const { id } of await asAdmin("SELECT ID AS id FROM information_schema.PROCESSLIST WHERE USER = 'app'"))
      await asAdmin(`KILL ${id}`).catch(() => {})
    await asAdmin("DROP DATABASE IF EXISTS app; DROP USER IF EXISTS app")
  }
  await empty()
  const server = {
    ...(await prepare(asAdmin, hostname, Number(port || 3306))),
    remove: () => ((isInUse = false), empty())
  }
  const needs = {
    start: "restart",
    stop: "restart",
    socket: "reach the socket file of",
    caFile: "know the certificate of",
    folder: "make certificates for"
  }
  for (const [name, need] of Object.entries(needs))
    Object.defineProperty(server, name, { get: () => notRun(`it must ${need} the server, which TEST_MYSQL_URL gave`) })
  return server as Server
}

/** A query for the numbers from 1 to `count`, as `seq`. A long one comes in any order, and so starts at once. */
export const series = (count: number) => {
  const digits = Array.from({ length: 10 }, (_, digit) => `SELECT ${digit} AS d`).join(" UNION ALL ")
  const places = Array.from(String(count), (_, place) => place)
  const sum = `1 + ${places.map((place) => `d${place}.d * ${10 ** place}`).join(" + ")}`
  const tables = places.map((place) => `(${digits}) d${place}`).join(", ")
  return `SELECT ${sum} AS seq FROM ${tables} WHERE ${sum} <= ${count}${count <= 100_000 ? " ORDER BY 1" : ""}`
}

/** A server with the user and database `app`. */
export const startMariadb = (flags?: ReadonlyArray<string>) =>
  TEST_MYSQL_URL ? useRunning(TEST_MYSQL_URL) : startOwn(flags)
