import { Effect, Exit } from "effect"
import { catchAll, hasInterrupts, withFiber } from "#effect"
import type { Pull } from "../../effect/shapes.js"
import { within } from "../../pool/fibers.js"
import { lastResult } from "../../postgres/PgWire.js"
import type { LentPg } from "../../postgres/start.js"
import { NamePool } from "../../session/statements/NamePool.js"
import type { QueryError } from "../../session/QueryError.js"
import { currentSavepoint, isUndone } from "../../session/transactions/Savepoints.js"
import { Job } from "../../session/statements/StatementQueue.js"
import type { Statement } from "../../session/Wire.js"
import { Scanner, words } from "../../sqltext/tokens.js"
import type { Rows } from "../Backend.js"
import type { PgRoute } from "../../cluster/readOnly.js"

const FETCH_SIZE = 128
const INTERRUPTED_COMMIT_WAIT = 250
/** The stream's transaction is ours rather than the user's, so a slow reader must not hit this timeout. */
const NO_IDLE_TIMEOUT: Statement = { text: "SET LOCAL idle_in_transaction_session_timeout = 0" }
const queryVerbs = words("select with values table")
const changeWords = words("insert update delete merge into")
const ABORTED = "25P02"
/** The wait has a limit, because a nested transaction that has caught its error may itself be waiting for the stream. */
const ROLLBACK_WAIT = 5_000
const cursorNames = new WeakMap<object, NamePool>()

/** A cursor takes queries only, not statements that change data. */
const isQuery = (sql: string): boolean => {
  const all: Array<string> = []
  for (const token = new Scanner(sql, "postgres"); token.next();) if (token.kind === "word") all.push(token.folded)
  const locksRows = (index: number): boolean => all[index - 1] === "for" || all[index - 1] === "key"
  return queryVerbs.has(all[0] ?? "") && !all.some((word, index) => changeWords.has(word) && !locksRows(index))
}

/** After an error in another fiber's nested transaction, the server refuses all statements until that rolls back. */
const retryAfterRollback = <A>(lent: LentPg, statement: Effect.Effect<A, QueryError>): Effect.Effect<A, QueryError> =>
  withFiber((fiber) => {
    const earlier = lent.savepoints.awaitOther(fiber)
    return catchAll(statement, (error) => {
      const end = error.code === ABORTED && (lent.savepoints.awaitOther(fiber) ?? earlier)
      if (!end) return Effect.fail(error)
      return Effect.flatMap(within(ROLLBACK_WAIT, "The rollback", end), (waited) =>
        Exit.isSuccess(waited) ? retryAfterRollback(lent, statement) : Effect.fail(error)
      )
    })
  })

/**
 * Reads through an SQL cursor. Each fetch is an ordinary statement, so it can be cancelled and watched like any other,
 * and the connection is free for other statements in between.
 */
export const cursorStream = (lent: LentPg, statement: Statement, route: PgRoute): Rows => {
  const rowsOf = (statement: Statement): Effect.Effect<Array<unknown>, QueryError> =>
    Effect.map(route.run(lent, statement), (result) => lastResult(result).rows)
  const handOutAll = (rows: Array<unknown>): Pull<unknown, never> =>
    Effect.sync(() => (rows.length > 0 ? rows.splice(0) : undefined))
  // A write is read whole. Little is lost, since the server computes all its rows before it sends the first.
  if (!isQuery(statement.text)) return Effect.map(rowsOf(statement), handOutAll)

  return Effect.gen(function* () {
    // The loans of a sandbox share one session, and so its cursors' names.
    const owner = lent.session.sandbox?.parent ?? lent
    const names = cursorNames.get(owner) ?? cursorNames.set(owner, new NamePool("stream")).get(owner)!
    const name = names.take()
    const savepoint = yield* withFiber((fiber) => Exit.succeed(currentSavepoint.get(fiber)))
    const ownsTransaction = !lent.session.inTransaction()
    let finished = false
    /** The server has said that the query changes data. */
    let wrote = false
    /** The reader has had rows, and no error since. */
    let handedOut = false
    const finish = Effect.suspend((): Effect.Effect<unknown, QueryError> => {
      if (finished) return Effect.void
      finished = true
      if (ownsTransaction)
        return Effect.map(lent.run({ text: "COMMIT", last: statement.last === true }), () => names.giveBack(name))
      // A rollback has already closed the cursor, and a second CLOSE would abort the transaction.
      if (lent.revoked || isUndone(savepoint)) return Effect.sync(() => names.giveBack(name))
      const close = new Job({ text: `CLOSE ${name}` }, (error) => error ?? names.giveBack(name))
      return Effect.sync(() => lent.session.submit(close))
    })
    // A query can write through a function, and the reader may have acted on its rows. So a reader that leaves early
    // still commits, and a failure of that commit is a defect.
    const finishOnClose = Effect.addFinalizer((exit) => {
      if (wrote && handedOut && ownsTransaction) return Effect.orDie(finish)
      // If the loan ends with the stream the pool rolls back anyway, so an interruption need not wait for a silent server.
      const isInterrupted = statement.last && Exit.isFailure(exit) && hasInterrupts(exit.cause)
      return isInterrupted ? within(INTERRUPTED_COMMIT_WAIT, "The commit", finish) : Effect.ignore(finish)
    })
    const declare = rowsOf({
      text: `DECLARE ${name} NO SCROLL CURSOR FOR ${statement.text}`,
      values: statement.values,
      serves: statement
    })
    if (ownsTransaction) {
      yield* Effect.all([
        finishOnClose,
        Effect.suspend(() => route.begin(lent, {})),
        lent.run(NO_IDLE_TIMEOUT),
        declare
      ])
    } else {
      // Another fiber's rollback would close a cursor that was declared under its savepoint, and to wait for that fiber
      // could deadlock. So while it has one, the rows are read whole instead.
      const isDeclared = yield* lent.savepoints.withoutNewSavepoints((othersRunning) =>
        othersRunning ? Exit.succeed(false) : Effect.as(declare, true)
      )
      if (!isDeclared) {
        names.giveBack(name)
        return handOutAll(yield* retryAfterRollback(lent, rowsOf({ ...statement, spared: true })))
      }
      yield* finishOnClose
    }

    const next = { text: `FETCH ${FETCH_SIZE} FROM ${name}`, serves: statement, spared: !ownsTransaction }
    const fetch = Effect.tapError(retryAfterRollback(lent, rowsOf({ ...next, onWrite: () => (wrote = true) })), () =>
      Effect.sync(() => (handedOut = false))
    )
    const handOut = (rows: Array<unknown>): Effect.Effect<Array<unknown>, QueryError> => {
      handedOut = true
      return Effect.as(rows.length === FETCH_SIZE ? Effect.void : Effect.uninterruptible(finish), rows)
    }
    // Once the query has written, a fetch is not cancelled, since that would roll the write back.
    return Effect.suspend(() =>
      finished ? Effect.succeed(undefined) : Effect.flatMap(wrote ? Effect.uninterruptible(fetch) : fetch, handOut)
    )
  })
}
