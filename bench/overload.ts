import { SqlClient } from "@effect/sql"
import { Context, Effect, FiberSet, Layer, type Scope, Logger, LogLevel } from "effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import pg from "pg"
import { closedLoop } from "./measure.js"
import { plot, printTable, type Series } from "./plot.js"

const LOADS = [0.5, 0.9, 1.2, 2, 5, 10]
const QUERY = "SELECT pg_sleep(0.02)"
const PATIENCE = 1_000
/** The first callers are lost after a second or more, and the pool has three to react. */
const SETTLING = 5_000
const MEASURED = 3_000
const PLOT = "docs/overload.svg"

type Request = () => Effect.Effect<unknown, unknown>

const promisePool = (pool: pg.Pool) =>
  Effect.as(
    Effect.addFinalizer(() => Effect.promise(() => pool.end())),
    () => Effect.tryPromise(() => pool.query(QUERY))
  )

const contenders: Record<string, (url: string) => Effect.Effect<Request, unknown, Scope.Scope>> = {
  PgPool: (url: string) =>
    Effect.map(PgPool.make({ url }), (pool) => () => pool.use((connection) => connection.query(QUERY))),
  PgSql: (url: string) =>
    Effect.map(
      Layer.build(PgSql.layer({ url })),
      (context) => () => Context.get(context, SqlClient.SqlClient).unsafe(QUERY)
    ),
  Pool: (connectionString: string) => promisePool(new Pool({ connectionString })),
  "pg.Pool": (connectionString: string) => promisePool(new pg.Pool({ connectionString }))
}
const colours = ["#2f6fde", "#1c9a63", "#8a4fd3", "#d9480f"]

/** Starts `rate` requests a second, whether or not the earlier ones have ended. Gives the successes a second. */
const openLoop = (request: Request, rate: number) =>
  Effect.gen(function* () {
    const start = yield* FiberSet.makeRuntime()
    const begin = performance.now()
    let [offered, served] = [0, 0]
    const count = () => performance.now() - begin >= SETTLING && served++
    for (let elapsed = 0; elapsed < SETTLING + MEASURED; elapsed = performance.now() - begin) {
      for (; offered < (rate * elapsed) / 1_000; offered++) {
        start(Effect.ignore(Effect.map(Effect.timeout(request(), PATIENCE), count)))
      }
      yield* Effect.sleep(1)
    }
    return Math.round((1_000 * served) / (performance.now() - begin - SETTLING))
  })

export const runOverload = (url: string): Promise<void> =>
  Effect.gen(function* () {
    const saturated = Effect.flatMap(contenders["pg.Pool"]!(url), (request) => closedLoop(request, 30, MEASURED))
    const capacity = Math.round((yield* Effect.scoped(saturated)).perSecond)
    const series = yield* Effect.forEach(Object.entries(contenders), ([name, open], index) =>
      Effect.forEach(LOADS, (load) =>
        Effect.scoped(Effect.flatMap(open(url), (request) => openLoop(request, load * capacity)))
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
