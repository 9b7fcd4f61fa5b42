import type { Lane } from "./Lane.js"
import type { Lanes } from "./Lanes.js"
import type { Loan, Slot } from "./model.js"
import { QueueGrowth } from "./QueueGrowth.js"
import { Shedding } from "./Shedding.js"
import type { WaitQueue } from "./WaitQueue.js"

/**
 * Judges each lane by what happens to its own callers, so that an overload refuses the lane that causes it. When more lanes
 * wait than there are connections, each may be too small to judge, so they are judged together, as a crowd.
 */
export class Overload<T extends Loan> {
  private readonly crowd = {
    shedding: new Shedding((time) => this.waiters.countSince(time)),
    growth: new QueueGrowth(),
    /** When a waiter was last served outside any reserve, less any stall of the process. */
    grantedAt: -Infinity
  }

  constructor(
    private readonly lanes: Lanes<T>,
    private readonly waiters: WaitQueue<T>,
    /** A connection that is being replaced, as after an interruption, still counts towards the capacity. */
    private readonly slots: ReadonlySet<unknown>
  ) {}

  // What happens.

  joined(lane: Lane<T>, now: number): void {
    lane.growth.joined(lane.waiting, now)
    this.crowd.growth.joined(this.waiters.size, now)
  }

  granted(lane: Lane<T>, now: number): void {
    lane.grantedAt = now
    if (lane.held > lane.reserve) this.crowd.grantedAt = now
  }

  completed({ lane, waited, lentAt, callers }: Slot<T>, now: number): void {
    lane!.shedding.completed(waited, now - lentAt, now, callers)
    this.ofCrowd?.completed(waited, now - lentAt, now, callers)
  }

  leftLoan({ lane, waited, lentAt }: Slot<T>, now: number): void {
    lane!.shedding.leftLoan(waited, now - lentAt, now)
    this.ofCrowd?.leftLoan(waited, now - lentAt, now)
    this.noteIfDrained(lane!, now)
  }

  timedOut(lane: Lane<T>, now: number): void {
    lane.shedding.timedOut(now)
    this.ofCrowd?.timedOut(now)
  }

  /** Call it while the loan is still in the queue. */
  leftQueue({ lane, since }: T, now: number): void {
    lane.shedding.leftQueue(now - since, now - (lane as Lane<T>).first!.since, now)
    this.ofCrowd?.leftQueue(now - since, this.waiters.longestWait(now), now)
  }

  /** Ends the limit on whoever has no waiter left. */
  noteIfDrained(lane: Lane<T>, now: number): void {
    if (lane.waiting === 0) lane.shedding.drained(now)
    if (this.waiters.size === 0) this.crowd.shedding.drained(now)
  }

  excuseStall(stall: number): void {
    for (const lane of [this.crowd, ...this.lanes.all]) lane.grantedAt += stall
  }

  /** The crowd's, which is told of events only while named lanes are in use. */
  private get ofCrowd(): Shedding | undefined {
    return this.lanes.named.size > 0 ? this.crowd.shedding : undefined
  }

  // What follows from it.

  /** `unless` says whether the caller would outlast those that have been giving up after this time. */
  refuses(lane: Lane<T>, now: number, unless: (patience: number) => boolean): boolean {
    const { shedding } = this.judgeOf(lane)
    return shedding.refuses(this.ahead(lane), this.connections(lane), now) && !unless(shedding.patience)
  }

  expectedWait(lane: Lane<T>): number {
    return this.judgeOf(lane).shedding.expectedWait(this.ahead(lane), this.connections(lane))
  }

  /** How many would be served before a new caller of this lane. In a crowd, every lane has a turn for each of its turns. */
  ahead(lane: Lane<T>): number {
    return this.isInCrowd(lane) ? Math.min(this.waiters.size, (lane.waiting + 1) * this.lanes.waiting) : lane.waiting
  }

  isGrowing(lane: Lane<T>): boolean {
    return this.judgeOf(lane).growth.isOverload
  }

  /** When the queue last moved for this lane's waiters. One that holds nothing moves up whenever another has its turn. */
  movedAt(lane: Lane<T>): number {
    return lane.held > 0 ? lane.grantedAt : Math.max(lane.grantedAt, this.crowd.grantedAt)
  }

  private isInCrowd(lane: Lane<T>): boolean {
    return this.lanes.waiting > Math.max(1, this.slots.size) && lane.reserve === 0
  }

  private judgeOf(lane: Lane<T>): Pick<Lane<T>, "shedding" | "growth"> {
    return this.isInCrowd(lane) ? this.crowd : lane
  }

  private connections(lane: Lane<T>): number {
    return this.isInCrowd(lane)
      ? this.slots.size - this.lanes.unused
      : Math.max(1, this.lanes.partOf(lane, this.slots.size))
  }
}
