// One limit on the slots of many pools, and every decision about who gets a place and who gives one up.
import type { Slot } from "./model.js"

/** How long a busy pool keeps a connection that it has opened while others have none. */
const TURN = 250
/** It is also this many times as long as the login took. */
const LOGINS = 4
/** With many such pools the turns are shorter, so that all have had one in about this time. */
const ROUND = 1_000
/** A pool that borrows again this soon after a release is busy, and its idle connections are kept that long. */
export const LINGER = 50
export const SLOW_CLOSE = 250
/** How long a hung connect is held against a pool. */
export const DOUBT = 30_000

/** What a budget may ask of whatever takes its places. Each has a clock of its own. */
export interface Member {
  now(): number
  /** The slot that it would miss least, if that is not in use. */
  spare(): Slot<unknown> | undefined
  giveUp(slot: Slot<unknown>): void
  /** There is a place for it to take, if it still wants one. */
  offer(): void
  wakeBy(time: number): void
}

/** One member's part in a budget. */
export class Share<Owner = unknown> {
  /** Those that it holds, less those that it is giving up. */
  places = 0
  /** The line that it waits in. */
  line: Set<Share<Owner>> | undefined = undefined
  isBusy = false
  /** Its last connect has hung, so it comes after others that hold as many. */
  isDoubted = false
  private releasedAt = -Infinity

  constructor(
    readonly budget: Budget<Owner>,
    readonly member: Member,
    readonly owner: Owner
  ) {}

  requested(now: number): void {
    this.isBusy = now - this.releasedAt < LINGER
  }

  released(slot: Slot<unknown>, now: number): void {
    this.releasedAt = now
    this.budget.released(slot)
  }
}

/** A place goes to the waiting member that has fewest, and among equals to the one that has waited longest. */
export class Budget<Owner = unknown> {
  used = 0
  waiting = 0
  readonly holders = new Set<Share<Owner>>()
  /** Those who wait, by the places that they hold. */
  private readonly lines: Array<Set<Share<Owner>>> = []
  /** Slots that are closing to make room. */
  private readonly yielded = new Set<Slot<unknown>>()
  private readonly writtenOff = new Set<Slot<unknown>>()
  private releases = 0
  private mayHaveSpare = false

  constructor(readonly maxSize: number) {}

  take(share: Share<Owner>): boolean {
    if (this.used >= this.maxSize || (this.inLine(0) ?? share) !== share) return false
    this.used++
    this.setWaiting(share, false)
    this.add(share, 1)
    return true
  }

  /** Takes a place though there is none. No other is given out until it is back. */
  overdraw(share: Share<Owner>): void {
    this.used++
    this.add(share, 1)
  }

  /** This slot is slow to close, so another has to make room in its stead. */
  writeOff(slot: Slot<unknown>): void {
    if (this.yielded.delete(slot)) this.writtenOff.add(slot)
  }

  giveBack(share: Share<Owner>, slot?: Slot<unknown>): void {
    this.used--
    if (!slot || !(this.yielded.delete(slot) || this.writtenOff.delete(slot))) this.add(share, -1)
  }

  setWaiting(share: Share<Owner>, waits: boolean): void {
    const line = waits ? (this.lines[2 * share.places + Number(share.isDoubted)] ??= new Set()) : undefined
    if (line === share.line) return
    this.waiting += Number(waits) - Number(share.line?.delete(share) ?? false)
    share.line = line?.add(share)
    this.mayHaveSpare = true
  }

  released(slot: Slot<unknown>): void {
    slot.idleOrder = ++this.releases
    slot.wasWanted = this.waiting > 0
  }

  /** Some slot has come to rest, or has rested for longer. */
  stir(): void {
    this.mayHaveSpare = true
  }

  /** Whether a slot whose loan has ended must close, though its own pool may have callers for it. */
  claims(share: Share<Owner>, slot: Slot<unknown>, now: number): boolean {
    const asker = this.inLine(this.yielded.size)
    if (!asker || asker === share || !this.isOwed(asker, share, slot, now)) return false
    this.noteYield(share, slot)
    return true
  }

  /** Does the next thing that the members' transitions have made possible, and says to whom. */
  step(): Share<Owner> | undefined {
    if (this.waiting === 0) return undefined
    if (this.used >= this.maxSize) return this.mayHaveSpare ? this.makeRoom() : undefined
    const first = this.inLine(0)!
    first.member.offer()
    return first
  }

  /** Closes the longest-idle slot that is not about to be needed, or else has that one's pool look again in time. */
  private makeRoom(): Share<Owner> | undefined {
    const asker = this.inLine(this.yielded.size)
    this.mayHaveSpare = false
    if (!asker) return undefined
    let best: { share: Share<Owner>; slot: Slot<unknown>; keptUntil: number } | undefined
    for (const share of this.holders) {
      const slot = share === asker ? undefined : share.member.spare()
      if (!slot) continue
      const now = share.member.now()
      const lingers =
        slot.phase === "idle" &&
        share.isBusy &&
        (asker.places > 0 || slot.wasWanted) &&
        !this.isOwed(asker, share, slot, now)
      const keptUntil = lingers && now < slot.idleSince + LINGER ? slot.idleSince + LINGER : 0
      const isBetter = !best || (!keptUntil === !best.keptUntil ? slot.idleOrder < best.slot.idleOrder : !keptUntil)
      if (isBetter) best = { share, slot, keptUntil }
    }
    if (best?.keptUntil) {
      best.share.member.wakeBy(best.keptUntil)
    } else if (best) {
      this.noteYield(best.share, best.slot)
      this.mayHaveSpare = true
      best.share.member.giveUp(best.slot)
    }
    return best?.share
  }

  /** A difference of one is left alone, since to even it out would only turn it round. */
  private isOwed(asker: Share<Owner>, holder: Share<Owner>, slot: Slot<unknown>, now: number): boolean {
    if (holder.places - asker.places >= 2) return true
    if (asker.places > 0) return false
    const login = slot.openedAt - slot.startedAt
    const fair = Math.max(login, (ROUND * this.maxSize) / asker.line!.size)
    return now - slot.openedAt >= Math.min(Math.max(TURN, LOGINS * login), fair)
  }

  private noteYield(share: Share<Owner>, slot: Slot<unknown>): void {
    this.yielded.add(slot)
    this.add(share, -1)
  }

  private add(share: Share<Owner>, places: number): void {
    share.places += places
    if (share.places > 0) this.holders.add(share)
    else this.holders.delete(share)
    if (share.line) this.setWaiting(share, true)
  }

  /** The waiting member that has this many before it. */
  private inLine(ahead: number): Share<Owner> | undefined {
    if (ahead >= this.waiting) return undefined
    for (const line of this.lines) for (const share of line ?? []) if (ahead-- === 0) return share
    return undefined
  }
}
