import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, version } from "#support/effect"
import { causeOf } from "#support/sql"
import { PgSql } from "effect-connection-pool/sql-pg"
import { eventually, proxyTo, useServer } from "../support/live.js"
import { connect, mysqlSql, pgSql } from "../support/sqlClients.js"

describe.each([pgSql, mysqlSql])("a failed statement on $name", (db) => {
  const server = useServer(db.start, "CREATE TABLE payments (cents int); GRANT ALL ON payments TO app")
  const isPg = db === pgSql
  const stored = Effect.map(server.sql("SELECT * FROM payments"), (rows) => rows.length)
  const pay = "INSERT INTO payments VALUES (1)"

  /** After `loseReplyTo(text)`, the next statement with that text reaches the server, and its reply is lost. */
  const open = (options) =>
    Effect.gen(function* () {
      yield* server.sql("DELETE FROM payments")
      const proxy = yield* proxyTo(server)
      const client = yield* connect(db.ours, server.urlAt(proxy.port), { maxSize: 1, ...options })
      yield* client.sql`SELECT 1`
      const loseReplyTo = (text) => {
        proxy.rewrite = (sent) => {
          if (!sent.includes(text)) return sent
          proxy.rewrite = undefined
          queueMicrotask(proxy.stall)
          setTimeout(() => proxy.cut(), 200)
          return sent
        }
      }
      const run = (text) => client.sql.unsafe(text).unprepared
      return { ...client, run, loseReplyTo, pool: Context.get(client.context, db.tag) }
    })
  const expectUnsafe = (error) => {
    expect(causeOf(error).mayBeStored).toBe(true)
    if (version === 4) expect([error.reason._tag, error.isRetryable]).toEqual(["UnknownError", false])
  }
  const expectSafe = (error, tag) => {
    expect(causeOf(error).mayBeStored).toBe(false)
    if (version === 4 && tag) expect([error.reason._tag, error.isRetryable]).toEqual([tag, true])
  }
  const retried = Effect.retry({ while: (error) => error.isRetryable === true, times: 2 })
  // The stock MySQL client never calls a lost connection retryable.
  const lost = isPg && "ConnectionError"

  it.scopedLive("is never run twice when the reply to its COMMIT, or to itself, is lost", () =>
    Effect.gen(function* () {
      const { sql, run, loseReplyTo } = yield* open()
      const commit = Effect.sync(() => loseReplyTo("COMMIT"))
      const transaction = retried(sql.withTransaction(Effect.andThen(run(pay), commit)))
      // PostgreSQL is asked, and says that it has committed.
      if (isPg) yield* transaction
      else expectUnsafe(yield* Effect.flip(transaction))
      yield* eventually(stored, (count) => expect(count).toBe(1))
      loseReplyTo(pay)
      expectUnsafe(yield* Effect.flip(retried(run(pay))))
      yield* eventually(stored, (count) => expect(count).toBe(2))
    })
  )

  it.scopedLive("is retryable when it is lost in a transaction, first or later, or in readOnly", () =>
    Effect.gen(function* () {
      const { sql, run, loseReplyTo } = yield* open()
      const others = [Effect.void, run("SELECT 1")]
      for (const concurrency of [1, 2]) {
        for (const other of others) {
          loseReplyTo(pay)
          expectSafe(yield* Effect.flip(sql.withTransaction(Effect.all([other, run(pay)], { concurrency }))), lost)
        }
      }
      expect(yield* stored).toBe(0)
      if (!isPg) return
      loseReplyTo("SELECT 42")
      expectSafe(yield* Effect.flip(PgSql.readOnly(run("SELECT 42"))), lost)
    })
  )

  it.scopedLive("that has timed out is retryable only with a whole transaction that is rolled back", () =>
    Effect.gen(function* () {
      const { sql, run, pool } = yield* open({ queryTimeout: 300 })
      const slow = `INSERT INTO payments ${db.sleep(5)}`
      expectUnsafe(yield* Effect.flip(run(slow)))
      expect((yield* Effect.flip(pool.query(slow))).mayBeStored).toBe(true)
      const inside = Effect.tapError(run(slow), (error) => Effect.sync(() => expectUnsafe(error)))
      const error = yield* Effect.flip(sql.withTransaction(inside))
      expect(causeOf(error).reason).toBe("timeout")
      if (version === 4) expectSafe(error, "StatementTimeoutError")
    })
  )

  it.scopedLive("is not retryable when it is a procedure that has committed a part", () =>
    Effect.gen(function* () {
      const { run, pool } = yield* open()
      yield* pool.query(
        isPg
          ? `CREATE PROCEDURE settle() LANGUAGE plpgsql AS $$ BEGIN ${pay}; COMMIT; RAISE SQLSTATE '40P01'; END $$`
          : `CREATE PROCEDURE settle() BEGIN ${pay}; SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 1213; END`
      )
      yield* Effect.flip(retried(run("CALL settle()")))
      expect(yield* stored).toBe(1)
      expect((yield* Effect.flip(pool.query("CALL settle()"))).mayBeStored).toBe(true)
      if (isPg) expect((yield* Effect.flip(pool.query("DO $$ BEGIN CALL settle(); END $$"))).mayBeStored).toBe(true)
    })
  )
})
