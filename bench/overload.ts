import { Effect, Logger, LogLevel } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { closedLoop, quantile } from "./measure.js"

const MILLIS = 2_000

/** Starts `rate` requests a second, whether or not the earlier ones have ended. */
const openLoop = (request: () => Effect.Effect<unknown, unknown>, rate: number) =>
  Effect.gen(function* () {
    const begin = performance.now()
    let [offered, completed] = [0, 0]
    for (let elapsed = 0; elapsed < MILLIS; elapsed = performance.now() - begin) {
      for (; offered < (rate * elapsed) / 1_000; offered++) {
        Effect.runFork(Effect.match(request(), { onFailure: () => {}, onSuccess: () => completed++ }))
      }
      yield* Effect.sleep(1)
    }
    const seconds = (performance.now() - begin) / 1_000
    return { offered: offered / seconds, completed: completed / seconds }
  })

export const runOverload = (url: string): Promise<void> =>
  Effect.gen(function* () {
    const pool = yield* PgPool.make({ url, maxWait: 20 })
    const request = () => pool.use((connection) => connection.query("SELECT pg_sleep(0.005)"))
    const round = Effect.gen(function* () {
      const { perSecond: peak } = yield* closedLoop(request, 30, MILLIS)
      const overloaded = yield* openLoop(request, 10 * peak)
      yield* Effect.sleep(200)
      return { peak, ...overloaded, percent: (100 * overloaded.completed) / peak }
    })
    const rounds = (yield* Effect.replicateEffect(round, 6)).slice(1)
    const [peak, offered, completed, percent] = (["peak", "offered", "completed", "percent"] as const).map((field) =>
      Math.round(
        quantile(
          rounds.map((each) => each[field]),
          0.5
        )
      ).toLocaleString("en")
    )
    console.log(`\nOverload, with 5 ms queries and maxWait 20: the peak is ${peak} a second.`)
    console.log(`Offered ${offered} a second, it completes ${completed}: ${percent}% of the peak, target 90%.`)
  }).pipe(Effect.scoped, Logger.withMinimumLogLevel(LogLevel.Error), Effect.runPromise)
