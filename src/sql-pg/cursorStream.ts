import { Chunk, Effect, Option, Stream } from "effect"
import { words } from "../driver/classify.js"
import { tokenize } from "../driver/tokens.js"
import type { Statement } from "../driver/Wire.js"
import { pgSyntax } from "../pg/dialect.js"
import { lastResult } from "../pg/PgWire.js"
import type { PgLease } from "../pg/start.js"
import type { QueryError } from "../QueryError.js"
import type { PgRoute } from "./readOnly.js"

const BATCH = 128
const queryVerbs = words("select with values table")
const changeWords = words("insert update delete merge into")
let cursors = 0

/** A cursor takes queries only, not statements that change data. */
const isQuery = (sql: string): boolean => {
  const all = [...tokenize(sql, pgSyntax)].flatMap(({ kind, text }) => (kind === "word" ? text.toLowerCase() : []))
  const locksRows = (index: number): boolean => all[index - 1] === "for" || all[index - 1] === "key"
  return queryVerbs.has(all[0] ?? "") && !all.some((word, index) => changeWords.has(word) && !locksRows(index))
}

/**
 * Reads through an SQL cursor. Each fetch is an ordinary statement, so it can be cancelled and watched like any other,
 * and the connection is free for other statements in between.
 */
export const cursorStream = (lease: PgLease, statement: Statement, route: PgRoute): Stream.Stream<any, QueryError> => {
  const rowsOf = (statement: Statement): Effect.Effect<Array<unknown>, QueryError> =>
    Effect.map(route.run(lease, statement), (result) => lastResult(result).rows)
  // The server works out all that such a statement returns before it sends any of it.
  if (!isQuery(statement.text)) return Stream.fromIterableEffect(rowsOf(statement))

  return Stream.unwrapScoped(
    Effect.gen(function* () {
      const name = `stream_${cursors++}`
      const traits = lease.session.context.classify(statement.text)
      const ownsTransaction = !lease.session.inTransaction()
      let finished = false
      const finish = (verb: string): Effect.Effect<unknown, QueryError> =>
        Effect.suspend(() => {
          if (finished) return Effect.void
          finished = true
          return lease.run({ text: ownsTransaction ? verb : `CLOSE ${name}`, traits })
        })
      const abandon = Effect.addFinalizer(() => Effect.ignore(finish("ROLLBACK")))
      const declare = rowsOf({ ...statement, text: `DECLARE ${name} NO SCROLL CURSOR FOR ${statement.text}`, traits })
      yield* ownsTransaction ? Effect.all([abandon, route.begin(lease), declare]) : Effect.all([declare, abandon])

      return Stream.paginateChunkEffect(undefined, () =>
        Effect.flatMap(rowsOf({ text: `FETCH ${BATCH} FROM ${name}`, traits }), (rows) => {
          const chunk = Chunk.unsafeFromArray(rows)
          return rows.length === BATCH
            ? Effect.succeed([chunk, Option.some(undefined)] as const)
            : Effect.as(Effect.uninterruptible(finish("COMMIT")), [chunk, Option.none<undefined>()] as const)
        })
      )
    })
  )
}
