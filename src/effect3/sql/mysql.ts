import * as MysqlClient from "@effect/sql-mysql2/MysqlClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { Effect } from "effect"
import { type MysqlBackend, type MysqlSqlOptions, startMysqlBackend } from "../../sql/mysql/backend.js"
import { makeClient, type Making, toSqlError } from "./client.js"

export type { SqlClient } from "@effect/sql/SqlClient"
export type { Reactivity } from "@effect/experimental/Reactivity"
export { layerOf } from "./client.js"
export type { MysqlSqlOptions as Options, SqlError }

export const make = <R>(options: MysqlSqlOptions<R>): Making<MysqlClient.MysqlClient, MysqlBackend<SqlError>, R> =>
  Effect.gen(function* () {
    const backend = yield* startMysqlBackend(options, toSqlError)
    const { transformQueryNames, transformResultNames } = options
    const transformRows = transformResultNames && Statement.defaultTransforms(transformResultNames).array
    const sql = yield* makeClient(backend, options, MysqlClient.makeCompiler(transformQueryNames), transformRows, {
      [MysqlClient.TypeId]: MysqlClient.TypeId as MysqlClient.TypeId,
      config: { ...options, ...backend.address } as MysqlClient.MysqlClientConfig
    })
    return { sql, backend }
  })
