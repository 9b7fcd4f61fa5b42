import { join } from "node:path"
import { freePort, makeCertificate, makeServerFolder } from "./daemon.js"
import { notRun } from "./external.js"
import { queryOnce, useRunningPgBouncer, useRunningPostgres } from "./runningPostgres.js"

export const PASSWORD = "s3cret-pass-w0rd"

/** A throwaway server with the user and database `app`; with `primary`, a streaming replica of that one. */
export const startPostgres = async ({
  primary,
  settings = []
}: { primary?: { port: number }; settings?: Array<string> } = {}) => {
  if (process.env.TEST_POSTGRES_URL) {
    if (primary) notRun("needs a replica")
    if (settings.length > 0) notRun("needs a server with settings of its own")
    return useRunningPostgres(PASSWORD)
  }
  const folder = makeServerFolder()
  const { dir } = folder
  const port = await freePort()
  const data = join(dir, "data")
  const tls = await makeCertificate(folder, "server")
  if (primary) {
    await folder.run("pg_basebackup", `-h 127.0.0.1 -p ${primary.port} -U postgres -D ${data} -R -c fast -N`.split(" "))
  } else {
    await folder.initialize("initdb", `-D ${data} -U postgres -A trust -E UTF8 --locale C --no-sync`.split(" "))
  }
  const access = ["local all postgres trust", "host all,replication postgres 127.0.0.1/32 trust"]
  const logins = ["local all all scram-sha-256", "host all all 127.0.0.1/32 scram-sha-256"]
  const allSettings = [
    `port=${port}`,
    "listen_addresses=127.0.0.1",
    `unix_socket_directories=${dir}`,
    `hba_file=${folder.write("hba.conf", [...access, ...logins].join("\n"))}`,
    "fsync=off",
    // Two replicas may be copied at once.
    "wal_keep_size=128MB",
    "ssl=on",
    `ssl_cert_file=${tls.cert}`,
    `ssl_key_file=${tls.key}`,
    ...settings
  ]
  const asAdmin = (database: string, sql: string) => queryOnce({ host: dir, port, user: "postgres", database }, sql)
  const start = () =>
    folder.serve("postgres", ["-D", data, ...allSettings.flatMap((s) => ["-c", s])], () =>
      asAdmin("postgres", "SELECT 1")
    )
  await start()
  if (!primary) {
    await asAdmin("postgres", `CREATE USER app PASSWORD '${PASSWORD}'`)
    await asAdmin("postgres", "CREATE DATABASE app OWNER app")
  }
  return {
    port,
    folder,
    socket: dir,
    caFile: tls.cert,
    url: `postgres://app:${PASSWORD}@127.0.0.1:${port}/app`,
    admin: (sql: string) => asAdmin("app", sql),
    start,
    stop: () => folder.stop("SIGINT"),
    remove: () => folder.remove("SIGQUIT")
  }
}

/** PgBouncer with `size` server connections, in transaction mode unless `mode` says otherwise. */
export const startPgBouncer = async (server: { port: number }, size: number, mode = "transaction", database = "") => {
  if (process.env.TEST_PGBOUNCER_URL) {
    if (size === 1 || mode !== "transaction" || database) notRun("needs a PgBouncer with settings of its own")
    return useRunningPgBouncer(server, PASSWORD)
  }
  const folder = makeServerFolder()
  const port = await freePort()
  const config = `[databases]
app = host=127.0.0.1 port=${server.port} ${database}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = ${port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = ${folder.write("users.txt", `"app" "${PASSWORD}"\n`)}
admin_users = app
pool_mode = ${mode}
default_pool_size = ${size}
`
  const url = `postgres://app:${PASSWORD}@127.0.0.1:${port}/app`
  await folder.serve("pgbouncer", [folder.write("pgbouncer.ini", config)], () =>
    queryOnce({ connectionString: url }, "SELECT 1")
  )
  return { url, port, remove: () => folder.remove("SIGKILL") }
}

/** Pgpool-II in front of a primary, sending every plain SELECT to its replica. */
export const startPgpool = async (primary: { port: number }, replica: { port: number }) => {
  const folder = makeServerFolder()
  const { dir } = folder
  const port = await freePort()
  const backends = [primary, replica].map(
    (server, n) => `backend_hostname${n} = '127.0.0.1'\nbackend_port${n} = ${server.port}\nbackend_weight${n} = ${n}`
  )
  const config = `backend_clustering_mode = 'streaming_replication'
listen_addresses = '127.0.0.1'
port = ${port}
pcp_listen_addresses = ''
${["socket_dir", "pcp_socket_dir", "logdir"].map((name) => `${name} = '${dir}'`).join("\n")}
pid_file_name = '${dir}/pid'
pool_passwd = '${folder.write("passwords", `app:TEXT${PASSWORD}\n`)}'
sr_check_user = 'postgres'
num_init_children = 4
write_function_list = 'pg_backend_pid,pg_postmaster_start_time,pg_.*_backend'
${backends.join("\n")}
`
  const url = `postgres://app:${PASSWORD}@127.0.0.1:${port}/app`
  const files = ["-f", folder.write("pgpool.conf", config), "-F", folder.write("pcp.conf", "")]
  await folder.serve("pgpool", ["-n", ...files], () => queryOnce({ connectionString: url }, "SELECT 1"))
  return { url, port, remove: () => folder.remove("SIGINT") }
}
