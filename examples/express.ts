// DATABASE_URL=postgres://... ADMIN_TOKEN=secret npx tsx examples/express.ts
import type { AddressInfo } from "node:net"
import { statusHandler } from "effect-connection-pool/node"
import { findConnectionPoolError, Pool } from "effect-connection-pool/pg" // Was: from "pg"
import express, { type ErrorRequestHandler, type Request } from "express"
import { Kysely, PostgresDialect, sql } from "kysely"

const { DATABASE_URL, ADMIN_TOKEN, PORT = 3000 } = process.env
const pool = new Pool({ connectionString: DATABASE_URL, max: 2, connectionTimeoutMillis: 500, logger: console })
const db = new Kysely({ dialect: new PostgresDialect({ pool }) })

const isAdmin = (request: Request): boolean => Boolean(ADMIN_TOKEN) && request.query.token === ADMIN_TOKEN

const busy: ErrorRequestHandler = (error, _request, response, next) => {
  if (findConnectionPoolError(error)) response.set("retry-after", "1").sendStatus(503)
  else next(error)
}

const app = express()
  .get("/report", async (_request, response) => {
    const { rows } = await sql`SELECT now() FROM pg_sleep(2)`.execute(db)
    response.json(rows)
  })
  .use("/pool", statusHandler(pool, { authorize: isAdmin }))
  .use(busy)

const server = app.listen(Number(PORT), "127.0.0.1", () => {
  const origin = `http://127.0.0.1:${(server.address() as AddressInfo).port}`
  console.log(`Ask ${origin}/report three times at once, and see why in ${origin}/pool?token=ADMIN_TOKEN`)
})
process.once("SIGTERM", () => server.close(() => void db.destroy()))
