import * as PgClient from "@effect/sql-pg/PgClient"
import type { Notification, TextResult } from "@effect/sql-pg/PgConnection"
import { Cause, Context, Deferred, Effect, Exit, Queue } from "effect"
import type { SqlClient } from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import * as Statement from "effect/sql/Statement"
import { property } from "../../diagnostics/words.js"
import { ConnectError, WaitTimeoutError } from "../../pool/errors.js"
import { closeOnError } from "../../pool/fibers.js"
import { checkOptions } from "../../pool/readOptions.js"
import type { Route } from "../../session/Route.js"
import { type PgBackend, startPgBackend } from "../../sql/postgres/backend.js"
import { channelRefusal, warnOfGap } from "../../cluster/notifications.js"
import { currentReadOptions } from "../../cluster/readOnly.js"
import { SITE_DEPTH } from "../../sql/withSites.js"
import { makeClient, type Making, withHook } from "./client.js"
import { type Backend4, Connection } from "./Connection.js"
import { type Reasons, sqlErrors } from "./errors.js"
import { type Options, toPoolOptions } from "./pgOptions.js"
import { typedQueries } from "./TypedQuery.js"

export type { Reactivity } from "effect/reactivity/Reactivity"
export { layerOf } from "./client.js"
export type { Options, SqlClient, SqlError }

const reasons: Reasons = {
  // A login that fails before the server can refuse it has no code.
  codeOf: (error) => (String(property(error, "message")).startsWith("SASL:") ? "28" : String(property(error, "code"))),
  patterns: {
    // 08007 says that nobody knows whether the transaction has committed.
    ConnectionError: /^08(?!007)/,
    AuthenticationError: /^28/,
    AuthorizationError: /^42501/,
    SqlSyntaxError: /^42/,
    UniqueViolation: /^23505/,
    ConstraintError: /^23/,
    DeadlockError: /^40P01/,
    SerializationError: /^40001/,
    LockTimeoutError: /^55P03/,
    StatementTimeoutError: /^57014/
  },
  constraintOf: (error) => property(error, "constraint") as string | undefined
}
const toSqlError = sqlErrors(reasons, "ConnectionError")

const checkChannel = (channel: string): Effect.Effect<void, SqlError> => {
  const refusal = channelRefusal(channel)
  return refusal ? Effect.fail(toSqlError(refusal)) : Exit.void
}

const listen = (backend: PgBackend<SqlError>, channel: string): ReturnType<PgClient.PgClient["listen"]> =>
  Effect.gen(function* () {
    const queue = yield* Effect.acquireRelease(Queue.unbounded<Notification, SqlError>(), Queue.shutdown)
    const listening = yield* Deferred.make<void, SqlError>()
    const { fork } = backend.running.background
    yield* backend.subscribe({
      channel,
      hear: (event, processId = 0) => {
        if (event._tag === "Notification") Queue.offerUnsafe(queue, { processId, channel, payload: event.payload })
        else fork(event._tag === "Gap" ? warnOfGap(channel) : Deferred.succeed(listening, undefined))
      },
      fail: (error) => {
        Queue.failCauseUnsafe(queue, Cause.fail(toSqlError(error)))
        fork(Deferred.fail(listening, toSqlError(error)))
      }
    })
    return yield* Effect.as(Deferred.await(listening), queue)
  }).pipe(closeOnError)

/** The pool tries again by itself until `waitTimeout`. A schedule adds further waits after that. */
const retrying = (route: Route, schedule: NonNullable<Options["connectRetrySchedule"]>): Route => {
  const failedToConnect = ({ reason: { cause } }: SqlError): boolean =>
    cause instanceof ConnectError || (cause instanceof WaitTimeoutError && cause.diagnosis.verdict === "unreachable")
  type Retry = { schedule: typeof schedule; while: typeof failedToConnect }
  const retry = <A, R>(borrow: Effect.Effect<A, unknown, R>): Effect.Effect<A, unknown, R> =>
    Effect.retry<A, SqlError, R, Retry>(Effect.mapError(borrow, toSqlError), { schedule, while: failedToConnect })
  return { ...route, use: (...args) => retry(route.use(...args)), get: (...args) => retry(route.get(...args)) }
}

export const make = <R>(options: Options<R>): Making<PgClient.PgClient & SqlClient, PgBackend<SqlError>, R> =>
  Effect.gen(function* () {
    const poolOptions = yield* Effect.mapError(
      checkOptions({}, () => toPoolOptions(options)),
      toSqlError
    )
    const backend = yield* startPgBackend(poolOptions, toSqlError)
    const { transformQueryNames, transformResultNames, transformJson, acquireTimeout, connectRetrySchedule } = options
    const context = yield* Effect.context<R>()
    // The caller's services come before those with which the client was built.
    const onAcquire =
      options.onAcquire &&
      Effect.updateContext(options.onAcquire, (own: Context.Context<never>) => Context.merge(context, own))

    const queries = typedQueries(options.types)
    const routes = new WeakMap<Route, Route>()
    const adapt = (route: Route): Route => {
      const typed: Route = {
        ...route,
        use: (site, f, alone) => route.use(site, f, alone && { makeQuery: queries.one, ...alone }),
        run: (lent, statement) => route.run(lent, { makeQuery: queries.one, ...statement })
      }
      const patient =
        connectRetrySchedule && acquireTimeout === undefined ? retrying(typed, connectRetrySchedule) : typed
      return routes.set(route, onAcquire ? withHook(patient, onAcquire) : patient).get(route)!
    }
    const ours: Backend4 = {
      ...backend,
      routeFor: (fiber) => routes.get(backend.routeFor(fiber)) ?? adapt(backend.routeFor(fiber)),
      // One request, and so one transaction. Code that looks at the text takes it for a script.
      batch: (batch, route, site, lent) => {
        const [text, values] = [batch.map(([text]) => text).join("\n;"), batch.flatMap(([, values]) => values)]
        return new Connection(ours, route, site, lent).run(
          { text, values, makeQuery: queries.all(batch), last: !lent },
          backend.rows
        )
      }
    }
    const parts = {
      driver: "pg",
      compiler: PgClient.makeCompiler(transformQueryNames, transformJson),
      transformRows: transformResultNames && Statement.defaultTransforms(transformResultNames, transformJson).array
    }
    const json = Statement.custom<PgClient.PgCustom>("PgJson")
    const sql: PgClient.PgClient & SqlClient = yield* makeClient(ours, options, parts, (connectionAt) => ({
      [PgClient.TypeId]: PgClient.TypeId,
      config: { ...options, onAcquire, ...backend.address, ...stockAddress(options) } as PgClient.PgClientConfig,
      json: (value: unknown) => Statement.fragment([json(value)]),
      listen: (channel: string) => Effect.tap(listen(backend, channel), onAcquire ?? Exit.void),
      // As with the stock client it goes at once, whatever transaction is open. A replica cannot notify.
      notify: (channel: string, payload: string) => {
        const send = Effect.andThen(checkChannel(channel), sql.unsafe("SELECT pg_notify($1, $2)", [channel, payload]))
        const alone = Effect.updateContext(Effect.asVoid(send), Context.omit(sql.transactionService))
        return currentReadOptions.update(alone as Effect.Effect<void, SqlError>, () => undefined)
      },
      poolStats: Effect.map(backend.running.pool.stats, (stats) => ({
        idle: stats.idle + stats.checking,
        used: stats.active,
        acquiring: stats.connecting,
        pending: stats.pending,
        min: stats.minSize,
        max: stats.maxSize
      })),
      queryTextValues: (text: string, values: ReadonlyArray<unknown> = []) => {
        const connection = connectionAt(backend.running.sites.capture(SITE_DEPTH, text))
        const all = { ...backend.attributes, ...options.spanAttributes }
        const attributes = { ...all, "effect.sql.method": "executeTextValues", "db.query.text": text }
        const run = Effect.flatMap(connection, (connection) =>
          connection.run({ text, values, makeQuery: queries.asText }, ({ rows, ...rest }): TextResult => ({
            ...rest,
            values: rows
          }))
        )
        return Effect.flatMap(Statement.SpanNameGenerator, (name) =>
          Effect.useSpan(name(Object.entries(all)), { kind: "client", attributes }, () => run)
        )
      }
    }))
    return { sql, backend }
  })

/** The migrator's dump reads these two as the stock client takes them. */
const stockAddress = ({ ssl, password }: Options<unknown>): object => ({
  ssl,
  ...(Effect.isEffect(password) && { password })
})
