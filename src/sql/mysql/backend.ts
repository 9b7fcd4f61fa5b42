import { Effect, type Scope } from "effect"
import type mysql from "mysql2"
import type { MysqlWire } from "../../mysql/MysqlWire.js"
import { type MysqlOptions, startMysql } from "../../mysql/start.js"
import { checkNames, databaseNames, takenBy } from "../../options/names.js"
import { checkOptions } from "../../pool/readOptions.js"
import { directRoute } from "../../session/Route.js"
import type { Backend } from "../Backend.js"
import { readStock, redacted, type StockOptions } from "../stockOptions.js"
import { rowStream } from "./rowStream.js"

/** The options of `MysqlClient.layer`, and those of `MysqlPool`. Where both name one thing, the pool's wins. */
export interface MysqlSqlOptions<R = never> extends MysqlOptions<R>, StockOptions {
  readonly poolConfig?: mysql.PoolOptions | undefined
}

export interface MysqlBackend<E> extends Backend<E, MysqlWire> {
  /** Where it connects, as fields of the stock client's `config`. */
  readonly address: object
}

export const startMysqlBackend = <E, R>(
  given: MysqlSqlOptions<R>,
  toSqlError: (error: unknown) => E
): Effect.Effect<MysqlBackend<E>, E, R | Scope.Scope> =>
  Effect.gen(function* () {
    yield* checkOptions({}, () => checkNames(given, databaseNames, takenBy.MysqlSql))
    const { sizes, ttl } = yield* checkOptions(given, readStock)
    // These are taken out, because mysql2 warns of options that it does not know.
    const { username, poolConfig, spanAttributes, transformQueryNames, transformResultNames, ...own } = given
    // The stock client ignores poolConfig beside a URL. Its fields, such as timezone, would change results.
    const { queueLimit, waitForConnections, idleTimeout, ...fields } = (!own.url && poolConfig) || {}
    const options: MysqlOptions<R> = {
      multipleStatements: true,
      supportBigNumbers: true,
      maxWait: waitForConnections === false ? 0 : queueLimit || undefined,
      ...fields,
      ...(username && { user: username }),
      ...own,
      ...sizes,
      idleTimeout: own.idleTimeout ?? ttl ?? 60_000
    }
    const running = yield* startMysql(options)
    const { plan } = running
    const route = directRoute(running)
    const [{ host, port }, { user, database }] = [plan.target.endpoints[0], plan.config]
    const password = redacted(options.password ?? plan.urlPassword)
    return {
      running,
      toSqlError,
      // No url: the migrator would parse it again, and cannot read every form that the pool can.
      address: { host, port, database, username: user, password, url: undefined, poolConfig: undefined },
      attributes: {
        "db.system.name": "mysql",
        "server.address": host,
        "server.port": port,
        ...(database && { "db.namespace": database })
      },
      routeFor: () => route,
      rows: ({ result }) => (Array.isArray(result) ? result : []),
      raw: ({ result }) => result,
      stream: rowStream
    } satisfies MysqlBackend<E>
  }).pipe(Effect.mapError(toSqlError))
