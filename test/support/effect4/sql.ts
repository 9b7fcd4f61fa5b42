import * as NodeChildProcessSpawner from "@effect/platform-node-shared/NodeChildProcessSpawner"
import * as NodeFileSystem from "@effect/platform-node-shared/NodeFileSystem"
import * as NodePath from "@effect/platform-node-shared/NodePath"
import { Effect, Layer, Stream } from "effect"
import { Model } from "effect/schema"
import { SqlModel, SqlResolver, SqlSchema, Statement } from "effect/sql"

export { Reactivity } from "effect/reactivity"
export { Migrator, SqlClient } from "effect/sql"
export { Model }

export const causeOf = (error) => error.reason.cause
export const nodeServices = Layer.provideMerge(
  NodeChildProcessSpawner.layer,
  Layer.merge(NodeFileSystem.layer, NodePath.layer)
)
export const withTransformer = (effect, transformer) =>
  Effect.provideService(effect, Statement.CurrentTransformer, transformer)
export const { makeRepository } = SqlModel
export const Generated = (schema) => Model.Field({ select: schema, update: schema, json: schema })
export const { findOne } = SqlSchema
export const payloadsOf = (sql, channel) =>
  Stream.map(Stream.unwrap(Effect.map(sql.listen(channel), Stream.fromQueue)), ({ payload }) => payload)

export const finderOf = (options) => {
  const find = SqlResolver.request(SqlResolver.findById(options))
  const orNull = (id) => Effect.catchTag(find(id), "NoSuchElementError", () => Effect.succeed(null))
  return Effect.succeed((ids) => Effect.forEach(ids, orNull, { concurrency: "unbounded" }))
}

export const lookupOf = (options) => Effect.succeed(SqlResolver.request(SqlResolver.findById(options)))

/** sql-pg 4 takes several statements only as a batch. */
export const script = (sql, text) =>
  sql.driver === "pg" ? sql.batch(text.split(";").map((part) => sql.unsafe(part))) : sql.unsafe(text).unprepared
