import { Effect, type Scope } from "effect"
import { callback } from "#effect"
import { Budget, Share } from "../core/Budget.js"
import type { Spender } from "../diagnostics/Diagnosis.js"
import { MeterGroup } from "../diagnostics/metrics.js"
import { BadOption } from "../options/rules.js"

/** One limit on the open connections of many pools. Give it to each as the option `budget`. */
export interface ConnectionBudget {
  readonly maxSize: number
  /** `open` counts the connections that are opening or closing too. `waiting` counts pools. */
  readonly stats: Effect.Effect<{ readonly open: number; readonly waiting: number }>
}

/** The pool behind a member of the budget. */
export interface Owner {
  /** Carries out the actions that the budget has caused in the pool's state. */
  readonly flush: () => void
  readonly report: () => Spender | undefined
}

/** A budget, with the loop that carries out its decisions. */
export class SharedBudget implements ConnectionBudget {
  readonly #core: Budget<Owner>
  readonly #meters = new MeterGroup()
  #settling = false
  readonly stats: ConnectionBudget["stats"]

  /** Throws `BadOption`. */
  static of(option: unknown): SharedBudget | undefined {
    if (option === undefined || option instanceof SharedBudget) return option
    throw new BadOption(
      "budget",
      "is not a budget. Set it to what yield* ConnectionPool.makeBudget({ maxSize }) gives."
    )
  }

  constructor(readonly maxSize: number) {
    const core = (this.#core = new Budget(maxSize))
    this.stats = Effect.sync(() => ({ open: core.used, waiting: core.waiting }))
  }

  get core(): Budget<Owner> {
    return this.#core
  }

  get meters(): MeterGroup {
    return this.#meters
  }

  /** Hands out free permits and makes room for waiting pools. It runs after each change of any member. */
  settle(): void {
    if (this.#settling) return
    this.#settling = true
    try {
      for (let share = this.#core.step(); share; share = this.#core.step()) share.owner.flush()
    } finally {
      this.#settling = false
    }
  }

  /** The pools that hold permits, those with most first. */
  spenders(): Array<Spender> {
    const all = [...this.#core.holders].flatMap(({ owner }) => owner.report() ?? [])
    return all.sort((a, b) => b.connections - a.connections)
  }

  /**
   * Holds a permit until the scope closes, for a connection outside any pool, such as one that cancels a statement. If
   * none is free within `patience` milliseconds, it gives false, or with `insists` goes over the budget.
   */
  permit(patience: number, insists = false): Effect.Effect<boolean, never, Scope.Scope> {
    const core = this.#core
    const settle = this.settle.bind(this)
    return Effect.gen(function* () {
      let notify = (): void => {}
      const nothing = (): undefined => undefined
      const member = { now: () => 0, spare: nothing, giveUp: nothing, wakeBy: nothing, offer: () => core.take(share) }
      const share: Share<Owner> = new Share(core, member, { flush: () => notify(), report: nothing })
      const stopWaiting = (): void => {
        core.setWaiting(share, false)
        settle()
      }
      const giveBack = (): void => {
        if (share.permits > 0) core.giveBack(share)
        stopWaiting()
      }
      yield* Effect.addFinalizer(() => Effect.sync(giveBack))
      if (core.take(share) || patience === 0) return share.permits > 0
      const offered = callback<void>((resume) => {
        notify = () => resume(Effect.void)
        core.setWaiting(share, true)
        settle()
      })
      yield* Effect.ignore(Effect.timeout(Effect.interruptible(offered), patience))
      if (insists && share.permits === 0) core.overdraw(share)
      stopWaiting()
      return share.permits > 0
    })
  }
}
