import type { Traits } from "../../sqltext/classify.js"
import type { TextRow } from "../Wire.js"

/** What shows that a loan is meant to last: the channels and locks that its statements have taken. */
export class LocksAndChannels {
  private count = 0
  private isConfirmed = false

  get any(): boolean {
    return this.count > 0
  }

  note({ holdings }: Traits): void {
    if (holdings === 0) return
    this.count = Math.max(0, this.count + holdings)
    this.isConfirmed = false
  }

  clear(): void {
    this.count = 0
  }

  /** A text cannot show that a lock was refused, so the server is asked, once. */
  confirm(ask: () => Promise<TextRow>): void {
    if (!this.any || this.isConfirmed) return
    this.isConfirmed = true
    ask().then(
      ([count]) => this.isConfirmed && this.any && (this.count = Number(count)),
      () => {}
    )
  }
}
