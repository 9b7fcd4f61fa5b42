import { afterEach, beforeEach, describe, expect, it, vi } from "vitest"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { useServer } from "../support/live.js"
import { startMariadb } from "../support/mariadb.js"
import { startPostgres } from "../support/postgres.js"

const [postgres, mariadb] = [useServer(startPostgres), useServer(startMariadb)]
const logger = { warn() {}, info() {}, debug() {} }

describe.each([
  { name: "Pool", borrow: "connect", make: (more) => new Pool({ connectionString: postgres.url, ...more }) },
  { name: "createPool", borrow: "getConnection", make: (more) => createPool({ uri: mariadb.url, ...more }).promise() }
])("$name under Vitest's fake timers", ({ borrow, make }) => {
  beforeEach(() => void vi.useFakeTimers())
  afterEach(() => void vi.useRealTimers())

  it("serves a queue and ends, whether time stands still or leaps", async () => {
    const pool = make({ maxSize: 2, logger })
    const ask = () => Promise.all(Array.from({ length: 3_000 }, () => pool.query("SELECT 1")))
    expect(await ask()).toHaveLength(3_000)
    const asking = ask()
    vi.advanceTimersByTime(3_600_000)
    vi.runAllTimers()
    expect(await asking).toHaveLength(3_000)
    await pool.end()
  })

  it("keeps its deadlines in real time", async () => {
    const pool = make({ maxSize: 1, waitTimeout: 1_500, logger })
    const held = await pool[borrow]()
    await expect(pool.query("SELECT 1")).rejects.toMatchObject({ _tag: "WaitTimeoutError" })
    held.release()
    await pool.end()
  })
})
