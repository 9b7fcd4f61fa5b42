import { Backoff, type ConnectFailure, PARALLEL_CONNECTS } from "./Backoff.js"
import { type Budget, DOUBT, LINGER, Share, SLOW_CLOSE } from "./Budget.js"
import { Chores } from "./Chores.js"
import { drawLifetime, idleDeadline, needsPing, retirement } from "./expiry.js"
import type { Action, Check, Chore, CloseReason, Disposition, Limits, Rejection } from "./model.js"
import { Slot, type Loan } from "./model.js"
import { blockOuterLoans, deadlockVictim } from "./nesting.js"
import { QueueGrowth } from "./QueueGrowth.js"
import { Shedding } from "./Shedding.js"
import { WaitQueue } from "./WaitQueue.js"

/** A connection that dies unused and younger than this was as good as refused. */
const INFANCY = 1_000
/** A busy process is this late for a timer. Any later, and it was stalled. */
const LATENESS = 100
/** A deadline is approached in this many steps, so that a stall before it shows as a late step. */
const STEPS = 4
const LONGEST_PATIENCE = 60_000
/** How often an overdue waiter's reprieve is reviewed. */
const REPRIEVE = 250

/**
 * All of the pool's decisions, with no I/O: time and randomness are passed in, and the work to be done is left in
 * `actions`. Every public method leaves the state consistent.
 */
export class PoolState<T extends Loan> {
  readonly slots = new Set<Slot<T>>()
  /** Longest idle first. Lending from the end lets the surplus reach `idleTimeout`. */
  readonly idle: Array<Slot<T>> = []
  readonly waiters: WaitQueue<T>
  readonly backoff = new Backoff()
  readonly shedding = new Shedding((time) => this.waiters.countSince(time))
  readonly actions: Array<Action<T>> = []
  /** `tick` has nothing to do before this time. */
  due = Infinity
  connecting = 0
  lent = 0
  riding = 0
  checking = 0
  suspended = false
  closed = false
  share: Share<any> | undefined = undefined
  /** The last time that the process did not run when something was due. */
  stall: { readonly millis: number; readonly endedAt: number } | undefined = undefined
  private readonly chores: Chores<T>
  /** When a waiter was last served, less any stall of the process. */
  private grantedAt = -Infinity
  private readonly growth = new QueueGrowth()
  private infantDeaths = 0
  /** When the latest connect that succeeded began. */
  private provedAt = -Infinity
  private hungAt = -Infinity
  private mayAbandonConnect = true

  constructor(
    readonly limits: Limits,
    /** Asked while no connection is open: whether a connect is slow rather than hung. */
    private readonly isAnswered?: () => boolean
  ) {
    this.waiters = new WaitQueue(limits.waitTimeout)
    this.chores = new Chores(limits)
  }

  get open(): number {
    return this.idle.length + this.lent + this.checking
  }

  get loans(): Array<T> {
    return [...this.slots].flatMap(({ loan }) => (loan?.phase === "lent" ? loan : []))
  }

  /** Puts the pool under a budget, which may then change its state between two of its transitions. */
  join<Owner>(budget: Budget<Owner>, now: () => number, owner: Owner): void {
    const member = {
      now,
      spare: () => this.idle[0] ?? this.hungConnect(now()),
      giveUp: (slot: Slot<T>) => (this.giveUp(slot, now()), this.balance(now())),
      offer: () => this.balance(now()),
      wakeBy: (time: number) => this.wakeBy(time)
    }
    this.share = new Share(budget, member, owner)
  }

  /** Returns true when it has lent at once. Otherwise an action will answer the loan. */
  request(loan: T, now: number): boolean {
    this.excuseStall(now)
    const { waiters } = this
    loan.phase = "waiting"
    loan.since = now
    this.share?.requested(now)
    const slot = waiters.size === 0 && !this.suspended ? this.takeUsable(now) : undefined
    if (slot) {
      this.lend(slot, loan, now)
      loan.phase = "lent"
    } else {
      const shed = this.sheds(loan, now)
      waiters.add(loan)
      this.growth.joined(waiters.size, now)
      if (this.closed || shed) this.reject(loan, this.closed ? "closed" : "shed")
      else this.approach(waiters.deadline(loan), waiters.timeoutOf(loan), now)
      if (loan.outer) blockOuterLoans(loan, this.slots)
    }
    this.balance(now)
    if (loan.outer) this.breakDeadlock()
    return slot !== undefined
  }

  /** The caller has come for the connection that it was granted. Until then, it keeps its place if that one dies. */
  claim(loan: T): void {
    loan.phase = "lent"
    loan.since = loan.slot!.lentAt
  }

  /** Gives `packet` the connection that the first rider was granted, and takes the others out of the queue. */
  board(packet: T, riders: ReadonlyArray<T>): void {
    const slot = riders[0]!.slot!
    for (const loan of riders) {
      if (loan.phase === "waiting") this.waiters.remove(loan)
      loan.phase = "riding"
      loan.slot = undefined
    }
    this.riding += slot.callers = riders.length
    slot.uses += riders.length - 1
    slot.loan = packet
    packet.slot = slot
    this.claim(packet)
  }

  /** Returns riders to the places that they had. The time that they spent `aboard` is not held against them. */
  putBack(riders: ReadonlyArray<T>, aboard: number, now: number): void {
    if (riders.length === 0) return
    const { waiters } = this
    for (const loan of riders) {
      this.riding--
      loan.phase = "waiting"
      loan.since += aboard
      waiters.putBack(loan)
      this.approach(Math.max(now, waiters.deadline(loan)), waiters.timeoutOf(loan), now)
    }
    if (this.closed) this.rejectAll("closed")
    this.balance(now)
  }

  /** Ends a loan in any phase. Doing so twice is harmless. `gaveUp` when its caller was interrupted. */
  release(loan: T, disposition: Disposition, gaveUp: boolean, now: number): void {
    this.excuseStall(now)
    const { phase, slot } = loan
    if (phase === "waiting") this.leave(loan, now)
    if (phase === "waiting" && this.share) this.balance(now)
    if (phase === "riding") this.riding--
    loan.phase = "over"
    if ((phase !== "lent" && phase !== "granted") || !slot) return
    if (gaveUp) this.shedding.leftLoan(slot.waited, now - slot.lentAt, now)
    if (gaveUp && this.waiters.size === 0) this.shedding.drained(now)
    slot.completed = !gaveUp
    slot.idleSince = slot.verifiedAt = now
    this.share?.released(slot, now)
    if (disposition === "close") slot.doom ??= "unclean"
    this.reuse(slot, disposition === "keep" || disposition === "close" ? undefined : disposition, false, now)
  }

  connected(slot: Slot<T>, random: number, roundTrip: number, now: number): void {
    if (slot.phase !== "connecting") return
    this.excuseStall(now)
    // While connections die as soon as they are open, one more that opens proves nothing.
    if (this.infantDeaths <= this.limits.maxSize) this.backoff.succeeded()
    this.chores.connected(slot, roundTrip, now)
    this.provedAt = Math.max(this.provedAt, slot.startedAt)
    this.mayAbandonConnect = true
    this.hungAt = -Infinity
    slot.roundTrip = roundTrip
    slot.openedAt = now
    slot.idleSince = slot.verifiedAt = now
    this.share?.budget.released(slot)
    slot.expiresAt = now + drawLifetime(this.limits, random)
    this.reuse(slot, undefined, true, now)
    this.watchChores(now)
  }

  connectFailed(slot: Slot<T>, failure: ConnectFailure, random: number): void {
    if (slot.phase !== "connecting") return
    // One that a later connect has overtaken says nothing of how things are now.
    if (slot.startedAt >= this.provedAt) this.backoff.failed(failure, random)
    this.close(slot, undefined)
    if (this.limits.provesOnDemand && this.provedAt === -Infinity) {
      this.rejectAll("unreachable")
      if (this.limits.minSize === 0) this.backoff.retryAt = failure.at
    }
    this.balance(failure.at)
  }

  checked(slot: Slot<T>, check: Check, passed: boolean, now: number): void {
    if (slot.phase !== "checking") return
    this.excuseStall(now)
    // Those who were kept only by this check are overdue now.
    if (this.waiters.size > 0 && this.waiters.mostUrgent.some((loan) => this.waiters.timeoutOf(loan) === 0))
      this.wakeBy(now)
    if (!passed) return this.lose(slot, "failed-check", now)
    if (check === "ping") {
      slot.suspect = false
      this.chores.pinged(slot, now)
    }
    slot.verifiedAt = now
    this.reuse(slot, undefined, check === "ping", now)
  }

  /** Frees the slot even when it is lent: a dead connection is of no use to its borrower. */
  died(slot: Slot<T>, now: number): void {
    if (slot.phase !== "connecting" && slot.phase !== "closing") this.lose(slot, "died", now)
  }

  /** The slot's connection is gone, in whatever phase, and its place can be filled. */
  vacate(slot: Slot<T>, now: number): void {
    if (slot.phase === "connecting") this.connectFailed(slot, { cause: "it stopped", permanent: false, at: now }, 0)
    this.died(slot, now)
    if (this.slots.delete(slot)) this.share?.budget.giveBack(this.share, slot)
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

  heartbeat(now: number): void {
    while (this.idle.length > 0) this.check(this.idle.at(-1)!, "ping", now)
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

  /** The waiter that the next tick would time out first. */
  expired(now: number): T | undefined {
    this.excuseStall(now)
    return this.waiters.mostUrgent.find((loan) => this.waiters.deadline(loan) <= now && !this.isReprieved(loan, now))
  }

  /** Does all that has fallen due: timeouts, expiry and the next connect. */
  tick(now: number): void {
    const { waiters, chores } = this
    for (let loan = this.expired(now); loan; loan = this.expired(now)) {
      this.shedding.timedOut(now)
      this.leave(loan, now)
      this.answer(loan, "timeout")
    }
    for (const slot of this.idle.slice()) {
      if (this.idleDeadline(slot) <= now) this.close(slot, now >= slot.expiresAt ? "lifetime" : "idle")
    }
    const overdue = [...chores.slots].filter((slot) => slot.choreSince + chores.allowance(slot) <= now)
    for (const slot of overdue) this.actions.push({ type: "overdue", slot, allowance: chores.allowance(slot) })
    for (const slot of overdue) {
      if (slot.chore === "ping") chores.pingWasOverdue(slot, now)
      chores.end(slot)
    }

    this.due = Infinity
    for (const loan of waiters.mostUrgent) {
      const [deadline, timeout] = [waiters.deadline(loan), waiters.timeoutOf(loan)]
      this.approach(deadline > now ? deadline : now + REPRIEVE, timeout, now)
      if (deadline <= now && this.grantedAt + timeout > now) this.wakeBy(this.grantedAt + timeout)
    }
    for (const slot of this.idle) this.wakeBy(this.idleDeadline(slot))
    this.watchChores(now)
    this.balance(now)
    if (this.share) this.reviewShare(this.share, now)
  }

  /** Returns true when it has no connection, no caller and no minimum. Nothing can then fall due. */
  rest(): boolean {
    if (this.slots.size + this.waiters.size + this.limits.minSize > 0) return false
    this.due = Infinity
    return true
  }

  /** Turns every caller away and closes what is not lent; with `force`, what is lent too. */
  shutDown(force: boolean): void {
    this.closed = true
    for (const slot of this.slots) {
      if (slot.phase === "lent" && !force) slot.doom = "shutdown"
      else if (slot.phase !== "closing") this.close(slot, slot.phase === "connecting" ? undefined : "shutdown")
    }
    this.rejectAll("closed")
    this.share?.budget.setWaiting(this.share, false)
  }

  /** Time in which the process could not read replies is held against no waiter and no server. */
  private excuseStall(now: number): void {
    const stall = now - this.due - LATENESS
    if (!(stall > 0)) return
    this.stall = { millis: stall + LATENESS, endedAt: now }
    for (const loan of this.waiters) loan.since += stall
    for (const slot of this.chores.slots) slot.choreSince += stall
    this.grantedAt += stall
    this.due = now
  }

  /** A caller that holds a connection, or has asked to wait longer than it would have to, is never shed. */
  private sheds(loan: T, now: number): boolean {
    const { waiters, shedding, slots } = this
    // A connection that is being replaced, as after an interruption, still counts towards the capacity.
    if (this.suspended || !shedding.refuses(waiters.size, slots.size, now)) return false
    const { timeout, outer } = loan
    const outlasts = typeof timeout === "number" && timeout > Math.max(this.limits.waitTimeout, shedding.patience)
    return !outlasts && !slots.has(outer?.slot as Slot<T>)
  }

  private isReprieved(loan: T, now: number): boolean {
    if (this.waiters.timeoutOf(loan) === 0) return this.awaitsCheck(loan, now)
    if (loan.timeout !== "patient" || now - loan.since >= LONGEST_PATIENCE) return false
    if (now - this.grantedAt < this.limits.waitTimeout) return !this.growth.isOverload
    return this.open === 0 && (this.chores.connectIsDue(now) || (!this.backoff.failure && this.isAnswered?.() === true))
  }

  /** A caller that will not wait for other borrowers is still owed a free connection, once that has been checked. */
  private awaitsCheck(loan: T, now: number): boolean {
    const { chores } = this
    if (this.suspended || this.checking === 0) return false
    let checks = 0
    for (const slot of chores.slots) if (slot.chore !== "connect" && now - loan.since < chores.allowance(slot)) checks++
    this.waiters.visit((waiter) => waiter !== loan && --checks > 0)
    return checks > 0
  }

  /** Decides the next step of a connection that has just become free. `fresh` means just opened or pinged. */
  private reuse(slot: Slot<T>, check: Check | undefined, fresh: boolean, now: number): void {
    const { share } = this
    // A check may be what stops the last borrower's statement, so it comes first.
    const reason =
      retirement(slot, this.limits, this.open + (slot.phase === "connecting" ? 1 : 0), now) ??
      (share && !check && !fresh && share.budget.claims(share, slot, now) ? "budget" : undefined)
    if (slot.completed && (reason || !check)) {
      slot.completed = false
      this.shedding.completed(slot.waited, now - slot.lentAt, now, slot.callers)
    }
    if (reason === "budget") {
      this.giveUp(slot, now)
    } else if (reason) {
      this.close(slot, reason)
    } else if (check || slot.suspect) {
      this.check(slot, check ?? "ping", now)
    } else {
      this.detach(slot)
      const waiter = this.suspended ? undefined : this.waiters.oldest
      if (waiter && (fresh || !needsPing(slot, this.limits, now))) this.grant(slot, waiter, now)
      else this.shelve(slot, now)
    }
    this.balance(now)
  }

  /** Serves waiters from the idle connections, then starts the pings and connects that are still needed. */
  private balance(now: number): void {
    const lacksPlace = !this.closed && !this.suspended && this.supply(now)
    if (this.share) this.share.isDoubted = now - this.hungAt < DOUBT
    this.share?.budget.setWaiting(this.share, lacksPlace)
  }

  /** Returns true when only the budget keeps it from a connect that a caller needs. */
  private supply(now: number): boolean {
    const { waiters, idle, limits, backoff, share } = this
    while (waiters.size > 0 && idle.length > 0) {
      const slot = this.takeUsable(now)
      if (slot) this.grant(slot, waiters.oldest!, now)
      else if (idle.length > 0 && this.prompt("ping", now) < waiters.size) this.check(idle.at(-1)!, "ping", now)
      else break
    }
    if (backoff.failure?.permanent && now < backoff.retryAt && this.open === 0) this.rejectAll("unreachable")
    if (this.connecting >= limits.maxSize && waiters.size > 0) this.abandonHungConnect(now)
    while (this.slots.size < limits.maxSize && this.connecting < PARALLEL_CONNECTS) {
      // For a waiter, a connect that is late does not stand in the way of another.
      const coming = waiters.size > 0 ? this.prompt("connect", now) : this.connecting
      const unserved = waiters.size > 0 ? waiters.size - this.prompt("ping", now) - this.prompt("reset", now) : 0
      if (coming >= backoff.parallel || (unserved <= coming && limits.minSize - this.open <= this.connecting)) break
      if (now < backoff.retryAt) return (this.wakeBy(backoff.retryAt), false)
      if (share && !share.budget.take(share)) return unserved > coming
      const slot = new Slot<T>(now)
      this.slots.add(slot)
      this.connecting++
      this.begin(slot, "connect", now)
      this.actions.push({ type: "connect", slot })
    }
    return false
  }

  /** How many chores of this kind can be expected to serve a waiter soon. It wakes when that changes. */
  private prompt(chore: Chore, now: number): number {
    let count = 0
    for (const slot of this.chores.slots) {
      const until = slot.chore === chore ? this.chores.promptUntil(slot) : -Infinity
      if (until <= now) continue
      count++
      this.wakeBy(until)
    }
    return count
  }

  /** With no room for another, a late connect has to make way. Only once: the server may just be that slow. */
  private abandonHungConnect(now: number): void {
    const { chores, limits } = this
    const [slot] = chores.slots
    if (!slot || !this.mayAbandonConnect || limits.waitTimeout >= limits.connectTimeout) return
    const at = Math.max(chores.promptUntil(slot), slot.choreSince + (2 * limits.waitTimeout) / 3)
    if (now < at) return this.wakeBy(at)
    this.mayAbandonConnect = false
    if (!this.isAnswered?.()) this.close(slot, undefined)
  }

  /** A late connect that has had no answer, or is not a waiter's only hope. A dead server must not hold a budget's places. */
  private hungConnect(now: number): Slot<T> | undefined {
    const isOnlyHope = this.waiters.size > 0 && this.open + this.connecting === 1
    if (this.connecting === 0 || (isOnlyHope && this.isAnswered?.() !== false)) return undefined
    return [...this.chores.slots].find((slot) => slot.chore === "connect" && this.chores.promptUntil(slot) <= now)
  }

  private giveUp(slot: Slot<T>, now: number): void {
    if (slot.phase === "connecting") this.hungAt = now
    this.close(slot, slot.phase === "connecting" ? undefined : "budget")
    slot.choreSince = now
    this.wakeBy(now + SLOW_CLOSE)
  }

  private reviewShare({ budget }: Share, now: number): void {
    for (const slot of this.slots) {
      const until = slot.phase === "closing" ? slot.choreSince + SLOW_CLOSE : slot.idleSince + LINGER
      if (until > now && (slot.phase === "closing" || slot.phase === "idle")) this.wakeBy(until)
      else if (slot.phase === "closing") budget.writeOff(slot)
    }
    budget.stir()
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
      const loan = slot.loan!
      this.lent--
      slot.loan = slot.blockedOn = undefined
      loan.phase = loan.phase === "granted" ? "waiting" : "over"
      if (loan.phase === "over") return
      this.waiters.putBack(loan)
      this.wakeBy(Math.max(slot.lentAt, this.waiters.deadline(loan)))
    } else if (slot.phase === "idle") {
      if (this.idle[this.idle.length - 1] === slot) this.idle.pop()
      else this.idle.splice(this.idle.indexOf(slot), 1)
    } else {
      if (slot.phase === "checking") this.checking--
      else this.connecting--
      this.chores.end(slot)
    }
  }

  private shelve(slot: Slot<T>, now: number): void {
    const { idle } = this
    slot.phase = "idle"
    if (this.waiters.size === 0) this.shedding.drained(now)
    this.share?.budget.stir()
    let index = idle.length
    for (; index > 0 && idle[index - 1]!.idleSince > slot.idleSince; index--) idle[index] = idle[index - 1]!
    idle[index] = slot
    this.wakeBy(Math.min(slot.expiresAt, Math.max(slot.verifiedAt, this.idleDeadline(idle[0]!))))
  }

  private idleDeadline(slot: Slot<T>): number {
    return idleDeadline(slot, this.limits, this.open, this.idle.length)
  }

  private lend(slot: Slot<T>, loan: T, now: number): void {
    slot.phase = "lent"
    slot.loan = loan
    slot.uses++
    slot.callers = 1
    slot.lentAt = now
    slot.waited = now - loan.since
    loan.slot = slot
    this.lent++
    this.infantDeaths = 0
  }

  private grant(slot: Slot<T>, loan: T, now: number): void {
    this.waiters.remove(loan)
    this.grantedAt = now
    this.lend(slot, loan, now)
    loan.phase = "granted"
    this.actions.push({ type: "grant", loan, waited: slot.waited })
  }

  /** A waiter has run out of time or of patience. */
  private leave(loan: T, now: number): void {
    this.shedding.leftQueue(now - loan.since, this.waiters.longestWait(now), now)
    this.waiters.remove(loan)
    if (this.waiters.size === 0) this.shedding.drained(now)
  }

  private reject(loan: T, why: Rejection): void {
    this.waiters.remove(loan)
    this.answer(loan, why)
  }

  private answer(loan: T, why: Rejection): void {
    loan.phase = "over"
    this.actions.push({ type: "reject", loan, why })
  }

  private rejectAll(why: Rejection): void {
    while (this.waiters.oldest) this.reject(this.waiters.oldest, why)
  }

  private check(slot: Slot<T>, check: Check, now: number): void {
    this.detach(slot)
    slot.phase = "checking"
    this.checking++
    this.begin(slot, check, now)
    this.actions.push({ type: "check", slot, check })
  }

  private begin(slot: Slot<T>, chore: Chore, now: number): void {
    this.excuseStall(now)
    this.chores.begin(slot, chore, now)
    const allowance = this.chores.allowance(slot)
    this.approach(now + allowance, allowance, now)
  }

  private watchChores(now: number): void {
    for (const slot of this.chores.slots) {
      const allowance = this.chores.allowance(slot)
      this.approach(Math.max(now, slot.choreSince + allowance), allowance, now)
    }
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
      this.heartbeat(now)
    }
    this.infantDeaths = slot.uses === 0 && now - slot.startedAt < INFANCY ? this.infantDeaths + 1 : 0
    if (this.infantDeaths > this.limits.maxSize) {
      const cause = new Error("new connections die as soon as they are open")
      this.backoff.failed({ cause, permanent: false, at: now }, 0)
    }
    if (this.closed) this.rejectAll("closed")
    this.balance(now)
  }

  private breakDeadlock(): void {
    const victim = this.lent >= this.limits.maxSize ? deadlockVictim(this.slots) : undefined
    if (victim) this.reject(victim, "deadlock")
  }

  private approach(deadline: number, length: number, now: number): void {
    this.wakeBy(Math.min(deadline, now + Math.max(length / STEPS, LATENESS)))
  }

  private wakeBy(time: number): void {
    if (time < this.due) this.due = time
  }
}
