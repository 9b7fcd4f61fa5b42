// npm run bench [-- borrow postgres mysql promise-postgres promise-mysql scale budget overload size].
// ONLY=text picks the races whose titles have that text.
import { execFileSync, fork } from "node:child_process"
import { once } from "node:events"
import { cpus } from "node:os"
import { fileURLToPath } from "node:url"
import { startMariadb } from "../test/support/mariadb.js"
import { startPostgres } from "../test/support/postgres.js"
import { runOverload } from "./overload.js"
import { runPoolSize } from "./poolSize.js"
import { type Race, runRace } from "./race.js"
import { ROWS, type Work } from "./Work.js"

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

type Server = Pick<Awaited<ReturnType<typeof startPostgres>>, "url" | "port" | "admin" | "remove">

const onServer =
  (start: () => Promise<Server>, ids: string, more: string, run: (url: string) => Promise<void>) => async () => {
    const server = await start()
    try {
      await server.admin(`CREATE TABLE users (id int PRIMARY KEY, name text);
      INSERT INTO users SELECT seq, concat('user ', seq) FROM ${ids}; GRANT ALL ON users TO app; ${more}`)
      await run(server.url)
    } finally {
      await server.remove()
    }
  }
const onPostgres = (run: (url: string) => Promise<void>) =>
  onServer(() => startPostgres(), `generate_series(1, ${ROWS}) AS seq`, TENANTS, run)

const onMariadb = (run: (url: string) => Promise<void>) => onServer(startMariadb, `seq_1_to_${ROWS}`, "SELECT 1", run)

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
  (subject: string, peer: string, targets: Record<string, number>) =>
  (work: Work, where: string): ReadonlyArray<Race> =>
    (["query", "borrow", "Kysely", "Drizzle"] as const).map((through) => ({
      ...work,
      title: `${subject}, ${through}${where}`,
      through,
      subject,
      peers: [peer],
      target: targets[through]
    }))

const sections: Record<string, () => unknown> = {
  borrow: () =>
    races([
      ...crowds.map((crowd): Race => ({
        ...crowd,
        title: `captureSites off, ${crowd.title}`,
        subject: "ours, no sites",
        peers: ["generic-pool", "lightning-pool"],
        others: ["no pool"],
        target: 1.3
      })),
      ...crowds.slice(0, 2).map((crowd): Race => ({
        ...crowd,
        title: `All defaults, ${crowd.title}`,
        subject: "ours",
        peers: ["Effect Pool"],
        target: 3.3
      })),
      ...crowds.slice(0, 2).flatMap((crowd, index): Array<Race> => {
        const race = { ...crowd, effect: 4, peers: ["Effect Pool"] } as const
        return [
          {
            ...race,
            title: `Effect 4, captureSites off, ${crowd.title}`,
            subject: "ours, no sites",
            target: index ? 1 : 0.5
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
          others: ["pg.Pool", "PgPool.query, unshared"],
          target: 1
        },
        { ...query, title: `Reads of 20 texts${where}`, texts: 20, target: 0.8 },
        { ...query, title: `Reads by 1,000 callers${where}`, callers: 1_000 },
        { ...query, title: `Reads by one caller${where}`, callers: 1, peers: ["PgPool.query, unshared"] },
        { ...query, title: `A mix${where}`, mix: true, others: ["pg.Pool", "Pool", "PgPool.query, unshared"] },
        { ...work, title: `Reads through PgPool.use${where}`, subject: "PgPool.use", peers: ["pg.Pool"], target: 0.9 },
        { ...sql, title: `Reads through PgSql${where}`, target: 5 },
        {
          ...work,
          title: `A tenant's reads${where}`,
          subject: "PgSql.withSettings",
          peers: ["@effect/sql-pg, set_config"],
          target: 5
        },
        { ...sql, title: `Each read in a transaction${where}`, transaction: true, target: 1.25 },
        {
          ...sql,
          effect: 4,
          title: `Effect 4, reads through PgSql${where}`,
          others: ["@effect/sql-pg, multiplex"],
          target: 3
        },
        { ...sql, effect: 4, title: `Effect 4, each read in a transaction${where}`, transaction: true }
      ]
    })
  ),
  mysql: onMariadb(
    nearAndFar((work, where) => {
      const sql = { ...work, subject: "MysqlSql", peers: ["@effect/sql-mysql2"] } as const
      return [
        ...["MysqlPool.query", "MysqlPool.use"].map((subject) => ({
          ...work,
          title: `Reads through ${subject}${where}`,
          subject,
          peers: ["mysql2's pool"]
        })),
        { ...sql, title: `Reads through MysqlSql${where}`, target: 0.9 },
        { ...sql, effect: 4, title: `Effect 4, reads through MysqlSql${where}` }
      ]
    })
  ),
  "promise-postgres": onPostgres(nearAndFar(fromPromiseCode("Pool", "pg.Pool", { query: 4, borrow: 0.8 }))),
  "promise-mysql": onMariadb(nearAndFar(fromPromiseCode("createPool", "mysql2's pool", {}))),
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
  size: onPostgres(runPoolSize)
}

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(sections)
const unknown = chosen.find((name) => !(name in sections))
if (unknown) throw new Error(`There is no section "${unknown}". Choose from: ${Object.keys(sections).join(", ")}.`)
console.log(`Node ${process.version}, ${cpus().length} cores, ${process.arch}`)
for (const name of chosen) await sections[name]!()
