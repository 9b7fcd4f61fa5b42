import { AsyncResource } from "node:async_hooks"
import { Effect, Fiber } from "effect"
import { catchAll, exitOf } from "#effect"
import type { Pull } from "../../effect/shapes.js"
import type { MysqlWire } from "../../mysql/MysqlWire.js"
import { Latch } from "../../pool/Latch.js"
import type { LentConnection } from "../../session/LentConnection.js"
import type { QueryError } from "../../session/QueryError.js"
import type { Statement } from "../../session/Wire.js"
import type { Rows } from "../Backend.js"

const BUFFERED_ROWS = 128

const READ_ONLY_TRANSACTION = "ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION"

/**
 * Streams a statement's rows. If the reader leaves early, a read is cancelled and anything else runs to its end: the
 * reader may have acted on the rows of a write, such as `DELETE ... RETURNING`, and a cancel would undo that write.
 */
export const rowStream = (lent: LentConnection<MysqlWire>, { last, ...statement }: Statement): Rows => {
  const { verb, single, onlyReads } = lent.session.context.classify(statement.text)
  if (!last) return streamRows(lent, statement, onlyReads)
  if (!single || !/^(select|with|values|table|show)$/.test(verb)) return streamRows(lent, statement, false)
  // A SELECT can write through a function. So it is tried read-only first, where a write fails before any row is sent.
  const asRead = Effect.andThen(lent.run({ text: "SET TRANSACTION READ ONLY" }), streamRows(lent, statement, true))
  const asWrite = Effect.andThen(lent.run({ text: "ROLLBACK" }), streamRows(lent, statement, false))
  return catchAll(asRead, (error) => (error.code === READ_ONLY_TRANSACTION ? asWrite : Effect.fail(error)))
}

/** Waits for the first rows, and pauses the socket while the reader is behind. */
const streamRows = (lent: LentConnection<MysqlWire>, statement: Statement, mayCancel: boolean): Rows =>
  Effect.gen(function* () {
    const { session } = lent
    const arrived = new Latch()
    const wake = AsyncResource.bind(arrived.open)
    const rows: Array<unknown> = []
    let reader: "has no rows" | "has rows" | "done" = "has no rows"
    const onRow = (row: unknown): void => {
      if (reader === "done") return
      if (rows.push(row) === 1) wake()
      if (rows.length >= BUFFERED_ROWS) session.setPaused(true)
    }
    const running = yield* Effect.forkScoped(Effect.interruptible(lent.run({ ...statement, onRow })))
    running.addObserver(wake)
    const outcome = Effect.flatten(Fiber.await(running))
    yield* Effect.addFinalizer(() => {
      const mustFinish = !mayCancel && reader === "has rows"
      reader = "done"
      // Otherwise the closing scope interrupts `running`, which cancels the statement.
      if (!mustFinish) return Effect.void
      session.setPaused(false)
      return Effect.orDie(outcome)
    })

    const pull: Pull<unknown, QueryError> = Effect.suspend(() => {
      if (rows.length > 0) {
        if (reader !== "done") reader = "has rows"
        return Effect.succeed(rows.splice(0))
      }
      if (exitOf(running)) {
        reader = "done"
        return Effect.as(outcome, undefined)
      }
      arrived.close()
      session.setPaused(false)
      return Effect.andThen(arrived.await, pull)
    })
    yield* arrived.await
    if (rows.length === 0) yield* outcome
    return pull
  })
