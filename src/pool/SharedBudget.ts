import { Effect, type Scope } from "effect"
import { Budget } from "../core/Budget.js"
import type { Spender } from "../diagnostics/Diagnosis.js"
import { MeterGroup } from "../diagnostics/metrics.js"
import { BadOption, count, read } from "../options/rules.js"
import type { Background } from "./Background.js"
import { ExtraLogins } from "./ExtraLogins.js"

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
  readonly #questions: ExtraLogins
  readonly #cancels: ExtraLogins
  /** How many of its pools can stop a statement only by logging in. */
  #needCancels = 0
  #settling = false
  #hasWarned = false
  readonly stats: ConnectionBudget["stats"]

  /** Throws `BadOption`. */
  static of(option: unknown): SharedBudget | undefined {
    if (option === undefined || option instanceof SharedBudget) return option
    throw new BadOption(
      "budget",
      "is not a budget. Set it to what yield* ConnectionPool.makeBudget({ maxSize }) gives, or on a Promise pool createBudget({ maxSize })."
    )
  }

  /** From the size that a user has given. Throws `BadOption`. */
  static make(maxSize: unknown): SharedBudget {
    return new SharedBudget(read("maxSize", maxSize ?? "missing", count(1, 1)))
  }

  private constructor(readonly maxSize: number) {
    const core = (this.#core = new Budget(maxSize))
    this.#questions = new ExtraLogins(core, () => this.settle())
    this.#cancels = new ExtraLogins(core, () => this.settle())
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

  warnIfFloorsDoNotFit(background: Background): void {
    if (this.#hasWarned || this.#core.keepsFloors) return
    this.#hasWarned = true
    const warning =
      `A budget has room for ${this.#core.forPools} connections, too few for the minSize and reserves of all its pools. ` +
      "So it keeps nothing for any pool. Lower those, or raise the budget's maxSize."
    background.fork(Effect.logWarning(warning))
  }

  /** Until the scope closes, one permit is kept from the pools, so that a statement can be cancelled when all are busy. */
  get keepOneForCancels(): Effect.Effect<void, never, Scope.Scope> {
    const addNeed = (change: number): Effect.Effect<void> =>
      Effect.sync(() => {
        this.#needCancels += change
        this.#core.keepOneFor(this.#needCancels > 0 ? this.#cancels.share : undefined)
        this.settle()
      })
    return Effect.acquireRelease(addNeed(1), () => addNeed(-1))
  }

  /** Holds a permit for a connection outside any pool, until the scope closes. False if none comes within `patience`. */
  permit(patience: number, isCancel = false): Effect.Effect<boolean, never, Scope.Scope> {
    // In a budget of one, the connection that is to be cancelled has the only permit.
    return isCancel ? this.#cancels.permit(this.maxSize > 1 ? patience : 0) : this.#questions.permit(patience)
  }
}
