import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"

/** These run other statements, which may commit or roll back. The server does not say which they did. */
const runsOthers = words("call execute begin do set")

/**
 * A transaction that the server ended when a statement failed. Later statements would each commit by themselves, so they
 * are refused until the borrower ends the transaction too.
 */
export class EndedTransaction {
  private readonly whatHappened: string
  private readonly rolledBack: boolean

  constructor(failed: Traits) {
    this.rolledBack = failed.ordinary
    this.whatHappened = this.rolledBack
      ? "the server rolled this transaction back after an earlier error"
      : failed.single && !runsOthers.has(failed.verb)
        ? `the earlier statements of this transaction are committed: ${failed.verb.toUpperCase()} commits before it runs, even if it then fails`
        : "this transaction ended inside a statement that failed, and its earlier statements may be committed"
  }

  refusal(next: Traits): Error | undefined {
    if (next.transaction !== "same" && !next.commits) return undefined
    const remedy = this.rolledBack ? "send ROLLBACK and start it again" : "send ROLLBACK to go on, which undoes nothing"
    return new Error(`${this.whatHappened}; ${remedy}`)
  }

  /** Adds to the message that a part may be committed. The caller would otherwise think that its ROLLBACK undid it all. */
  explain(error: unknown): unknown {
    if (error instanceof Error && !this.rolledBack) error.message += ` (${this.whatHappened})`
    return error
  }
}
