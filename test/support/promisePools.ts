import { onTestFinished, vi } from "vitest"
import { Pool } from "effect-connection-pool/pg"
import pg from "pg"
import { useServer } from "./live.js"
import { startPostgres } from "./postgres.js"

export const pgPools = [
  ["pg.Pool", pg.Pool],
  ["Pool", Pool]
]

export const silent = { warn() {}, info() {}, debug() {} }
export const value = async (queryable, text) => (await queryable.query(text)).rows[0].value
export const until = (check) => vi.waitFor(check, { timeout: 20_000 })

/** A server with the table `items`, and a way to open pools that end with the test. */
export const usePgPools = () => {
  const server = useServer(startPostgres, "SET ROLE app; CREATE TABLE items (id int PRIMARY KEY)")
  const open = (config, Class = Pool) => {
    const pool = new Class({ connectionString: server.url, logger: silent, password: config?.password, ...config })
    onTestFinished(async () => {
      if (!pool.ending) await pool.end()
      await server.admin("TRUNCATE items")
    })
    return pool
  }
  const stored = async () => (await server.admin("SELECT id FROM items ORDER BY id")).map(({ id }) => id)
  return { server, open, stored }
}
