// The traced program. It serves concurrent requests, each in a span of its own, and prints what each was answered.
import { MysqlClient } from "@effect/sql-mysql2"
import { PgClient } from "@effect/sql-pg"
import mysql from "mysql2"
import pg from "pg"
import { Effect, Redacted } from "#support/effect"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { MysqlSql } from "effect-connection-pool/sql-mysql2"
import { PgSql } from "effect-connection-pool/sql-pg"

const [kind, url] = process.argv.slice(2)
const isPostgres = url.startsWith("postgres")
const parameter = isPostgres ? "$1::int" : "?"
const names = ["a", "b", "c", "d", "e", "f"]
const rowsOf = (result) => (isPostgres ? result.rows : result[0])
const codeOf = (error) => error.code

/** Each statement names its request, so that a span under another request's parent shows. */
const statementsOf = (name) => ({
  read: `SELECT ${parameter} AS read_${name}`,
  failing: `SELECT missing_${name}`,
  write: `UPDATE items SET id = id WHERE id = ${parameter} AND 'write' <> '${name}'`,
  // The text as the server got it, with any comment that the tracer has added.
  echo: isPostgres
    ? `SELECT current_query() AS echo_${name}`
    : `SELECT INFO AS echo_${name} FROM information_schema.PROCESSLIST WHERE ID = CONNECTION_ID()`
})

const serve = (request) => Promise.all(names.map((name) => globalThis.inSpan(`request_${name}`, () => request(name))))

const onPromisePool = async (ours) => {
  const pool = isPostgres
    ? new (ours ? Pool : pg.Pool)({ connectionString: url, max: 1, validateAfter: 0 })
    : (ours ? createPool : mysql.createPool)({ uri: url, connectionLimit: 1 }).promise()
  // Whichever request came first would have the spans of the connect.
  await pool.query("SELECT 1")
  const answers = await serve(async (name) => {
    const { read, failing, write, echo } = statementsOf(name)
    const answers = []
    for (let round = 0; round < 3; round++) answers.push(rowsOf(await pool.query(read, [round])))
    if (!isPostgres) answers.push(rowsOf(await pool.execute(read, [3])))
    const client = await (isPostgres ? pool.connect() : pool.getConnection())
    await client.query("BEGIN")
    await client.query(write, [1])
    await client.query("COMMIT")
    answers.push(await client.query(failing).catch(codeOf))
    answers.push(rowsOf(await client.query(echo)))
    if (isPostgres) answers.push(rowsOf(await client.query({ name, text: read, values: [4] })))
    else answers.push(rowsOf(await client.execute(read, [4])))
    client.release()
    answers.push(rowsOf(await pool.query(echo)))
    return answers
  })
  await pool.end()
  return { answers }
}

const onEffectPool = Effect.gen(function* () {
  const pool = yield* isPostgres ? PgPool.PgPool : MysqlPool.MysqlPool
  const sql = yield* isPostgres ? PgClient.PgClient : MysqlClient.MysqlClient
  const request = (name) =>
    Effect.gen(function* () {
      const { read, failing, write } = statementsOf(name)
      const answers = []
      for (let round = 0; round < 3; round++) answers.push((yield* pool.query(read, [round])).rows)
      for (let round = 3; round < 6; round++) answers.push(yield* sql.unsafe(read, [round]))
      yield* pool.use((connection) => connection.query(write, [1]))
      yield* sql.withTransaction(sql.unsafe(write, [1]))
      yield* Effect.flip(pool.query(failing))
      return answers
    })
  return { answers: yield* Effect.promise(() => serve((name) => Effect.runPromise(request(name)))) }
})

/** Reads that wait for the only connection, and so are batched. The third one fails. */
const onBatchedReads = Effect.gen(function* () {
  const pool = yield* PgPool.PgPool
  const divide = (divisor, mark = "a request's read") =>
    pool.query("SELECT 6 / $1::int AS quotient, $2::text AS mark", [divisor, mark]).pipe(
      Effect.map(({ rows }) => rows[0].quotient),
      Effect.orElseSucceed(() => "failed")
    )
  // A statement is batched only once it is known to be quick.
  for (let round = 0; round < 50; round++) yield* divide(1, "a warm-up")
  const answers = yield* Effect.promise(() => serve((name) => Effect.runPromise(divide(name === "c" ? 0 : 2))))
  return { answers }
})

const layer = (isPostgres ? PgSql : MysqlSql).layer({ url: Redacted.make(url), maxSize: 1 })
const run = (program) => Effect.runPromise(Effect.provide(program, layer))
const programs = {
  driver: () => onPromisePool(false),
  ours: () => onPromisePool(true),
  effect: () => run(onEffectPool),
  batched: () => run(onBatchedReads)
}
console.log(JSON.stringify(await programs[kind]()))
