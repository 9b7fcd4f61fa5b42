// A PostgreSQL and a PgBouncer that were running before the tests. They must be throwaways.
import pg from "pg"
import { notRun } from "./external.js"

const MARK = "made by the tests of effect-connection-pool"

export const queryOnce = async (config: pg.ClientConfig, sql: string) => {
  const client = new pg.Client({ ssl: false, ...config }).on("error", () => {})
  await client.connect()
  try {
    return [await client.query(sql)].flat().at(-1)!.rows
  } finally {
    await client.end()
  }
}

const accepts = (url: string) =>
  queryOnce({ connectionString: url }, "SELECT 1").then(
    () => true,
    () => false
  )

/** The suites put their own relays in front of a server, and know it by its port alone. */
const parse = (variable: string) => {
  const url = new URL(process.env[variable]!)
  if (url.hostname !== "127.0.0.1") throw new Error(`${variable} must have the host 127.0.0.1. Forward a port to it.`)
  url.port ||= "5432"
  return url
}

/** Runs `check` before every login, to see that a test needs passwords or TLS. If it throws, the login fails. */
const checkLogins = (check: (client: pg.Client) => void) => {
  const connect = Reflect.get(pg.Client.prototype, "connect")
  pg.Client.prototype.connect = function (this: pg.Client, callback?: (error: unknown) => void) {
    try {
      check(this)
    } catch (error) {
      return callback ? process.nextTick(callback, error) : Promise.reject(error)
    }
    return Reflect.apply(connect, this, [callback])
  } as typeof connect
  return () => (pg.Client.prototype.connect = connect)
}

/** A pooler's own user is acting as `app`. */
let isStandingIn = false
let isTaken = false

/** Makes the user and database `app` on the server of TEST_POSTGRES_URL. */
export const useRunningPostgres = async (password: string) => {
  const adminUrl = parse("TEST_POSTGRES_URL")
  if (isTaken) notRun("needs a second PostgreSQL server")
  isTaken = true
  const asAdmin = (sql: string, pathname = adminUrl.pathname) => {
    const connectionString = Object.assign(new URL(adminUrl), { pathname }).href
    return queryOnce({ connectionString, options: "-c default_transaction_read_only=off -c role=none" }, sql)
  }
  const altered = new Set<string>()

  /** Drops `app` and every role and database made after it, so this also clears up after a run that was killed. */
  const clear = async () => {
    for (const name of altered) await asAdmin(`ALTER SYSTEM RESET ${name}`)
    await asAdmin("SELECT pg_reload_conf()")
    const [app] = await asAdmin("SELECT oid, shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = 'app'")
    if (!app) return
    if (app.shobj_description !== MARK) throw new Error("TEST_POSTGRES_URL has a user app that the tests did not make")
    for (const { name } of await asAdmin(`SELECT quote_ident(datname) AS name FROM pg_database WHERE oid > ${app.oid}`))
      await asAdmin(`DROP DATABASE ${name} WITH (FORCE)`)
    const [{ roles }] = await asAdmin(
      `SELECT string_agg(quote_ident(rolname), ', ') AS roles FROM pg_roles WHERE oid >= ${app.oid}`
    )
    await asAdmin(`DROP OWNED BY ${roles}; DROP ROLE ${roles}`)
  }

  await clear()
  await asAdmin(`CREATE USER app PASSWORD '${password}'; COMMENT ON ROLE app IS '${MARK}'`)
  await asAdmin("CREATE DATABASE app OWNER app TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C'")
  const url = `postgres://app:${password}@${adminUrl.host}/app`
  const trusts = await accepts(url.replace(password, "wrong"))
  const [{ ssl }] = await asAdmin("SHOW ssl")
  const stopChecking = checkLogins((client) => {
    if (client.ssl && ssl !== "on") notRun("needs a server with TLS")
    const isWrong = client.user === "app" && typeof client.password === "string" && client.password !== password
    if (isWrong && trusts) notRun("needs a server that checks passwords")
    if (client.database === "pgbouncer" && process.env.TEST_PGBOUNCER_URL) notRun("needs PgBouncer's admin console")
  })
  const restart = async () => notRun("needs to stop and start the server")
  return {
    port: Number(adminUrl.port),
    url,
    get folder() {
      return notRun("needs the server's files")
    },
    get socket() {
      return notRun("needs the server's Unix socket")
    },
    get caFile() {
      return notRun("needs the server's TLS certificate")
    },
    admin: (sql: string) => {
      if (isStandingIn && sql.includes("usename = 'app'")) notRun("needs a PgBouncer that lets the user app log in")
      for (const [, name] of sql.matchAll(/ALTER SYSTEM SET (\S+)/g)) altered.add(name!)
      return asAdmin(sql, "/app")
    },
    start: restart,
    stop: restart,
    remove: () => clear().finally(() => (stopChecking(), (isTaken = false)))
  }
}

/** The pooler of TEST_PGBOUNCER_URL, which is in transaction mode in front of TEST_POSTGRES_URL. */
export const useRunningPgBouncer = async (
  server: { port: number; admin?: (sql: string) => unknown },
  password: string
) => {
  const given = Object.assign(parse("TEST_PGBOUNCER_URL"), { pathname: "/app" })
  if (server.port !== Number(parse("TEST_POSTGRES_URL").port)) notRun("needs a PgBouncer in front of another server")
  const pooler = {
    url: `postgres://app:${password}@${given.host}/app`,
    port: Number(given.port),
    remove: async () => {}
  }
  if (await accepts(pooler.url)) return pooler
  // It knows only a user of its own, who then acts as app.
  const alterRole = `ALTER ROLE "${given.username}" IN DATABASE app`
  await server.admin!(`${alterRole} SET role = app`)
  isStandingIn = true
  const remove = async () => {
    isStandingIn = false
    await server.admin!(`${alterRole} RESET role`)
  }
  return { ...pooler, url: given.href, remove }
}
