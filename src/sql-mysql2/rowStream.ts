import { Chunk, Effect, type Exit, Option, Stream } from "effect"
import type mysql from "mysql2"
import type { Lease } from "../driver/Lease.js"
import type { Statement } from "../driver/Wire.js"
import type { MysqlResult } from "../mysql2/MysqlWire.js"
import type { QueryError } from "../QueryError.js"

const BATCH = 128

/** Pauses the socket while the reader is behind. Leaving early cancels the statement. */
export const rowStream = (
  lease: Lease<mysql.Connection, MysqlResult>,
  statement: Statement
): Stream.Stream<any, QueryError> =>
  Stream.unwrapScoped(
    Effect.gen(function* () {
      const { session } = lease
      const arrived = Effect.unsafeMakeLatch()
      const rows: Array<unknown> = []
      let wanted = true
      const onRow = (row: unknown): void => {
        if (!wanted) return
        if (rows.push(row) >= BATCH) session.setPaused(true)
        arrived.unsafeOpen()
      }
      const running = yield* Effect.forkScoped(Effect.interruptible(lease.run({ ...statement, onRow })))
      running.addObserver(() => arrived.unsafeOpen())
      yield* Effect.addFinalizer(() => Effect.sync(() => (wanted = false)))

      const pull: Effect.Effect<Chunk.Chunk<unknown>, Option.Option<QueryError>> = Effect.suspend(() => {
        if (rows.length > 0) return Effect.succeed(Chunk.unsafeFromArray(rows.splice(0)))
        const ended: Exit.Exit<unknown, QueryError> | null = running.unsafePoll()
        if (ended) return Effect.zipRight(Effect.mapError(ended, Option.some), Effect.fail(Option.none()))
        arrived.unsafeClose()
        session.setPaused(false)
        return Effect.zipRight(arrived.await, pull)
      })
      return Stream.repeatEffectChunkOption(pull)
    })
  )
