// Run as a child process: it must end by itself, although every timer in it is set to a minute or more.
import { Effect } from "effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"

const driver = Effect.runSync(TestDriver.make())
const times = { closeTimeout: 50, waitTimeout: 60_000, connectTimeout: 60_000, leakTimeout: 60_000 }
await Effect.gen(function* () {
  const pool = yield* ConnectionPool.make({ ...driver.lifecycle, ...times, maxSize: 4 })
  yield* driver.next("connect", TestDriver.hang)
  yield* Effect.forEach(Array(6), () => Effect.sync(() => Effect.runFork(pool.use(() => TestDriver.hang))))
  yield* Effect.sleep(20)
}).pipe(Effect.scoped, Effect.runPromise)
const { opened, closed } = Effect.runSync(driver.counts)
console.log(`closed ${closed} of ${opened}`)
