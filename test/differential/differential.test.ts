// Random programs must give the same rows, error codes and stored data through this library, on one connection that
// is used again and again, as through the plain driver, on a fresh connection for each loan.
import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Fiber, ManagedRuntime, Redacted, version } from "#support/effect"
import { Pool } from "effect-connection-pool/pg"
import mysql from "mysql2/promise"
import pg from "pg"
import { SqlClient } from "#support/sql"
import { bouncerTo, useServer } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"
import { mariadb, postgres, programs } from "./programs.js"

/** `SEED=7 PROGRAMS=500 npx vitest run differential` explores further. */
const settings = { seed: Number(process.env.SEED ?? 9), count: Number(process.env.PROGRAMS ?? 12) }

const attempt = (promise) => Effect.tryPromise({ try: promise, catch: (error) => error })
const codeOf = (error) => ({ error: error.code ?? error.cause?.code ?? error.cause?.cause?.code ?? error.message })
const outcome = (effect) => Effect.catchAll(effect, (error) => Effect.succeed(codeOf(error)))

const plainClient = async (url) => {
  const client = new pg.Client(url)
  await client.connect()
  return client
}

/** Effect 4's stock PostgreSQL client does not use pg, so its values differ from the plain driver's. */
const stockClient = (url) => {
  const runtime = ManagedRuntime.make(pgSql.stock.layer({ url: Redacted.make(url), maxConnections: 1, prepare: false }))
  const query = (text, values) =>
    runtime.runPromise(Effect.flatMap(SqlClient.SqlClient, (sql) => sql.unsafe(text, values).raw))
  return { query, end: () => runtime.dispose() }
}

const onPostgres = {
  db: pgSql,
  model: postgres,
  ways: { loans: ["query", "client", "Pool.connect"], standalone: ["sql", "Pool.query"] },
  empty: "DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION app",
  asOwner: (schema) => `SET ROLE app; ${schema}`,
  rowsOf: (result) => [result].flat().at(-1).rows,
  raw: (client, { sql, values }) => client.query(sql, values),
  open: async (url, way) => {
    const client = await (version === 4 && /sql|transaction/.test(way) ? stockClient : plainClient)(url)
    return {
      run: async ({ sql, values }) => {
        const result = await client.query(sql, values)
        // The one intended difference: the pool fails a COMMIT that the server turned into a rollback.
        if (result.command === "ROLLBACK" && sql.endsWith("COMMIT")) throw { code: "25P02" }
        return result
      },
      close: () =>
        client
          .query("ROLLBACK")
          .then(() => client.query("DISCARD ALL"))
          .then(() => client.end())
    }
  }
}

const onMariadb = {
  db: mysqlSql,
  model: mariadb,
  ways: { loans: ["query", "client"], standalone: ["sql"] },
  empty: "DROP DATABASE app; CREATE DATABASE app",
  asOwner: (schema) => schema,
  rowsOf: (result) => result.rows ?? (Array.isArray(result[0]) ? result[0] : []),
  raw: (client, { sql, values }) => client.promise().query(sql, values),
  open: async (uri) => {
    const client = await mysql.createConnection({ uri, supportBigNumbers: true, multipleStatements: true })
    return {
      // The SQL client prepares all but its own BEGIN.
      run: ({ sql, values }, way) =>
        client[/sql|transaction/.test(way) && sql !== "BEGIN" ? "execute" : "query"](sql, values),
      close: () => client.reset().then(() => client.end())
    }
  }
}

/** Between two transactions a pooler may change sessions, so a loan does not look for what it hid in an earlier one. */
const forPooler = (loan) => {
  const hidden = loan.statements.findIndex(({ kind, sql }) => kind === "hides" || sql.startsWith("INSERT"))
  if (hidden < 0 || loan.way === "transaction") return loan
  return { ...loan, statements: loan.statements.filter(({ kind }, index) => index <= hidden || kind !== "looks") }
}

describe.each([
  { name: "PostgreSQL", ...onPostgres },
  { name: "PgBouncer", ...onPostgres, pooled: true },
  { name: "MariaDB", ...onMariadb }
])("the plain driver and this library on $name", ({ db, model, ways, empty, asOwner, rowsOf, raw, open, pooled }) => {
  const server = useServer(db.start)
  const each = (statements, run) => Effect.forEach(statements, (statement) => outcome(run(statement)))
  const viaPromises = (statements, run) =>
    each(statements, (statement) =>
      Effect.map(
        attempt(() => run(statement)),
        rowsOf
      )
    )

  const plainly = ({ way, statements, fails }) =>
    Effect.acquireUseRelease(
      Effect.promise(() => open(server.url, way)),
      ({ run }) => {
        const around =
          way === "transaction" ? [{ sql: "BEGIN" }, ...statements, { sql: fails ? "ROLLBACK" : "COMMIT" }] : statements
        return Effect.map(
          viaPromises(around, (statement) => run(statement, way)),
          (all) => all.slice(way === "transaction" ? 1 : 0)
        )
      },
      ({ close }) => Effect.promise(close)
    )

  const through = (sql, pool, promised) => {
    // A script gives a list of lists.
    const viaSql = ({ sql: text, values }) =>
      Effect.map(sql.unsafe(text, values), (rows) => (Array.isArray(rows[0]) ? rows.at(-1) : rows))
    // Ending as a failure lets a loan leave its transaction open.
    const loan = (f) => Effect.flip(pool.use((connection) => Effect.flatMap(f(connection), Effect.fail)))
    const runners = {
      query: ({ statements }) =>
        loan(({ query }) => each(statements, (s) => Effect.map(query(s.sql, s.values), rowsOf))),
      client: ({ statements }) => loan(({ client }) => viaPromises(statements, (s) => raw(client, s))),
      "Pool.connect": ({ statements }) =>
        Effect.acquireUseRelease(
          Effect.promise(() => promised.connect()),
          (client) => viaPromises(statements, (s) => raw(client, s)),
          (client) => Effect.sync(client.release)
        ),
      "Pool.query": ({ statements }) => viaPromises(statements, (s) => raw(promised, s)),
      sql: ({ statements }) => each(statements, viaSql),
      transaction: ({ statements, fails }) => {
        let results
        const body = Effect.flatMap(
          each(statements, viaSql),
          (all) => ((results = all), fails ? Effect.fail("no") : Effect.void)
        )
        return Effect.match(sql.withTransaction(body), {
          onSuccess: () => [...results, []],
          onFailure: (error) => [...results, error === "no" ? [] : codeOf(error)]
        })
      }
    }
    return (loan) => runners[loan.way](loan)
  }

  const play = (loans, run) =>
    Effect.gen(function* () {
      const results = yield* run(loans)
      const labelled = loans.map(({ way, statements }, index) => ({ way, statements, results: results[index] }))
      return { labelled, stored: yield* Effect.forEach(model.stored, (text) => server.sql(text)) }
    })
  const afresh = server.sql(empty, model.schema.map(asOwner))

  it.scopedLive("agree", () =>
    Effect.gen(function* () {
      const url = pooled ? (yield* bouncerTo(server, 2)).url : server.url
      const { sql, context } = yield* connect(db.ours, url, { maxSize: 1, waitTimeout: "1 minute" })
      const pool = Context.get(context, db.tag)
      const promised = db === pgSql ? Pool.from(pool) : undefined
      const ours = through(sql, pool, promised)
      const seen = new Set()
      for (const program of programs(model, ways, settings)) {
        const loans = pooled ? program.loans.map(forPooler) : program.loans
        const expected = yield* Effect.zipRight(
          afresh,
          play(loans, (loans) => Effect.forEach(loans, plainly))
        )
        // A waiting loan sends the previous loan's cleaning with its first statement. A later one finds it sent.
        const inQueue = (loan) =>
          Effect.zipLeft(
            Effect.fork(ours(loan)),
            Effect.promise(() => new Promise(setImmediate))
          )
        const run = program.queued
          ? (loans) => Effect.flatMap(Effect.forEach(loans, inQueue), (all) => Effect.forEach(all, Fiber.join))
          : (loans) => Effect.forEach(loans, (loan, index) => (index % 3 ? ours(loan) : Effect.delay(ours(loan), 1)))
        const actual = yield* Effect.zipRight(afresh, play(loans, run))
        for (const [index, loan] of expected.labelled.entries())
          expect(actual.labelled[index], `after ${JSON.stringify(loans[index - 1])}`).toEqual(loan)
        expect(actual.stored).toEqual(expected.stored)
        for (const result of expected.labelled.flatMap(({ results }) => results))
          seen.add(result.error ?? Math.min(result.length, 2))
      }
      yield* Effect.promise(async () => promised?.end())
      expect([(yield* pool.stats).opened, seen.size > 7]).toEqual([1, true])
    })
  )
})
