import { Effect, type Scope } from "effect"
import { callback } from "#effect"
import { type Budget, Share } from "../core/Budget.js"
import type { Owner } from "./SharedBudget.js"

interface Asker {
  hasPermit: boolean
  wake?: () => void
}

const nothing = (): undefined => undefined

/** A budget's permits for connections outside any pool, such as one that cancels a statement. They are given in order. */
export class ExtraLogins {
  readonly share: Share<Owner>
  private readonly askers = new Set<Asker>()

  constructor(
    private readonly budget: Budget<Owner>,
    private readonly settle: () => void
  ) {
    const member = { now: () => 0, spare: nothing, giveUp: nothing, wakeBy: nothing, offer: () => this.serve() }
    this.share = new Share(budget, member, { flush: nothing, report: nothing })
  }

  /** Holds a permit until the scope closes. False if none is free within `patience` milliseconds. */
  permit(patience: number): Effect.Effect<boolean, never, Scope.Scope> {
    const { budget, share, askers } = this
    const leaveQueue = (asker: Asker): void => {
      askers.delete(asker)
      budget.setWaiting(share, askers.size > 0)
      this.settle()
    }
    const giveBack = (asker: Asker): void => {
      if (asker.hasPermit) budget.giveBack(share)
      leaveQueue(asker)
    }
    const ask = Effect.sync((): Asker => ({ hasPermit: askers.size === 0 && budget.take(share) }))
    const held = Effect.acquireRelease(ask, (asker) => Effect.sync(() => giveBack(asker)))
    return Effect.flatMap(held, (asker) => {
      if (asker.hasPermit || patience === 0) return Effect.succeed(asker.hasPermit)
      const offered = callback<void>((resume) => {
        asker.wake = () => resume(Effect.void)
        askers.add(asker)
        budget.setWaiting(share, true)
        this.settle()
      })
      const waiting = Effect.ignore(Effect.timeout(Effect.interruptible(offered), patience))
      return Effect.map(waiting, () => (leaveQueue(asker), asker.hasPermit))
    })
  }

  private serve(): void {
    const [first] = this.askers
    if (!first || !this.budget.take(this.share)) return
    this.askers.delete(first)
    this.budget.setWaiting(this.share, this.askers.size > 0)
    first.hasPermit = true
    first.wake!()
  }
}
