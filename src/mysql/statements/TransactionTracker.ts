import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { AUTOCOMMIT, IN_TRANSACTION } from "../protocol/packets.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { changesData } from "../reset/repeats.js"
import { EndedTransaction } from "./EndedTransaction.js"

/** Follows the borrower's transaction through the server's status flags. */
export class TransactionTracker {
  /** A statement such as DDL has ended a transaction that the borrower has not. */
  hasCommittedPart = false
  /** As far as its text shows, the latest statement has left a transaction open. */
  private shouldBeOpen = false
  /** A transaction was open when the latest statement began. */
  private wasOpen = false
  /** The open transaction has had a statement other than a read. */
  private hasWritten = false
  /** Set while the borrower takes a transaction for open that the server has ended. */
  private ended: EndedTransaction | undefined = undefined

  constructor(private readonly pipeline: Pipeline) {}

  get state(): "none" | "open" | "unknown" {
    if (!this.isOpen) return this.ended ? "unknown" : "none"
    // With autocommit off, a mere read opens a transaction.
    return this.pipeline.status & AUTOCOMMIT || this.hasWritten ? "open" : "unknown"
  }

  private get isOpen(): boolean {
    return (this.pipeline.status & IN_TRANSACTION) !== 0
  }

  /** Throws if the statement is meant for a transaction that the server has ended. */
  admit(statement: Statement, traits: Traits): void {
    const refusal = statement.internal ? undefined : this.ended?.refusal(traits)
    if (traits.transaction !== "same") this.ended = undefined
    if (refusal) throw refusal
  }

  noteStart(traits: Traits): void {
    const staysAsItIs = traits.transaction === "same"
    this.hasCommittedPart = staysAsItIs && (this.hasCommittedPart || (this.shouldBeOpen && !this.isOpen))
    this.shouldBeOpen = staysAsItIs && this.isOpen
    this.wasOpen = this.isOpen
    // The verb counts too, because a write with RETURNING is answered as a read is.
    this.hasWritten = (this.hasWritten && this.wasOpen) || changesData.has(traits.verb)
  }

  /** The statement was answered with an OK packet in place of rows. */
  noteWrite(): void {
    this.hasWritten = true
  }

  /** Call this with fresh status flags. Gives the transaction that the failed statement has ended, if it has. */
  noteFailure(traits: Traits): EndedTransaction | undefined {
    if (!this.wasOpen || this.isOpen || traits.transaction !== "same") return undefined
    return (this.ended = new EndedTransaction(traits))
  }

  endLoan(): void {
    this.hasCommittedPart = this.shouldBeOpen = false
    this.ended = undefined
  }
}
