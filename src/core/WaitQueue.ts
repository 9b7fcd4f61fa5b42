import { Heap } from "./Heap.js"
import { LinkedList } from "./LinkedList.js"
import type { Loan } from "./model.js"

const earlier = <T extends Loan>(a: T | undefined, b: T | undefined): T | undefined =>
  a && (!b || a.arrival < b.arrival) ? a : b

/**
 * The waiters of all lanes, by arrival and by deadline. For those with the pool's own timeout the two orders are the same, so a linked
 * list serves both in constant time. Only those with a timeout of their own need a heap as well.
 */
export class WaitQueue<T extends Loan> {
  size = 0
  private arrivals = 0
  private readonly usual = new LinkedList<T>()
  private readonly patient = new LinkedList<T>()
  private readonly custom = new LinkedList<T>()
  private readonly customDeadlines = new Heap<T>((a, b) => this.deadline(a) < this.deadline(b))

  constructor(private readonly usualTimeout: number) {}

  get oldest(): T | undefined {
    return earlier(earlier(this.usual.first, this.patient.first), this.custom.first)
  }

  /** For each kind of timeout, the waiter whose deadline is nearest. */
  get mostUrgent(): Array<T> {
    return [this.usual.first, this.patient.first, this.customDeadlines.first].filter((loan) => loan !== undefined)
  }

  longestWait(now: number): number {
    return now - (this.oldest?.since ?? now)
  }

  timeoutOf({ timeout }: T): number {
    return typeof timeout === "number" ? timeout : this.usualTimeout
  }

  deadline(loan: T): number {
    return loan.since + this.timeoutOf(loan)
  }

  /** How many have waited since before `time`. */
  countSince(time: number): number {
    let count = 0
    for (const list of [this.usual, this.patient, this.custom]) {
      for (let loan = list.first; loan && loan.since < time; loan = loan.next) count++
    }
    return count
  }

  add(loan: T): void {
    loan.arrival = this.arrivals++
    this.putBack(loan)
  }

  /** Returns a loan to the position that it had. */
  putBack(loan: T): void {
    this.size++
    this.listOf(loan).insert(loan)
    if (typeof loan.timeout === "number") this.customDeadlines.add(loan)
  }

  remove(loan: T): void {
    this.size--
    this.listOf(loan).remove(loan)
    if (typeof loan.timeout === "number") this.customDeadlines.remove(loan)
  }

  *[Symbol.iterator](): Iterator<T> {
    for (const list of [this.usual, this.patient, this.custom]) {
      for (let loan = list.first; loan; loan = loan.next) yield loan
    }
  }

  private listOf({ timeout }: T): LinkedList<T> {
    return timeout === "usual" ? this.usual : timeout === "patient" ? this.patient : this.custom
  }
}
