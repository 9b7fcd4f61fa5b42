import type { Lane } from "./Lane.js"
import type { Lanes } from "./Lanes.js"
import type { Loan, Slot } from "./model.js"
import { QueueGrowth } from "./QueueGrowth.js"
import { FEWEST_CALLERS, Shedding } from "./Shedding.js"
import type { WaitQueue } from "./WaitQueue.js"

/**
 * Judges each lane by what happens to its own callers, so that an overload refuses the lane that causes it. When more lanes
 * wait than there are connections, each may be too small to judge, so the small ones are also judged together, as a crowd.
 */
export class Overload<T extends Loan> {
  private readonly crowd = {
    shedding: new Shedding((time) => Math.min(this.lanes.waiting, this.waiters.countSince(time))),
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
    if (lane.waiting === 1) this.crowd.growth.joined(this.lanes.waiting, now)
  }

  granted(lane: Lane<T>, now: number): void {
    lane.grantedAt = now
    if (lane.held > lane.reserve) this.crowd.grantedAt = now
  }

  completed({ lane, waited, lentAt, callers }: Slot<T>, now: number): void {
    lane!.shedding.completed(waited, now - lentAt, now, callers)
    this.crowdOf(lane!, now)?.completed(waited, now - lentAt, now, callers)
  }

  leftLoan({ lane, waited, lentAt }: Slot<T>, now: number): void {
    lane!.shedding.leftLoan(waited, now - lentAt, now)
    this.crowdOf(lane!, now)?.leftLoan(waited, now - lentAt, now)
    this.noteIfDrained(lane!, now)
  }

  timedOut(lane: Lane<T>, now: number): void {
    lane.shedding.timedOut(now)
    this.crowdOf(lane, now)?.timedOut(now)
  }

  /** Call it while the loan is still in the queue. */
  leftQueue({ lane, since }: T, now: number): void {
    lane.shedding.leftQueue(now - since, now - (lane as Lane<T>).first!.since, now)
    this.crowdOf(lane, now)?.leftQueue(now - since, this.waiters.longestWait(now), now)
  }

  /** Ends the limit on whoever has no waiter left. */
  noteIfDrained(lane: Lane<T>, now: number): void {
    if (lane.waiting === 0) lane.shedding.drained(now)
    if (this.waiters.size === 0) this.crowd.shedding.drained(now)
  }

  excuseStall(stall: number): void {
    for (const lane of [this.crowd, ...this.lanes.all]) lane.grantedAt += stall
  }

  /** The crowd learns nothing from a lane that can be judged alone, or a noisy lane's impatience would get quiet ones refused. */
  private crowdOf(lane: Lane<T>, now: number): Shedding | undefined {
    const isSmall = this.lanes.named.size > 0 && lane.waiting < FEWEST_CALLERS && !lane.isAtMax
    return isSmall && !lane.shedding.isLimiting(now) ? this.crowd.shedding : undefined
  }

  // What follows from it.

  /** `unless` says whether the caller would outlast those that have been giving up after this time. */
  refuses(lane: Lane<T>, now: number, unless: (patience: number) => boolean): boolean {
    const { shedding } = this.crowd
    if (lane.shedding.refuses(lane.waiting, this.partOf(lane), now)) return !unless(lane.shedding.patience)
    return (
      this.isInCrowd(lane) && shedding.refuses(this.ahead(lane), this.unreserved, now) && !unless(shedding.patience)
    )
  }

  expectedWait(lane: Lane<T>, now: number): number {
    return lane.shedding.isLimiting(now)
      ? lane.shedding.expectedWait(lane.waiting, this.partOf(lane))
      : this.crowd.shedding.expectedWait(this.ahead(lane), this.unreserved)
  }

  /** How many would be served before a new caller of this lane. In a crowd, every lane has a turn for each of its turns. */
  ahead(lane: Lane<T>): number {
    return this.isInCrowd(lane) ? Math.min(this.waiters.size, (lane.waiting + 1) * this.lanes.waiting) : lane.waiting
  }

  isGrowing(lane: Lane<T>): boolean {
    return lane.growth.isOverload || (this.isInCrowd(lane) && this.crowd.growth.isOverload)
  }

  /** When the queue last moved for this lane's waiters. One that holds nothing moves up whenever another has its turn. */
  movedAt(lane: Lane<T>): number {
    return lane.held > 0 ? lane.grantedAt : Math.max(lane.grantedAt, this.crowd.grantedAt)
  }

  private get unreserved(): number {
    return Math.max(1, this.slots.size - this.lanes.unused)
  }

  private isInCrowd(lane: Lane<T>): boolean {
    return this.lanes.waiting > this.unreserved && lane.reserve === 0
  }

  /** How many connections work for this lane. In a crowd that is less than one. */
  private partOf(lane: Lane<T>): number {
    if (this.isInCrowd(lane)) return this.unreserved / this.lanes.waiting
    return Math.max(1, this.lanes.partOf(lane, this.slots.size))
  }
}
