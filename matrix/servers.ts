// The driver, settings and differential suites, on the servers that the environment names.
import { execFileSync } from "node:child_process"
import { delimiter, join } from "node:path"
import mysql from "mysql2/promise"
import { pathOf } from "../test/support/programs.js"
import { queryOnce } from "../test/support/runningPostgres.js"
import { type Outcome, vitest } from "./run.js"

const suites = ["session", "postgres", "mysql", "promise", "sql", "differential"].map((folder) => `test/${folder}/`)
const { TEST_POSTGRES_BIN, TEST_POSTGRES_URL, TEST_PGBOUNCER_URL, TEST_MYSQLD, TEST_MYSQL_URL } = process.env

interface Server {
  readonly name: string
  readonly env: Record<string, string | undefined>
}

const listIn = (variable = "") => variable.split(delimiter).filter(Boolean)
const versionOf = (program: string, env = process.env) =>
  /(?:Ver|\)|PgBouncer) (\d+[\d.]*)/.exec(execFileSync(program, ["--version"], { encoding: "utf8", env }))![1]

/** The programs of `folder`, and for those that it lacks, the ones that `npm test` uses. */
export const postgresIn = (folder?: string): Server => {
  const PATH = [...listIn(folder), process.env.PATH, join(pathOf("pgbouncer"), "..")].join(delimiter)
  const server = versionOf(folder ? join(folder, "postgres") : pathOf("postgres"))
  return { name: `PostgreSQL ${server}, PgBouncer ${versionOf("pgbouncer", { PATH })}`, env: { PATH } }
}

export const mariadb = (): Server => ({ name: `MariaDB ${versionOf(pathOf("mariadbd"))}`, env: {} })

const runningPostgres = async (connectionString: string): Promise<Server> => {
  const [{ server_version }] = await queryOnce({ connectionString }, "SHOW server_version")
  const pooler = TEST_PGBOUNCER_URL ? "the running PgBouncer" : `PgBouncer ${versionOf(pathOf("pgbouncer"))}`
  return {
    name: `the running PostgreSQL ${server_version.split(" ")[0]}, ${pooler}`,
    env: { TEST_POSTGRES_URL, TEST_PGBOUNCER_URL }
  }
}

const runningMysql = async (uri: string): Promise<Server> => {
  const connection = await mysql.createConnection(uri)
  const [[{ version }]] = await connection.query<any>("SELECT VERSION() AS version").finally(() => connection.end())
  return { name: `the running MySQL server ${version}`, env: { TEST_MYSQL_URL } }
}

/** The suites cover both databases, so each run takes one server of each list. */
export const servers = async (files: Array<string>): Promise<Array<Outcome>> => {
  if (TEST_PGBOUNCER_URL && !TEST_POSTGRES_URL) throw new Error("TEST_PGBOUNCER_URL needs TEST_POSTGRES_URL too")
  const postgreses = listIn(TEST_POSTGRES_BIN).map(postgresIn)
  if (TEST_POSTGRES_URL) postgreses.push(await runningPostgres(TEST_POSTGRES_URL))
  const mysqls: Array<Server> = [
    { name: `${mariadb().name} with a binary log and a writer`, env: { TEST_MYSQL_BINLOG: "1" } },
    ...listIn(TEST_MYSQLD).map((program) => ({ name: `MySQL ${versionOf(program)}`, env: { TEST_MYSQLD: program } }))
  ]
  if (TEST_MYSQL_URL) mysqls.push(await runningMysql(TEST_MYSQL_URL))

  return Array.from({ length: Math.max(postgreses.length, mysqls.length) }, (_, n) => {
    const [postgres, other] = [postgreses[n] ?? postgresIn(), mysqls[n] ?? mariadb()]
    const args = ["--project", "servers-*", ...(files.length > 0 ? files : suites)]
    return vitest(`${postgres.name}, ${other.name}`, args, { env: { ...postgres.env, ...other.env } })
  })
}

export const serversNotRun = [
  !TEST_POSTGRES_BIN && !TEST_POSTGRES_URL && "other PostgreSQL servers: set TEST_POSTGRES_BIN or TEST_POSTGRES_URL",
  !TEST_MYSQLD && !TEST_MYSQL_URL && "Oracle's MySQL: set TEST_MYSQLD or TEST_MYSQL_URL"
].filter((line) => line !== false)
