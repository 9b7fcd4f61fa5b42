import { DeadlineHeap } from "./DeadlineHeap.js"
import type { Ticket } from "./model.js"

class Line<T extends Ticket> {
  first: T | undefined = undefined
  private last: T | undefined = undefined

  append(ticket: T): void {
    ticket.previous = this.last
    if (this.last) this.last.next = ticket
    else this.first = ticket
    this.last = ticket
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

/**
 * Waiters by arrival and by deadline. For those with the pool's own timeout the two orders are the same, so a linked
 * list serves both in constant time. Only those with a timeout of their own need a heap as well.
 */
export class WaitQueue<T extends Ticket> {
  size = 0
  private arrivals = 0
  private readonly usual = new Line<T>()
  private readonly custom = new Line<T>()
  private readonly customDeadlines = new DeadlineHeap<T>()

  constructor(private readonly usualTimeout: number) {}

  get oldest(): T | undefined {
    const usual = this.usual.first
    const custom = this.custom.first
    return usual && (!custom || usual.arrival < custom.arrival) ? usual : custom
  }

  get mostUrgent(): T | undefined {
    const usual = this.usual.first
    const custom = this.customDeadlines.earliest
    return usual && (!custom || usual.deadline <= custom.deadline) ? usual : custom
  }

  add(ticket: T): void {
    // Counting afresh whenever the queue is empty keeps the number a small integer.
    this.arrivals = this.size++ === 0 ? 0 : this.arrivals + 1
    ticket.arrival = this.arrivals
    if (ticket.timeout === this.usualTimeout) return this.usual.append(ticket)
    this.custom.append(ticket)
    this.customDeadlines.add(ticket)
  }

  remove(ticket: T): void {
    this.size--
    if (ticket.heapIndex < 0) return this.usual.remove(ticket)
    this.custom.remove(ticket)
    this.customDeadlines.remove(ticket)
  }

  *[Symbol.iterator](): Iterator<T> {
    for (const line of [this.usual, this.custom]) {
      for (let ticket = line.first; ticket; ticket = ticket.next) yield ticket
    }
  }
}
