// What every contender is asked to do, on either version of Effect.
import { Effect, type Scope } from "effect"
import type { Operation, PromiseOperation } from "./measure.js"

export type Through = "query" | "execute" | "borrow" | "Kysely" | "Drizzle" | "transaction" | "readOnly" | "withFiber"

export interface Work {
  readonly callers: number
  readonly hold?: boolean
  /** Each call is a transaction with a read and a write. */
  readonly transaction?: boolean
  /** Each call streams every row. */
  readonly stream?: boolean
  /** How many different reads there are, up to 20. */
  readonly texts?: number
  /** There are writes, transactions and slow statements among the reads. */
  readonly mix?: boolean
  /** How Promise code reads. */
  readonly through?: Through
  /** The calls are those of the shop. */
  readonly shop?: boolean
  readonly url?: string
}

export type Contender = (work: Work) => Effect.Effect<Operation | PromiseOperation, unknown, Scope.Scope>

export const SIZE = 10
export const WAIT = 3_000
export const ROWS = 10_000

export const READ = "SELECT id, name FROM users WHERE id = $1"
export const MYSQL_READ = READ.replace("$1", "?")

export const anyId = (): number => 1 + Math.floor(Math.random() * ROWS)

/** Other pools do not show when a read's wait ends, so for reads the whole latency is reported. */
export const reading =
  (read: () => Effect.Effect<unknown, unknown>): Operation =>
  (served) =>
    Effect.map(read(), served)
