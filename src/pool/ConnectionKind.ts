import type { Cause, Effect, Scope } from "effect"
import { type Fiber, hasDies, hasFails, hasInterrupts } from "#effect"
import type { Disposition } from "../core/model.js"
import type { Batching } from "../batch/BatchedRead.js"
import type { Lifecycle } from "./PoolOptions.js"
import type { Locks } from "../diagnostics/judge.js"
import type { Site } from "../diagnostics/site.js"

/** How a loan ended. After an interruption or a defect, nobody knows what the borrower was in the middle of. */
export type Outcome = "success" | "failure" | "cut-short"

export const loanOutcome = (cause: Cause.Cause<unknown> | undefined): Outcome =>
  !cause ? "success" : hasInterrupts(cause) || hasDies(cause) ? "cut-short" : "failure"

/** True if the borrower was only interrupted, as by its own timeout. Load shedding learns from those alone. */
export const isGivingUp = (cause: Cause.Cause<unknown>): boolean => !hasFails(cause) && !hasDies(cause)

/** What can be seen of the current loan. */
export interface Activity {
  readonly queryMillis: (now: number) => number
  /** With its literals removed. */
  readonly runningStatement: () => string | undefined
  /** The last statement that the loan has begun, also with its literals removed. */
  readonly latestStatement: () => string | undefined
  /** The line of the latest statement of the loan that has one. */
  readonly statementSite?: Site | undefined
  /** How many statements the loan has begun, and the most frequent of its latest ones, with its literals removed. */
  readonly statements: number
  readonly repeatedStatement: () => string | undefined
  /** When the running statement began. */
  readonly runningSince: number | undefined
  /** The running statement is of a kind that takes locks. */
  readonly mayWaitForLock: boolean
  readonly inTransaction: () => boolean
  /** When the loan last did anything. */
  readonly activeAt: (now: number) => number
  /** The loan listens on a channel or holds a session lock, so it is meant to last and is no leak. */
  readonly isKept: boolean
  /** Starts checking, in the background, that `isKept` is still true. */
  readonly confirmKept: () => void
}

export interface LockReport<C> extends Locks {
  /** The blocker's connection, if it is one of this process's. */
  readonly root?: C | undefined
  waits(connection: C): boolean
}

/** What the pool needs from a kind of connection `C`, whose borrowers are given an `A`. */
export interface ConnectionKind<C = unknown, A = unknown> {
  readonly acquire: Effect.Effect<C, unknown, Scope.Scope>
  readonly ping: ((connection: C) => Effect.Effect<unknown, unknown>) | undefined
  readonly reset: ((connection: C) => Effect.Effect<unknown, unknown>) | undefined
  readonly awaitDeath: ((connection: C) => Effect.Effect<unknown, unknown>) | undefined
  readonly isPermanent: (error: unknown) => boolean
  readonly lend: (connection: C, borrower: Fiber | undefined) => A
  /** Ends the borrower's access, and says what the connection needs next. It must not wait, since the borrower does. */
  readonly takeBack: (connection: C, handle: A, outcome: Outcome) => Disposition
  readonly activity: ((connection: C) => Activity) | undefined
  readonly locks?: () => LockReport<C> | undefined
  /** The round trip to the server in milliseconds, measured while it connected. */
  readonly roundTrip?: (connection: C) => number
  /** Where it connects, for messages. */
  readonly address?: string
  /** A connect has not reached the server, since the option `credentials` has yet to answer. */
  readonly awaitsCredentials?: () => boolean
  /** A test is pretending that the server is down. */
  readonly isDown?: (() => boolean) | undefined
  /** Whether the server has said anything to a connection that is open or opening, or has had no time to. */
  readonly isAnswered?: () => boolean
  /** Called when the pool has no connection and no caller, so that caches can be dropped. */
  readonly rest?: () => void
  readonly batching?: Batching<C, A> | undefined
  /**
   * Lets a test answer a borrow in the pool's place: with a connection that takes no slot, or with a `ConnectionPoolError`.
   * `undefined` leaves the borrow to the pool.
   */
  readonly divert?: (borrower: Fiber | undefined) => Promise<C> | undefined
}

/** Lends the connection itself, and cannot see what is done with it. */
export const genericKind = <A, E>(lifecycle: Lifecycle<A, E>): ConnectionKind<A, A> => {
  const { acquire, ping, reset, awaitDeath } = lifecycle
  const afterOutcome: Record<Outcome, Disposition> = reset
    ? { success: "reset", failure: "reset", "cut-short": "reset" }
    : { success: "keep", failure: ping ? "ping" : "keep", "cut-short": "close" }
  return {
    acquire,
    ping,
    reset,
    awaitDeath,
    isPermanent: (error) => lifecycle.isPermanent?.(error as E) ?? false,
    lend: (connection) => connection,
    takeBack: (_connection, _handle, outcome) => afterOutcome[outcome],
    activity: undefined
  }
}
