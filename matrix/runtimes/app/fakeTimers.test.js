import { setTimeout as realPause } from "node:timers/promises"
import { afterAll, expect, jest, test } from "@jest/globals"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import mysql from "mysql2"
import pg from "pg"

// The drivers' own pools need nextTick.
jest.useFakeTimers({ doNotFake: ["nextTick"] })

// `end` does not wait for all the fibers that it interrupts. One that ends reads the fake Date, which Jest then deletes.
afterAll(() => realPause(200))

test.each([
  ["pg.Pool", () => new pg.Pool({ connectionString: process.env.POSTGRES_URL, max: 2 })],
  ["Pool", () => new Pool({ connectionString: process.env.POSTGRES_URL, max: 2 })],
  ["mysql2's createPool", () => mysql.createPool({ uri: process.env.MYSQL_URL, connectionLimit: 2 }).promise()],
  ["createPool", () => createPool({ uri: process.env.MYSQL_URL, connectionLimit: 2 }).promise()]
])(
  "%s works while time stands still, and after it leaps",
  async (_, make) => {
    const pool = make()
    const ask = () => Promise.all(Array.from({ length: 5 }, () => pool.query("SELECT 1")))
    expect(await ask()).toHaveLength(5)
    const asking = ask()
    jest.advanceTimersByTime(5_000)
    expect(await asking).toHaveLength(5)
    await pool.end()
    jest.runAllTimers()
  },
  20_000
)
