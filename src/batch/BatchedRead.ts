import type { QueryStats } from "./QueryStats.js"

/** All that a loan is for, when that is one read which could travel in a packet. */
export interface Read {
  readonly queryStats: QueryStats
  /** False for a connection on which its borrower has to do something first. */
  fits(connection: unknown): boolean
}

/** A read's place in one packet. Whoever carries it fills in the last two. */
export interface BatchedRead<R extends Read = Read> {
  readonly read: R
  /** Its caller's async context. */
  readonly context: { runInAsyncScope(f: () => unknown): unknown }
  /** Its caller's fiber, if it has one. */
  readonly owner: unknown
  readonly estimatedMillis: number
  /** None while the server has not come to it. */
  outcome: "served" | "failed" | "wrote" | undefined
  result: unknown
}
