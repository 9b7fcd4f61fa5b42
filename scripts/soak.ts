// npm run soak [-- seconds [postgres|mysql]]: moves money between accounts while everything that can break does.
import { SqlClient } from "@effect/sql"
import { Array as Arr, Cause, Context, Effect, Exit, Fiber, Layer, Logger, LogLevel, Random } from "effect"
import { MysqlSql } from "effect-connection-pool/sql-mysql2"
import { PgSql } from "effect-connection-pool/sql-pg"
import { type ConnectionPool, outcomeOf } from "effect-connection-pool"
import { mariadb, postgres } from "../test/support/databases.js"
import { startProxy } from "../test/support/proxy.js"

/** What the caller of a transfer was told. */
const [ACKNOWLEDGED, NOT_STORED] = [1, 2]
const FIBERS = 200
const READERS = 100
const ACCOUNTS = 1_000
const BALANCE = 1_000
const MOST_TRANSFERS = 20_000_000
/** The longest that a call may take. It can queue for the locks of several stalled transactions in turn. */
const HANG = 45_000
/** The longest that the pool may take to find a partition. */
const PARTITION = 30_000
/** A stall of this process, longer than the default wait. */
const FREEZE = 3_200
const HEAP_GROWTH_ALLOWED = 5 * 2 ** 20

const [length = "60", which = "postgres"] = process.argv.slice(2)
const seconds = Number(length)
if (!(seconds >= 10 && seconds <= 3_600) || !["postgres", "mysql", "mariadb"].includes(which)) {
  throw new Error("Usage: npm run soak -- [seconds, from 10 to 3600] [postgres|mysql]")
}
// Either name means MariaDB, unless TEST_MYSQLD names Oracle's server.
const db = which === "postgres" ? postgres : mariadb

// Source maps are parsed when a stack is first printed, which would look like growth.
process.setSourceMapsEnabled(false)
const heapAfterCollection = Effect.sync(() => (globalThis.gc!(), process.memoryUsage().heapUsed))

const soak = Effect.gen(function* () {
  const server = yield* Effect.acquireRelease(Effect.promise(db.start), (server) => Effect.promise(server.remove))
  const proxy = yield* Effect.acquireRelease(
    Effect.promise(() => startProxy(server.port)),
    (proxy) => Effect.sync(proxy.close)
  )
  const admin = (sql: string) => Effect.tryPromise(() => server.admin(sql))
  // After a restart, Oracle's MySQL takes a password only over TLS or encrypted with its key.
  const query = db === postgres ? "" : "?allowPublicKeyRetrieval=true"
  const url = server.url.replace(`:${server.port}/`, `:${proxy.port}/`) + query
  const layer: Layer.Layer<SqlClient.SqlClient, unknown> =
    db === postgres ? PgSql.layer({ url, minSize: 10 }) : MysqlSql.layer({ url, minSize: 10 })
  const context = yield* Layer.build(layer)
  const sql = Context.get(context, SqlClient.SqlClient)
  const pool = Context.unsafeGet(context, db.tag as Context.Tag<any, any>) as ConnectionPool.Observable

  yield* sql`CREATE TABLE accounts (id int PRIMARY KEY, balance int)`
  yield* sql`CREATE TABLE transfers (id int PRIMARY KEY, payer int, payee int, amount int)`
  yield* sql`INSERT INTO accounts ${sql.insert(Arr.makeBy(ACCOUNTS, (id) => ({ id, balance: BALANCE })))}`

  // The reads of a batch share a transaction, and so a `now()`.
  yield* sql`CREATE VIEW batching AS SELECT ${sql.literal(db === postgres ? "now()::text" : "NULL")} AS began`
  let lastBegan: unknown

  // A typed array lies outside the heap, so that the record does not look like a leak.
  const told = new Uint8Array(MOST_TRANSFERS)
  const counts = { started: 0, acknowledged: 0, notStored: 0, unknown: 0, interrupted: 0, defects: 0 }
  const reads = { reads: 0, shared: 0, wrong: 0 }
  let lastAcknowledged: number | undefined
  const injected = { kills: 0, stalls: 0, restarts: 0, partitions: 0, freezes: 0, cutCommits: 0 }
  let longestCall = 0
  let running = true

  const transfer = Effect.gen(function* () {
    const id = counts.started++
    const [payer, payee] = yield* Effect.replicateEffect(Random.nextIntBetween(0, ACCOUNTS), 2)
    const amount = yield* Random.nextIntBetween(1, 50)
    const changes = [
      [payer!, -amount],
      [payee!, amount]
    ].sort(([a], [b]) => a! - b!)
    const work = Effect.all([
      ...changes.map(
        ([account, change]) => sql`UPDATE accounts SET balance = balance + ${change} WHERE id = ${account}`
      ),
      sql`INSERT INTO transfers VALUES (${id}, ${payer}, ${payee}, ${amount})`
    ])
    const impatient = (yield* Random.next) < 0.1
    const start = performance.now()
    const call = sql.withTransaction(work)
    const exit = yield* Effect.exit(impatient ? Effect.timeout(call, yield* Random.nextIntBetween(1, 300)) : call)
    longestCall = Math.max(longestCall, performance.now() - start)
    if (Exit.isSuccess(exit)) told[(lastAcknowledged = id)] = ACKNOWLEDGED
    if (Exit.isSuccess(exit)) counts.acknowledged++
    else if (Cause.isDie(exit.cause)) counts.defects++
    else if (Cause.isTimeoutException(Cause.squash(exit.cause))) counts.interrupted++
    else if (outcomeOf(exit.cause) === "unknown") counts.unknown++
    else {
      told[id] = NOT_STORED
      counts.notStored++
    }
  })
  const worker = Effect.repeat(transfer, { while: () => running && counts.started < MOST_TRANSFERS })

  // Each read must find a transfer that was acknowledged before it began, and bring back its own mark.
  const read = Effect.gen(function* () {
    const [id, mark] = [lastAcknowledged, `mark ${yield* Random.nextInt}`]
    if (id === undefined) return yield* Effect.sleep(10)
    const call = sql`SELECT id, ${db === postgres ? sql`${mark}::text` : mark} AS mark, began FROM transfers, batching WHERE id = ${id}`
    const start = performance.now()
    const exit = yield* Effect.exit((yield* Random.next) < 0.1 ? Effect.timeout(call, 20) : call)
    longestCall = Math.max(longestCall, performance.now() - start)
    if (Exit.isFailure(exit)) return void (counts.defects += Number(Cause.isDie(exit.cause)))
    const [row, extra] = exit.value
    reads.reads++
    if (row?.began && row.began === lastBegan) reads.shared++
    lastBegan = row?.began
    if (extra || row?.id !== id || row.mark !== mark) reads.wrong++
  })
  const reader = Effect.repeat(read, { while: () => running })

  const kill = Effect.gen(function* () {
    const victim = yield* Random.choice(yield* admin(db.sessions))
    yield* admin(db.kill(victim.id))
    injected.kills++
  }).pipe(Effect.ignore)
  const stall = Effect.sync(() => (proxy.stall(1), injected.stalls++))
  // By turns, the server never gets the COMMIT, or its reply is lost.
  const cutCommit = Effect.sync(() => {
    const sent = db === postgres ? /^P.{4}\0COMMIT\0|^Q.{4}COMMIT\0/s : /^.{5,7}COMMIT/s
    proxy.cutAt = { sent, delivers: injected.cutCommits++ % 2 === 0 }
  })
  const restart = Effect.promise(async () => {
    await server.stop()
    await server.start()
    injected.restarts++
  }).pipe(Effect.uninterruptible)
  // The way stays shut until the pool has given up every connection. The server then notices, as by its keep-alive.
  const partition = Effect.gen(function* () {
    proxy.silent = true
    proxy.stall()
    const emptied = Effect.repeat(Effect.delay(pool.stats, 100), { until: ({ active, idle }) => active + idle === 0 })
    if (yield* Effect.isSuccess(Effect.timeout(emptied, PARTITION))) injected.partitions++
    proxy.silent = false
    proxy.cut()
  })
  const freeze = Effect.sync(() => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, FREEZE)
    injected.freezes++
  })
  const every = (millis: number, fault: Effect.Effect<unknown>) =>
    Effect.forkScoped(Effect.forever(Effect.delay(fault, millis)))

  const workers = yield* Effect.forEach(
    [...Arr.replicate(worker, FIBERS), ...Arr.replicate(reader, READERS)],
    Effect.forkScoped
  )
  const faults = yield* Effect.all([
    every(700, kill),
    every(4_000, stall),
    every(300, cutCommit),
    every(Math.min(25_000, seconds * 400), restart),
    every(Math.min(17_000, seconds * 550), freeze)
  ])
  const heaps = yield* Effect.replicateEffect(Effect.delay(heapAfterCollection, seconds * 100), 10)
  yield* Fiber.interruptAll(faults)
  proxy.cutAt = undefined
  yield* Effect.zipRight(partition, Effect.sleep(2_000))
  running = false
  const allReturned = yield* Effect.isSuccess(Effect.timeout(Fiber.joinAll(workers), HANG))
  const stats = yield* Effect.repeat(Effect.delay(pool.stats, 100), {
    until: ({ idle }) => idle === 10,
    times: 300
  }).pipe(Effect.zipRight(pool.stats))

  const accounts = yield* admin("SELECT id, balance FROM accounts")
  const transfers = yield* admin("SELECT * FROM transfers")
  const expected = Array<number>(ACCOUNTS).fill(BALANCE)
  for (const { payer, payee, amount } of transfers) {
    expected[payer]! -= amount
    expected[payee]! += amount
  }
  // The first samples are taken while the code is still being compiled.
  const [early, late] = [Math.min(...heaps.slice(2, 5)), Math.min(...heaps.slice(7))]
  const checks = {
    "the total is unchanged": accounts.reduce((sum, { balance }) => sum + balance, 0) === ACCOUNTS * BALANCE,
    "every balance matches the stored transfers": accounts.every(({ id, balance }) => balance === expected[id]),
    "every acknowledged transfer is stored":
      transfers.filter(({ id }) => told[id] === ACKNOWLEDGED).length === counts.acknowledged,
    'no transfer that was "not-stored" is stored': transfers.every(({ id }) => told[id] !== NOT_STORED),
    "every read had its own, current answer": reads.reads > 0 && reads.wrong === 0,
    ...(db === postgres && { "reads were batched": reads.shared > 0 }),
    "every failure is typed": counts.defects === 0,
    "no caller hung": allReturned && longestCall < HANG,
    "the pool is back at full strength": stats.idle === 10,
    "the heap is flat": late - early < HEAP_GROWTH_ALLOWED,
    "there was work, and every kind of fault": [
      counts.acknowledged,
      counts.notStored,
      counts.interrupted,
      ...Object.values(injected)
    ].every(Boolean)
  }

  const [{ version }] = yield* admin("SELECT version() AS version")
  const megabytes = (bytes: number): string => `${(bytes / 2 ** 20).toFixed(1)} MB`
  console.log(
    `${db === postgres ? db.name : `MySQL ${version}`}, ${seconds} s: ${Object.entries({
      ...counts,
      ...reads,
      ...injected
    })
      .map(([name, count]) => `${count} ${name}`)
      .join(", ")}`
  )
  console.log(
    `Longest call ${(longestCall / 1_000).toFixed(1)} s; ${stats.opened} connections opened; heap ${megabytes(early)}, then ${megabytes(late)}`
  )
  for (const [check, passed] of Object.entries(checks)) console.log(`${passed ? "ok    " : "FAILED"} ${check}`)
  if (!Object.values(checks).every(Boolean)) process.exitCode = 1
})

await soak.pipe(
  Effect.scoped,
  Effect.withRandom(Random.make("soak")),
  Logger.withMinimumLogLevel(LogLevel.Error),
  Effect.runPromise
)
