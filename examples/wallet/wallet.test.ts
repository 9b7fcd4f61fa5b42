import { Pool } from "effect-connection-pool/pg"
import { Faults } from "effect-connection-pool/testing"
import { Kysely, PostgresDialect } from "kysely"
import { afterAll, beforeEach, expect, it } from "vitest"
import { type Database, pay } from "./wallet.js"

const faults = Faults.make()
const pool = new Pool({ connectionString: process.env.DATABASE_URL, faults })
const db = new Kysely<Database>({ dialect: new PostgresDialect({ pool }) })

beforeEach(async () => {
  faults.clear()
  const sandbox = await pool.sandbox()
  // PostgreSQL rolls a new table back too. As a rule, your migrations have made it beforehand.
  await pool.query("CREATE TABLE wallets (owner text PRIMARY KEY, cents int CHECK (cents >= 0))")
  await pool.query("INSERT INTO wallets VALUES ('payee', 0), ('payer', 100)")
  return () => sandbox.end()
})
afterAll(() => db.destroy())

const balances = async () =>
  (await db.selectFrom("wallets").select("cents").orderBy("owner").execute()).map(({ cents }) => cents)

it("pays for as long as there is money", async () => {
  const results = await Promise.all([60, 60].map((cents) => pay(db, "payer", "payee", cents)))
  expect([results, await balances()]).toEqual([
    ["paid", "too poor"],
    [60, 40]
  ])
})

it.each(["conflict", "connection-lost", "commit-reply-lost", "full"] as const)(
  "pays once after a fault: %s",
  async (fault) => {
    faults.next(fault)
    expect([await pay(db, "payer", "payee", 30), await balances()]).toEqual(["paid", [30, 70]])
  }
)

it("gives up while the database is down", async () => {
  faults.always("down")
  await expect(pay(db, "payer", "payee", 30)).rejects.toThrow("unreachable")
})
