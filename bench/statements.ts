// Counts the statements that PostgreSQL runs for each call, from its own log.
import { randomUUID } from "node:crypto"
import { createReadStream, statSync } from "node:fs"
import { join } from "node:path"
import { text as readAll } from "node:stream/consumers"
import { setTimeout as sleep } from "node:timers/promises"
import { Effect } from "effect"
import { Pool } from "effect-connection-pool/pg"
import { startPgBouncer, type startPostgres } from "../test/support/postgres.js"
import { anyCall, type Call, calls, type Step } from "./shop/calls.js"
import { onKysely, onPgPool, onPool } from "./shop/contenders.js"
import { anyId, READ, SIZE } from "./Work.js"

type Server = Awaited<ReturnType<typeof startPostgres>>
type Run = (steps: ReadonlyArray<Step>) => Promise<unknown>

export const LOGGING = [
  "log_statement=all",
  "log_line_prefix=%u ",
  "log_parameter_max_length=0",
  "logging_collector=on",
  "log_directory=.",
  "log_filename=statements.log",
  "log_rotation_size=0",
  "log_rotation_age=0"
]

const repeat = async (times: number, callers: number, call: () => Promise<unknown>): Promise<void> => {
  let left = times
  const caller = async (): Promise<void> => {
    while (left-- > 0) await call()
  }
  await Promise.all(Array.from({ length: callers }, caller))
}

/** The pool learns about a statement in the background, after it has run several times. */
const warmUp = async (call: () => Promise<unknown>): Promise<void> => {
  for (let round = 0; round < 3; round++) {
    await repeat(1_500, 100, call)
    await sleep(300)
  }
}

/** What the user `app` has the server run during `work`. */
const logOf = async (server: Server, work: () => Promise<void>): Promise<Array<string>> => {
  const file = join(server.folder.dir, "data", "statements.log")
  const start = statSync(file).size
  const [begin, end] = [randomUUID(), randomUUID()]
  await server.admin(`SELECT '${begin}'`)
  await work()
  // The last loan's cleaning may follow its answer.
  await sleep(10)
  await server.admin(`SELECT '${end}'`)
  let log = ""
  while (!log.includes(end)) log = await readAll(createReadStream(file, { start }))
  const entries = log.slice(log.indexOf(begin), log.indexOf(end)).split(/\n(?!\t)/)
  return entries.filter((entry) => /^app LOG: {2}(statement|execute)/.test(entry))
}

const countReads = async (server: Server, where: string, url: string): Promise<void> => {
  const pool = new Pool({ connectionString: url, max: SIZE })
  const query = (): Promise<unknown> => pool.query(READ, [anyId()])
  const borrow = async (): Promise<void> => {
    const client = await pool.connect()
    await client.query(READ, [anyId()]).finally(() => client.release())
  }
  for (const [name, call] of Object.entries({ "a borrow for one read": borrow, "`query`": query })) {
    await warmUp(call)
    const counts: Array<string> = []
    for (const callers of [1, 100]) {
      const log = await logOf(server, () => repeat(1_000, callers, call))
      counts.push((log.length / 1_000).toFixed(2))
    }
    console.log(`| ${name}${where} | ${counts.join(" | ")} |`)
  }
  await pool.end()
}

const percent = (share: number): string => `${Math.round(100 * share)}%`

/** For each of the shop's calls, the share of its runs that no cleaning followed. */
const findUncleaned = async (server: Server, run: Run): Promise<Array<number>> => {
  const RUNS = 20
  await warmUp(() => run(anyCall().steps))
  const shares: Array<number> = []
  for (const { steps } of calls) {
    const log = await logOf(server, () => repeat(RUNS, 1, () => run(steps)))
    shares.push(1 - Math.min(1, log.filter((entry) => entry.includes("RESET ALL")).length / RUNS))
  }
  return shares
}

const countShop = async (server: Server): Promise<void> => {
  const columns = [
    await Effect.flatMap(onPgPool(server.url), (run) =>
      Effect.promise(() => findUncleaned(server, (steps) => Effect.runPromise(run(steps))))
    ).pipe(Effect.scoped, Effect.runPromise)
  ]
  for (const on of [onPool, onKysely]) {
    const pool = new Pool({ connectionString: server.url, max: SIZE })
    columns.push(await findUncleaned(server, on(pool)))
    await pool.end()
  }
  const printRow = (name: string, count: (call: Call) => number): void => {
    const total = (shares?: Array<number>): number =>
      calls.reduce((sum, call, index) => sum + count(call) * (shares?.[index] ?? 1), 0)
    console.log(`| ${name} | ${columns.map((shares) => percent(total(shares) / total())).join(" | ")} |`)
  }
  console.log("\nThe shop's statements that ran with no cleaning after them\n")
  console.log("| | PgPool | Pool | Kysely |\n| --- | --- | --- | --- |")
  for (const call of calls) printRow(call.name, (other) => Number(other === call))
  printRow(`all ${calls.flatMap(({ steps }) => steps).length} statements`, ({ steps }) => steps.length)
  printRow("the same, by how often each runs", ({ steps, weight }) => steps.length * weight)
}

export const runStatements = async (server: Server): Promise<void> => {
  console.log("\nStatements that the server runs for each call on Pool\n")
  console.log("| | one caller | 100 callers |\n| --- | --- | --- |")
  await countReads(server, "", server.url)
  const pooler = await startPgBouncer(server, SIZE)
  await countReads(server, ", behind PgBouncer", pooler.url).finally(pooler.remove)
  await countShop(server)
}
