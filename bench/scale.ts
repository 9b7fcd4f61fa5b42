// What a long queue costs, in time and in memory. Run in its own process, with --expose-gc.
import { Effect, Fiber } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { quantile } from "./measure.js"

const settledHeap = Effect.promise(async () => {
  await new Promise(setImmediate)
  globalThis.gc!()
  return process.memoryUsage().heapUsed
})

/** Queues `count` fibers on `wait`, then lets them all through. */
const queue = (count: number, wait: () => Effect.Effect<unknown, unknown>, open: Effect.Effect<unknown>) =>
  Effect.gen(function* () {
    const before = yield* settledHeap
    let start = performance.now()
    const fibers = Array.from({ length: count }, () => Effect.runFork(wait()))
    const queueing = performance.now() - start
    const bytes = ((yield* settledHeap) - before) / count
    start = performance.now()
    yield* Effect.zipRight(open, Fiber.await(fibers.at(-1)!))
    const micros = ((queueing + performance.now() - start) * 1_000) / count
    fibers.length = 0
    return { micros, bytes, left: (yield* settledHeap) - before }
  })

await Effect.gen(function* () {
  const pool = yield* ConnectionPool.make({ acquire: Effect.sync(() => ({})), waitTimeout: "1 minute" })
  const onPool = (count: number) =>
    Effect.zipRight(
      pool.suspend,
      queue(count, () => pool.use(() => Effect.void), pool.resume)
    )
  // A fiber that waits and then does the same work, with no pool.
  const onNothing = (count: number) => {
    const resumes: Array<(effect: Effect.Effect<void>) => void> = []
    const open = Effect.sync(() => resumes.splice(0).forEach((resume) => resume(Effect.void)))
    return queue(
      count,
      () =>
        Effect.flatMap(
          Effect.async<void>((resume) => void resumes.push(resume)),
          () => Effect.void
        ),
      open
    )
  }
  yield* onPool(10_000)
  console.log(
    "\nA long queue, with all defaults\n\n| callers | time for each | the same with no pool | the pool adds to each | heap afterwards |\n| --- | --- | --- | --- | --- |"
  )
  for (const count of [10_000, 100_000]) {
    const runs = yield* Effect.forEach(Array(5), () => Effect.all({ bare: onNothing(count), pooled: onPool(count) }))
    const median = (pick: (run: (typeof runs)[number]) => number): number => quantile(runs.map(pick), 0.5)
    const cells = [
      count.toLocaleString("en"),
      `${median((run) => run.pooled.micros).toFixed(1)} µs`,
      `${median((run) => run.bare.micros).toFixed(1)} µs`,
      `${Math.round(median((run) => run.pooled.bytes - run.bare.bytes))} bytes`,
      `${Math.round(median((run) => run.pooled.left) / 1_024).toLocaleString("en", { signDisplay: "always" })} KB`
    ]
    console.log(`| ${cells.join(" | ")} |`)
  }
}).pipe(Effect.scoped, Effect.runPromise)
