import { DeadlineHeap } from "./DeadlineHeap.js"
import type { Loan } from "./model.js"

class LinkedList<T extends Loan> {
  first: T | undefined = undefined
  private last: T | undefined = undefined

  /** Keeps the list in order of arrival. A loan that is put back belongs near the front, so the search starts there. */
  insert(loan: T): void {
    let next = this.last && this.last.arrival > loan.arrival ? this.first : undefined
    while (next && next.arrival < loan.arrival) next = next.next
    const previous = next ? next.previous : this.last
    loan.previous = previous
    loan.next = next
    if (previous) previous.next = loan
    else this.first = loan
    if (next) next.previous = loan
    else this.last = loan
  }

  remove(loan: T): void {
    const { previous, next } = loan
    if (previous) previous.next = next
    else this.first = next
    if (next) next.previous = previous
    else this.last = previous
    loan.previous = loan.next = undefined
  }
}

const earlier = <T extends Loan>(a: T | undefined, b: T | undefined): T | undefined =>
  a && (!b || a.arrival < b.arrival) ? a : b

/**
 * Waiters by arrival and by deadline. For those with the pool's own timeout the two orders are the same, so a linked
 * list serves both in constant time. Only those with a timeout of their own need a heap as well.
 */
export class WaitQueue<T extends Loan> {
  size = 0
  private arrivals = 0
  private readonly usual = new LinkedList<T>()
  private readonly patient = new LinkedList<T>()
  private readonly custom = new LinkedList<T>()
  private readonly customDeadlines = new DeadlineHeap<T>((loan) => this.deadline(loan))

  constructor(private readonly usualTimeout: number) {}

  get oldest(): T | undefined {
    return earlier(earlier(this.usual.first, this.patient.first), this.custom.first)
  }

  /** For each kind of timeout, the waiter whose deadline is nearest. */
  get mostUrgent(): Array<T> {
    return [this.usual.first, this.patient.first, this.customDeadlines.earliest].filter((loan) => loan !== undefined)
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

  /** Visits the waiters in order of arrival, for as long as `visitor` returns true. */
  visit(visitor: (loan: T) => boolean): void {
    let [usual, patient, custom] = [this.usual.first, this.patient.first, this.custom.first]
    for (let loan = this.oldest; loan && visitor(loan); loan = earlier(earlier(usual, patient), custom)) {
      if (loan === usual) usual = loan.next
      else if (loan === patient) patient = loan.next
      else custom = loan.next
    }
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
