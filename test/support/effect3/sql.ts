import { NodeContext } from "@effect/platform-node"
import { Model, SqlResolver, SqlSchema, Statement } from "@effect/sql"
import { Effect, Stream } from "effect"

export { Reactivity } from "@effect/experimental"
export { Migrator, Model, SqlClient } from "@effect/sql"

/** The driver's or the pool's error in an `SqlError`. */
export const causeOf = (error) => error.cause
export const nodeServices = NodeContext.layer
export const withTransformer = Statement.withTransformer
export const { makeRepository, Generated } = Model
export const findOne = SqlSchema.single
export const payloadsOf = (sql, channel) => Stream.suspend(() => sql.listen(channel))

/** Gives a function that looks several ids up in one batch. A missing one is `null`. */
export const finderOf = (options) =>
  Effect.map(
    SqlResolver.findById("ById", { ...options, withContext: true }),
    (byId) => (ids) =>
      Effect.forEach(ids, (id) => Effect.map(byId.execute(id), (found) => found.value ?? null), { batching: true })
  )

/** Gives a lookup of one id, which joins whatever batch is being collected. */
export const lookupOf = (options) =>
  Effect.map(
    SqlResolver.findById("One", options),
    (byId) => (id) => Effect.map(byId.execute(id), (found) => found.value)
  )

export const script = (sql, text) => sql.unsafe(text).unprepared
