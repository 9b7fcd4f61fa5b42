import { writeFileSync } from "node:fs"
import { Effect } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { ROWS } from "./contenders.js"
import { closedLoop, quantile, type Round } from "./measure.js"

const SIZES = [1, 2, 3, 5, 10, 20, 40, 60, 80]
const CALLERS = 100
const PLOT = "docs/pool-size.svg"
/** Enough work that the database, not Node, is the limit. */
const QUERY = "SELECT count(*), max(upper(name)) FROM users WHERE id BETWEEN $1 AND $1 + 2000"

type Series = readonly [label: string, colour: string, values: ReadonlyArray<number>]

const panel = (left: number, title: string, series: ReadonlyArray<Series>): string => {
  const highest = Math.max(...series.flatMap(([, , values]) => values))
  const step = 10 ** Math.floor(Math.log10(highest))
  const top = Math.ceil((highest * 1.1) / step) * step
  const x = (size: number): string => (left + 50 + (size / 80) * 330).toFixed(1)
  const y = (value: number): string => (240 - (value / top) * 190).toFixed(1)
  return [
    `<text x="${x(0)}" y="24" font-weight="bold">${title}</text>`,
    `<text x="${x(40)}" y="278" text-anchor="middle">maxSize</text>`,
    ...[0, top / 2, top].map(
      (value) =>
        `<path d="M${x(0)} ${y(value)}H${x(80)}" stroke="#ddd"/><text x="${left + 44}" y="${y(value)}" dy="4" text-anchor="end">${value}</text>`
    ),
    ...[1, 10, 20, 40, 60, 80].map((size) => `<text x="${x(size)}" y="258" text-anchor="middle">${size}</text>`),
    ...series.flatMap(([label, colour, values], index) => [
      `<polyline fill="none" stroke="${colour}" stroke-width="2" points="${SIZES.map((size, i) => `${x(size)},${y(values[i]!)}`).join(" ")}"/>`,
      ...SIZES.map((size, i) => `<circle cx="${x(size)}" cy="${y(values[i]!)}" r="3" fill="${colour}"/>`),
      `<text x="${x(80 - index * 10)}" y="42" text-anchor="end" fill="${colour}">${label}</text>`
    ])
  ].join("\n")
}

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
  const rows = [
    ["maxSize", ...SIZES],
    Array(SIZES.length + 1).fill("---"),
    ["a second", ...rates],
    ["p50, ms", ...p50],
    ["p99, ms", ...p99]
  ]
  for (const row of rows) console.log(`| ${row.join(" | ")} |`)
  writeFileSync(
    PLOT,
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 290" font-family="sans-serif" font-size="13" fill="#333">
<rect width="820" height="290" fill="#fff"/>
${panel(0, "Queries a second", [["", "#2f6fde", rates]])}
${panel(410, "Latency with the wait, in ms", [
  ["p99", "#d9480f", p99],
  ["p50", "#1c9a63", p50]
])}
</svg>
`
  )
}
