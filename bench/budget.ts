// What a pool under a budget costs, on the version of Effect that this process has been given.
import { Effect, Layer } from "effect"
import { closedLoop, quantile } from "./measure.js"

const [url, suffix] = process.argv.slice(2) as [string, string]
const root = `effect-connection-pool${suffix}`
const { ConnectionPool }: typeof import("effect-connection-pool") = await import(root)
const { PgPool }: typeof import("effect-connection-pool/pg") = await import(`${root}/pg`)
const { PgSql }: typeof import("effect-connection-pool/sql-pg") = await import(`${root}/sql-pg`)

const POOLS = 1_000
const heap = (): number => (gc!(), gc!(), process.memoryUsage().heapUsed)
const run = <A>(effect: Effect.Effect<A, unknown, any>): Promise<A> =>
  Effect.runPromise(Effect.scoped(effect) as Effect.Effect<A>)
const budget = await run(ConnectionPool.makeBudget({ maxSize: 2 }))
const read = (pool: { query(text: string): Effect.Effect<unknown, unknown> }) => pool.query("SELECT 1")
const generic = (name: string) =>
  Effect.tap(ConnectionPool.make({ budget, name, acquire: Effect.succeed({}) }), (pool) => pool.use(() => Effect.void))

const kinds: Record<string, (name: string) => Effect.Effect<unknown, unknown, any>> = {
  ConnectionPool: generic,
  PgPool: (name) => Effect.tap(PgPool.make({ url, budget, name }), read),
  PgSql: (name) =>
    Effect.tap(Layer.build(PgSql.layer({ url, budget, name })), (context) =>
      Effect.provide(Effect.flatMap(PgPool.PgPool, read), context)
    )
}

const fill = (make: typeof generic | (typeof kinds)[string], prefix: string, count: number) =>
  Effect.forEach(Array.from({ length: count }), (_, index): Effect.Effect<any, unknown, any> => make(prefix + index))

console.log(`\nUnder a budget, on Effect ${suffix ? 4 : 3}`)
for (const [kind, make] of Object.entries(kinds)) {
  const measure = Effect.gen(function* () {
    const warm = yield* fill(make, "warm", POOLS / 4)
    const before = heap()
    const pools = yield* fill(make, "tenant", POOLS)
    return [(heap() - before) / POOLS, warm, pools] as const
  })
  console.log(`An idle ${kind} that has been used: ${((await run(measure))[0] / 1_000).toFixed(1)} kB`)
}
const rateAmong = (count: number): Promise<number> =>
  run(
    Effect.flatMap(fill(generic, "tenant", count), ([pool]) =>
      Effect.map(
        closedLoop(() => pool.use(() => Effect.void), 1, 1_000),
        ({ perSecond }) => perSecond
      )
    )
  )
const rates = { 2: [] as Array<number>, 2_000: [] as Array<number> }
for (let round = 0; round < 5; round++)
  for (const count of [2, 2_000] as const) rates[count].push(await rateAmong(count))
for (const [count, all] of Object.entries(rates))
  console.log(`Borrows a second among ${count} pools: ${Math.round(quantile(all, 0.5))}`)
