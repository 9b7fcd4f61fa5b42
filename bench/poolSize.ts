import { Effect } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { ROWS } from "./Work.js"
import { closedLoop, quantile, type Round } from "./measure.js"
import { plot, printTable } from "./plot.js"

const SIZES = [1, 2, 3, 5, 10, 20, 40, 60, 80]
const CALLERS = 100
const PLOT = "docs/pool-size.svg"
/** Enough work that the database, not Node, is the limit. */
const QUERY = "SELECT count(*), max(upper(name)) FROM users WHERE id BETWEEN $1 AND $1 + 2000"

export const runPoolSize = async (url: string): Promise<void> => {
  const measure = (maxSize: number) =>
    Effect.gen(function* () {
      const pool = yield* PgPool.make({ url, maxSize })
      const read = (served: () => void) =>
        Effect.map(
          pool.use((connection) => connection.query(QUERY, [Math.floor(Math.random() * (ROWS - 2000))])),
          served
        )
      yield* Effect.repeat(Effect.delay(pool.stats, 20), { until: ({ idle }) => idle === maxSize })
      return yield* closedLoop(read, CALLERS, 3_000)
    }).pipe(Effect.scoped)
  const passes = await Effect.runPromise(Effect.replicateEffect(Effect.forEach(SIZES, measure), 3))
  const [rates, p50, p99] = (["perSecond", "p50", "p99"] as Array<keyof Round>).map((field) =>
    SIZES.map((_, index) =>
      Math.round(
        quantile(
          passes.map((pass) => pass[index]![field]),
          0.5
        )
      )
    )
  ) as [Array<number>, Array<number>, Array<number>]

  console.log(`\nPool size, plotted in ${PLOT}\n`)
  printTable(
    ["maxSize", ...SIZES],
    [
      ["a second", ...rates],
      ["p50, ms", ...p50],
      ["p99, ms", ...p99]
    ]
  )
  plot(PLOT, { label: "maxSize", points: SIZES, ticks: [1, 10, 20, 40, 60, 80] }, [
    ["Queries a second", [["", "#2f6fde", rates]]],
    [
      "Latency with the wait, in ms",
      [
        ["p99", "#d9480f", p99],
        ["p50", "#1c9a63", p50]
      ]
    ]
  ])
}
