import type { Traits } from "../../sqltext/classify.js"
import type { Script } from "../../sqltext/transactionControl.js"
import type { Statement } from "../Wire.js"

/** Runs a statement on the sandbox's real session, and gives the driver's own result or error. */
export type Send<Result = unknown> = (statement: Statement) => Promise<Result>

/** How a borrower's statement is to run. */
export interface Passage {
  readonly script: Script
  readonly isStandalone: boolean
  /** It ends a transaction, as a standalone statement does, and no other one is open. So deferred constraints are due. */
  readonly checksConstraints: boolean
  /** Called if one of those is what fails. */
  readonly onViolation: () => void
  /** The savepoint of the borrower's that it names, and how many of those come before that one. */
  readonly names: { readonly savepoint: string; readonly index: number } | undefined
  /** The savepoint to release once it has succeeded. */
  readonly releases: string | undefined
}

/**
 * What a sandbox does in one way on PostgreSQL and in another on MySQL. `loan` tells the sandbox's loans apart. Only one of
 * these calls is under way at a time.
 */
export interface Imitator {
  /** A failed statement aborts the transaction that it is in. */
  readonly abortsOnError: boolean
  /** A BEGIN inside a transaction commits that one. */
  readonly beginCommits: boolean
  /** Which transaction `SET TRANSACTION` is for. */
  readonly setsTermsOf: "open" | "next"
  /** Begins a transaction that the server itself refuses to commit. */
  open(): Promise<void>
  /** Rolls that back. Gives what could not be undone, if anything. */
  close(): Promise<string | undefined>
  /** Runs statements of the sandbox's own, in order. */
  run(...texts: ReadonlyArray<string>): Promise<void>
  /**
   * Gives the session this loan's settings in place of another's, and then makes `savepoint`. `others` are the loans that have
   * used the session and are still out.
   */
  enter(loan: object, others: ReadonlySet<object>, savepoint: string | undefined): Promise<void>
  /** The error for a statement that cannot run here. */
  refusal(statement: Statement, traits: Traits, transaction: "none" | "open" | "aborted"): Error | undefined
  /** The error for a write in a read-only transaction, where the server cannot be made to give it. */
  readOnlyRefusal?(statement: Statement, traits: Traits): Error | undefined
  /** The error for a savepoint that the transaction lacks, where the server could find another loan's of that name. */
  noSuchSavepoint?(name: string): Error
  forward(loan: object, statement: Statement, traits: Traits, passage: Passage): Promise<unknown>
  /** Gives the caller of a BEGIN, COMMIT or the like its usual result. */
  answer(statement: Statement, script: Script): Promise<unknown>
  /** Whether the session's settings make a new transaction read-only. */
  isReadOnlyByDefault(): Promise<boolean>
  /** That has to be asked again after this statement. */
  mayChangeDefault(traits: Traits): boolean
  /** Fails if the deferred constraints are violated. */
  checkConstraints(): Promise<void>
  /** The loan's transaction has ended. `run` has released its savepoint, or rolled back to it. */
  endTransaction(loan: object, how: "commit" | "rollback"): Promise<void>
  /** The server has rolled back the sandbox's whole transaction with this error. */
  endsAll(error: unknown): boolean
}
