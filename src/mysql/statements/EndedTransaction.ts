import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"

/** What these run may commit or roll back, and the server does not say which it did. */
const runsOthers = words("call execute begin do set")

/**
 * A transaction that the server ended when a statement failed. What follows would commit piece by piece, so it is
 * refused until the borrower ends the transaction too.
 */
export class EndedTransaction {
  private readonly fate: string
  private readonly rolledBack: boolean

  constructor(failed: Traits) {
    this.rolledBack = failed.ordinary
    this.fate = this.rolledBack
      ? "the server rolled this transaction back after an earlier error"
      : failed.single && !runsOthers.has(failed.verb)
        ? `the earlier statements of this transaction are committed: ${failed.verb.toUpperCase()} commits before it runs, even if it then fails`
        : "this transaction ended inside a statement that failed, and its earlier statements may be committed"
  }

  refusal(next: Traits): Error | undefined {
    if (next.transaction !== "same" && !next.commits) return undefined
    const remedy = this.rolledBack ? "send ROLLBACK and start it again" : "send ROLLBACK to go on, which undoes nothing"
    return new Error(`${this.fate}; ${remedy}`)
  }

  /** A caller that sees only this error would take the ROLLBACK that follows to have undone everything. */
  explain(error: unknown): unknown {
    if (error instanceof Error && !this.rolledBack) error.message += ` (${this.fate})`
    return error
  }
}
