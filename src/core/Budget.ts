// One limit on the connections of many pools. Each connection needs a permit, and this file decides which pool gets the
// next permit and which pool has to close a connection to free one.
import { Slot } from "./model.js"

/** How long a busy pool may keep a new connection while other pools have none. */
const TIME_SLICE = 250
/** A time slice is at least this many times as long as the login took, so that logins do not take up all the time. */
const LOGINS_PER_SLICE = 4
/** When many pools have no connection, time slices shrink so that each pool gets one within about this time. */
const FULL_ROTATION = 1_000
/** A pool that borrows again this soon after a release is busy, and its idle connections are kept that long. */
export const LINGER = 50
/** If a close for another pool takes longer than this, a second connection is closed as well. */
export const SLOW_CLOSE = 250
/** About how long a hung connect keeps its permit. */
const HUNG_CONNECT = 1_000
/** The longest that hung connects put a pool behind others. */
const LONGEST_DEMOTION = 30_000

/** What a budget needs from a pool, or from anything else that takes permits. Each has a clock of its own. */
export interface Member {
  now(): number
  /** A pool's slots that it may yet give up. Anything else gives its permits back soon. */
  yieldable?(): Iterable<Slot<any>>
  /** The floors have changed, so a pool that waits may be able to serve a caller, or may be deadlocked. */
  review?(): void
  /** The slot that it can best do without: its longest-idle connection, or a hung connect. */
  spare(): Slot<any> | undefined
  giveUp(slot: Slot<any>): void
  /** A permit is free. The member calls `take` if it still wants one. */
  offer(): void
  wakeBy(time: number): void
}

/** One member's part in a budget. */
export class Share<Owner = unknown> {
  /** The permits that it holds, less those of connections that it is closing for other members. */
  permits = 0
  /** The permits that are kept for it. Undefined for a member that is not an open pool. */
  floor: number | undefined = undefined
  /** Set while it waits for a permit. */
  queue: Set<Share<Owner>> | undefined = undefined
  isBusy = false
  /** How many of its connects in a row have hung. */
  hungConnects = 0
  /** Until then it queues behind all others, and no connection is closed for it. */
  demotedUntil = -Infinity
  private releasedAt = -Infinity

  constructor(
    readonly budget: Budget<Owner>,
    readonly member: Member,
    readonly owner: Owner
  ) {}

  requested(now: number): void {
    this.isBusy = now - this.releasedAt < LINGER
  }

  /**
   * One lost packet can make a connect hang, so the first costs a pool only its turn. From the second, the demotion
   * grows with each, and with each other demoted pool, so that dead servers take up about one permit between them.
   */
  connectHung(now: number): void {
    const { demoted } = this.budget
    const others = demoted.size - Number(demoted.has(this))
    const earlier = this.hungConnects++
    if (earlier > 0) this.demotedUntil = now + Math.min(HUNG_CONNECT * (earlier + others), LONGEST_DEMOTION)
  }

  get isDemoted(): boolean {
    return this.hungConnects > 1 && this.member.now() < this.demotedUntil
  }

  connected(slot: Slot<any>): void {
    if (this.hungConnects > 1) this.budget.noteRecovery()
    this.hungConnects = 0
    this.demotedUntil = -Infinity
    this.budget.released(slot)
  }

  released(slot: Slot<any>, now: number): void {
    this.releasedAt = now
    this.budget.released(slot)
  }
}

/**
 * A permit goes to a member that is below its floor, or else to the waiting member that has fewest, as a connection does
 * among `Lanes`. Among equals it goes to the one that has waited longest, since each move costs a login.
 */
export class Budget<Owner = unknown> {
  used = 0
  waiting = 0
  readonly holders = new Set<Share<Owner>>()
  /** The waiting members, in order of priority: those below their floors, and then a queue for each number of permits held. */
  private readonly queues: Array<Set<Share<Owner>>> = []
  /** These wait behind all of those. */
  readonly demoted = new Set<Share<Owner>>()
  /** Slots that are closing to free a permit. Each is counted on to serve one waiting member. */
  private readonly closingForOthers = new Set<Slot<any>>()
  /** Such slots that are no longer counted on. */
  private readonly slowToClose = new Set<Slot<any>>()
  private releases = 0
  /** False while nothing has changed since `makeRoom` last found nothing to close. */
  private mayHaveSpare = false

  /** Sums over the open pools: their floors, the permits that they lack for those, and how many have no floor. */
  private floors = 0
  private belowFloors = 0
  private withoutFloor = 0
  /** The logins that cancel a statement, while a permit is kept for them. */
  private cancels: Share<Owner> | undefined = undefined

  /** The waiting members that have yet to hear of a change of the floors. */
  private toReview: Array<Share<Owner>> = []

  constructor(readonly maxSize: number) {}

  /** The permits that pools can have. */
  get forPools(): number {
    return this.maxSize - (this.cancels ? 1 : 0)
  }

  /** Floors that do not all fit, or that would leave nothing for a pool without one, are all ignored. */
  get keepsFloors(): boolean {
    return this.floors + Math.min(1, this.withoutFloor) <= this.forPools
  }

  setFloor(share: Share<Owner>, floor: number | undefined): void {
    const [floors, keptFloors] = [this.floors, this.keepsFloors]
    this.addToFloors(share, -1)
    share.floor = floor
    this.addToFloors(share, 1)
    if (floors !== this.floors || keptFloors !== this.keepsFloors) this.floorsChanged()
  }

  keepOneFor(cancels: Share<Owner> | undefined): void {
    if (this.maxSize === 1 || cancels === this.cancels) return
    this.cancels = cancels
    this.floorsChanged()
  }

  isBelowFloor(share: Share<Owner>): boolean {
    return share.permits < this.floorOf(share)
  }

  /** It can get a permit only if a borrower gives a connection back. */
  isSpentFor(share: Share<Owner>): boolean {
    return !this.hasPermitFor(share) && this.closingForOthers.size + this.slowToClose.size === 0
  }

  /** The connections that could be closed for `asker`. A login outside any pool counts as one that nobody holds. */
  *slotsAboveFloors(asker: Share<Owner>): Iterable<Slot<any>> {
    for (const share of this.holders) {
      if (share !== asker && share.permits > this.floorOf(share)) yield* share.member.yieldable?.() ?? [new Slot(0)]
    }
  }

  take(share: Share<Owner>): boolean {
    if (!this.hasPermitFor(share) || (this.waiterAt(0) ?? share) !== share) return false
    const fillsFloor = this.isBelowFloor(share)
    this.used++
    this.setWaiting(share, false)
    this.add(share, 1)
    // Another member may have counted on this permit, and be deadlocked without it.
    if (fillsFloor) this.floorsChanged()
    return true
  }

  /** This slot is slow to close, so another one will be closed too. */
  markSlowToClose(slot: Slot<any>): void {
    if (this.closingForOthers.delete(slot)) this.slowToClose.add(slot)
  }

  giveBack(share: Share<Owner>, slot?: Slot<any>): void {
    this.used--
    if (!slot || !(this.closingForOthers.delete(slot) || this.slowToClose.delete(slot))) this.add(share, -1)
    // The permit may be kept free for a floor, though a waiting member had counted on it.
    if (this.belowFloors > 0 && this.waiting > 0) this.floorsChanged()
  }

  setWaiting(share: Share<Owner>, waits: boolean): void {
    const rank = waits && !this.isBelowFloor(share) ? 1 + share.permits : 0
    const isDemoted = rank > 0 && share.isDemoted
    const queue = isDemoted ? this.demoted : waits ? (this.queues[rank] ??= new Set()) : undefined
    if (queue === share.queue) return
    this.waiting += Number(waits) - Number(share.queue?.delete(share) ?? false)
    share.queue = queue?.add(share)
    this.mayHaveSpare = true
  }

  /**
   * Pools often share a server or a network, so when a demoted one is back, two more may try. That soon reaches all that
   * are back, and costs little if the others are still dead.
   */
  noteRecovery(): void {
    const [first, second] = this.demoted
    for (const share of [first, second]) {
      if (!share) return
      share.demotedUntil = -Infinity
      this.setWaiting(share, true)
    }
  }

  released(slot: Slot<any>): void {
    slot.idleOrder = ++this.releases
    slot.wasWanted = this.waiting > 0
  }

  /** A connection has become idle, or has been idle for longer, so `makeRoom` should look again. */
  noteIdle(): void {
    this.mayHaveSpare = true
  }

  /** Whether a slot whose loan has ended must close, though its own pool may have callers for it. */
  claims(share: Share<Owner>, slot: Slot<any>, now: number): boolean {
    const asker = this.nextAsker()
    if (!asker || asker === share || !this.isOwed(asker, share, slot, now)) return false
    this.noteClosing(share, slot)
    return true
  }

  /**
   * Offers a free permit, or closes one idle connection to free one. Returns the member whose state it may have
   * changed.
   */
  step(): Share<Owner> | undefined {
    const unaware = this.toReview.pop()
    if (unaware) return (unaware.member.review?.(), unaware)
    if (this.waiting === 0) return undefined
    const first = this.waiterAt(0)!
    if (!this.hasPermitFor(first)) return this.mayHaveSpare ? this.makeRoom() : undefined
    first.member.offer()
    return first
  }

  /**
   * Closes the longest-idle connection of any other pool. If a busy pool is about to need it again, sets that pool's
   * alarm for the end of `LINGER` instead.
   */
  private makeRoom(): Share<Owner> | undefined {
    const asker = this.nextAsker()
    this.mayHaveSpare = false
    if (!asker) return undefined
    let best: { share: Share<Owner>; slot: Slot<any>; keptUntil: number } | undefined
    for (const share of this.holders) {
      const slot = share === asker || share.permits <= this.floorOf(share) ? undefined : share.member.spare()
      if (!slot) continue
      const now = share.member.now()
      const lingers =
        slot.phase === "idle" &&
        share.isBusy &&
        (asker.permits > 0 || slot.wasWanted) &&
        !this.isOwed(asker, share, slot, now)
      const keptUntil = lingers && now < slot.idleSince + LINGER ? slot.idleSince + LINGER : 0
      const isBetter = !best || (!keptUntil === !best.keptUntil ? slot.idleOrder < best.slot.idleOrder : !keptUntil)
      if (isBetter) best = { share, slot, keptUntil }
    }
    if (best?.keptUntil) {
      best.share.member.wakeBy(best.keptUntil)
    } else if (best) {
      this.noteClosing(best.share, best.slot)
      this.mayHaveSpare = true
      best.share.member.giveUp(best.slot)
    }
    return best?.share
  }

  /**
   * Whether `holder` must give this slot up for `asker`. With a difference of one permit the two would only swap roles,
   * so that is left alone, unless `asker` has none and the holder's time slice is over.
   */
  private isOwed(asker: Share<Owner>, holder: Share<Owner>, slot: Slot<any>, now: number): boolean {
    if (holder.permits <= this.floorOf(holder)) return false
    if (this.isBelowFloor(asker) || holder.permits - asker.permits >= 2) return true
    if (asker.permits > 0) return false
    const login = slot.openedAt - slot.startedAt
    const fair = Math.max(login, (FULL_ROTATION * this.maxSize) / asker.queue!.size)
    return now - slot.openedAt >= Math.min(Math.max(TIME_SLICE, LOGINS_PER_SLICE * login), fair)
  }

  private floorsChanged(): void {
    this.mayHaveSpare = true
    this.toReview = [...this.queues, this.demoted].flatMap((queue) => [...(queue ?? [])])
  }

  private floorOf(share: Share<Owner>): number {
    return share === this.cancels ? 1 : this.keepsFloors ? (share.floor ?? 0) : 0
  }

  private hasPermitFor(share: Share<Owner>): boolean {
    const forCancels = this.cancels?.permits === 0 && share !== this.cancels ? 1 : 0
    const forFloors = this.keepsFloors && !this.isBelowFloor(share) ? this.belowFloors : 0
    return this.used + forCancels + forFloors < this.maxSize
  }

  private addToFloors({ floor, permits }: Share<Owner>, sign: number): void {
    if (floor === undefined) return
    this.floors += sign * floor
    this.belowFloors += sign * Math.max(0, floor - permits)
    if (floor === 0) this.withoutFloor += sign
  }

  private noteClosing(share: Share<Owner>, slot: Slot<any>): void {
    this.closingForOthers.add(slot)
    this.add(share, -1)
  }

  private add(share: Share<Owner>, permits: number): void {
    this.addToFloors(share, -1)
    share.permits += permits
    this.addToFloors(share, 1)
    if (share.permits > 0) this.holders.add(share)
    else this.holders.delete(share)
    if (share.queue) this.setWaiting(share, true)
  }

  /** The member for which a connection would be closed next. */
  private nextAsker(): Share<Owner> | undefined {
    const asker = this.waiterAt(this.closingForOthers.size)
    return asker?.queue === this.demoted ? undefined : asker
  }

  /** The waiting member that has `ahead` others before it. */
  private waiterAt(ahead: number): Share<Owner> | undefined {
    if (ahead >= this.waiting) return undefined
    for (const queue of this.queues) for (const share of queue ?? []) if (ahead-- === 0) return share
    for (const share of this.demoted) if (ahead-- === 0) return share
    return undefined
  }
}
