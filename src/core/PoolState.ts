import { Backoff, type ConnectFailure } from "./Backoff.js"
import { drawLifetime, idleDeadline, needsPing, retirement } from "./expiry.js"
import { type Action, type Check, type CloseReason, type Disposition, type Limits, type Rejection } from "./model.js"
import { Slot, type Ticket } from "./model.js"
import { blockOuterLoans, deadlockVictim } from "./nesting.js"
import { WaitQueue } from "./WaitQueue.js"

/** A connection that dies unused and younger than this was as good as refused. */
const INFANCY = 1_000

/**
 * All of the pool's decisions, with no I/O: time and randomness are passed in, and the work to be done is left in
 * `actions`. Every public method leaves the state consistent.
 */
export class PoolState<T extends Ticket> {
  readonly slots = new Set<Slot<T>>()
  /** Longest idle first. Lending from the end lets the surplus reach `idleTimeout`. */
  readonly idle: Array<Slot<T>> = []
  readonly waiters: WaitQueue<T>
  readonly backoff = new Backoff()
  readonly actions: Array<Action<T>> = []
  /** `tick` has nothing to do before this time. */
  due = Infinity
  connecting = 0
  lent = 0
  checking = 0
  suspended = false
  closed = false
  /** Checks of suspect connections: likely to fail, so no reason to put off a connect. */
  private doubtfulChecks = 0
  private infantDeaths = 0

  constructor(readonly limits: Limits) {
    this.waiters = new WaitQueue(limits.waitTimeout)
  }

  get open(): number {
    return this.idle.length + this.lent + this.checking
  }

  get loans(): Array<T> {
    return [...this.slots].flatMap((slot) => slot.loan ?? [])
  }

  /** Returns true when it has lent at once. Otherwise the ticket is queued, and an action will answer it. */
  request(ticket: T, now: number): boolean {
    ticket.phase = "waiting"
    ticket.since = now
    const slot = this.waiters.size === 0 && !this.suspended ? this.takeUsable(now) : undefined
    if (slot) {
      this.lend(slot, ticket, now)
    } else {
      this.waiters.add(ticket)
      if (this.closed) this.reject(ticket, "closed")
      this.wakeBy(ticket.deadline)
      blockOuterLoans(ticket)
    }
    this.balance(now)
    if (ticket.outer) this.breakDeadlock()
    return slot !== undefined
  }

  /** Ends a ticket in any phase. Doing so twice is harmless. */
  release(ticket: T, disposition: Disposition, now: number): void {
    const { phase, slot } = ticket
    ticket.phase = "over"
    if (phase === "waiting") this.waiters.remove(ticket)
    if (phase !== "lent" || !slot) return
    slot.idleSince = slot.verifiedAt = now
    if (disposition === "close") slot.doom ??= "unclean"
    this.reuse(slot, disposition === "keep" || disposition === "close" ? undefined : disposition, false, now)
  }

  connected(slot: Slot<T>, random: number, now: number): void {
    if (slot.phase !== "connecting") return
    // While connections die as soon as they are open, one more that opens proves nothing.
    if (this.infantDeaths <= this.limits.maxSize) this.backoff.succeeded()
    slot.idleSince = slot.verifiedAt = now
    slot.expiresAt = now + drawLifetime(this.limits, random)
    this.reuse(slot, undefined, true, now)
  }

  connectFailed(slot: Slot<T>, failure: ConnectFailure, random: number): void {
    if (slot.phase !== "connecting") return
    this.backoff.failed(failure, random)
    this.close(slot, undefined)
    this.balance(failure.at)
  }

  checked(slot: Slot<T>, check: Check, passed: boolean, now: number): void {
    if (slot.phase !== "checking") return
    if (!passed) return this.lose(slot, "failed-check", now)
    if (check === "ping" && slot.suspect) {
      slot.suspect = false
      this.doubtfulChecks--
    }
    slot.verifiedAt = now
    this.reuse(slot, undefined, check === "ping", now)
  }

  /** Frees the slot even when it is lent: a dead connection is of no use to its borrower. */
  died(slot: Slot<T>, now: number): void {
    if (slot.phase !== "connecting" && slot.phase !== "closing") this.lose(slot, "died", now)
  }

  /** The slot's connection is gone, and its place can be filled. */
  vacate(slot: Slot<T>, now: number): void {
    this.slots.delete(slot)
    this.balance(now)
    this.breakDeadlock()
  }

  invalidate(slots: Iterable<Slot<T>>, now: number): void {
    for (const slot of slots) {
      if (slot.phase === "idle") this.close(slot, "invalidated")
      else slot.doom ??= "invalidated"
    }
    this.balance(now)
  }

  heartbeat(): void {
    while (this.idle.length > 0) this.check(this.idle.at(-1)!, "ping")
  }

  resize(maxSize: number, minSize: number, now: number): void {
    this.limits.maxSize = maxSize
    this.limits.minSize = minSize
    while (this.open > maxSize && this.idle[0]) this.close(this.idle[0], "surplus")
    // The new sizes move the idle deadlines, which the next tick works out.
    this.wakeBy(now)
    this.balance(now)
    this.breakDeadlock()
  }

  setSuspended(suspended: boolean, now: number): void {
    this.suspended = suspended
    this.balance(now)
  }

  /** Does all that has fallen due: timeouts, expiry and the next connect. */
  tick(now: number): void {
    const { waiters, limits } = this
    while (waiters.mostUrgent && waiters.mostUrgent.deadline <= now) this.reject(waiters.mostUrgent, "timeout")
    for (const slot of this.idle.slice()) {
      if (idleDeadline(slot, limits, this.open) <= now) this.close(slot, now >= slot.expiresAt ? "lifetime" : "idle")
    }
    this.due = waiters.mostUrgent?.deadline ?? Infinity
    for (const slot of this.idle) this.wakeBy(idleDeadline(slot, limits, this.open))
    this.balance(now)
  }

  /** Turns every caller away and closes what is not lent; with `force`, what is lent too. */
  shutDown(force: boolean): void {
    this.closed = true
    this.rejectAll("closed")
    for (const slot of this.slots) {
      if (slot.phase === "lent" && !force) slot.doom = "shutdown"
      else if (slot.phase !== "closing") this.close(slot, slot.phase === "connecting" ? undefined : "shutdown")
    }
  }

  /** Decides the next step of a connection that has just become free. `fresh` means just opened or pinged. */
  private reuse(slot: Slot<T>, check: Check | undefined, fresh: boolean, now: number): void {
    const reason = retirement(slot, this.limits, this.open + (slot.phase === "connecting" ? 1 : 0), now)
    if (reason) {
      this.close(slot, reason)
    } else if (check || slot.suspect) {
      this.check(slot, check ?? "ping")
    } else {
      this.detach(slot)
      const waiter = this.suspended ? undefined : this.waiters.oldest
      if (waiter && (fresh || !needsPing(slot, this.limits, now))) this.grant(slot, waiter, now)
      else this.shelve(slot)
    }
    this.balance(now)
  }

  /** Serves waiters from the idle connections, then starts the pings and connects that are still needed. */
  private balance(now: number): void {
    if (this.closed || this.suspended) return
    const { waiters, idle, limits, backoff } = this
    while (waiters.size > 0 && idle.length > 0) {
      const slot = this.takeUsable(now)
      if (slot) this.grant(slot, waiters.oldest!, now)
      else if (idle.length > 0 && this.checking - this.doubtfulChecks < waiters.size) this.check(idle.at(-1)!, "ping")
      else break
    }
    if (backoff.failure?.permanent && now < backoff.retryAt && this.open === 0) this.rejectAll("unreachable")
    while (this.slots.size < limits.maxSize && this.connecting < backoff.parallel) {
      const unserved = waiters.size - this.checking + this.doubtfulChecks
      if (Math.max(unserved, limits.minSize - this.open) <= this.connecting) return
      if (now < backoff.retryAt) return this.wakeBy(backoff.retryAt)
      const slot = new Slot<T>(now)
      this.slots.add(slot)
      this.connecting++
      this.actions.push({ type: "connect", slot })
    }
  }

  private takeUsable(now: number): Slot<T> | undefined {
    for (let index = this.idle.length - 1; index >= 0; index--) {
      const slot = this.idle[index]!
      if (now >= slot.expiresAt) {
        this.close(slot, "lifetime")
      } else if (!needsPing(slot, this.limits, now)) {
        this.detach(slot)
        return slot
      }
    }
    return undefined
  }

  /** Takes a slot out of the counts of its phase. The caller gives it the next one. */
  private detach(slot: Slot<T>): void {
    if (slot.phase === "lent") {
      this.lent--
      slot.loan!.phase = "over"
      slot.loan = slot.blockedOn = undefined
    } else if (slot.phase === "idle") {
      if (this.idle[this.idle.length - 1] === slot) this.idle.pop()
      else this.idle.splice(this.idle.indexOf(slot), 1)
    } else if (slot.phase === "checking") {
      this.checking--
      if (slot.suspect) this.doubtfulChecks--
    } else {
      this.connecting--
    }
  }

  private shelve(slot: Slot<T>): void {
    const { idle } = this
    slot.phase = "idle"
    let index = idle.length
    for (; index > 0 && idle[index - 1]!.idleSince > slot.idleSince; index--) idle[index] = idle[index - 1]!
    idle[index] = slot
    this.wakeBy(Math.min(slot.expiresAt, idleDeadline(idle[0]!, this.limits, this.open)))
  }

  private lend(slot: Slot<T>, ticket: T, now: number): void {
    slot.phase = ticket.phase = "lent"
    slot.loan = ticket
    slot.uses++
    ticket.slot = slot
    ticket.since = now
    this.lent++
    this.infantDeaths = 0
  }

  private grant(slot: Slot<T>, ticket: T, now: number): void {
    this.waiters.remove(ticket)
    this.actions.push({ type: "grant", ticket, waited: now - ticket.since })
    this.lend(slot, ticket, now)
  }

  private reject(ticket: T, why: Rejection): void {
    this.waiters.remove(ticket)
    ticket.phase = "over"
    this.actions.push({ type: "reject", ticket, why })
  }

  private rejectAll(why: Rejection): void {
    while (this.waiters.oldest) this.reject(this.waiters.oldest, why)
  }

  private check(slot: Slot<T>, check: Check): void {
    this.detach(slot)
    slot.phase = "checking"
    this.checking++
    if (slot.suspect) this.doubtfulChecks++
    this.actions.push({ type: "check", slot, check })
  }

  private close(slot: Slot<T>, reason: CloseReason | undefined): void {
    this.detach(slot)
    slot.phase = "closing"
    this.actions.push({ type: "close", slot, reason })
  }

  /** Connections tend to die together, so the loss of one casts doubt on the rest. */
  private lose(slot: Slot<T>, reason: CloseReason, now: number): void {
    this.close(slot, reason)
    if (this.limits.canPing && !slot.suspect) {
      for (const other of this.slots) other.suspect ||= other.phase === "idle" || other.phase === "lent"
      this.heartbeat()
    }
    this.infantDeaths = slot.uses === 0 && now - slot.startedAt < INFANCY ? this.infantDeaths + 1 : 0
    if (this.infantDeaths > this.limits.maxSize) {
      const cause = new Error("new connections die as soon as they are open")
      this.backoff.failed({ cause, permanent: false, at: now }, 0)
    }
    this.balance(now)
  }

  private breakDeadlock(): void {
    const victim = this.lent >= this.limits.maxSize ? deadlockVictim(this.slots) : undefined
    if (victim) this.reject(victim, "deadlock")
  }

  private wakeBy(time: number): void {
    if (time < this.due) this.due = time
  }
}
