import { readOptions } from "../pool/readOptions.js"
import { SharedBudget } from "../pool/SharedBudget.js"
import { run } from "./run.js"

/** One limit on the open connections of many pools. Give it to each as the option `budget`. */
export interface Budget {
  readonly maxSize: number
  /** `open` counts the connections that are opening or closing too. `waiting` counts pools. */
  stats(): Promise<{ readonly open: number; readonly waiting: number }>
}

const shared = new WeakMap<object, SharedBudget>()

/**
 * `ConnectionPool.makeBudget` for Promise code. Throws `PoolConfigError`.
 * @example const acme = new Pool({ database: "acme", budget: createBudget({ maxSize: 20 }) })
 */
export const createBudget = (options: { readonly maxSize: number }): Budget => {
  const inner = readOptions({}, () => SharedBudget.make(options?.maxSize))
  const budget: Budget = { maxSize: inner.maxSize, stats: () => run(inner.stats) }
  shared.set(budget, inner)
  return budget
}

/** The option `budget`, as the pools take it. */
export const sharedBudgetOf = <A extends object>(option: A | undefined): SharedBudget | undefined =>
  SharedBudget.of(shared.get(option!) ?? option)
