// npm run demo: a pool under load on a throwaway PostgreSQL. Type a cause to switch it on, and watch the status page.
import { createServer } from "node:http"
import { createInterface } from "node:readline"
import { HttpRouter, HttpServer } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { Console, Context, Effect, Fiber, Layer, Schedule, type Scope, Stream } from "effect"
import { PoolHttp } from "effect-connection-pool/http"
import { PgPool } from "effect-connection-pool/pg"
import { startPostgres } from "../test/support/postgres.js"

const program = Effect.gen(function* () {
  const database = yield* Effect.acquireRelease(
    Effect.promise(() => startPostgres()),
    (database) => Effect.promise(database.remove)
  )
  const pool = yield* PgPool.make({
    url: database.url,
    name: "shop",
    waitTimeout: "2 seconds",
    leakTimeout: "3 seconds",
    databaseCores: 2
  })

  yield* pool.query("CREATE TABLE stock (id int PRIMARY KEY, count int); INSERT INTO stock VALUES (1, 0)")

  const browse = pool.use(({ query }) => query("SELECT pg_sleep(0.01)")).pipe(Effect.withSpan("browse"))
  const callPaymentProvider = Effect.sleep("1 second")
  const checkout = pool.use(({ query }) => Effect.all([query("BEGIN"), callPaymentProvider, query("COMMIT")]))
  const report = pool.use(({ query }) => query("SELECT pg_sleep(1.5), 'private' AS region"))
  const forgetful = Effect.scoped(Effect.zipRight(pool.get, Effect.never))
  const nested = pool.use(() => Effect.all([browse, browse], { concurrency: 2 }))
  const takeOne = "UPDATE stock SET count = count - 1 WHERE id = 1"
  const reserve = pool.transaction(({ query }) =>
    Effect.zipRight(query(takeOne), Effect.repeatN(callPaymentProvider, 1))
  )
  const buy = pool.query(takeOne)
  const audit = pool.transaction(({ query }) => Effect.zipRight(query("SELECT * FROM stock"), Effect.never))
  const migrate = pool.query("ALTER TABLE stock ALTER count SET DEFAULT 0")
  const lookUp = (id: number) => pool.query("SELECT count FROM stock WHERE id = $1", [id])
  const listing = Effect.forEach([...Array(3_000).keys()], (id) => lookUp(id), { concurrency: 20 })
  const outage = Effect.acquireRelease(Effect.promise(database.stop), () => Effect.promise(database.start))

  /** Callers that repeat `work` until the scope closes. */
  const crowd = (size: number, work: Effect.Effect<unknown, unknown>) =>
    Effect.replicateEffect(Effect.forkScoped(Effect.repeat(Effect.ignore(work), Schedule.spaced("20 millis"))), size)
  const causes: Record<string, Effect.Effect<unknown, never, Scope.Scope>> = {
    healthy: Effect.void,
    "held-idle": crowd(40, Effect.withSpan(checkout, "checkout")),
    "slow-queries": crowd(15, Effect.withSpan(report, "report")),
    "lock-wait": Effect.all([crowd(1, Effect.withSpan(reserve, "reserve")), crowd(30, Effect.withSpan(buy, "buy"))]),
    migration: Effect.all([
      crowd(1, Effect.withSpan(audit, "audit")),
      Effect.delay(crowd(1, Effect.withSpan(migrate, "migrate")), "100 millis"),
      Effect.delay(crowd(30, lookUp(1)), "100 millis")
    ]),
    "many-statements": crowd(3, Effect.withSpan(listing, "listing", { kind: "server" })),
    leak: crowd(10, Effect.withSpan(forgetful, "export")),
    "nested-acquire": crowd(15, Effect.withSpan(nested, "order")),
    unreachable: outage,
    undersized: crowd(100, browse)
  }

  // Anybody may look, because the server listens on loopback only.
  const open = { authorize: () => true }
  const routes = HttpRouter.empty.pipe(
    HttpRouter.get("/", PoolHttp.statusPage(pool, open)),
    HttpRouter.get("/diagnosis", PoolHttp.diagnosis(pool, open)),
    HttpRouter.get("/stats", PoolHttp.stats(pool)),
    HttpRouter.get("/ready", PoolHttp.readiness(pool))
  )
  const server = NodeHttpServer.layer(createServer, { host: "127.0.0.1", port: 0 })
  const context = yield* Layer.build(Layer.provideMerge(HttpServer.serve(routes), server))
  yield* crowd(5, browse)

  const prompt = Console.log(`Type one of: ${Object.keys(causes).join(", ")}. Ctrl-D ends the demo.`)
  yield* Console.log(`Open ${HttpServer.formatAddress(Context.get(context, HttpServer.HttpServer).address)}`)
  yield* prompt
  let current = yield* Effect.forkScoped(Effect.void)
  const switchOn = (line: string) =>
    Effect.gen(function* () {
      const cause = causes[line.trim()]
      if (!cause) return yield* prompt
      yield* Fiber.interrupt(current)
      current = yield* Effect.forkScoped(Effect.scoped(Effect.zipRight(cause, Effect.never)))
    })
  const input = yield* Effect.acquireRelease(
    Effect.sync(() => createInterface(process.stdin)),
    (input) => Effect.sync(() => input.close())
  )
  yield* Stream.runForEach(Stream.fromAsyncIterable(input, String), switchOn)
})

program.pipe(Effect.scoped, Effect.timeoutOption("30 minutes"), NodeRuntime.runMain)
