import type mysql from "mysql2"
import type * as promised from "mysql2/promise"
import type { PoolOptions } from "./promise/mysqlConfig.js"
import { DropIn } from "./promise/MysqlDropIn.js"
import type { PoolTools } from "./promise/tools.js"
import type { Views } from "./promise/view.js"
import type { TransactionOptions } from "./session/transactions/transaction.js"

declare module "mysql2" {
  interface QueryOptions {
    /** Ends the call when it aborts. Only the pools of effect-connection-pool and their connections heed it. */
    signal?: AbortSignal | undefined
  }
}

/** Its `connection` is the same one with callbacks, which is what Kysely takes. */
export type TransactionConnection = promised.PoolConnection & { readonly connection: mysql.PoolConnection }

interface Transactions {
  /**
   * Runs `work` in a transaction, which commits if it resolves and rolls back if it throws. Its connection gives promises.
   * @example const done = createPool("mysql://app@localhost/shop").transaction((it) => it.query("DELETE FROM carts"), { retries: 3 })
   */
  transaction<A>(
    work: (connection: TransactionConnection) => A | PromiseLike<A>,
    options?: TransactionOptions
  ): Promise<A>
}

/** mysql2's promise wrapper. */
export interface PromisePool extends promised.Pool, PoolTools, Views, Transactions {
  resume(): Promise<void>
}

/** A mysql2 pool for Kysely, Drizzle and plain mysql2 code, backed by this library's pool. */
export interface Pool extends mysql.Pool, PoolTools, Views, Transactions, AsyncDisposable {
  promise(kind?: PromiseConstructor): PromisePool
}

/**
 * Replaces mysql2's `createPool`. It connects on first use, and throws `PoolConfigError` for a bad option.
 * @example const rows = createPool("mysql://app@localhost/shop").promise().query("SELECT 1")
 */
export const createPool = (options: PoolOptions | string): Pool =>
  new DropIn(typeof options === "string" ? { uri: options } : options) as unknown as Pool
