import { SqlClient } from "@effect/sql"
import { Context, Effect, Layer, type Scope, Logger, LogLevel } from "effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import { closedLoop, logger, openLoop } from "./measure.js"
import { plot, printTable, type Series } from "./plot.js"

const LOADS = [0.5, 0.9, 1.2, 2, 5, 10]
const QUERY = "SELECT pg_sleep(0.02)"
const PATIENCE = 1_000
/** The first callers are lost after a second or more, and the pool has three to react. */
const SETTLING = 5_000
const MEASURED = 3_000
const PLOT = "docs/overload.svg"

type Request = () => Effect.Effect<unknown, unknown>

const promisePool = (pool: pg.Pool, request: Request = () => Effect.tryPromise(() => pool.query(QUERY))) =>
  Effect.as(
    Effect.addFinalizer(() => Effect.promise(() => pool.end())),
    request
  )

const contenders: Record<string, (url: string) => Effect.Effect<Request, unknown, Scope.Scope>> = {
  PgPool: (url: string) =>
    Effect.map(PgPool.make({ url }), (pool) => () => pool.use((connection) => connection.query(QUERY))),
  PgSql: (url: string) =>
    Effect.map(
      Layer.build(PgSql.layer({ url })),
      (context) => () => Context.get(context, SqlClient.SqlClient).unsafe(QUERY)
    ),
  "Pool with signals": (connectionString: string) => {
    const pool = new Pool({ connectionString, logger })
    return promisePool(pool, () => Effect.tryPromise((signal) => pool.withSignal(signal).query(QUERY)))
  },
  Pool: (connectionString: string) => promisePool(new Pool({ connectionString, logger })),
  "pg.Pool": (connectionString: string) => promisePool(new pg.Pool({ connectionString }))
}
const colours = ["#2f6fde", "#1c9a63", "#b8860b", "#8a4fd3", "#d9480f"]

const servedPerSecond = (request: Request, rate: number) =>
  Effect.map(
    openLoop(() => Effect.timeout(request(), PATIENCE), rate, SETTLING + MEASURED),
    (all) =>
      Math.round((1_000 * all.filter(({ isServed, endedAt }) => isServed && endedAt >= SETTLING).length) / MEASURED)
  )

export const runOverload = (url: string): Promise<void> =>
  Effect.gen(function* () {
    const saturated = Effect.flatMap(contenders["pg.Pool"]!(url), (request) => closedLoop(request, 30, MEASURED))
    const capacity = Math.round((yield* Effect.scoped(saturated)).perSecond)
    const series = yield* Effect.forEach(Object.entries(contenders), ([name, open], index) =>
      Effect.forEach(LOADS, (load) =>
        Effect.scoped(Effect.flatMap(open(url), (request) => servedPerSecond(request, load * capacity)))
      ).pipe(Effect.map((rates): Series => [name, colours[index]!, rates]))
    )
    console.log(`\nOverload, plotted in ${PLOT}. The capacity is ${capacity} a second.\n`)
    printTable(
      ["Offered", ...LOADS.map((load) => `${load}x`)],
      series.map(([name, , rates]) => [name, ...rates])
    )
    plot(PLOT, { label: "offered load, times the capacity", points: LOADS, ticks: [1, 2, 5, 10] }, [
      ["Successful requests a second", series]
    ])
  }).pipe(Logger.withMinimumLogLevel(LogLevel.Error), Effect.runPromise)
