import { Effect, Exit } from "effect"
import { errorOf } from "#effect"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { History } from "../diagnostics/History.js"
import type { Stats } from "../diagnostics/Stats.js"
import { BadOption } from "../options/rules.js"
import type { ConnectionPool, Observable } from "../pool/api.js"
import { configError } from "../pool/errors.js"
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
  /**
   * For tests: until that object's `end()`, everything on this pool runs in one transaction, which is then rolled back.
   * @example const ended = new Pool().sandbox().then((sandbox) => sandbox.end())
   */
  sandbox(): Promise<OpenSandbox>
  /** For `PoolHttp`, in an Effect program. */
  readonly observable: Observable
}

const run = async <A>(effect: Effect.Effect<A, unknown>): Promise<A> => {
  const exit = await Effect.runPromiseExit(effect)
  if (Exit.isFailure(exit)) throw errorOf(exit.cause)
  return exit.value
}

/** For a program that assigns to the size in its pool's options. Throws `PoolConfigError`. */
export const resizeTo = (pool: Pick<ConnectionPool<never>, "resize">, size: unknown): void => {
  const exit = Effect.runSyncExit(pool.resize({ maxSize: Number(size) }))
  if (Exit.isFailure(exit)) throw errorOf(exit.cause)
}

/** They are not enumerable, as methods are not. */
export const addTools = <Pool extends object>(
  target: Pool,
  pool: Observable & Pick<ConnectionPool<never>, "resize">,
  sandbox: PoolTools["sandbox"]
): Pool & PoolTools => {
  const tools: PoolTools = {
    stats: () => run(pool.stats),
    diagnose: () => run(pool.diagnose),
    history: () => run(pool.history),
    resize: async (sizes) => {
      const other = Object.keys(sizes).find((name) => name !== "maxSize" && name !== "minSize")
      if (other) throw configError(new BadOption(other, "is not one of resize. Give it maxSize or minSize."))
      return run(pool.resize(sizes))
    },
    sandbox,
    observable: pool
  }
  for (const [name, value] of Object.entries(tools)) {
    if (!(name in target)) Object.defineProperty(target, name, { value, writable: true, configurable: true })
  }
  return target as Pool & PoolTools
}
