import { afterAll, expect, test } from "@jest/globals"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"

const postgres = new Pool({ connectionString: process.env.POSTGRES_URL })
const mysql = createPool(process.env.MYSQL_URL).promise()

// Jest takes its globals away while the pools are still closing.
afterAll(() => {
  void postgres.end()
  void mysql.end()
})

test("queries", async () => {
  const [{ rows }, [others]] = await Promise.all([postgres.query("SELECT 1 AS n"), mysql.query("SELECT 1 AS n")])
  expect([rows, others]).toEqual([[{ n: 1 }], [{ n: 1 }]])
}, 30_000)
