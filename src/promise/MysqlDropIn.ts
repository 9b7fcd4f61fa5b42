// What the pool of `createPool` does. Its documented signatures are in src/createPool.ts.
import { EventEmitter } from "node:events"
import type mysql from "mysql2"
import type * as promised from "mysql2/promise"
import { BasePool, checkPool, configOf, markAsEnded, markAsPooled } from "../mysql/compat/internals.js"
import { type PoolInternals, promiseFor, tracedBorrow } from "../mysql/compat/internals.js"
import type { MysqlWire } from "../mysql/MysqlWire.js"
import { type RunningMysql, startMysql } from "../mysql/start.js"
import { WaitQueueFullError } from "../pool/errors.js"
import { refuseSoon } from "../pool/fibers.js"
import { includeListenersOf, listenersOf } from "./connectHooks.js"
import { type Borrowed, Lending } from "./Lending.js"
import { afterEnd } from "./refusals.js"
import { type PoolOptions, translateMysql } from "./mysqlConfig.js"
import { startOwnPool } from "./ownPool.js"
import { type Callback, Request, SITE_DEPTH } from "./Request.js"
import { addTools, resizeTo } from "./tools.js"
import { runTransaction } from "./transaction.js"
import { endView, inLane, isView, makeView, termsOf, underSignal } from "./view.js"
import { withTermsOfFiber } from "./withFiber.js"
import { reasonIn } from "../session/cancel/signals.js"
import { textIn } from "../session/guardClient.js"
import { directRoute } from "../session/Route.js"
import type { Remedies } from "../session/statements/standalone.js"
import type { TransactionOptions } from "../session/transactions/transaction.js"

/** The key of a pool's own state. Private fields would be out of reach when a library wraps the pool in a `Proxy`. */
const own = Symbol("own")
/** Set on a view that has been ended. Its views inherit it. */
const ended = Symbol("ended")

const viewMethods = [
  "query",
  "execute",
  "getConnection",
  "end",
  "promise",
  "transaction",
  "withLane",
  "withSignal",
  "withFiber"
]

interface Own {
  readonly running: RunningMysql
  readonly lending: Lending<MysqlWire>
  readonly getConnection: (callback: Callback) => void
  /** Carries the caller's request through mysql2's own `query` or `getConnection`, as far as `borrow`. */
  request?: Request | undefined
  ending?: Promise<void>
}

const CLOSED = "Pool is closed."

const remedies: Remedies = {
  transaction: "pool.transaction, or a connection from pool.getConnection()",
  session: "a connection from pool.getConnection(), kept for as long as it is needed"
}

/** Programs recognize a full pool by mysql2's codes and messages, so the error gets those. */
const withMysql2Code = (error: unknown, queues: boolean): unknown => {
  if (!(error instanceof WaitQueueFullError)) return error
  const [code, words] = queues
    ? ["POOL_ENQUEUELIMIT", "Queue limit reached."]
    : ["POOL_CONNLIMIT", "No connections available."]
  const { pool, lane } = error
  return Object.assign(new WaitQueueFullError({ pool, ...(lane && { lane }), message: `${words} ${error.message}` }), {
    code
  })
}

/** mysql2 needs an object for an error, so an abort's reason is taken out of that only as its promise rejects. */
const rejectingWithReason = (kind: PromiseConstructor = Promise): PromiseConstructor =>
  function (run: ConstructorParameters<PromiseConstructor>[0]) {
    return new kind((resolve, reject) => run(resolve, (error) => reject(reasonIn(error))))
  } as unknown as PromiseConstructor

/** Runs `pool.query` or `pool.execute`. A success is reported only once the session has finished all its work. */
const runStandalone = (
  state: Own,
  request: Request,
  args: Array<unknown>,
  send: (args: Array<unknown>) => unknown
): unknown => {
  state.request = request
  try {
    const command = send(args.map((arg) => (typeof arg === "function" ? request.afterLoan(arg as Callback) : arg)))
    if (command instanceof EventEmitter && !args.some((arg) => typeof arg === "function")) {
      const tell = (error: unknown): unknown =>
        error && command.listenerCount("error") > 0 && command.emit("error", error)
      command.once("end", request.afterLoan(tell))
    }
    return command
  } finally {
    state.request = undefined
  }
}

const borrow = (pool: PoolInternals, state: Own, callback: Callback): void => {
  const { running, lending, request = new Request(undefined, termsOf(pool)) } = state
  state.request = undefined
  if (state.ending) return refuseSoon(callback, afterEnd(running, new Error(CLOSED)))
  if (pool.listenerCount("enqueue") === 0) return lending.borrow(request, callback)
  const before = running.stats()
  lending.borrow(request, callback)
  const { pending, active, maxSize } = running.stats()
  if (pending > before.pending && active + pending > maxSize) pool.emit("enqueue")
}

/** Gives a connection what mysql2's pooled ones have. */
const lend = (pool: PoolInternals, borrowed: Borrowed, lent: mysql.Connection): void => {
  const connection = markAsPooled(lent)
  let isOut = true
  const release = (): void => {
    if (!isOut) return
    isOut = false
    try {
      pool.emit("release", connection)
    } finally {
      borrowed.release(false)
    }
  }
  connection.release = connection[Symbol.dispose] = release
  connection.destroy = () => ((isOut = false), borrowed.release(true))
  connection.end = (callback?: Callback) => {
    if (!isOut || !pool.config.connectionConfig.gracefulEnd) return (release(), callback?.())
    // The statements that it has been given still run, and then it is closed.
    const session = borrowed.request.session!
    isOut = false
    session.closeAfterLoan()
    if (callback) session.whenDead(() => process.nextTick(callback))
    borrowed.release(false)
  }
  connection.promise = (kind) => promiseFor(connection, rejectingWithReason(kind)) as promised.PoolConnection
  pool.emit("acquire", connection)
  borrowed.callback(null, connection)
}

/** mysql2's own `query`, `execute` and `promise` run as they are, and borrow through `getConnection`. */
export const DropIn: new (options: PoolOptions) => object = class Pool extends BasePool {
  declare readonly [own]: Own;
  declare [ended]?: true

  constructor(options: PoolOptions) {
    const unsupported = checkPool()
    if (unsupported) throw unsupported
    const amendments = {}
    const backing = startOwnPool(
      () => translateMysql(options),
      ({ maxIdle, ...options }, tuning) => startMysql({ ...options, amendments }, { ...tuning, maxIdle })
    )
    const { plan, settings, pool, stats } = backing.running
    const { host, port } = plan.target.endpoints[0]
    const where = host.startsWith("/") ? { socketPath: host } : { host, port }
    const password = (typeof options.password === "string" && options.password) || plan.urlPassword
    super({ config: { connectionConfig: configOf({ ...plan.config, ...where, password }, amendments) } })
    Object.defineProperty(this.config, "connectionLimit", {
      enumerable: true,
      get: () => stats().maxSize,
      set: resizeTo.bind(null, pool)
    })
    Object.assign(this.config, {
      waitForConnections: settings.maxWait > 0,
      queueLimit: settings.maxWait < Infinity ? settings.maxWait : 0,
      maxIdle: settings.maxIdle ?? settings.maxSize,
      idleTimeout: settings.idleTimeout
    })
    const lending = new Lending(backing, {
      remedies,
      routeFor: () => directRoute(backing.running),
      lent: (borrowed, connection) => lend(this, borrowed, connection),
      refused: (callback, error) => callback(withMysql2Code(error, settings.maxWait > 0)),
      connectHooks: () => listenersOf(this, "connection").map((hook) => (client) => hook(markAsPooled(client)))
    })
    addTools(this, lending)
    const getConnection = tracedBorrow(this, (callback: Callback) => borrow(this, this[own], callback))
    Object.defineProperty(this, own, { value: { running: backing.running, lending, getConnection } })
  }

  override query(...args: Array<unknown>): unknown {
    const text = textIn(args[0]) ?? ""
    const request = new Request(this[own].running.sites.capture(SITE_DEPTH, text), termsOf(this), text, args[0])
    return runStandalone(this[own], request, args, (args) => super.query(...args))
  }

  override execute(...args: Array<unknown>): unknown {
    const text = textIn(args[0]) ?? ""
    const request = new Request(this[own].running.sites.capture(SITE_DEPTH, text), termsOf(this), text, args[0])
    return runStandalone(this[own], request, args, (args) => super.execute(...args))
  }

  override getConnection(callback: Callback): void {
    if (this[ended]) return refuseSoon(callback, afterEnd(this[own].running, new Error(CLOSED)))
    this[own].request ??= new Request(this[own].running.sites.capture(SITE_DEPTH), termsOf(this))
    this[own].getConnection(callback)
  }

  override releaseConnection(connection: { release(): void }): void {
    connection.release()
  }

  override end(callback?: () => void): void {
    markAsEnded(this)
    if (isView(this)) this[ended] = true
    const ending = isView(this) ? Promise.resolve(endView(this)) : (this[own].ending ??= this[own].lending.end())
    void ending.then(() => callback && process.nextTick(callback))
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await new Promise<void>((resolve) => this.end(resolve))
  }

  transaction<A>(work: (connection: promised.PoolConnection) => A, options?: TransactionOptions): Promise<A> {
    const site = this[own].running.sites.capture(SITE_DEPTH, work)
    const borrow = (): { request: Request; client: Promise<promised.PoolConnection> } => {
      const request = new Request(site, termsOf(this))
      if (!this[ended]) this[own].request = request
      const client = new Promise<promised.PoolConnection>((resolve, reject) =>
        this.getConnection((error, lent: mysql.PoolConnection) =>
          error ? reject(reasonIn(error)) : resolve(lent.promise())
        )
      )
      return { request, client }
    }
    const send = (client: mysql.Connection, text: string): Promise<unknown> =>
      (promiseFor(client, rejectingWithReason()) as promised.Connection).query(text)
    return runTransaction({ borrow, send }, work, options)
  }

  withFiber<A>(f: (view: this) => PromiseLike<A>): unknown {
    return withTermsOfFiber(termsOf(this), "mysql", (terms) => f(makeView(this, terms, viewMethods)))
  }

  withLane(name: string): this {
    return makeView(this, inLane(name), viewMethods)
  }

  withSignal(signal: AbortSignal): this {
    return makeView(this, underSignal(this, signal), viewMethods)
  }

  override promise(kind?: PromiseConstructor): EventEmitter {
    const wrapper = includeListenersOf(super.promise(rejectingWithReason(kind)), this, "connection")
    const views = {
      transaction: { value: this.transaction.bind(this) },
      withFiber: {
        value: (f: (view: unknown) => PromiseLike<unknown>) => this.withFiber((view) => f(view.promise(kind)))
      },
      withLane: { value: (name: string) => this.withLane(name).promise(kind) },
      withSignal: { value: (signal: AbortSignal) => this.withSignal(signal).promise(kind) }
    }
    return addTools(Object.defineProperties(wrapper, views), this[own].lending)
  }
}
