import { DeadlineHeap } from "./DeadlineHeap.js"
import type { Ticket } from "./model.js"

class Line<T extends Ticket> {
  first: T | undefined = undefined
  private last: T | undefined = undefined

  /** Newcomers go last. One that is put back goes near the front, so that is where its place is sought. */
  insert(ticket: T): void {
    let next = this.last && this.last.arrival > ticket.arrival ? this.first : undefined
    while (next && next.arrival < ticket.arrival) next = next.next
    const previous = next ? next.previous : this.last
    ticket.previous = previous
    ticket.next = next
    if (previous) previous.next = ticket
    else this.first = ticket
    if (next) next.previous = ticket
    else this.last = ticket
  }

  remove(ticket: T): void {
    const { previous, next } = ticket
    if (previous) previous.next = next
    else this.first = next
    if (next) next.previous = previous
    else this.last = previous
    ticket.previous = ticket.next = undefined
  }
}

const earlier = <T extends Ticket>(a: T | undefined, b: T | undefined): T | undefined =>
  a && (!b || a.arrival < b.arrival) ? a : b

/**
 * Waiters by arrival and by deadline. For those with the pool's own timeout the two orders are the same, so a linked
 * list serves both in constant time. Only those with a timeout of their own need a heap as well.
 */
export class WaitQueue<T extends Ticket> {
  size = 0
  private arrivals = 0
  private readonly usual = new Line<T>()
  private readonly patient = new Line<T>()
  private readonly custom = new Line<T>()
  private readonly customDeadlines = new DeadlineHeap<T>((ticket) => this.deadline(ticket))

  constructor(private readonly usualTimeout: number) {}

  get oldest(): T | undefined {
    return earlier(earlier(this.usual.first, this.patient.first), this.custom.first)
  }

  /** For each kind of timeout, the waiter whose deadline is nearest. */
  get mostUrgent(): Array<T> {
    return [this.usual.first, this.patient.first, this.customDeadlines.earliest].filter(
      (ticket) => ticket !== undefined
    )
  }

  timeoutOf({ timeout }: T): number {
    return typeof timeout === "number" ? timeout : this.usualTimeout
  }

  deadline(ticket: T): number {
    return ticket.since + this.timeoutOf(ticket)
  }

  /** How many have waited since before `time`. */
  countSince(time: number): number {
    let count = 0
    for (const line of [this.usual, this.patient, this.custom]) {
      for (let ticket = line.first; ticket && ticket.since < time; ticket = ticket.next) count++
    }
    return count
  }

  add(ticket: T): void {
    ticket.arrival = this.arrivals++
    this.putBack(ticket)
  }

  /** Returns a ticket to the place that it had. */
  putBack(ticket: T): void {
    this.size++
    this.lineOf(ticket).insert(ticket)
    if (typeof ticket.timeout === "number") this.customDeadlines.add(ticket)
  }

  remove(ticket: T): void {
    this.size--
    this.lineOf(ticket).remove(ticket)
    if (typeof ticket.timeout === "number") this.customDeadlines.remove(ticket)
  }

  *[Symbol.iterator](): Iterator<T> {
    for (const line of [this.usual, this.patient, this.custom]) {
      for (let ticket = line.first; ticket; ticket = ticket.next) yield ticket
    }
  }

  private lineOf({ timeout }: T): Line<T> {
    return timeout === "usual" ? this.usual : timeout === "patient" ? this.patient : this.custom
  }
}
