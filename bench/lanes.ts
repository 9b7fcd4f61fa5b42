// What lanes cost, and what they protect.
import { Effect, Logger, LogLevel, type Scope } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { closedLoop, logger, openLoop, quantile } from "./measure.js"
import { printTable } from "./plot.js"

const [LIGHT, REPORT] = ["SELECT pg_sleep(0.005)", "SELECT pg_sleep(0.2)"]
const LIGHT_RATE = 100
/** Ten connections can serve 50 reports a second. */
const REPORT_RATE = 500
const PATIENCE = 1_000
const MILLIS = 6_000
const ROUNDS = 3

type Lanes = PgPool.Options["lanes"]
type Request = (lane: string, text: string) => Effect.Effect<unknown, unknown>

const pools: Record<string, (url: string, lanes: Lanes) => Effect.Effect<Request, unknown, Scope.Scope>> = {
  PgPool: (url, lanes) =>
    Effect.map(PgPool.make({ url, lanes }), (pool) => (lane, text) => PgPool.withLane(pool.query(text), lane)),
  "Pool with signals": (url, lanes) =>
    Effect.gen(function* () {
      const pool = new Pool({ url, lanes, min: 10, logger })
      yield* Effect.addFinalizer(() => Effect.promise(() => pool.end()))
      return (lane, text) => Effect.tryPromise((signal) => pool.withLane(lane).withSignal(signal).query(text))
    })
}

const reserved = { web: { reserve: 3 } }
const cases: ReadonlyArray<readonly [title: string, lanes: Lanes, reportsLane?: string]> = [
  ["alone", reserved],
  ["beside reports, with a reserve of 3", reserved, "reports"],
  ["beside reports, with no limits", undefined, "reports"],
  ["in the same lane as the reports", undefined, "web"]
]

const lightLane = (request: Request, reportsLane: string | undefined) =>
  Effect.gen(function* () {
    yield* Effect.andThen(request("web", LIGHT), Effect.sleep(500))
    const offer = (lane: string, text: string, rate: number) =>
      openLoop(() => Effect.timeout(request(lane, text), PATIENCE), rate, MILLIS)
    const reports = reportsLane ? offer(reportsLane, REPORT, REPORT_RATE) : Effect.succeed([])
    const [light, heavy] = yield* Effect.all([offer("web", LIGHT, LIGHT_RATE), reports], { concurrency: 2 })
    const times = light.flatMap(({ isServed, millis }) => (isServed ? millis : []))
    const reportsServed = heavy.filter(({ isServed, endedAt }) => isServed && endedAt > MILLIS / 2).length
    const [calls, failures] = [light.length, light.length - times.length]
    return { calls, failures, p99: quantile(times, 0.99), reports: (2_000 * reportsServed) / MILLIS }
  })

/** Each borrow takes the next lane in turn. */
const borrowCost = (lanes: number, callers: number) =>
  Effect.gen(function* () {
    const pool = yield* ConnectionPool.make({ acquire: Effect.sync(() => ({})), waitTimeout: "1 minute" })
    const names = Array.from({ length: lanes }, (_, n) => `tenant-${n}`)
    let turn = 0
    const borrow = () => {
      const loan = pool.use(() => Effect.yieldNow())
      return lanes === 0 ? loan : ConnectionPool.withLane(loan, names[turn++ % lanes]!)
    }
    const rounds = yield* Effect.replicateEffect(closedLoop(borrow, callers, 1_000), 3)
    const rates = rounds.map(({ perSecond }) => perSecond)
    return `${(1e6 / quantile(rates, 0.5)).toFixed(1)} µs`
  }).pipe(Effect.scoped)

export const runLanes = (url: string): Promise<void> =>
  Effect.gen(function* () {
    const rows: Array<Array<string | number>> = []
    for (const [name, open] of Object.entries(pools)) {
      for (const [title, lanes, reportsLane] of cases) {
        const round = Effect.scoped(Effect.flatMap(open(url, lanes), (it) => lightLane(it, reportsLane)))
        const rounds = yield* Effect.replicateEffect(round, ROUNDS)
        const all = (field: keyof (typeof rounds)[number]): Array<number> => rounds.map((it) => it[field])
        const [failures, calls] = [all("failures"), all("calls")].map((counts) => counts.reduce((a, b) => a + b))
        const [p99, reports] = [quantile(all("p99"), 0.5), quantile(all("reports"), 0.5)]
        rows.push([`${name}, ${title}`, `${failures} of ${calls}`, `${p99.toFixed(1)} ms`, Math.round(reports)])
      }
    }
    console.log("\nA light lane\n")
    printTable(["", "Failures", "p99", "Reports a second"], rows)

    const costs = yield* Effect.forEach([100, 10_000], (callers) =>
      Effect.map(
        Effect.forEach([0, 2, 10_000], (lanes) => borrowCost(lanes, callers)),
        (cells) => [callers, ...cells]
      )
    )
    console.log("\nThe time for one borrow\n")
    printTable(["Callers", "No lane", "2 lanes", "10,000 lanes"], costs)
  }).pipe(Logger.withMinimumLogLevel(LogLevel.Error), Effect.runPromise)
