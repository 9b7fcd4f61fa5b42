// Decides whose turn it is. A connection goes to a lane that is below its reserve, or else to the waiting lane that holds
// fewest, and among equals to the one that has held connections for the least time. `Budget` shares out permits likewise.
import { Heap } from "./Heap.js"
import { Lane, Position, UNNAMED } from "./Lane.js"
import type { Limits, Loan, Slot } from "./model.js"

/** Each loan counts as this much longer, so that lanes take turns even while a test's clock stands still. */
const LOAN_OVERHEAD = 0.001
const LONGEST_PASSED_OVER = 1_000

/** The lanes of one pool. Its work for each borrow grows with the logarithm of the number of waiting lanes. */
export class Lanes<T extends Loan> {
  readonly unnamed: Lane<T>
  /** The other lanes that have a caller or a connection. */
  readonly named = new Map<string, Lane<T>>()
  /** The configured lanes that have changed. Whoever publishes the metrics empties it. */
  readonly changed = new Set<Lane<T>>()
  readonly reserved: number = 0
  readonly withReserve: Array<string> = []

  // Sums over all lanes.
  held = 0
  unused = 0
  /** How many lanes have a waiter. */
  waiting = 0
  /** How many have a waiter or a connection. */
  private active = 0
  /** The waiters that their lane's `max` would let through, and those of them that its reserve has room for. */
  private wanted = 0
  private wantedInReserve = 0

  /** The time that a lane would have used by now, had it always had an equal part. A lane that begins to wait starts here. */
  private fairTime = 0
  private now = 0
  private turns = 0
  /** The waiting lanes that hold a connection or have a reserve, so at most twice `maxSize`. */
  private readonly holders = new Set<Lane<T>>()
  /** All other waiting lanes. They use no time, so their order stays as it is. */
  private readonly heap = new Heap<Lane<T>>((a, b) => (a.usedTime - b.usedTime || a.turn - b.turn) < 0)
  /** With `maxWait`: for each length of queue from 1 up, the lanes that have it. */
  private readonly byLength: Array<Set<Lane<T>>> | undefined

  constructor(private readonly limits: Limits) {
    for (const [name, { reserve }] of limits.lanes ?? []) {
      this.reserved += reserve
      if (reserve > 0) this.withReserve.push(name)
    }
    this.unused = this.reserved
    this.unnamed = new Lane(UNNAMED, limits.lanes?.get(UNNAMED))
    this.byLength = (limits.maxWait ?? Infinity) < Infinity ? [] : undefined
  }

  /** A lane that is new is kept only once it has a waiter or a connection. */
  find(name: string): Lane<T> {
    return name === UNNAMED ? this.unnamed : (this.named.get(name) ?? new Lane(name, this.limits.lanes?.get(name)))
  }

  get all(): Array<Lane<T>> {
    return [this.unnamed, ...this.named.values()]
  }

  /** Known only with `maxWait`. */
  get longestQueue(): Lane<T> | undefined {
    return this.byLength?.at(-1)?.values().next().value
  }

  advance(now: number): void {
    if (now <= this.now) return
    this.fairTime = this.active === 0 ? 0 : this.fairTime + ((now - this.now) * this.held) / this.active
    if (this.active === 0) this.unnamed.usedTime = 0
    this.now = now
  }

  // Who may have a connection, in a pool that can have `size` of them.

  mayHave(lane: Lane<T>, size: number): boolean {
    return !lane.isAtMax && (lane.held < lane.reserve || this.unreserved(size) > 0)
  }

  /** Whether the limits would keep one more caller of this lane waiting, even if every connection were open. */
  wouldHoldBack({ held, waiting, max, reserve }: Lane<T>, size: number): boolean {
    const isInReserve = held + waiting < reserve
    return held + waiting >= max || (!isInReserve && this.wanted - this.wantedInReserve >= this.unreserved(size))
  }

  /** How many waiters the limits would let through. */
  demand(size: number): number {
    return Math.min(this.wanted, this.wantedInReserve + this.unreserved(size))
  }

  /** The reserved connections that no waiter needs. */
  get spareReserve(): number {
    return this.unused - this.wantedInReserve
  }

  /** How many of `size` connections this lane could be using, beside what the others hold or have reserved. */
  partOf(lane: Lane<T>, size: number): number {
    return Math.min(lane.max, size - (this.held - lane.held) - (this.unused - lane.unused))
  }

  /** The waiter whose turn it is. */
  next(size: number): T | undefined {
    if (this.named.size === 0) return this.mayHave(this.unnamed, size) ? this.unnamed.first : undefined
    let best = this.unreserved(size) > 0 ? this.heap.first : undefined
    for (const lane of this.holders) if (this.mayHave(lane, size) && (!best || this.goesBefore(lane, best))) best = lane
    return best?.first
  }

  private unreserved(size: number): number {
    return this.reserved === 0 ? Infinity : Math.max(0, size - this.held - this.unused)
  }

  private goesBefore(a: Lane<T>, b: Lane<T>): boolean {
    return (this.rank(a) - this.rank(b) || this.usedTime(a) - this.usedTime(b) || a.turn - b.turn) < 0
  }

  private rank(lane: Lane<T>): number {
    return lane.held < lane.reserve ? -2 : this.isPassedOver(lane) ? -1 : lane.held
  }

  /**
   * Beside many lanes that hold nothing, a lane with one lasting loan, such as a listener's, would never have a turn. So
   * after a while it gets one extra connection, unless it has half the pool already and its loans are known to be long.
   */
  private isPassedOver({ held, extra, passedOverAt, lastLength }: Lane<T>): boolean {
    return (
      held > 0 && !extra && this.now >= passedOverAt && (2 * held < this.limits.maxSize || lastLength < this.patience)
    )
  }

  private usedTime(lane: Lane<T>): number {
    return lane.usedTime + (this.now - lane.countedAt) * lane.held
  }

  private get patience(): number {
    return Math.min(LONGEST_PASSED_OVER, this.limits.waitTimeout / 3)
  }

  // Changes. Each takes the lane out of the sums, changes it, and puts it back.

  enqueue(loan: T): void {
    const lane = this.takeOut(loan.lane)
    lane.queue.insert((loan.position = new Position(loan, loan.arrival)))
    if (++lane.waiting === 1) {
      // It cannot save up time that it has not asked for.
      lane.usedTime = Math.max(lane.usedTime, this.fairTime)
      lane.turn = this.turns++
    }
    this.sortByLength(lane, lane.waiting - 1)
    this.putBack(lane)
  }

  dequeue(loan: T): void {
    const lane = this.takeOut(loan.lane)
    lane.queue.remove(loan.position!)
    loan.position = undefined
    this.sortByLength(lane, lane.waiting--)
    this.putBack(lane)
  }

  /** Call it while the loan is still in the queue, if it has waited. */
  lend(slot: Slot<T>, loan: T): void {
    const lane = this.takeOut(loan.lane)
    if (lane.waiting + lane.held === 0) lane.usedTime = Math.max(lane.usedTime, this.fairTime)
    if (lane.waiting > 0 && this.isPassedOver(lane)) lane.extra = slot
    slot.lane = lane
    lane.held++
    lane.lent++
    lane.turn = this.turns++
    lane.passedOverAt = this.now + this.patience
    this.putBack(lane)
  }

  /** The loan is over, though its connection may still need a reset. */
  endLoan({ lane }: Slot<T>): void {
    lane!.lent--
    if (lane!.isConfigured) this.changed.add(lane!)
  }

  /** The slot is ready for another loan, or is gone. */
  free(slot: Slot<T>): void {
    if (!slot.lane) return
    const length = this.now - slot.lentAt + LOAN_OVERHEAD
    this.fairTime += LOAN_OVERHEAD / this.active
    const lane = this.takeOut(slot.lane)
    slot.lane = undefined
    lane.held--
    lane.lastLength = length
    // It owes at most this one loan, so that it is not punished later for using what nobody else wanted.
    const mostOwed = Math.min(length, Math.max(this.limits.waitTimeout, LONGEST_PASSED_OVER))
    lane.usedTime = Math.min(lane.usedTime + LOAN_OVERHEAD, this.fairTime + mostOwed)
    if (lane.extra === slot) {
      lane.extra = undefined
      lane.passedOverAt = this.now + Math.min(this.patience, (length * this.waiting) / this.limits.maxSize)
    }
    this.putBack(lane)
  }

  addBatched(lane: Lane<T>, change: number): void {
    this.takeOut(lane).batched += change
    this.putBack(lane)
  }

  private takeOut(lane: Lane<T>): Lane<T> {
    lane.usedTime = this.usedTime(lane)
    lane.countedAt = this.now
    this.addToSums(lane, -1)
    return lane
  }

  private putBack(lane: Lane<T>): void {
    const { name, waiting, held, batched, listed } = lane
    this.addToSums(lane, 1)
    lane.listed = waiting === 0 ? "nowhere" : held + lane.reserve > 0 ? "with-holders" : "in-heap"
    if (lane.listed !== listed) {
      if (listed === "with-holders") this.holders.delete(lane)
      if (listed === "in-heap") this.heap.remove(lane)
      if (lane.listed === "with-holders") this.holders.add(lane)
      if (lane.listed === "in-heap") this.heap.add(lane)
    }
    if (lane.isConfigured) this.changed.add(lane)
    if (lane === this.unnamed) return
    if (waiting + held + batched > 0) this.named.set(name, lane)
    else this.named.delete(name)
  }

  private addToSums({ held, waiting, max, unused }: Lane<T>, sign: number): void {
    this.held += sign * held
    this.unused += sign * unused
    if (held + waiting > 0) this.active += sign
    if (waiting === 0) return
    this.waiting += sign
    this.wanted += sign * (held + waiting > max ? max - held : waiting)
    this.wantedInReserve += sign * Math.min(waiting, unused)
  }

  private sortByLength(lane: Lane<T>, formerLength: number): void {
    const { byLength } = this
    if (!byLength) return
    if (formerLength > 0) byLength[formerLength - 1]!.delete(lane)
    if (lane.waiting > 0) (byLength[lane.waiting - 1] ??= new Set()).add(lane)
    if (byLength.at(-1)?.size === 0) byLength.pop()
  }
}
