export interface Link {
  previous: this | undefined
  next: this | undefined
  readonly arrival: number
}

/** Waiters in order of arrival, any of which can be removed in constant time. */
export class LinkedList<T extends Link> {
  first: T | undefined = undefined
  last: T | undefined = undefined

  /** One that is put back belongs near the front, so the search starts there. */
  insert(link: T): void {
    let next = this.last && this.last.arrival > link.arrival ? this.first : undefined
    while (next && next.arrival < link.arrival) next = next.next
    const previous = next ? next.previous : this.last
    link.previous = previous
    link.next = next
    if (previous) previous.next = link
    else this.first = link
    if (next) next.previous = link
    else this.last = link
  }

  remove(link: T): void {
    const { previous, next } = link
    if (previous) previous.next = next
    else this.first = next
    if (next) next.previous = previous
    else this.last = previous
    link.previous = link.next = undefined
  }
}
