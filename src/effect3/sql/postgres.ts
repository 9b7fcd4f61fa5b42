import * as PgClient from "@effect/sql-pg/PgClient"
import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { Effect, Option, Stream } from "effect"
import { type PgBackend, type PgSqlOptions, startPgBackend } from "../../sql/postgres/backend.js"
import { warnOfGap } from "../../cluster/notifications.js"
import { currentReadOptions } from "../../cluster/readOnly.js"
import { makeClient, type Making, toSqlError } from "./client.js"

export type { SqlClient } from "@effect/sql/SqlClient"
export type { Reactivity } from "@effect/experimental/Reactivity"
export { layerOf } from "./client.js"
export type { PgSqlOptions as Options, SqlError }

export const make = <R>(options: PgSqlOptions<R>): Making<PgClient.PgClient, PgBackend<SqlError>, R> =>
  Effect.gen(function* () {
    const backend = yield* startPgBackend(options, toSqlError)
    const { transformQueryNames, transformResultNames, transformJson } = options
    const transformRows = transformResultNames && Statement.defaultTransforms(transformResultNames, transformJson).array
    const compiler = PgClient.makeCompiler(transformQueryNames, transformJson)
    const json = Statement.custom<PgClient.PgCustom>("PgJson")
    const notify = (...values: Array<string>): Effect.Effect<void, SqlError> =>
      Effect.asVoid(sql.unsafe("SELECT pg_notify($1, $2)", values))
    const sql: PgClient.PgClient = yield* makeClient(backend, options, compiler, transformRows, {
      [PgClient.TypeId]: PgClient.TypeId,
      config: { ...options, ...backend.address } as PgClient.PgClientConfig,
      json: (value: unknown) => json(value),
      listen: (channel: string) =>
        backend.events(channel).pipe(
          Stream.tap((event) => (event._tag === "Gap" ? warnOfGap(channel) : Effect.void)),
          Stream.filterMap((event) => (event._tag === "Notification" ? Option.some(event.payload) : Option.none()))
        ),
      // A replica cannot notify.
      notify: (channel: string, payload: string) => currentReadOptions.update(notify(channel, payload), () => undefined)
    })
    return { sql, backend }
  })
