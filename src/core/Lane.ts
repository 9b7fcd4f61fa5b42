import { type Link, LinkedList } from "./LinkedList.js"
import { QueueGrowth } from "./QueueGrowth.js"
import { Shedding } from "./Shedding.js"

/** The name of the lane of all work that has not been put in one. */
export const UNNAMED = ""

export interface LaneLimits {
  /** Connections that no other lane may take. */
  readonly reserve: number
  readonly max: number
}

/** A waiter's position in its lane. */
export class Position<T> implements Link {
  previous: this | undefined = undefined
  next: this | undefined = undefined

  constructor(
    readonly loan: T,
    readonly arrival: number
  ) {}
}

/** The callers and connections of one lane. Only `Lanes` changes it, and forgets it when it has neither. */
export class Lane<T extends { readonly since: number }> {
  readonly reserve: number
  readonly max: number
  readonly isConfigured: boolean
  readonly queue = new LinkedList<Position<T>>()
  waiting = 0
  /** Its connections: those that are lent, and those that are being reset or closed after its loans. */
  held = 0
  lent = 0
  /** Its callers whose reads are in a running batch. */
  batched = 0

  /** The time for which it has held connections, on the scale of `Lanes.fairTime`, and when that was added up. */
  usedTime = 0
  countedAt = 0
  /** Among lanes that have used the same time, the lower number goes first. */
  turn = 0
  /** From this time on it gets an extra connection, and while it has one that is `extra`. See `Lanes.isPassedOver`. */
  passedOverAt = Infinity
  extra: object | undefined = undefined
  /** How long its latest loan that has ended held its connection. */
  lastLength = 0
  /** When one of its waiters was last served, less any stall of the process. */
  grantedAt = -Infinity
  readonly shedding = new Shedding((time) => this.countSince(time))
  readonly growth = new QueueGrowth()

  /** Where `Lanes` keeps it while it waits. */
  listed: "nowhere" | "with-holders" | "in-heap" = "nowhere"
  heapIndex = -1

  constructor(
    readonly name: string,
    limits: LaneLimits | undefined
  ) {
    this.reserve = limits?.reserve ?? 0
    this.max = limits?.max ?? Infinity
    this.isConfigured = limits !== undefined
  }

  get first(): T | undefined {
    return this.queue.first?.loan
  }

  /** The part of its reserve that it is not using. */
  get unused(): number {
    return Math.max(0, this.reserve - this.held)
  }

  get isAtMax(): boolean {
    return this.held >= this.max
  }

  /** Visits its waiters in order, for as long as `visitor` returns true. */
  visit(visitor: (loan: T) => boolean): void {
    let position = this.queue.first
    while (position && visitor(position.loan)) position = position.next
  }

  /** How many have waited since before `time`. */
  private countSince(time: number): number {
    let count = 0
    this.visit((loan) => loan.since < time && ++count > 0)
    return count
  }
}
