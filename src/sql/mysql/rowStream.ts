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

const BATCH = 128

const READ_ONLY_TRANSACTION = "ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION"

/**
 * A reader that leaves early may have acted on rows whose making changed data, and a cancel would undo that. So only
 * a read is cancelled, and anything else runs to its end.
 */
export const rowStream = (lent: LentConnection<MysqlWire>, { last, ...statement }: Statement): Rows => {
  const { verb, single, onlyReads } = lent.session.context.classify(statement.text)
  if (!last) return pausing(lent, statement, onlyReads)
  if (!single || !/^(select|with|values|table|show)$/.test(verb)) return pausing(lent, statement, false)
  // With the loan to itself, the server can vouch for it: it refuses a write before it sends any row.
  const asRead = Effect.andThen(lent.run({ text: "SET TRANSACTION READ ONLY" }), pausing(lent, statement, true))
  const asWrite = Effect.andThen(lent.run({ text: "ROLLBACK" }), pausing(lent, statement, false))
  return catchAll(asRead, (error) => (error.code === READ_ONLY_TRANSACTION ? asWrite : Effect.fail(error)))
}

/** Waits for the first rows, and pauses the socket while the reader is behind. */
const pausing = (lent: LentConnection<MysqlWire>, statement: Statement, cancels: boolean): Rows =>
  Effect.gen(function* () {
    const { session } = lent
    const arrived = new Latch()
    const wake = AsyncResource.bind(arrived.open)
    const rows: Array<unknown> = []
    let [wanted, handedOut] = [true, false]
    const onRow = (row: unknown): void => {
      if (!wanted) return
      if (rows.push(row) === 1) wake()
      if (rows.length >= BATCH) session.setPaused(true)
    }
    const running = yield* Effect.forkScoped(Effect.interruptible(lent.run({ ...statement, onRow })))
    running.addObserver(wake)
    const outcome = Effect.flatten(Fiber.await(running))
    yield* Effect.addFinalizer(() => {
      wanted = false
      if (cancels || !handedOut) return Effect.void
      session.setPaused(false)
      return Effect.orDie(outcome)
    })

    const pull: Pull<unknown, QueryError> = Effect.suspend(() => {
      const ended = exitOf(running) !== undefined
      handedOut = rows.length > 0 || (handedOut && !ended)
      if (rows.length > 0) return Effect.succeed(rows.splice(0))
      if (ended) return Effect.as(outcome, undefined)
      arrived.close()
      session.setPaused(false)
      return Effect.andThen(arrived.await, pull)
    })
    yield* arrived.await
    if (rows.length === 0) yield* outcome
    return pull
  })
