// What `Pool` does. Its documented signatures are in src/Pool.ts.
import { promisify } from "node:util"
import { Effect } from "effect"
import pg from "pg"
import { type RunningCluster, startCluster, withCluster } from "../cluster/Cluster.js"
import { forTransaction, insideReadOnly, type ReadOptions } from "../cluster/readOnly.js"
import { BadOption } from "../options/rules.js"
import { configError, WaitTimeoutError } from "../pool/errors.js"
import { refuseSoon } from "../pool/fibers.js"
import { reveal } from "../pool/readOptions.js"
import { checkPool, type PendingItem, type PoolInternals } from "../postgres/compat/internals.js"
import type { PgWire } from "../postgres/PgWire.js"
import { statementOf } from "../postgres/compat/callQuery.js"
import { runningPools } from "../postgres/start.js"
import { type Hook, listenersOf } from "./connectHooks.js"
import { type Backing, type Borrowed, Lending } from "./Lending.js"
import { type ListenOptions, POOL_HAS_ENDED, type Subscription, Subscriptions } from "./listen.js"
import { afterEnd } from "./refusals.js"
import { startOwnPool } from "./ownPool.js"
import { connectionStringOf, type PoolConfig, translatePg } from "./pgConfig.js"
import { type Callback, Request, SITE_DEPTH } from "./Request.js"
import { run } from "./run.js"
import { addTools, resizeTo, toolsOf } from "./tools.js"
import { runTransaction } from "./transaction.js"
import { endView, inLane, isView, makeView, termsOf, underSignal } from "./view.js"
import { withTermsOfFiber } from "./withFiber.js"
import { reasonIn } from "../session/cancel/signals.js"
import { textIn } from "../session/guardClient.js"
import { type GivenSettings, RequestSettings } from "../session/settings/requestSettings.js"
import type { Remedies } from "../session/statements/standalone.js"
import type { TransactionOptions } from "../session/transactions/transaction.js"
import type { Terms } from "../session/Wire.js"

const shared = Symbol("shared")
type SharedConfig = PoolConfig & { readonly [shared]?: RunningCluster }

/** Private fields would be out of reach through a `Proxy` of the pool. */
const own = Symbol("own")

interface Own {
  readonly running: RunningCluster
  readonly subscriptions: Subscriptions
  readonly lending: Lending<PgWire>
  /** The call that is on its way from `query` or `connect` to `newClient`, and the callback that it has by then. */
  request?: Request | undefined
  callback?: unknown
}

const remedies: Remedies = {
  transaction: "pool.transaction, or a client from pool.connect()",
  session: "a client from pool.connect(), kept for as long as it is needed"
}

const TAKES_NO_FUNCTION =
  "withSettings takes no function any more: ORMs and queues that batch calls would run them as another tenant. " +
  "It gives a view of the pool. Run the queries on that, as in drizzle(pool.withSettings(settings))."

const viewMethods = [
  "query",
  "connect",
  "transaction",
  "listen",
  "end",
  "newClient",
  "_pulseQueue",
  "withSettings",
  "withLane",
  "withSignal",
  "withFiber",
  "readOnly"
]

const nothing = (): void => {}

/** Libraries recognise a full pool by the message that pg gives. */
const inPgsWords = (error: unknown): unknown => {
  if (!(error instanceof WaitTimeoutError)) return error
  const { pool, lane, diagnosis, cause } = error
  const message = `timeout exceeded when trying to connect. ${error.message}`
  return new WaitTimeoutError({
    pool,
    diagnosis,
    message,
    ...(lane && { lane }),
    ...(cause !== undefined && { cause })
  })
}

const withReason = (result: unknown, { signals }: Request): unknown =>
  signals && result ? (result as Promise<unknown>).catch((error) => Promise.reject(reasonIn(error))) : result

/** All that pg's `query` asks of a client, for a read that a batch has already answered. */
const answering = (error: unknown, result: unknown): object => ({
  once: nothing,
  removeListener: nothing,
  release: nothing,
  query: (_text: unknown, _values: unknown, callback: (error: unknown, result: unknown) => void) =>
    callback(error ?? null, result)
})

const lend = (pool: PoolInternals, borrowed: Borrowed, client: pg.Client & { release?: unknown }): void => {
  let isReleased = false
  const release = (client.release = (error?: unknown): void => {
    // Knex releases twice after a stream has failed, and a client that disconnects must not end the process.
    if (isReleased && borrowed.isAborted) return
    if (isReleased) throw new Error("Release called on client which has already been released to the pool.")
    isReleased = true
    try {
      pool.emit("release", error, client)
    } finally {
      // pg's `query` releases with any error of the statement, which is no reason to close the connection.
      borrowed.release(!borrowed.request.isPoolQuery && Boolean(error))
    }
  })
  if (!borrowed.request.isPoolQuery) {
    const dispose = (): void => (isReleased ? undefined : (client.release as () => void)())
    Object.assign(client, { [Symbol.dispose]: dispose, [Symbol.asyncDispose]: async () => dispose() })
  }
  pool.emit("acquire", client)
  borrowed.callback(undefined, client, release)
}

/**
 * pg's own `connect`, `query` and `end` run as they are, and with them whatever has been patched into them. The pool
 * is made to look empty, so that each borrow comes to `newClient`.
 */
export const DropIn: new (config?: PoolConfig | null) => object = class Pool extends (pg.Pool as unknown as new (
  config: object
) => PoolInternals) {
  declare readonly [own]: Own

  static from(pool: object): unknown {
    const running = runningPools.get(pool)
    if (!running) throw configError(new BadOption("pool", "is not a PgPool. Pass one made by PgPool or PgSql."))
    running.sandboxes.sharesWithPromises = true
    return new Pool({ [shared]: withCluster(running) } as PoolConfig)
  }

  constructor(given?: PoolConfig | null) {
    checkPool()
    const config: SharedConfig = given ?? {}
    const { [shared]: sharedPool, connectionString, url, logger: _, replicas: __, ...visible } = config
    // pg hides the password of any options that it has seen, so a spread would lose it.
    super({ ...visible, password: config.password })
    const backing: Backing<PgWire> & { running: RunningCluster } = sharedPool
      ? { running: sharedPool, close: Effect.void }
      : startOwnPool(() => translatePg(config, this.options), startCluster)
    const { stats, pool } = backing.running
    Object.defineProperties(this.options, {
      // Libraries open clients of their own from `options`.
      connectionString: connectionStringOf(url ? reveal(url) : connectionString),
      max: {
        get: () => stats().maxSize,
        set: resizeTo.bind(null, pool)
      }
    })
    const lending = new Lending(backing, {
      remedies,
      routeFor: (reading) => backing.running.cluster.routeFor(reading),
      lent: (borrowed, client) => lend(this, borrowed, client),
      batched: (callback, error, result) => callback(undefined, answering(error, result), nothing),
      refused: (callback, error) => callback(inPgsWords(error), undefined, nothing),
      connected: () => this.log("new client connected"),
      connectHooks: () => {
        const { onConnect, verify } = config
        return [onConnect, ...listenersOf(this, "connect"), verify && promisify(verify)].filter(Boolean) as Array<Hook>
      },
      lost: (first, last, diedIdle) => {
        // An error event that nobody listens to would end the process.
        if (diedIdle && this.listenerCount("error") > 0) {
          Reflect.defineProperty(Object(diedIdle.cause) as object, "client", { value: last, configurable: true })
          this.emit("error", diedIdle.cause, last)
        }
        this.log("remove client")
        this.emit("remove", first)
      }
    })
    addTools(this, lending)
    const subscriptions = new Subscriptions(backing.running, lending.calls)
    Object.defineProperty(this, own, { value: { running: backing.running, lending, subscriptions } })
  }

  get totalCount(): number {
    const { total, connecting } = this[own].running.stats()
    return total + connecting
  }

  get idleCount(): number {
    const { idle, checking } = this[own].running.stats()
    return idle + checking
  }

  /** pg does not count a caller for whom a connection is being opened. */
  get waitingCount(): number {
    const { pending, connecting } = this[own].running.stats()
    return Math.max(0, pending - connecting)
  }

  get expiredCount(): number {
    return this[own].running.expired()
  }

  override query(first: unknown, ...rest: [values?: unknown, callback?: unknown]): unknown {
    const text = textIn(first) ?? ""
    const values = typeof rest[0] === "function" ? undefined : rest[0]
    const callback = typeof rest[0] === "function" ? rest[0] : rest[1]
    const request = new Request(this[own].running.sites.capture(SITE_DEPTH, text), termsOf(this), text, first)
    // Listeners to these events, and wrappers of `connect`, expect a client for each call, so its read is not batched.
    const isWatched = this.listenerCount("acquire") + this.listenerCount("release") > 0
    if (!isWatched && this.connect === Pool.prototype.connect) request.statement = statementOf([first, values])
    this[own].request = request
    try {
      const result = withReason(
        super.query(first, values, callback && request.afterLoan(callback as Callback)),
        request
      )
      // Where the text cannot show whether it leaves a transaction open, the end of the loan does.
      if (!(result instanceof Promise) || this[own].running.context.classify(request.text!).transaction !== "unknown")
        return result
      return result.then(
        (value) =>
          new Promise((resolve, reject) => request.afterLoan((error) => (error ? reject(error) : resolve(value)))())
      )
    } finally {
      this[own].request = undefined
    }
  }

  override connect(callback?: PendingItem["callback"]): unknown {
    // pg rejects without yielding to the event loop, so a loop that retries would starve the process.
    if (this.ending && callback)
      return super.connect((error) => refuseSoon(callback as Callback, afterEnd(this[own].running, error as Error)))
    if (this.ending) return new Promise((_, reject) => this.connect(reject))
    const request = (this[own].request ??= new Request(this[own].running.sites.capture(SITE_DEPTH), termsOf(this)))
    this[own].callback = callback
    try {
      return callback ? super.connect(callback) : withReason(super.connect(), request)
    } finally {
      this[own].request = this[own].callback = undefined
    }
  }

  transaction<A>(work: (client: pg.PoolClient) => A, options?: TransactionOptions): Promise<A> {
    const site = this[own].running.sites.capture(SITE_DEPTH, work)
    const borrow = (terms: Terms): { request: Request; client: Promise<pg.PoolClient> } => {
      const view = termsOf(this)
      const request = new Request(site, { ...view, reading: forTransaction(view.reading, terms) })
      if (!this.ending) this[own].request = request
      return { request, client: this.connect() as Promise<pg.PoolClient> }
    }
    return runTransaction({ borrow, send: (client: pg.Client, text) => client.query(text) }, work, options)
  }

  listen(
    channel: string,
    onPayload: (payload: string) => unknown,
    options: ListenOptions | null = null
  ): Promise<Subscription> {
    if (this.ending) return Promise.reject(afterEnd(this[own].running, new Error(POOL_HAS_ENDED)))
    return this[own].subscriptions.listen(channel, onPayload, options, termsOf(this).signals)
  }

  writeToken(): Promise<string> {
    const { running, lending } = this[own]
    return this.ending
      ? Promise.reject(afterEnd(running, new Error(POOL_HAS_ENDED)))
      : lending.calls.keepAliveFor(run(running.cluster.token))
  }

  get replicaPools(): ReadonlyArray<unknown> {
    return this[own].running.replicas?.map(toolsOf) ?? []
  }

  readOnly(options?: ReadOptions): unknown {
    return makeView(this, { reading: insideReadOnly(termsOf(this).reading, options) }, viewMethods)
  }

  withFiber<A>(f: (view: unknown) => PromiseLike<A>): unknown {
    return withTermsOfFiber(termsOf(this), "postgres", (terms) => f(makeView(this, terms, viewMethods)))
  }

  withSettings(given: GivenSettings, f?: unknown): unknown {
    if (f !== undefined) throw new TypeError(TAKES_NO_FUNCTION)
    const settings = RequestSettings.merge(termsOf(this).settings, RequestSettings.of(given))
    return makeView(this, { settings }, viewMethods)
  }

  withLane(name: string): unknown {
    return makeView(this, inLane(name), viewMethods)
  }

  withSignal(signal: AbortSignal): unknown {
    return makeView(this, underSignal(this, signal), viewMethods)
  }

  override end(callback?: unknown): unknown {
    // A view has its parent's `ending` until it has one of its own, and pg would take that for a second call.
    if (!Object.hasOwn(this, "ending")) this.ending = false
    return super.end(callback)
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (!this.ending) await this.end()
  }

  override _isFull(): boolean {
    return false
  }

  override newClient({ callback }: PendingItem): void {
    const request = this[own].request ?? new Request(undefined, termsOf(this))
    if (callback !== this[own].callback) request.statement = undefined
    this[own].lending.borrow(request, callback)
  }

  /** Only `end` comes here. */
  override _pulseQueue(): void {
    const { lending, subscriptions } = this[own]
    const ending = isView(this) ? [Promise.resolve(endView(this))] : [subscriptions.endAll(), lending.end()]
    void Promise.all(ending).then(() => {
      this.ended = true
      process.nextTick(this._endCallback)
    })
  }
}
