import { Chunk, Effect, type Exit, Option, Stream } from "effect"
import type mysql from "mysql2"
import type { LentConnection } from "../../session/LentConnection.js"
import type { Statement } from "../../session/Wire.js"
import type { MysqlResult } from "../../mysql/MysqlWire.js"
import type { QueryError } from "../../session/QueryError.js"

const BATCH = 128

const READ_ONLY_TRANSACTION = "ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION"

type LentMysql = LentConnection<mysql.Connection, MysqlResult>

/**
 * A reader that leaves early may have acted on rows whose making changed data, and a cancel would undo that. So only
 * a read is cancelled, and anything else runs to its end.
 */
export const rowStream = (lent: LentMysql, { last, ...statement }: Statement): Stream.Stream<any, QueryError> => {
  const { verb, single, onlyReads } = lent.session.context.classify(statement.text)
  if (!last) return pausing(lent, statement, onlyReads)
  if (!single || !/^(select|with|values|table|show)$/.test(verb)) return pausing(lent, statement, false)
  // With the loan to itself, the server can vouch for it: it refuses a write before it sends any row.
  const asRead = Effect.as(lent.run({ text: "SET TRANSACTION READ ONLY" }), pausing(lent, statement, true))
  const asWrite = Stream.unwrap(Effect.as(lent.run({ text: "ROLLBACK" }), pausing(lent, statement, false)))
  return Stream.catchAll(Stream.unwrap(asRead), (error) =>
    error.code === READ_ONLY_TRANSACTION ? asWrite : Stream.fail(error)
  )
}

/** Pauses the socket while the reader is behind. */
const pausing = (lent: LentMysql, statement: Statement, cancels: boolean): Stream.Stream<any, QueryError> =>
  Stream.unwrapScoped(
    Effect.gen(function* () {
      const { session } = lent
      const arrived = Effect.unsafeMakeLatch()
      const rows: Array<unknown> = []
      let [wanted, handedOut] = [true, false]
      const onRow = (row: unknown): void => {
        if (!wanted) return
        if (rows.push(row) >= BATCH) session.setPaused(true)
        arrived.unsafeOpen()
      }
      const running = yield* Effect.forkScoped(Effect.interruptible(lent.run({ ...statement, onRow })))
      running.addObserver(() => arrived.unsafeOpen())
      yield* Effect.addFinalizer(() => {
        wanted = false
        if (cancels || !handedOut) return Effect.void
        session.setPaused(false)
        return Effect.orDie(Effect.flatten(running.await))
      })

      const pull: Effect.Effect<Chunk.Chunk<unknown>, Option.Option<QueryError>> = Effect.suspend(() => {
        const ended: Exit.Exit<unknown, QueryError> | null = running.unsafePoll()
        handedOut = rows.length > 0 || (handedOut && !ended)
        if (rows.length > 0) return Effect.succeed(Chunk.unsafeFromArray(rows.splice(0)))
        if (ended) return Effect.zipRight(Effect.mapError(ended, Option.some), Effect.fail(Option.none()))
        arrived.unsafeClose()
        session.setPaused(false)
        return Effect.zipRight(arrived.await, pull)
      })
      return Stream.repeatEffectChunkOption(pull)
    })
  )
