import { Effect, Exit } from "effect"
import { callback } from "#effect"

/**
 * A latch whose waiters resume after the code that opened it has returned. Effect's own takes a kilobyte, which adds up
 * with a pool for each of thousands of tenants.
 */
export class Latch {
  private waiters: ReadonlyArray<(next: Effect.Effect<void>) => void> = []

  constructor(private isOpen = false) {}

  get await(): Effect.Effect<void> {
    return callback((resume) => {
      if (this.isOpen) return resume(Exit.void)
      this.waiters = [...this.waiters, resume]
      return Effect.sync(() => void (this.waiters = this.waiters.filter((other) => other !== resume)))
    })
  }

  readonly open = (): void => {
    if (this.isOpen) return
    const { waiters } = this
    this.isOpen = true
    if (waiters.length > 0) this.waiters = []
    for (const resume of waiters) resume(Exit.void)
  }

  close(): void {
    this.isOpen = false
  }
}
