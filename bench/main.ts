// npm run bench [-- borrow postgres mysql promise-postgres promise-mysql realistic statements scale budget overload lanes sandbox size].
// ONLY=text picks the races whose titles have that text. TEST_MYSQLD=path runs the MySQL sections on Oracle's mysqld.
import { execFileSync, fork } from "node:child_process"
import { once } from "node:events"
import { cpus } from "node:os"
import { fileURLToPath } from "node:url"
import { series, startMariadb } from "../test/support/mariadb.js"
import { startPostgres } from "../test/support/postgres.js"
import { runLanes } from "./lanes.js"
import { runOverload } from "./overload.js"
import { runPoolSize } from "./poolSize.js"
import { type Race, runRace } from "./race.js"
import { runSandbox } from "./sandbox.js"
import { SHOP } from "./shop/schema.js"
import { LOGGING, runStatements } from "./statements.js"
import { ROWS, type Through, type Work } from "./Work.js"

const crowds = [
  { title: "1 caller, no hold", callers: 1 },
  { title: "100 callers", callers: 100, hold: true },
  { title: "5,000 callers", callers: 5_000, hold: true }
]

const races = async (list: ReadonlyArray<Race>): Promise<void> => {
  for (const race of list) if (race.title.includes(process.env.ONLY ?? "")) await runRace(race)
}

const TENANTS = `CREATE TABLE tenants AS SELECT *, (id % 100)::text AS tenant FROM users;
  ALTER TABLE tenants ADD PRIMARY KEY (id), ENABLE ROW LEVEL SECURITY; GRANT SELECT ON tenants TO app;
  CREATE POLICY own ON tenants USING (tenant = current_setting('app.tenant')); ANALYZE tenants`

const USERS = `CREATE TABLE users (id int PRIMARY KEY, name text);
  INSERT INTO users SELECT seq, concat('user ', seq) FROM (${series(ROWS)}) ids; GRANT ALL ON users TO app`

const onServer =
  <Server extends { admin(sql: string): Promise<unknown>; remove(): Promise<unknown> }>(
    start: () => Promise<Server>,
    schema: string,
    run: (server: Server) => Promise<void>
  ) =>
  async () => {
    const server = await start()
    try {
      await server.admin(schema)
      await run(server)
    } finally {
      await server.remove()
    }
  }

const onPostgres = (run: (url: string) => Promise<void>, more = TENANTS) =>
  onServer(startPostgres, `${USERS}; ${more}`, ({ url }) => run(url))

const onMysql = (run: (url: string) => Promise<void>) =>
  onServer(startMariadb, USERS, ({ url, version }) => (console.log(`\nServer ${version}`), run(url)))

/** Runs the races on loopback, and again with a delay, since few databases are as near as that. */
const nearAndFar =
  (list: (work: { url: string; callers: number }, where: string) => ReadonlyArray<Race>) =>
  async (url: string): Promise<void> => {
    await races(list({ url, callers: 100 }, ""))
    const far = new URL(url)
    const wire = fork(new URL("delay.js", import.meta.url), [far.port])
    try {
      far.port = String((await once(wire, "message"))[0])
      await races(list({ url: far.href, callers: 100 }, ", 1 ms of delay"))
    } finally {
      wire.disconnect()
    }
  }

const fromPromiseCode =
  (subject: string, peers: Partial<Record<Through, ReadonlyArray<string>>>) =>
  (work: Work, where: string): ReadonlyArray<Race> =>
    Object.entries(peers).map(([through, peers]) => ({
      ...work,
      title: `${subject}, ${through}${where}`,
      through: through as Through,
      subject,
      peers
    }))

const streams = (race: Omit<Race, "title">, where: string): ReadonlyArray<Race> =>
  ([{}, { effect: 4 }] as const).map((version) => ({
    ...race,
    title: `${"effect" in version ? "Effect 4, " : ""}streams through ${race.subject}${where}`,
    ...version,
    callers: 1,
    stream: true
  }))

const [pgPool, mysqlPool] = [["pg.Pool"], ["mysql2's pool"]]

const sections: Record<string, () => unknown> = {
  borrow: () =>
    races([
      ...crowds.map((crowd): Race => ({
        ...crowd,
        title: `captureSites off, ${crowd.title}`,
        subject: "ours, no sites",
        peers: ["generic-pool", "lightning-pool", "no pool"]
      })),
      ...crowds.slice(0, 2).map((crowd): Race => ({
        ...crowd,
        title: `All defaults, ${crowd.title}`,
        subject: "ours",
        peers: ["Effect Pool"]
      })),
      ...crowds.slice(0, 2).flatMap((crowd): Array<Race> => {
        const race = { ...crowd, effect: 4, peers: ["Effect Pool"] } as const
        return [
          {
            ...race,
            title: `Effect 4, captureSites off, ${crowd.title}`,
            subject: "ours, no sites"
          },
          { ...race, title: `Effect 4, all defaults, ${crowd.title}`, subject: "ours" }
        ]
      })
    ]),
  postgres: onPostgres(
    nearAndFar((work, where) => {
      const query = { ...work, subject: "PgPool.query", peers: ["postgres.js"] }
      const sql = { ...work, subject: "PgSql", peers: ["@effect/sql-pg"] } as const
      return [
        {
          ...query,
          title: `Reads through PgPool.query${where}`,
          peers: ["postgres.js", "pg.Pool", "PgPool.query, unshared"]
        },
        { ...query, title: `Reads of 20 texts${where}`, texts: 20 },
        { ...query, title: `Reads by 1,000 callers${where}`, callers: 1_000 },
        { ...query, title: `Reads by one caller${where}`, callers: 1, peers: ["PgPool.query, unshared"] },
        {
          ...query,
          title: `A mix${where}`,
          mix: true,
          peers: ["postgres.js", "pg.Pool", "Pool", "PgPool.query, unshared"]
        },
        { ...work, title: `Reads through PgPool.use${where}`, subject: "PgPool.use", peers: ["pg.Pool"] },
        { ...sql, title: `Reads through PgSql${where}` },
        {
          ...work,
          title: `A tenant's reads${where}`,
          subject: "PgSql.withSettings",
          peers: ["@effect/sql-pg, set_config"]
        },
        { ...sql, title: `A read and a write in a transaction${where}`, transaction: true },
        {
          ...sql,
          effect: 4,
          title: `Effect 4, reads through PgSql${where}`,
          peers: ["@effect/sql-pg", "@effect/sql-pg, multiplex"]
        },
        { ...sql, effect: 4, title: `Effect 4, a read and a write in a transaction${where}`, transaction: true },
        ...streams(sql, where)
      ]
    })
  ),
  mysql: onMysql(
    nearAndFar((work, where) => {
      const sql = { ...work, subject: "MysqlSql", peers: ["@effect/sql-mysql2"] } as const
      return [
        ...["MysqlPool.query", "MysqlPool.use"].map((subject) => ({
          ...work,
          title: `Reads through ${subject}${where}`,
          subject,
          peers: ["mysql2's pool"]
        })),
        { ...sql, title: `Reads through MysqlSql${where}` },
        { ...sql, effect: 4, title: `Effect 4, reads through MysqlSql${where}` },
        ...streams(sql, where)
      ]
    })
  ),
  "promise-postgres": onPostgres(
    nearAndFar(
      fromPromiseCode("Pool", {
        query: ["postgres.js", "pg.Pool"],
        borrow: pgPool,
        Kysely: pgPool,
        Drizzle: pgPool,
        transaction: pgPool,
        readOnly: pgPool,
        withFiber: pgPool
      })
    )
  ),
  "promise-mysql": onMysql(
    nearAndFar(
      fromPromiseCode("createPool", {
        query: mysqlPool,
        execute: mysqlPool,
        borrow: mysqlPool,
        Kysely: mysqlPool,
        Drizzle: mysqlPool,
        transaction: mysqlPool
      })
    )
  ),
  realistic: onPostgres(
    nearAndFar((work, where) =>
      Object.entries({
        PgPool: ["pg.Pool", "postgres.js"],
        Pool: ["pg.Pool", "postgres.js"],
        "Kysely on Pool": ["Kysely on pg.Pool"]
      }).map(([subject, peers]) => ({
        ...work,
        title: `A shop, through ${subject}${where}`,
        shop: true,
        subject,
        peers
      }))
    ),
    SHOP
  ),
  statements: onServer(() => startPostgres({ settings: LOGGING }), `${USERS}; ${SHOP}`, runStatements),
  scale: () =>
    execFileSync(process.execPath, ["--expose-gc", fileURLToPath(new URL("scale.js", import.meta.url))], {
      stdio: "inherit"
    }),
  budget: onPostgres(async (url) => {
    for (const flags of [[], ["--import", "./v4/hooks.js"]]) {
      const script = fileURLToPath(new URL("budget.js", import.meta.url))
      await once(fork(script, [url, flags.length ? "/v4" : ""], { execArgv: ["--expose-gc", ...flags] }), "exit")
    }
  }),
  overload: onPostgres(runOverload),
  sandbox: () => onPostgres(runSandbox)().then(onMysql(runSandbox)),
  lanes: onPostgres(runLanes),
  size: onPostgres(runPoolSize)
}

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(sections)
const unknown = chosen.find((name) => !(name in sections))
if (unknown) throw new Error(`There is no section "${unknown}". Choose from: ${Object.keys(sections).join(", ")}.`)
console.log(`Node ${process.version}, ${cpus().length} cores, ${process.arch}`)
for (const name of chosen) await sections[name]!()
