import { join } from "node:path"
import mysql from "mysql2/promise"
import { freePort, makeCertificate, makeWorkshop } from "./daemon.js"
import { PASSWORD } from "./postgres.js"

/** A throwaway server with the user and database `app`. */
export const startMariadb = async () => {
  const workshop = makeWorkshop()
  const port = await freePort()
  const socket = join(workshop.dir, "mariadb.sock")
  const tls = await makeCertificate(workshop, "server")
  const common = ["--no-defaults", `--datadir=${join(workshop.dir, "data")}`, "--innodb-log-file-size=8M"]
  await workshop.run("mariadb-install-db", [...common, "--auth-root-authentication-method=normal", "--skip-test-db"])
  const asAdmin = async (sql: string) => {
    const connection = await mysql.createConnection({ socketPath: socket, user: "root", multipleStatements: true })
    try {
      return (await connection.query(sql))[0] as Array<any>
    } finally {
      await connection.end()
    }
  }
  const args = [
    ...common,
    `--port=${port}`,
    `--socket=${socket}`,
    `--ssl-cert=${tls.cert}`,
    `--ssl-key=${tls.key}`,
    "--bind-address=127.0.0.1",
    "--character-set-server=utf8mb4",
    "--skip-name-resolve",
    "--max-connect-errors=1000000",
    "--innodb-flush-log-at-trx-commit=2"
  ]
  const start = () => workshop.serve("mariadbd", args, () => asAdmin("SELECT 1"))
  await start()
  await asAdmin(`CREATE DATABASE app; CREATE USER app IDENTIFIED BY '${PASSWORD}'; GRANT ALL ON app.* TO app`)
  return {
    port,
    workshop,
    socket,
    caFile: tls.cert,
    url: `mysql://app:${PASSWORD}@127.0.0.1:${port}/app`,
    admin: async (sql: string) => ((await asAdmin(`USE app; ${sql}`)) as Array<any>).at(-1) as Array<any>,
    start,
    stop: () => workshop.stop("SIGTERM"),
    remove: () => workshop.remove("SIGKILL")
  }
}
