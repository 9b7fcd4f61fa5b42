import { DurableObject, env } from "cloudflare:workers"
import * as ourMysql from "effect-connection-pool/mysql2"
import * as ourPg from "effect-connection-pool/pg"
import "effect-connection-pool/node"
import mysql from "mysql2"
import pg from "pg"
import { observe } from "./checks.js"

const forPg = { connectionString: env.POSTGRES_URL }
const forMysql = { uri: env.MYSQL_URL, disableEval: true }

const askPg = async (pool, n) => (await pool.query("SELECT $1::int AS n, pg_sleep(0.02)", [n])).rows[0].n
const askMysql = async (pool, n) => (await pool.query("SELECT ? AS n, SLEEP(0.02)", [n]))[0][0].n

const askAndEnd = async (ask, pool, n) => {
  const answer = await ask(pool, n)
  await pool.end()
  return answer
}

/** The ways in which a Worker uses a pool, with either pair of drivers. */
const waysWith = ({ Pool }, { createPool }) => {
  const singleUse = new Pool({ ...forPg, maxUses: 1 })
  const [sharedPg, sharedMysql] = [new Pool(forPg), createPool(forMysql).promise()]
  let lazy
  return {
    "pg, shared, maxUses 1": (n) => askPg(singleUse, n),
    "pg, shared, maxUses 1, made by the first request": (n) => askPg((lazy ??= new Pool({ ...forPg, maxUses: 1 })), n),
    "pg, shared, each client destroyed": async (n) => {
      const client = await sharedPg.connect()
      return askPg(client, n).finally(() => client.release(true))
    },
    "pg, one for each request": (n) => askAndEnd(askPg, new Pool(forPg), n),
    "pg, one for each request, never ended": (n) => askPg(new Pool({ ...forPg, allowExitOnIdle: true }), n),
    "mysql2, shared, each connection destroyed": async (n) => {
      const connection = await sharedMysql.getConnection()
      return askMysql(connection, n).finally(() => connection.destroy())
    },
    "mysql2, one for each request": (n) => askAndEnd(askMysql, createPool(forMysql).promise(), n),
    "pg, shared": (n) => askPg(sharedPg, n),
    "mysql2, shared": (n) => askMysql(sharedMysql, n)
  }
}
const ways = { plain: waysWith(pg, mysql), ours: waysWith(ourPg, ourMysql) }

const resized = new ourPg.Pool({ ...forPg, waitTimeout: 1_000 })
resized.options.max = 1

export class PoolHolder extends DurableObject {
  pool = new ourPg.Pool({ ...forPg, max: 1 })

  async session() {
    return (await this.pool.query("SELECT pg_backend_pid() AS pid")).rows[0].pid
  }
}

const routes = {
  observe: () => observe(env, { disableEval: true }),
  ask: ({ drivers, way, n }) => ways[drivers][way](n),
  session: () => env.POOL_HOLDER.getByName("one").session(),
  overfill: async () => {
    await resized.connect()
    const refusal = await resized.query("SELECT 1").catch((error) => error._tag)
    return { refusal, total: resized.totalCount, active: (await resized.stats()).active }
  },
  bind: ({ binding }) => {
    const connectionString = `${env.POSTGRES_URL}?sslmode=require&channel_binding=${binding}`
    return askPg(new ourPg.Pool({ connectionString }), 1).catch((error) => error.message)
  },
  abandon: async () => {
    const pool = new ourPg.Pool({ ...forPg, lock_timeout: 10_000 })
    const client = await pool.connect()
    await client.query("BEGIN; SELECT pg_advisory_xact_lock(7)")
    client.query("SELECT pg_sleep(30)").catch(() => {})
    await scheduler.wait(100)
    client.release(true)
    const { rowCount } = await pool.query("SELECT pg_advisory_xact_lock(7)")
    await pool.end()
    return rowCount
  },
  query: async ({ connectionString, text }) => {
    const pool = new ourPg.Pool({ connectionString, silenceCheckInterval: 200 })
    const answer = await pool.query(text).then(
      ({ command }) => command,
      ({ message }) => message
    )
    await pool.end()
    return answer
  }
}

export default {
  fetch: async (request) => Response.json(await routes[new URL(request.url).pathname.slice(1)](await request.json()))
}
