// DATABASE_URL=postgres://... ADMIN_TOKEN=secret npx tsx examples/express.ts
import type { AddressInfo } from "node:net"
import { statusHandler } from "effect-connection-pool/node"
import { findConnectionPoolError, Pool } from "effect-connection-pool/pg" // Was: from "pg"
import express, { type ErrorRequestHandler, type Request, type Response } from "express"
import { Kysely, PostgresDialect, sql } from "kysely"

const { DATABASE_URL, ADMIN_TOKEN, PORT = 3000 } = process.env
const pool = new Pool({
  connectionString: DATABASE_URL,
  max: 3,
  lanes: { web: { reserve: 1 } },
  connectionTimeoutMillis: 500,
  logger: console
})

/** When the client leaves, its queries leave the queue or are stopped on the server. */
const dbFor = (response: Response, lane: string): Kysely<unknown> => {
  const controller = new AbortController()
  response.once("close", () => controller.abort())
  return new Kysely({ dialect: new PostgresDialect({ pool: pool.withLane(lane).withSignal(controller.signal) }) })
}

const isAdmin = (request: Request): boolean => Boolean(ADMIN_TOKEN) && request.query.token === ADMIN_TOKEN

const busy: ErrorRequestHandler = (error, _request, response, next) => {
  if (findConnectionPoolError(error)) response.set("retry-after", "1").sendStatus(503)
  else if (!response.destroyed) next(error)
}

const app = express()
  .get("/report", async (_request, response) => {
    const { rows } = await sql`SELECT now() FROM pg_sleep(2)`.execute(dbFor(response, "reports"))
    response.json(rows)
  })
  .get("/time", async (_request, response) => {
    const { rows } = await sql`SELECT now()`.execute(dbFor(response, "web"))
    response.json(rows)
  })
  .use("/pool", statusHandler(pool, { authorize: isAdmin }))
  .use(busy)

const server = app.listen(Number(PORT), "127.0.0.1", () => {
  const origin = `http://127.0.0.1:${(server.address() as AddressInfo).port}`
  console.log(`Ask ${origin}/report three times at once, and see why in ${origin}/pool?token=ADMIN_TOKEN`)
  console.log(`${origin}/time still answers. Leave early, with curl --max-time 0.5, and the report is stopped.`)
})
process.once("SIGTERM", () => server.close(() => void pool.end()))
