import { HttpRouter, HttpServerResponse } from "@effect/platform"
import { NodeRuntime } from "@effect/platform-node"
import { Array as Arr, Console, Effect, type Redacted } from "effect"
import { PgPool } from "effect-connection-pool/pg"
import { databaseUrl } from "./database.js"
import { heading, report, tally, timeline, warningsOf } from "./print.js"
import { serve } from "./service.js"

const ok = HttpServerResponse.text("ok")
const filled = (pool: PgPool.PgPool) =>
  Effect.repeat(Effect.delay(pool.stats, 10), { until: ({ idle, maxSize }) => idle === maxSize }).pipe(
    Effect.timeout("20 seconds")
  )

// A temporary table hides any `users` that the database already has, and goes with its connection.
const USERS =
  "CREATE TEMP TABLE IF NOT EXISTS users AS SELECT id, 'user ' || id AS name FROM generate_series(1, 50) AS id"

const everydayLoad = (url: Redacted.Redacted) =>
  Effect.gen(function* () {
    yield* heading("1. A pool of 10 with a 3 s wait, behind an HTTP server")
    const pool = yield* PgPool.make({
      url,
      maxSize: 10,
      waitTimeout: "3 seconds",
      onConnect: ({ query }) => query(USERS)
    })
    const findUser = Effect.gen(function* () {
      const { id } = yield* HttpRouter.params
      const { rows } = yield* pool.use(({ query }) => query("SELECT name FROM users WHERE id = $1", [id]))
      return yield* HttpServerResponse.json(rows[0])
    })
    const breakConnection = pool.use(({ client, query }) =>
      Effect.zipRight(
        Effect.promise(() => client.end()),
        query("SELECT 1")
      )
    )
    const request = yield* serve(
      HttpRouter.empty.pipe(
        HttpRouter.get("/users/:id", findUser),
        HttpRouter.get("/broken", Effect.as(breakConnection, ok))
      )
    )
    yield* filled(pool)

    const statuses = yield* Effect.forEach(Arr.range(1, 50), (id) => request(`/users/${id}`), {
      concurrency: "unbounded"
    })
    yield* report(
      tally(statuses) === "50 x 200",
      `Fifty requests at once: ${tally(statuses)}, on ${(yield* pool.stats).opened} connections.`
    )
    const failing = yield* request("/users/not-a-number")
    const { closed } = yield* pool.stats
    yield* report(failing === 500 && closed === 0, `A failing query: ${failing}. Connections dropped: ${closed}.`)
    const broken = yield* request("/broken")
    const after = yield* filled(pool)
    yield* report(
      broken === 500 && after.closed === 1,
      `A broken connection: ${broken}. Connections dropped: ${after.closed}; the pool is back at ${after.total}.`
    )
  }).pipe(Effect.scoped, warningsOf)

const overload = (url: Redacted.Redacted) =>
  Effect.gen(function* () {
    yield* heading("2. A pool of 5 with a 2 s wait, and 8 requests that each hold a connection for 3 s")
    const pool = yield* PgPool.make({ url, name: "checkout", maxSize: 5, waitTimeout: "2 seconds" })
    const servedAt = new Map<string | undefined, number>()
    const elapsed = (): number => performance.now() - start
    const callPaymentProvider = Effect.sleep("3 seconds")
    const checkout = Effect.gen(function* () {
      const { id } = yield* HttpRouter.params
      yield* pool.use(({ query }) => {
        servedAt.set(id, elapsed())
        return Effect.zipRight(query("SELECT 1"), callPaymentProvider)
      })
      return ok
    })
    const request = yield* serve(HttpRouter.get(HttpRouter.empty, "/checkout/:id", checkout))
    yield* filled(pool)

    const start = performance.now()
    const timed = (id: number) =>
      Effect.map(request(`/checkout/${id}`), (status) => ({
        status,
        servedAt: servedAt.get(String(id)),
        endedAt: elapsed()
      }))
    const requests = yield* Effect.forEach(Arr.range(1, 8), timed, { concurrency: "unbounded" })
    yield* Console.log(timeline(requests))
    const statuses = tally(requests.map(({ status }) => status))
    yield* report(statuses === "5 x 200, 3 x 503", `${statuses}. Each 503 is a WaitTimeoutError, and the log says why:`)
  }).pipe(
    Effect.scoped,
    warningsOf,
    Effect.flatMap(([warning = ""]) => report(warning.includes("[held-idle]"), warning))
  )

const leak = (url: Redacted.Redacted) =>
  Effect.gen(function* () {
    yield* heading("3. A leak, with leakTimeout at 1 s")
    const pool = yield* PgPool.make({ url, name: "reports", maxSize: 1, leakTimeout: "1 second" })
    yield* Effect.withSpan(pool.get, "monthly-report") // Borrowed into a scope that stays open.
    yield* Effect.sleep("1200 millis")
  }).pipe(
    Effect.scoped,
    warningsOf,
    Effect.flatMap(([warning = ""]) => report(warning.includes("main.ts"), warning))
  )

Effect.flatMap(databaseUrl, (url) => Effect.all([everydayLoad(url), overload(url), leak(url)])).pipe(
  Effect.scoped,
  NodeRuntime.runMain({ disablePrettyLogger: true })
)
