import { writeFileSync } from "node:fs"

export type Series = readonly [label: string, colour: string, values: ReadonlyArray<number>]
type Panel = readonly [title: string, series: ReadonlyArray<Series>]

interface Axis {
  readonly label: string
  readonly points: ReadonlyArray<number>
  readonly ticks: ReadonlyArray<number>
}

const WIDTH = 410

const draw = ([title, series]: Panel, left: number, { label, points, ticks }: Axis): string => {
  const highest = Math.max(...series.flatMap(([, , values]) => values))
  const step = 10 ** Math.floor(Math.log10(highest))
  const top = Math.ceil((highest * 1.1) / step) * step
  const end = points.at(-1)!
  const x = (point: number): string => (left + 50 + (point / end) * 330).toFixed(1)
  const y = (value: number): string => (240 - (value / top) * 190).toFixed(1)
  return [
    `<text x="${x(0)}" y="24" font-weight="bold">${title}</text>`,
    `<text x="${x(end / 2)}" y="278" text-anchor="middle">${label}</text>`,
    ...[0, top / 2, top].map(
      (value) =>
        `<path d="M${x(0)} ${y(value)}H${x(end)}" stroke="#ddd"/><text x="${left + 44}" y="${y(value)}" dy="4" text-anchor="end">${value}</text>`
    ),
    ...ticks.map((tick) => `<text x="${x(tick)}" y="258" text-anchor="middle">${tick}</text>`),
    ...series.flatMap(([name, colour, values], index) => [
      `<polyline fill="none" stroke="${colour}" stroke-width="2" points="${points.map((point, i) => `${x(point)},${y(values[i]!)}`).join(" ")}"/>`,
      ...points.map((point, i) => `<circle cx="${x(point)}" cy="${y(values[i]!)}" r="3" fill="${colour}"/>`),
      `<text x="${x(end - (index * end) / 5)}" y="42" text-anchor="end" fill="${colour}">${name}</text>`
    ])
  ].join("\n")
}

/** Writes line charts side by side, as an SVG file. */
export const plot = (file: string, axis: Axis, panels: ReadonlyArray<Panel>): void =>
  writeFileSync(
    file,
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH * panels.length} 290" font-family="sans-serif" font-size="13" fill="#333">
<rect width="100%" height="100%" fill="#fff"/>
${panels.map((panel, index) => draw(panel, WIDTH * index, axis)).join("\n")}
</svg>
`
  )

type Row = ReadonlyArray<string | number>

export const printTable = (head: Row, rows: ReadonlyArray<Row>): void => {
  for (const row of [head, head.map(() => "---"), ...rows]) console.log(`| ${row.join(" | ")} |`)
}
