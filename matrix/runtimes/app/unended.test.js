import { expect, test } from "@jest/globals"
import { Pool } from "effect-connection-pool/pg"

test("a pool that is left to idle out after its test", async () => {
  const pool = new Pool({ connectionString: process.env.POSTGRES_URL, idleTimeoutMillis: 500 })
  expect((await pool.query("SELECT 1 AS n")).rows).toEqual([{ n: 1 }])
}, 30_000)
