// Each pool runs the same texts. All but `PgPool` are called from Promise code.
import { Effect, type Scope } from "effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { CompiledQuery, Kysely, PostgresDialect } from "kysely"
import pg from "pg"
import postgres from "postgres"
import { type Contender, reading, SIZE } from "../Work.js"
import { anyCall, type Step } from "./calls.js"

/** Runs one step alone, or several in a transaction. */
type Run<Result> = (steps: ReadonlyArray<Step>) => Result
type Send = (step: Step) => Promise<unknown>

export const onPgPool = (url: string): Effect.Effect<Run<Effect.Effect<unknown, unknown>>, unknown, Scope.Scope> =>
  Effect.map(
    PgPool.make({ url, maxSize: SIZE }),
    (pool) => (steps) =>
      steps.length === 1
        ? pool.query(steps[0]!.text, steps[0]!.values())
        : pool.transaction(({ query }) => Effect.forEach(steps, ({ text, values }) => query(text, values())))
  )

const running =
  (alone: Send, transact: (body: (send: Send) => Promise<void>) => Promise<unknown>): Run<Promise<unknown>> =>
  (steps) =>
    steps.length === 1
      ? alone(steps[0]!)
      : transact(async (send) => {
          for (const step of steps) await send(step)
        })

export const onPool = (pool: pg.Pool): Run<Promise<unknown>> =>
  running(
    ({ text, values }) => pool.query(text, values()),
    async (body) => {
      const client = await pool.connect()
      try {
        await client.query("BEGIN")
        await body(({ text, values }) => client.query(text, values()))
        await client.query("COMMIT")
      } finally {
        client.release()
      }
    }
  )

export const onKysely = (pool: pg.Pool): Run<Promise<unknown>> => {
  const db = new Kysely({ dialect: new PostgresDialect({ pool }) })
  const on =
    (target: Pick<typeof db, "executeQuery">): Send =>
    ({ text, values }) =>
      target.executeQuery(CompiledQuery.raw(text, values()))
  return running(on(db), (body) => db.transaction().execute((own) => body(on(own))))
}

const onPostgresJs = (url: string): Run<Promise<unknown>> => {
  const sql = postgres(url, { max: SIZE })
  // Prepared and pipelined, as its templates are.
  const on =
    (target: Pick<typeof sql, "unsafe">): Send =>
    ({ text, values }) =>
      target.unsafe(text, values(), { prepare: true })
  return running(on(sql), (body) => sql.begin((own) => body(on(own))))
}

const contender =
  (open: (url: string) => Run<Promise<unknown>>): Contender =>
  ({ url }) =>
    Effect.sync(() => {
      const run = open(url!)
      return { call: () => run(anyCall().steps) }
    })

export const contenders: Record<string, Contender> = {
  PgPool: ({ url }) => Effect.map(onPgPool(url!), (run) => reading(() => run(anyCall().steps))),
  Pool: contender((connectionString) => onPool(new Pool({ connectionString, max: SIZE }))),
  "pg.Pool": contender((connectionString) => onPool(new pg.Pool({ connectionString, max: SIZE }))),
  "postgres.js": contender(onPostgresJs),
  "Kysely on Pool": contender((connectionString) => onKysely(new Pool({ connectionString, max: SIZE }))),
  "Kysely on pg.Pool": contender((connectionString) => onKysely(new pg.Pool({ connectionString, max: SIZE })))
}
