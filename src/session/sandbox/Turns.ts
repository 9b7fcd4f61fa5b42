// A sandbox has one connection. Its loans take turns, and their transactions are savepoints, one inside the other.
import { clearTimeout, setTimeout } from "node:timers"
import type { Wire } from "../Wire.js"

/** In real time. A transaction that is idle for this long may be waiting for another loan, which then gets a turn. */
const PATIENCE = 250
/** After this many times that, a loan which still cannot have a turn gets an error. */
const MOST_WAITS = 8

const INTERLEAVED =
  "two transactions have written or made savepoints, and the older one must go on while the newer one is open and idle. " +
  "A sandbox has one connection, so test this outside it"
const BEHIND_CURSOR =
  "a cursor or stream has its one connection, and is not being read. Read all the rows before the next statement"

/** A borrower's transaction. */
export class Transaction {
  /** Set while it is on the stack. It gets one at its first statement. */
  savepoint: string | undefined = undefined
  /** It has `failed` until it is rolled back. It is `undone` if its borrower must take it for failed, while the server goes on. */
  state: "open" | "failed" | "undone" = "open"
  hasWritten = false
  /** The names of the borrower's savepoints, the oldest first. */
  readonly ownSavepoints: Array<string> = []
  /** What another loan has stored meanwhile would be undone by this: a rollback, or even one to a savepoint of its own. */
  undoesOthers: "never" | "whole" | "savepoint" = "never"
  /** How often `PATIENCE` has passed since its last statement, while others waited. */
  idleWaits = 0
  /** It has kept others waiting before, as a stream's does whose reader borrows for each row. */
  hasBeenIdle = false

  /** Without a mode of its own, it gets the session's default at its first statement. */
  constructor(public readOnly: boolean | undefined) {}

  /** It can leave the stack for now, or for good, and nothing is lost. */
  get canStepAside(): boolean {
    return !this.hasOwnSavepoints && (this.state === "open" ? !this.hasWritten : this.undoesOthers === "never")
  }

  get hasOwnSavepoints(): boolean {
    return this.ownSavepoints.length > 0
  }
}

export interface Waiter {
  readonly transaction: Transaction | undefined
  /** A BEGIN needs the connection, but no place on the stack. The rollback at a loan's end waits for as long as it takes. */
  readonly kind: "begin" | "statement" | "clean-up"
  readonly start: () => void
  readonly refuse: (why: string) => void
}

export class Turns {
  /** The transactions that have a savepoint, the oldest first. */
  readonly stack: Array<Transaction> = []
  private waiters: Array<Waiter> = []
  private current: Waiter | undefined = undefined
  private timer: NodeJS.Timeout | undefined = undefined
  /** How far the paused cursor had come, and how often `PATIENCE` has passed since. */
  private paused = { progress: 0, waits: 0 }

  constructor(private readonly wire: Wire) {}

  join(waiter: Waiter): void {
    this.waiters.push(waiter)
    this.advance()
  }

  /** False if its turn has begun. */
  leave(waiter: Waiter): boolean {
    const index = this.waiters.indexOf(waiter)
    return index >= 0 && this.waiters.splice(index, 1).length > 0
  }

  endTurn(): void {
    this.current = undefined
    this.advance()
  }

  /** Turns all waiters away, and resolves once the turn that has begun is over. */
  close(why: string): Promise<void> {
    for (const waiter of this.waiters.splice(0)) waiter.refuse(why)
    return new Promise((resolve) => {
      const start = (): void => (resolve(), this.endTurn())
      this.join({ transaction: undefined, kind: "begin", start, refuse: () => resolve() })
    })
  }

  private advance(): void {
    const top = this.stack.at(-1)
    const isOfTop = ({ transaction }: Waiter): boolean => top !== undefined && transaction === top
    const next =
      !this.current && (this.waiters.find(isOfTop) ?? this.waiters.find((waiter) => this.mayPass(waiter, top)))
    if (next) {
      clearTimeout(this.timer)
      this.timer = undefined
      this.leave((this.current = next))
      if (next.transaction) next.transaction.idleWaits = 0
      next.start()
    }
    if (this.waiters.length > 0) this.timer ??= setTimeout(() => this.countWait(), PATIENCE)
  }

  private mayPass({ transaction, kind }: Waiter, top: Transaction | undefined): boolean {
    if (!top || kind === "begin") return true
    if (top.idleWaits === 0 && !(top.hasBeenIdle && top.canStepAside)) return false
    return (
      !transaction?.savepoint || this.stack.slice(this.stack.indexOf(transaction) + 1).every((it) => it.canStepAside)
    )
  }

  private countWait(): void {
    const { wire, current } = this
    const top = this.stack.at(-1)
    this.timer = undefined
    const isStill = current && wire.paused && wire.progress === this.paused.progress
    this.paused = { progress: wire.progress, waits: isStill ? this.paused.waits + 1 : 0 }
    if (top && !current) top.hasBeenIdle = ++top.idleWaits > 0
    const why = current
      ? this.paused.waits >= MOST_WAITS && BEHIND_CURSOR
      : (top?.idleWaits ?? 0) >= MOST_WAITS && INTERLEAVED
    const isStuck = (waiter: Waiter): boolean => waiter.kind !== "clean-up" && !(!current && this.mayPass(waiter, top))
    if (why) for (const waiter of this.waiters.filter(isStuck)) if (this.leave(waiter)) waiter.refuse(why)
    this.advance()
  }
}
