import { Effect, Exit } from "effect"
import { errorOf } from "#effect"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { History } from "../diagnostics/History.js"
import type { Stats } from "../diagnostics/Stats.js"
import { BadOption } from "../options/rules.js"
import type { ConnectionPool, Observable } from "../pool/api.js"
import { configError } from "../pool/errors.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import type { Lending } from "./Lending.js"
import { run } from "./run.js"
import type { OpenSandbox } from "../session/sandbox/Sandboxes.js"

/** What the Promise pools have beyond the pools that they replace. */
export interface PoolTools {
  /** The pool at this instant, and its totals. */
  stats(): Promise<Stats>
  /** Says why callers are waiting, who holds the connections, and what to change. */
  diagnose(): Promise<Diagnosis>
  /** Its last three hours, and its last 50 incidents. */
  history(): Promise<History>
  /** Changes the size while running. A surplus closes as it is released. */
  resize(sizes: Parameters<ConnectionPool<never>["resize"]>[0]): Promise<void>
  /** Replaces every connection, also of the replicas and of `listen`: idle ones now, and borrowed ones as they are released. */
  invalidateAll(): Promise<void>
  /** Holds new calls in the queue and opens no connection, as during a planned switch-over. Their wait timeout still runs. */
  suspend(): Promise<void>
  resume(): Promise<void>
  /**
   * For tests: until that object's `end()`, everything on this pool runs in one transaction, which is then rolled back.
   * @example const ended = new Pool().sandbox().then((sandbox) => sandbox.end())
   */
  sandbox(): Promise<OpenSandbox>
  /** For `PoolHttp`, in an Effect program. */
  readonly observable: Observable
}

/** For a program that assigns to the size in its pool's options. Throws `PoolConfigError`. */
export const resizeTo = (pool: Pick<ConnectionPool<never>, "resize">, size: unknown): void => {
  const exit = Effect.runSyncExit(pool.resize({ maxSize: Number(size) }))
  if (Exit.isFailure(exit)) throw errorOf(exit.cause)
}

export const toolsOf = ({ pool }: Pick<DatabasePool, "pool">): Omit<PoolTools, "sandbox"> => ({
  stats: () => run(pool.stats),
  diagnose: () => run(pool.diagnose),
  history: () => run(pool.history),
  resize: async (sizes) => {
    const other = Object.keys(sizes).find((name) => name !== "maxSize" && name !== "minSize")
    if (other) throw configError(new BadOption(other, "is not one of resize. Give it maxSize or minSize."))
    return run(pool.resize(sizes))
  },
  invalidateAll: () => run(pool.invalidateAll),
  suspend: () => run(pool.suspend),
  resume: () => run(pool.resume),
  observable: pool
})

/** They are not enumerable, as methods are not. */
export const addTools = <Pool extends object>(target: Pool, lending: Lending<any>): Pool & PoolTools => {
  const { observable } = lending.setUps
  const tools: PoolTools = { ...toolsOf(lending.backing.running), observable, sandbox: () => lending.sandbox() }
  for (const [name, value] of Object.entries(tools)) {
    if (!(name in target)) Object.defineProperty(target, name, { value, writable: true, configurable: true })
  }
  return target as Pool & PoolTools
}
