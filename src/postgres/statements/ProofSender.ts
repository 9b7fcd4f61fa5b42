import type { WireContext, WireEvents } from "../../session/Wire.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { OwnRequests } from "./OwnRequests.js"
import type { ProvedLoan } from "./ProvedLoan.js"

/** Runs rounds of the pool's proofs on one connection, between its loans. */
export class ProofSender {
  private isSending = false

  constructor(
    private readonly pipeline: Pipeline,
    private readonly own: OwnRequests,
    private readonly proved: ProvedLoan,
    private readonly context: WireContext,
    private readonly events: WireEvents
  ) {}

  get hasRound(): boolean {
    const { proofs, due } = this.proved
    return proofs.hasRound(due, this.context) && this.pipeline.idle
  }

  /** Sends one round, and more for as long as nobody wants the connection. The end of any later loan sends the rest. */
  send(done: () => void): void {
    const { context, own, proved } = this
    const steps = proved.proofs.beginRound(proved.due, own.link === "direct", context.now())
    if (!steps) return done()
    this.isSending = true
    own.sendRound(steps, (succeeded) => {
      this.endRound(succeeded)
      const isFree = !this.events.lent && context.counts().pending === 0
      if (succeeded && isFree && this.hasRound) this.send(done)
      else done()
    })
  }

  /** The connection has ended, so no reply will come. */
  abandon(): void {
    this.endRound(false)
  }

  private endRound(succeeded: boolean): void {
    if (this.isSending) this.proved.proofs.endRound(succeeded, this.context.now())
    this.isSending = false
  }
}
