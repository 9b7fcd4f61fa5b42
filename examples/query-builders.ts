// DATABASE_URL=postgres://... npx tsx examples/query-builders.ts
import { sql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { Pool } from "effect-connection-pool/pg" // Was: from "pg"
import { Kysely, PostgresDialect } from "kysely"

const pool = new Pool({ connectionString: process.env.DATABASE_URL, max: 5 })

const kysely = new Kysely({ dialect: new PostgresDialect({ pool }) })
console.log(await kysely.transaction().execute((trx) => trx.selectNoFrom((eb) => eb.val("Kysely").as("via")).execute()))
console.log((await drizzle(pool).transaction((tx) => tx.execute(sql`SELECT ${"Drizzle"} AS via`))).rows)
console.log((await pool.query("SELECT $1 AS via", ["pg"])).rows)

await pool.end()
