import { AsyncResource } from "node:async_hooks"
import { Effect, Exit, Scope } from "effect"
import pg from "pg"
import { errorOf, inScope } from "#effect"
import { Site } from "./diagnostics/site.js"
import { property } from "./diagnostics/words.js"
import { BadOption } from "./options/rules.js"
import type { PgPool } from "./PgPool.js"
import type { Observable } from "./pool/api.js"
import { configError, ConnectError } from "./pool/errors.js"
import { awaiting, refuse } from "./pool/fibers.js"
import { reveal } from "./pool/readOptions.js"
import { connectHooks, runConnectHooks } from "./postgres/connectHooks.js"
import { statementOf } from "./postgres/rawQuery.js"
import { type OwnedPool, type PoolConfig, startOwnedPool } from "./postgres/poolConfig.js"
import { type LentPg, type PgSession, runningPools, type RunningPg } from "./postgres/start.js"
import { Calls } from "./session/Calls.js"
import { checkStandalone, type Remedies } from "./session/standalone.js"
import type { Read } from "./session/Wire.js"

type Release = (error?: Error | boolean) => void
type ConnectCallback = (error: Error | undefined, client: pg.PoolClient | undefined, done: Release) => void

const shared = Symbol("shared")
type SharedConfig = PoolConfig & { readonly [shared]?: RunningPg }

/** Enough to reach the user's line from inside a query builder. */
const SITE_DEPTH = 24

const remedies: Remedies = {
  transaction: "a client from pool.connect() for the whole transaction",
  session: "a client from pool.connect(), kept for as long as it is needed"
}

/** `onEnd` comes before the promise settles. */
const run = <A>(effect: Effect.Effect<A, unknown>, onEnd?: () => void): Promise<A> =>
  new Promise((resolve, reject) =>
    Effect.runFork(effect).addObserver((exit) => {
      onEnd?.()
      if (Exit.isSuccess(exit)) return resolve(exit.value)
      const error = errorOf(exit.cause)
      reject(error instanceof ConnectError ? error.cause : error)
    })
  )

/** Hands a result to the callback if there is one, outside the promise so that what it throws is not swallowed. */
const answer = <A>(promise: Promise<A>, callback: unknown, extra?: (value?: A) => unknown): any => {
  if (typeof callback !== "function") return promise
  promise.then(
    (value) => process.nextTick(callback, undefined, value, extra?.(value)),
    (error) => process.nextTick(callback, error, undefined, extra?.())
  )
}

/**
 * A `pg.Pool` for Kysely, Drizzle and plain pg code, backed by this library's pool.
 * @example const rows = new Pool({ connectionString: "postgres://app@localhost/shop" }).query("SELECT 1")
 */
export class Pool extends pg.Pool {
  readonly #running: RunningPg
  readonly #owned: OwnedPool | undefined
  readonly #config: PoolConfig
  readonly #introduced = new WeakSet<PgSession>()
  readonly #isIntroduced = (session: PgSession): boolean => this.#introduced.has(session)
  readonly #loans = new Map<PgSession, () => void>()
  readonly #calls = new Calls()
  /** The pool's `stats` and `diagnose`. */
  readonly observable: Observable

  /**
   * Shares `pool`, so that one limit covers Effect and Promise code. `end` then leaves `pool` open.
   * @example const forKysely = Pool.from(yield* PgPool.PgPool)
   */
  static from(pool: PgPool): Pool {
    const running = runningPools.get(pool)
    if (!running) throw configError(new BadOption("pool", "is not a PgPool. Pass one made by PgPool or PgSql."))
    return new Pool({ max: running.settings.maxSize, [shared]: running } as PoolConfig)
  }

  /** Connects on first use. Throws `PoolConfigError` for a bad option. */
  constructor(config: PoolConfig = {}) {
    const { [shared]: running, connectionString, url, password, ...visible } = config as SharedConfig
    super(visible as pg.PoolConfig)
    // Libraries open clients of their own from `options`. Not enumerable, the secrets stay out of logs.
    Object.defineProperties(this.options, {
      connectionString: { value: url ? reveal(url) : connectionString },
      password: { value: password }
    })
    this.#config = config
    this.#owned = running ? undefined : startOwnedPool(config)
    this.#running = running ?? this.#owned!.running
    this.observable = this.#running.pool
    const { stats, expired } = this.#running
    Object.defineProperties(this, {
      totalCount: { get: () => stats().total + stats().connecting },
      idleCount: { get: () => stats().idle + stats().checking },
      waitingCount: { get: () => stats().pending },
      expiredCount: { get: expired }
    })
  }

  override connect(): Promise<pg.PoolClient>
  override connect(callback: ConnectCallback): void
  override connect(callback?: ConnectCallback): Promise<pg.PoolClient> | void {
    const borrowing = this.#borrow(this.#running.settings.captureSites ? new Site(SITE_DEPTH) : undefined)
    // oxlint-disable-next-line typescript/unbound-method -- release is a closure
    return answer(borrowing, callback, (client) => client?.release ?? (() => {}))
  }

  override query(...args: Array<any>): any {
    const callback: unknown = typeof args.at(-1) === "function" ? args.pop() : undefined
    const site = this.#running.settings.captureSites ? new Site(SITE_DEPTH) : undefined
    const text: unknown = typeof args[0] === "string" ? args[0] : property(args[0], "text")
    const refusal = typeof text === "string" && checkStandalone(this.#running.context, text, site, remedies)
    if (refusal) return answer(run(refuse(refusal)), callback)
    const read = this.#readOf(args)
    if (read) return answer(this.#read(site, args, read), callback)
    const result = this.#borrow(site, true).then(async (client) => {
      try {
        return await client.query(...(args as [string]))
      } finally {
        client.release()
      }
    })
    return answer(result, callback)
  }

  override end(): Promise<void>
  override end(callback: () => void): void
  override end(callback?: () => void): Promise<void> | void {
    if (this.ending) return answer(Promise.reject(new Error("Called end on pool more than once")), callback)
    Object.assign(this, { ending: true })
    const ending = this.#calls.end(() => run(this.#owned?.close ?? Effect.void))
    return answer(
      ending.then(() => void Object.assign(this, { ended: true })),
      callback
    )
  }

  /** A listener to these events is promised a client for each call, and may run statements on it. */
  #readOf(args: Array<unknown>): Read | undefined {
    const isWatched = this.ending || this.listenerCount("acquire") + this.listenerCount("release") > 0
    const statement = isWatched ? undefined : statementOf(args)
    return statement && this.#running.readOf(statement, this.#isIntroduced)
  }

  #read(site: Site | undefined, args: Array<unknown>, read: Read): Promise<unknown> {
    const { use, settings } = this.#running
    const context = new AsyncResource("Pool.query")
    const { served, ended } = this.#calls.begin()
    const alone = (lent: LentPg): Effect.Effect<unknown, unknown> => {
      const query = (): Promise<unknown> => {
        served()
        lent.session.expectLast()
        return lent.client.query(...(args as [string]))
      }
      return Effect.andThen(
        this.#introduce(lent),
        awaiting(() => context.runInAsyncScope(query))
      )
    }
    return run(use(site, alone, settings.dropInTimeout, read), ended)
  }

  async #borrow(site: Site | undefined, forOneStatement = false): Promise<pg.PoolClient> {
    if (this.ending) return run(refuse(new Error("Cannot use a pool after calling end on the pool")))
    const { served, ended } = this.#calls.begin()
    const { get, settings } = this.#running
    const borrow = (scope: Scope.Scope, close: Effect.Effect<void>): Effect.Effect<pg.PoolClient, unknown> =>
      Scope.addFinalizer(scope, Effect.sync(ended)).pipe(
        Effect.andThen(this.#owned?.wake ?? Effect.void),
        Effect.andThen(inScope(get(site, settings.dropInTimeout), scope)),
        Effect.tap((lent) => this.#introduce(lent)),
        Effect.map((lent) => this.#lend(lent, close, forOneStatement)),
        Effect.onError(() => close)
      )
    return run(
      Effect.flatMap(Scope.make(), (scope) => borrow(scope, Scope.close(scope, Exit.void))),
      served
    )
  }

  #lend(lent: LentPg, close: Effect.Effect<void>, forOneStatement: boolean): pg.PoolClient {
    const { session } = lent
    let released = false
    const giveBack = (): void => {
      if (this.#loans.get(session) === giveBack) this.#loans.delete(session)
      this.#running.background.run(close)
    }
    const release: Release = (error) => {
      if (released) throw new Error("Release called on client which has already been released to the pool.")
      released = true
      lent.revoke()
      if (error) session.spoil()
      // As with pg.Pool, statements that were sent before the release still run to their end.
      if (error || session.wire.hasCursor) giveBack()
      else session.whenIdle(giveBack)
      this.emit("release", error, client)
    }
    const client = Object.assign(lent.client, { release })
    this.#loans.set(session, giveBack)
    this.emit("acquire", client)
    if (forOneStatement) session.expectLast()
    return client
  }

  /** The first time that a connection is lent here, it meets the hooks and listeners, whose statements are recorded. */
  #introduce(lent: LentPg): Effect.Effect<void, unknown> {
    const { session } = lent
    if (this.#introduced.has(session)) return Effect.void
    this.#introduced.add(session)
    const { settings } = this.#running
    let known = lent.client
    session.whenDead(() => setImmediate(() => this.#lost(session, known)))
    const hooks = connectHooks(this, this.#config)
    if (hooks.length === 0) return Effect.void
    return runConnectHooks(session, [(client) => (known = client), ...hooks], settings.connectTimeout)
  }

  #lost(session: PgSession, client: pg.Client): void {
    const giveBack = this.#loans.get(session)
    giveBack?.()
    // An error event that nobody listens to would end the process.
    if (!giveBack && !session.failure?.retired && this.listenerCount("error") > 0)
      this.emit("error", session.failure?.cause, client)
    this.emit("remove", client)
  }
}
