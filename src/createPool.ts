import { tracingChannel } from "node:diagnostics_channel"
import mysql from "mysql2"
import type * as promised from "mysql2/promise"
import { Site } from "./diagnostics/site.js"
import { configOf, type PoolInternals, promiseFor } from "./mysql/internals.js"
import type { MysqlWire } from "./mysql/MysqlWire.js"
import { type RunningMysql, startMysql } from "./mysql/start.js"
import { WaitQueueFullError } from "./pool/errors.js"
import { refuseSoon } from "./pool/fibers.js"
import { listenersOf } from "./promise/connectHooks.js"
import { type Borrowed, Lending } from "./promise/Lending.js"
import { type PoolOptions, translateMysql } from "./promise/mysqlConfig.js"
import { startOwnPool } from "./promise/ownPool.js"
import { type Callback, Request, SITE_DEPTH, textIn } from "./promise/Request.js"
import { addTools, type PoolTools, resizeTo } from "./promise/tools.js"
import type { Remedies } from "./session/standalone.js"

const remedies: Remedies = {
  transaction: "a connection from pool.getConnection() for the whole transaction",
  session: "a connection from pool.getConnection(), kept for as long as it is needed"
}

const borrows = tracingChannel("mysql2:pool:connect")

/** Programs know a full pool by mysql2's codes. */
const inMysqlsWords = (error: unknown, queues: boolean): unknown => {
  if (!(error instanceof WaitQueueFullError)) return error
  const [code, words] = queues
    ? ["POOL_ENQUEUELIMIT", "Queue limit reached."]
    : ["POOL_CONNLIMIT", "No connections available."]
  return Object.assign(new WaitQueueFullError({ pool: error.pool, message: `${words} ${error.message}` }), { code })
}

/** mysql2's own `query`, `execute` and `promise` run as they are, and borrow through `getConnection`. */
const DropIn = class Pool extends (mysql as unknown as { Pool: new (options: object) => PoolInternals }).Pool {
  readonly #running: RunningMysql
  readonly #lending: Lending<MysqlWire>
  /** The call that is on its way from `query` or `execute` to `getConnection`. */
  #request: Request | undefined = undefined
  #ending: Promise<void> | undefined = undefined

  constructor(options: PoolOptions) {
    const { maxIdle, ...translated } = translateMysql(options)
    const backing = startOwnPool(translated, (options, tuning) => startMysql(options, { ...tuning, maxIdle }))
    const { plan, settings, pool, stats } = backing.running
    const { host, port } = plan.target.endpoints[0]
    const place = host.startsWith("/") ? { socketPath: host } : { host, port }
    const password = options.password ?? plan.urlPassword
    super({ config: { connectionConfig: configOf({ ...plan.config, ...place, password }) } })
    Object.defineProperty(this.config, "connectionLimit", {
      enumerable: true,
      get: () => stats().maxSize,
      set: resizeTo.bind(null, pool)
    })
    Object.assign(this.config, {
      waitForConnections: settings.maxWait > 0,
      queueLimit: settings.maxWait < Infinity ? settings.maxWait : 0,
      maxIdle: maxIdle ?? settings.maxSize,
      idleTimeout: settings.idleTimeout
    })
    addTools(this, pool)
    this.#running = backing.running
    this.#lending = new Lending(backing, {
      remedies,
      lent: (borrowed, connection) => this.#lend(borrowed, connection),
      refused: (callback, error) => callback(inMysqlsWords(error, settings.maxWait > 0)),
      connectHooks: () => listenersOf(this, "connection")
    })
  }

  override query(...args: Array<unknown>): unknown {
    const site = this.#running.settings.captureSites ? new Site(SITE_DEPTH) : undefined
    return this.#alone(site, args, (args) => super.query(...args))
  }

  override execute(...args: Array<unknown>): unknown {
    const site = this.#running.settings.captureSites ? new Site(SITE_DEPTH) : undefined
    return this.#alone(site, args, (args) => super.execute(...args))
  }

  #alone(site: Site | undefined, args: Array<unknown>, send: (args: Array<unknown>) => unknown): unknown {
    const request = (this.#request = new Request(site, textIn(args[0], "sql")))
    try {
      return send(args.map((arg) => (typeof arg === "function" ? request.afterLoan(arg as Callback) : arg)))
    } finally {
      this.#request = undefined
    }
  }

  override getConnection(callback: Callback): void {
    const request = this.#request ?? new Request(this.#running.settings.captureSites ? new Site(SITE_DEPTH) : undefined)
    this.#request = undefined
    if (!borrows.start.hasSubscribers) return this.#borrow(request, callback)
    const { database = "", socketPath, host, port } = this.config.connectionConfig
    const server = { database, serverAddress: socketPath ?? host, serverPort: socketPath ? undefined : port }
    borrows.traceCallback((traced: Callback) => this.#borrow(request, traced), 0, server, undefined, callback)
  }

  #borrow(request: Request, callback: Callback): void {
    if (this.#ending) return refuseSoon(callback, new Error("Pool is closed."))
    if (this.listenerCount("enqueue") === 0) return this.#lending.borrow(request, callback)
    const before = this.#running.stats()
    this.#lending.borrow(request, callback)
    const { pending, active, maxSize } = this.#running.stats()
    if (pending > before.pending && active + pending > maxSize) this.emit("enqueue")
  }

  /** Gives a connection what mysql2's pooled ones have. */
  #lend(borrowed: Borrowed, lent: mysql.Connection): void {
    const connection = lent as mysql.PoolConnection
    let isOut = true
    const release = (): void => {
      if (!isOut) return
      isOut = false
      borrowed.release(false)
      this.emit("release", connection)
    }
    connection.release = connection[Symbol.dispose] = release
    connection.destroy = () => ((isOut = false), borrowed.release(true))
    connection.end = (callback?: Callback) => (release(), callback?.())
    connection.promise = (kind) => promiseFor(connection, kind) as promised.PoolConnection
    this.emit("acquire", connection)
    borrowed.callback(null, connection)
  }

  override releaseConnection(connection: { release(): void }): void {
    connection.release()
  }

  override end(callback?: () => void): void {
    this._closed = true
    void (this.#ending ??= this.#lending.end()).then(() => callback && process.nextTick(callback))
  }

  override promise(kind?: PromiseConstructor): object {
    return addTools(super.promise(kind), this.#running.pool)
  }
}

/** mysql2's promise wrapper. */
export interface PromisePool extends promised.Pool, PoolTools {}

/** A mysql2 pool for Kysely, Drizzle and plain mysql2 code, backed by this library's pool. */
export interface Pool extends mysql.Pool, PoolTools {
  promise(kind?: PromiseConstructor): PromisePool
}

/**
 * Replaces mysql2's `createPool`. It connects on first use, and throws `PoolConfigError` for a bad option.
 * @example const rows = createPool("mysql://app@localhost/shop").promise().query("SELECT 1")
 */
export const createPool = (options: PoolOptions | string): Pool =>
  new DropIn(typeof options === "string" ? { uri: options } : options) as unknown as Pool
