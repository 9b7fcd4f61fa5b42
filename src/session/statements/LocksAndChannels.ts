import type { Traits } from "../../sqltext/classify.js"
import type { TextRow } from "../Wire.js"

/** Counts the session locks and LISTEN channels of a loan. One that has any is idle on purpose, and is not a leak. */
export class LocksAndChannels {
  private count = 0
  /** Whether the server has been asked since the count last changed. */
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

  /** The count comes from statements' texts, and `pg_try_advisory_lock` may have failed. So the server is asked, once. */
  confirm(ask: () => Promise<TextRow>): void {
    if (!this.any || this.isConfirmed) return
    this.isConfirmed = true
    ask().then(
      ([count]) => {
        if (this.isConfirmed && this.any) this.count = Number(count)
      },
      () => {}
    )
  }
}
