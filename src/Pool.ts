import type pg from "pg"
import type { ReadOptions } from "./cluster/readOnly.js"
import type { PgPool } from "./PgPool.js"
import type { ListenOptions, Subscription } from "./promise/listen.js"
import type { PoolConfig } from "./promise/pgConfig.js"
import { DropIn } from "./promise/PgDropIn.js"
import type { PoolTools } from "./promise/tools.js"
import type { Views } from "./promise/view.js"
import type { GivenSettings } from "./session/settings/requestSettings.js"
import type { TransactionOptions } from "./session/transactions/transaction.js"

declare module "pg" {
  interface QueryConfig {
    /** Ends the call when it aborts. Only the `Pool` of effect-connection-pool and its clients heed it. */
    signal?: AbortSignal | undefined
  }
}

/** A `pg.Pool` for Kysely, Drizzle and plain pg code, backed by this library's pool. */
export interface Pool extends pg.Pool, PoolTools, Views, AsyncDisposable {
  /** With `using` or `await using`, the client is released at the end of the block. */
  connect(): Promise<pg.PoolClient & Disposable & AsyncDisposable>
  connect(
    callback: (error: Error | undefined, client: pg.PoolClient | undefined, done: (release?: any) => void) => void
  ): void
  /**
   * Runs `work` in a transaction, which commits if it resolves and rolls back if it throws.
   * @example const done = new Pool().transaction((client) => client.query("DELETE FROM carts"), { isolation: "serializable", retries: 3 })
   */
  transaction<A>(work: (client: pg.PoolClient) => A | PromiseLike<A>, options?: TransactionOptions): Promise<A>
  /**
   * A view whose calls go to the least busy replica that has this pool's writes, or else to the primary. A write fails with
   * SQLSTATE 25006 wherever it lands.
   * @example const rows = new Pool({ replicas: ["postgres://replica/shop"] }).readOnly().query("SELECT * FROM orders")
   */
  readOnly(options?: ReadOptions): this
  /** A token for all that this pool has committed so far. In any process, `readOnly({ after: token })` sees those writes. */
  writeToken(): Promise<string>
  /** The replicas' pools, for their stats and the status page. */
  readonly replicaPools: ReadonlyArray<Omit<PoolTools, "sandbox">>
  /**
   * Resolves once the server is delivering. It takes no connection from the pool, and reconnects by itself.
   * @example const subscribed = new Pool().listen("prices", console.log, { onGap: () => console.log("reload") })
   */
  listen(channel: string, onPayload: (payload: string) => unknown, options?: ListenOptions): Promise<Subscription>
  /**
   * A view of this pool, whose every statement and loan runs with these settings. It shares the pool's connections, is
   * cheap enough to make for each request, and need not be ended.
   * @example const rows = new Pool().withSettings({ role: "shop", "app.tenant": 7 }).query("SELECT * FROM orders")
   */
  withSettings<S extends GivenSettings<S>>(settings: S & object): this
}

export const Pool = DropIn as unknown as Omit<typeof pg.Pool, "prototype"> & {
  new (config: Omit<PoolConfig, "password"> & { password: (server: pg.ClientConfig) => unknown }): Pool
  /**
   * Connects on first use. Throws `PoolConfigError` for a bad option.
   * @example const rows = new Pool({ connectionString: "postgres://app@localhost/shop" }).query("SELECT 1")
   */
  new (config?: PoolConfig): Pool
  readonly prototype: Pool
  /**
   * Shares `pool`, so that one limit covers Effect and Promise code. `end` then leaves `pool` open.
   * @example const forKysely = Pool.from(yield* PgPool.PgPool)
   */
  from(pool: PgPool): Pool
}
