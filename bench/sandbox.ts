// What it costs a test to enter and leave a sandbox.
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"

const [WARM_UP, ROUNDS] = [500, 2_000]

export const runSandbox = async (url: string): Promise<void> => {
  const pool = url.startsWith("mysql") ? createPool(url).promise() : new Pool({ connectionString: url })
  const times: Array<number> = []
  for (let round = -WARM_UP; round < ROUNDS; round++) {
    const start = performance.now()
    await (await pool.sandbox()).end()
    if (round >= 0) times.push(performance.now() - start)
  }
  await pool.end()
  times.sort((a, b) => a - b)
  const [median, p99] = [0.5, 0.99].map((part) => times[Math.floor(part * ROUNDS)]!.toFixed(2))
  console.log(`Into and out of a sandbox on ${new URL(url).protocol} ${median} ms, and ${p99} ms at p99`)
}
