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
import type { PgRoute } from "./readOnly.js"

const BATCH = 128
const HURRIED_COMMIT = 250
/** A reader that pauses has opened no transaction that it knows of. */
const MAY_IDLE: Statement = { text: "SET LOCAL idle_in_transaction_session_timeout = 0" }
const queryVerbs = words("select with values table")
const changeWords = words("insert update delete merge into")
const ABORTED = "25P02"
/** A nested transaction that has caught its own error may be waiting for the stream, and never roll back. */
const ROLLBACK_WAIT = 5_000
const cursorNames = new WeakMap<LentPg, NamePool>()

/** A cursor takes queries only, not statements that change data. */
const isQuery = (sql: string): boolean => {
  const all: Array<string> = []
  for (const token = new Scanner(sql, "postgres"); token.next();) if (token.kind === "word") all.push(token.folded)
  const locksRows = (index: number): boolean => all[index - 1] === "for" || all[index - 1] === "key"
  return queryVerbs.has(all[0] ?? "") && !all.some((word, index) => changeWords.has(word) && !locksRows(index))
}

/** From an error in a nested transaction until its rollback, the server refuses the statements beside it too. */
const pastRollbacks = <A>(lent: LentPg, statement: Effect.Effect<A, QueryError>): Effect.Effect<A, QueryError> =>
  withFiber((fiber) => {
    const earlier = lent.savepoints.awaitOther(fiber)
    return catchAll(statement, (error) => {
      const end = error.code === ABORTED && (lent.savepoints.awaitOther(fiber) ?? earlier)
      if (!end) return Effect.fail(error)
      return Effect.flatMap(within(ROLLBACK_WAIT, "The rollback", end), (waited) =>
        Exit.isSuccess(waited) ? pastRollbacks(lent, statement) : Effect.fail(error)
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
  // The server works out all that such a statement returns before it sends any of it.
  if (!isQuery(statement.text)) return Effect.map(rowsOf(statement), handOutAll)

  return Effect.gen(function* () {
    const names = cursorNames.get(lent) ?? cursorNames.set(lent, new NamePool("stream")).get(lent)!
    const name = names.take()
    const savepoint = yield* withFiber((fiber) => Exit.succeed(currentSavepoint.get(fiber)))
    const ownsTransaction = !lent.session.inTransaction()
    let [finished, wrote, handedOut] = [false, false, false]
    const finish = Effect.suspend((): Effect.Effect<unknown, QueryError> => {
      if (finished) return Effect.void
      finished = true
      if (ownsTransaction)
        return Effect.map(lent.run({ text: "COMMIT", last: statement.last === true }), () => names.giveBack(name))
      // To close one that has gone with its savepoint would abort the transaction.
      if (lent.revoked || isUndone(savepoint)) return Effect.sync(() => names.giveBack(name))
      const close = new Job({ text: `CLOSE ${name}` }, (error) => error ?? names.giveBack(name))
      return Effect.sync(() => lent.session.submit(close))
    })
    // The reader may have acted on rows whose making changed data, so leaving early commits, and says if it cannot.
    const leave = Effect.addFinalizer((exit) => {
      if (wrote && handedOut && ownsTransaction) return Effect.orDie(finish)
      // The end of its own loan rolls back, so a silent server need not hold up an interruption.
      const hurries = statement.last && Exit.isFailure(exit) && hasInterrupts(exit.cause)
      return hurries ? within(HURRIED_COMMIT, "The commit", finish) : Effect.ignore(finish)
    })
    const declare = rowsOf({
      text: `DECLARE ${name} NO SCROLL CURSOR FOR ${statement.text}`,
      values: statement.values,
      serves: statement
    })
    if (ownsTransaction) {
      yield* Effect.all([leave, Effect.suspend(() => route.begin(lent, {})), lent.run(MAY_IDLE), declare])
    } else {
      // A cursor goes with the savepoint under which it was declared, and to wait for the end of that could deadlock.
      const isDeclared = yield* lent.savepoints.withoutNewSavepoints((isBeside) =>
        isBeside ? Exit.succeed(false) : Effect.as(declare, true)
      )
      if (!isDeclared) {
        names.giveBack(name)
        return handOutAll(yield* pastRollbacks(lent, rowsOf({ ...statement, spared: true })))
      }
      yield* leave
    }

    const next = { text: `FETCH ${BATCH} FROM ${name}`, serves: statement, spared: !ownsTransaction }
    const fetch = Effect.tapError(pastRollbacks(lent, rowsOf({ ...next, onWrite: () => (wrote = true) })), () =>
      Effect.sync(() => (handedOut = false))
    )
    const handOut = (rows: Array<unknown>): Effect.Effect<Array<unknown>, QueryError> => {
      handedOut = true
      return Effect.as(rows.length === BATCH ? Effect.void : Effect.uninterruptible(finish), rows)
    }
    // A cancel would roll those changes back.
    return Effect.suspend(() =>
      finished ? Effect.succeed(undefined) : Effect.flatMap(wrote ? Effect.uninterruptible(fetch) : fetch, handOut)
    )
  })
}
