import { Backoff, type ConnectFailure, PARALLEL_CONNECTS } from "./Backoff.js"
import { type Budget, LINGER, Share, SLOW_CLOSE } from "./Budget.js"
import { drawLifetime, idleDeadline, needsPing, reasonToClose } from "./expiry.js"
import type { Lane } from "./Lane.js"
import { Lanes } from "./Lanes.js"
import type { Action, Awaited, Check, Task, CloseReason, Disposition, Limits, Rejection } from "./model.js"
import { Slot, type Loan } from "./model.js"
import { blockOuterLoans, isDeadlocked } from "./nesting.js"
import { Overload } from "./Overload.js"
import { StallClock } from "./StallClock.js"
import { Tasks } from "./Tasks.js"
import { WaitQueue } from "./WaitQueue.js"

/** A connection that dies unused within this time counts as a failed connect. */
const EARLY_DEATH = 1_000
/** The alarm may be this late in a process that is merely busy. Any later, and the process was stalled. */
const STALL_TOLERANCE = 100
/** A "patient" caller times out after this long, even if the queue is moving. */
const LONGEST_PATIENT_WAIT = 60_000
/** How often a waiter that is allowed to wait past its deadline is looked at again. */
const RECHECK_OVERDUE = 250

/**
 * All of the pool's decisions, with no I/O: time and randomness are passed in, and the work to be done is left in
 * `actions`. Every public method leaves the state consistent.
 */
export class PoolState<T extends Loan> implements Awaited {
  readonly slots = new Set<Slot<T>>()
  /** Longest idle first. Lending from the end lets the surplus reach `idleTimeout`. */
  readonly idle: Array<Slot<T>> = []
  readonly waiters: WaitQueue<T>
  readonly lanes: Lanes<T>
  readonly overload: Overload<T>
  readonly backoff = new Backoff()
  readonly actions: Array<Action<T>> = []
  readonly clock = new StallClock(STALL_TOLERANCE)
  connecting = 0
  lent = 0
  checking = 0
  suspended = false
  closed = false
  share: Share<any> | undefined = undefined
  private readonly tasks: Tasks<T>
  /** When `expired` next goes through all lanes. */
  private lanesDueAt = -Infinity
  /** How many connections in a row have died within `EARLY_DEATH`. */
  private earlyDeaths = 0
  /** When the latest connect that succeeded began. */
  private lastGoodConnectAt = -Infinity
  private mayAbandonConnect = true

  constructor(
    readonly limits: Limits,
    /** Whether the server has sent anything, which tells a slow connect from a hung one. */
    private readonly isAnswered?: () => boolean
  ) {
    this.waiters = new WaitQueue(limits.waitTimeout)
    this.lanes = new Lanes(limits)
    this.overload = new Overload(this.lanes, this.waiters, this.slots)
    this.tasks = new Tasks(limits)
  }

  /** `tick` has nothing to do before this time. */
  get due(): number {
    return this.clock.due
  }

  get open(): number {
    return this.idle.length + this.lent + this.checking
  }

  get loans(): Array<T> {
    return [...this.slots].flatMap(({ loan }) => (loan?.phase === "lent" ? loan : []))
  }

  /** How many waiters could have a connection, if there were one. The others wait because of their lanes' limits. */
  get demand(): number {
    return this.lanes.demand(this.limits.maxSize)
  }

  /** What the lanes' reserves are taken from. Under a budget, only the permits that the pool has are sure. */
  private get size(): number {
    return this.reservesPermits ? Math.min(this.limits.maxSize, this.share!.permits) : this.limits.maxSize
  }

  /** A budget whose floors do not fit keeps nothing for reserves, or they could take all of it and leave it idle. */
  private get reservesPermits(): boolean {
    return this.lanes.reserved > 0 && this.share?.budget.keepsFloors === true
  }

  /** Puts the pool under a budget, which may then close its idle connections to make room for other pools. */
  join<Owner>(budget: Budget<Owner>, now: () => number, owner: Owner): void {
    const member = {
      now,
      yieldable: () => [...this.slots].filter((slot) => this.mayGiveUp(slot)),
      review: () => {
        this.balance(now())
        this.breakDeadlock([...this.waiters].filter(({ outer }) => outer))
      },
      // Beside a reserve, a connection can be idle for the moment until a waiter gets it. Two pools would take those from each other.
      spare: () =>
        this.hasUnreservedPermit
          ? ((this.reservesPermits && this.demand > 0 ? undefined : this.idle[0]) ?? this.hungConnect(now()))
          : undefined,
      giveUp: (slot: Slot<T>) => {
        this.giveUp(slot, now())
        this.balance(now())
      },
      offer: () => this.balance(now()),
      wakeBy: (time: number) => this.clock.wakeBy(time)
    }
    this.share = new Share(budget, member, owner)
    this.setFloor()
  }

  /** Whether lanes' limits would keep a new caller of this lane waiting, behind `maxWait` others that they keep waiting. */
  exceedsMaxWait(laneName: string): boolean {
    const { lanes, limits } = this
    if (!limits.lanes || !lanes.wouldHoldBack(lanes.find(laneName), limits.maxSize)) return false
    const beingReset = lanes.held - this.lent
    return this.waiters.size - this.demand - beingReset >= limits.maxWait!
  }

  /**
   * The pool is full, and a caller of this lane has come. Refuses the last waiter of the longest queue in its place, if that
   * lane has more of the pool, and returns it. Returns "reserved" if the caller must be let in regardless.
   */
  makeRoomFor(laneName: string): T | "reserved" | undefined {
    const [lane, longest] = [this.lanes.find(laneName), this.lanes.longestQueue]
    const callers = ({ held, waiting }: Lane<T>): number => held + waiting
    const isReserved = callers(lane) < lane.reserve
    if (!longest || longest === lane || (!isReserved && callers(longest) <= callers(lane) + 1))
      return isReserved ? "reserved" : undefined
    const last = longest.queue.last!.loan
    this.reject(last, "full")
    return last
  }

  /** Returns true when it has lent at once. Otherwise an action will answer the loan. */
  request(loan: T, now: number): boolean {
    this.excuseStall(now)
    const { waiters, lanes } = this
    const lane = (loan.lane = lanes.find(loan.laneName))
    loan.pool = this
    loan.phase = "waiting"
    loan.since = now
    this.share?.requested(now)
    const isFirst = (waiters.size === 0 || (lane.waiting === 0 && !lanes.next(this.size))) && !this.suspended
    const slot = isFirst && lanes.mayHave(lane, this.size) ? this.takeUsable(now) : undefined
    if (slot) {
      this.lend(slot, loan, now)
      loan.phase = "lent"
    } else {
      const shed = this.sheds(loan, now)
      waiters.add(loan)
      lanes.enqueue(loan)
      this.overload.joined(lane, now)
      if (this.closed || shed) this.reject(loan, this.closed ? "closed" : "shed")
      else this.clock.stepTowards(waiters.deadline(loan), waiters.timeoutOf(loan), now)
      if (loan.outer) blockOuterLoans(loan)
    }
    this.balance(now)
    if (loan.outer) this.breakDeadlock([loan])
    return slot !== undefined
  }

  /**
   * The caller has woken and takes the connection that it was granted. If that connection dies before this call, the
   * caller returns to its position in the queue.
   */
  claim(loan: T): void {
    loan.phase = "lent"
    loan.since = loan.slot!.lentAt
  }

  /**
   * Moves the connection that the first caller was granted to the loan `batch`, and takes the rest out of the queue.
   */
  startBatch(batch: T, callers: ReadonlyArray<T>): void {
    const slot = callers[0]!.slot!
    this.lanes.addBatched(slot.lane!, callers.length)
    for (const loan of callers) {
      if (loan.phase === "waiting") this.dequeue(loan)
      loan.phase = "batched"
      loan.slot = undefined
    }
    slot.callers = callers.length
    slot.uses += callers.length - 1
    slot.loan = batch
    batch.slot = slot
    batch.lane = slot.lane!
    this.claim(batch)
  }

  /**
   * Returns callers that a batch has not served to their positions in the queue. Their deadlines move by `batchMillis`.
   */
  requeue(callers: ReadonlyArray<T>, batchMillis: number, now: number): void {
    if (callers.length === 0) return
    const { waiters } = this
    for (const loan of callers) {
      loan.phase = "waiting"
      loan.since += batchMillis
      this.putBack(loan)
      this.lanes.addBatched(loan.lane, -1)
      this.clock.stepTowards(Math.max(now, waiters.deadline(loan)), waiters.timeoutOf(loan), now)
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
    if (phase === "batched") this.lanes.addBatched(loan.lane, -1)
    loan.phase = "over"
    if ((phase !== "lent" && phase !== "granted") || !slot) return
    if (gaveUp) this.overload.leftLoan(slot, now)
    slot.completed = !gaveUp
    slot.idleSince = slot.verifiedAt = now
    this.share?.released(slot, now)
    if (disposition === "close") slot.closeReason ??= "unclean"
    this.reuse(slot, disposition === "keep" || disposition === "close" ? undefined : disposition, false, now)
  }

  connected(slot: Slot<T>, random: number, roundTrip: number, now: number): void {
    if (slot.phase !== "connecting") return
    this.excuseStall(now)
    // If new connections keep dying at once, another successful login is no reason to end the backoff.
    if (this.earlyDeaths <= this.limits.maxSize) this.backoff.succeeded()
    this.tasks.connected(slot, roundTrip, now)
    this.lastGoodConnectAt = Math.max(this.lastGoodConnectAt, slot.startedAt)
    this.mayAbandonConnect = true
    slot.openedAt = now
    slot.idleSince = slot.verifiedAt = now
    this.share?.connected(slot)
    slot.expiresAt = now + drawLifetime(this.limits, random)
    this.reuse(slot, undefined, true, now)
    this.watchTasks(now)
  }

  connectFailed(slot: Slot<T>, failure: ConnectFailure, random: number): void {
    if (slot.phase !== "connecting") return
    // Ignore the failure if a connect that began later has succeeded: the server is reachable now.
    if (slot.startedAt >= this.lastGoodConnectAt) this.backoff.failed(failure, random)
    this.close(slot, undefined)
    if (this.limits.provesOnDemand && this.lastGoodConnectAt === -Infinity) {
      this.rejectAll("unreachable")
      if (this.limits.minSize === 0) this.backoff.retryAt = failure.at
    }
    this.balance(failure.at)
  }

  checked(slot: Slot<T>, check: Check, passed: boolean, now: number): void {
    if (slot.phase !== "checking") return
    this.excuseStall(now)
    // A caller with a `waitTimeout` of 0 waits only for running checks, so it may be overdue now.
    if (this.waiters.size > 0 && this.waiters.mostUrgent.some((loan) => this.waiters.timeoutOf(loan) === 0))
      this.clock.wakeBy(now)
    if (!passed) return this.lose(slot, "failed-check", now)
    if (check === "ping") {
      slot.suspect = false
      this.tasks.pinged(slot, now)
    }
    slot.verifiedAt = now
    this.reuse(slot, undefined, check === "ping", now)
  }

  /** Frees the slot even when it is lent: a dead connection is of no use to its borrower. */
  died(slot: Slot<T>, now: number): void {
    if (slot.phase !== "connecting" && slot.phase !== "closing") this.lose(slot, "died", now)
  }

  /** The slot's worker has ended, in whatever phase, so there is room for a new connection. */
  vacate(slot: Slot<T>, now: number): void {
    if (slot.phase === "connecting") this.connectFailed(slot, { cause: "it stopped", permanent: false, at: now }, 0)
    this.died(slot, now)
    this.lanes.advance(now)
    this.lanes.free(slot)
    if (this.slots.delete(slot)) this.share?.budget.giveBack(this.share, slot)
    this.balance(now)
    this.breakDeadlock()
  }

  invalidate(slots: Iterable<Slot<T>>, now: number): void {
    for (const slot of slots) {
      if (slot.phase === "idle") this.close(slot, "invalidated")
      else slot.closeReason ??= "invalidated"
    }
    this.balance(now)
  }

  heartbeat(now: number): void {
    while (this.idle.length > 0) this.check(this.idle.at(-1)!, "ping", now)
  }

  resize(maxSize: number, minSize: number, now: number): void {
    this.limits.maxSize = maxSize
    this.limits.minSize = minSize
    this.setFloor()
    while (this.open > maxSize && this.idle[0]) this.close(this.idle[0], "surplus")
    // The new sizes move the idle deadlines, which the next tick works out.
    this.clock.wakeBy(now)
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
    return this.waiters.mostUrgent.find((loan) => this.hasExpired(loan, now))
  }

  /** Does all that has fallen due: timeouts, expiry and the next connect. */
  tick(now: number): void {
    const { waiters, tasks } = this
    for (let loan = this.expired(now); loan; loan = this.expired(now)) this.timeOut(loan, now)
    this.expireInOtherLanes(now)
    for (const slot of this.idle.slice()) {
      if (this.idleDeadline(slot) <= now) this.close(slot, now >= slot.expiresAt ? "lifetime" : "idle")
    }
    const overdue = [...tasks.slots].filter((slot) => slot.taskSince + tasks.timeLimit(slot) <= now)
    for (const slot of overdue) this.actions.push({ type: "overdue", slot, timeLimit: tasks.timeLimit(slot) })
    for (const slot of overdue) {
      if (slot.task === "ping") tasks.pingWasOverdue(slot, now)
      tasks.end(slot)
    }

    this.clock.clearTimer()
    for (const loan of waiters.mostUrgent) {
      const [deadline, timeout] = [waiters.deadline(loan), waiters.timeoutOf(loan)]
      this.clock.stepTowards(deadline > now ? deadline : now + RECHECK_OVERDUE, timeout, now)
      const stuckAt = this.overload.movedAt(loan.lane) + timeout
      if (deadline <= now && stuckAt > now) this.clock.wakeBy(stuckAt)
    }
    for (const slot of this.idle) this.clock.wakeBy(this.idleDeadline(slot))
    this.watchTasks(now)
    this.balance(now)
    if (this.share) this.reviewShare(this.share, now)
  }

  /** Clears the alarm and returns true if the pool has no connection, no caller and no minimum size. */
  tryToSleep(): boolean {
    if (this.slots.size + this.waiters.size + this.limits.minSize > 0) return false
    this.clock.clearTimer()
    return true
  }

  /** Turns every caller away and closes what is not lent; with `force`, what is lent too. */
  shutDown(force: boolean): void {
    this.closed = true
    for (const slot of this.slots) {
      if (slot.phase === "lent" && !force) slot.closeReason = "shutdown"
      else if (slot.phase !== "closing") this.close(slot, slot.phase === "connecting" ? undefined : "shutdown")
    }
    this.rejectAll("closed")
    this.share?.budget.setWaiting(this.share, false)
    this.share?.budget.setFloor(this.share, undefined)
  }

  *slotsAwaitedBy({ lane }: Loan): Iterable<Slot<any>> {
    const { lanes, limits, share } = this
    const isFull = this.lent >= limits.maxSize || !lanes.mayHave(lane, limits.maxSize)
    const awaitsBudget = !isFull && share?.queue !== undefined && share.budget.isSpentFor(share)
    if (!isFull && !awaitsBudget) return
    for (const slot of this.slots) {
      // A connection that another lane gives back may only refill that lane's reserve.
      const isOfUse = slot.lane
        ? slot.lane === lane || (!lane.isAtMax && slot.lane.held > slot.lane.reserve)
        : awaitsBudget && lanes.mayHave(lane, this.size)
      if (isOfUse) yield slot
    }
    if (awaitsBudget) yield* share.budget.slotsAboveFloors(share)
  }

  private setFloor(): void {
    const { minSize, laterMinSize = 0 } = this.limits
    const { reserved } = this.lanes
    // Work outside the reserves needs a connection too.
    const floor = Math.max(
      minSize,
      reserved > 0 ? reserved + 1 : 0,
      this.lastGoodConnectAt === -Infinity ? laterMinSize : 0
    )
    if (!this.closed) this.share?.budget.setFloor(this.share, floor)
  }

  /** Whether it could lose a permit, and still have one for each connection that a lane holds or has reserved. */
  private get hasUnreservedPermit(): boolean {
    return !this.reservesPermits || this.share!.permits > this.lanes.held + this.lanes.unused
  }

  /** Whether the budget may have this slot, once it is free. */
  private mayGiveUp({ lane }: Slot<T>): boolean {
    return (lane !== undefined && lane.held > lane.reserve) || this.hasUnreservedPermit
  }

  /** If the alarm is late, moves the deadlines of all waiters and tasks by the length of the stall. */
  private excuseStall(now: number): void {
    const stall = this.clock.recordStall(now)
    this.lanes.advance(now)
    if (stall === 0) return
    for (const loan of this.waiters) loan.since += stall
    for (const slot of this.tasks.slots) slot.taskSince += stall
    this.overload.excuseStall(stall)
  }

  /**
   * Whether to refuse a new caller because the pool is overloaded. Never one that already holds a connection, or whose
   * own timeout is longer than other callers have been willing to wait.
   */
  private sheds(loan: T, now: number): boolean {
    const { timeout, outer, lane } = loan
    const isSpared = (patience: number): boolean =>
      (typeof timeout === "number" && timeout > Math.max(this.limits.waitTimeout, patience)) ||
      this.slots.has(outer?.slot as Slot<T>)
    return !this.suspended && this.overload.refuses(lane, now, isSpared)
  }

  private hasExpired(loan: T, now: number): boolean {
    return this.waiters.deadline(loan) <= now && !this.mayWaitLonger(loan, now)
  }

  private timeOut(loan: T, now: number): void {
    this.overload.timedOut(loan.lane, now)
    this.leave(loan, now)
    this.answer(loan, "timeout")
  }

  /** Behind a patient waiter whose own lane is moving, there may be others whose lanes are stuck. */
  private expireInOtherLanes(now: number): void {
    const { waiters, lanes } = this
    if (lanes.waiting < 2 || !waiters.mostUrgent.some((loan) => waiters.deadline(loan) <= now)) return
    if (now >= this.lanesDueAt) {
      this.lanesDueAt = now + RECHECK_OVERDUE
      for (const lane of lanes.all) {
        const expired: Array<T> = []
        lane.visit((loan) => loan.timeout !== "patient" || (this.hasExpired(loan, now) && expired.push(loan) > 0))
        for (const loan of expired) this.timeOut(loan, now)
      }
    }
    this.clock.wakeBy(this.lanesDueAt)
  }

  /** Whether a waiter whose deadline has passed may stay in the queue. See `Timeout` for "patient" callers. */
  private mayWaitLonger(loan: T, now: number): boolean {
    if (this.waiters.timeoutOf(loan) === 0) return this.awaitsCheck(loan, now)
    if (loan.timeout !== "patient" || now - loan.since >= LONGEST_PATIENT_WAIT) return false
    if (now - this.overload.movedAt(loan.lane) < this.limits.waitTimeout) return !this.overload.isGrowing(loan.lane)
    return this.open === 0 && (this.tasks.connectIsDue(now) || (!this.backoff.failure && this.isAnswered?.() === true))
  }

  /**
   * A `waitTimeout` of 0 means not to wait for other borrowers. Such a caller still waits for a free connection that is
   * being pinged or reset, unless earlier waiters will take all of those.
   */
  private awaitsCheck(loan: T, now: number): boolean {
    const { tasks } = this
    if (this.suspended || this.checking === 0) return false
    let checks = 0
    for (const slot of tasks.slots) if (slot.task !== "connect" && now - loan.since < tasks.timeLimit(slot)) checks++
    loan.lane.visit((waiter) => waiter !== loan && --checks > 0)
    return checks > 0
  }

  /** Decides the next step of a connection that has just become free. `fresh` means just opened or pinged. */
  private reuse(slot: Slot<T>, check: Check | undefined, fresh: boolean, now: number): void {
    const { share, lanes } = this
    const { lane } = slot
    // The budget may not take a connection that needs a check: the reset may have to cancel a running statement.
    const mayBeClaimed = share && !check && !fresh && this.mayGiveUp(slot)
    const reason =
      reasonToClose(slot, this.limits, this.open + (slot.phase === "connecting" ? 1 : 0), now) ??
      (mayBeClaimed && share.budget.claims(share, slot, now) ? "budget" : undefined)
    if (slot.completed && (reason || !check)) {
      slot.completed = false
      this.overload.completed(slot, now)
    }
    if (reason === "budget") {
      this.giveUp(slot, now)
    } else if (reason) {
      this.close(slot, reason)
    } else if (check || slot.suspect) {
      this.check(slot, check ?? "ping", now)
    } else {
      this.detach(slot)
      lanes.free(slot)
      const waiter = this.suspended ? undefined : lanes.next(this.size)
      if (waiter && (fresh || !needsPing(slot, this.limits, now))) this.grant(slot, waiter, now)
      else this.makeIdle(slot, lane, now)
    }
    this.balance(now)
  }

  /** Serves waiters from the idle connections, then starts the pings and connects that are still needed. */
  private balance(now: number): void {
    const lacksPermit = !this.closed && !this.suspended && this.supply(now)
    const { share } = this
    if (!share) return
    share.budget.setWaiting(share, lacksPermit)
    if (lacksPermit && now < share.demotedUntil) this.clock.wakeBy(share.demotedUntil)
  }

  /** Returns true when only the budget keeps it from a connect that a caller needs. */
  private supply(now: number): boolean {
    const { waiters, lanes, idle, limits, backoff, share } = this
    while (waiters.size > 0 && idle.length > 0) {
      const waiter = lanes.next(this.size)
      if (!waiter) break
      const slot = this.takeUsable(now)
      if (slot) this.grant(slot, waiter, now)
      else if (idle.length > 0 && this.countExpected("ping", now) < this.demand) this.check(idle.at(-1)!, "ping", now)
      else break
    }
    if (backoff.failure?.permanent && now < backoff.retryAt && this.open === 0) this.rejectAll("unreachable")
    if (this.connecting >= limits.maxSize && this.demand > 0) this.abandonHungConnect(now)
    while (this.slots.size < limits.maxSize && this.connecting < PARALLEL_CONNECTS) {
      const { demand } = this
      // For a waiter, a connect that is late does not stand in the way of another.
      const coming = demand > 0 ? this.countExpected("connect", now) : this.connecting
      // Under a budget the reserves need their permits before any other waiter can be served.
      const wanted = demand + (this.reservesPermits ? Math.max(0, lanes.spareReserve - idle.length) : 0)
      const unserved = demand > 0 ? wanted - this.countExpected("ping", now) - this.countExpected("reset", now) : 0
      if (coming >= backoff.parallel || (unserved <= coming && limits.minSize - this.open <= this.connecting)) break
      if (now < backoff.retryAt) {
        this.clock.wakeBy(backoff.retryAt)
        break
      }
      if (share && !share.budget.take(share)) return unserved > coming || share.budget.isBelowFloor(share)
      const slot = new Slot<T>(now)
      this.slots.add(slot)
      this.connecting++
      this.begin(slot, "connect", now)
      this.actions.push({ type: "connect", slot })
    }
    return false
  }

  /** How many running tasks of this type should end soon enough to serve a waiter. The alarm rings when one is late. */
  private countExpected(task: Task, now: number): number {
    let count = 0
    for (const slot of this.tasks.slots) {
      const until = slot.task === task ? this.tasks.expectedUntil(slot) : -Infinity
      if (until <= now) continue
      count++
      this.clock.wakeBy(until)
    }
    return count
  }

  /**
   * When connects fill the pool, gives up a late one so that a new one can be tried before the waiter times out. It
   * does so once only, since the server may just be that slow.
   */
  private abandonHungConnect(now: number): void {
    const { tasks, limits } = this
    const [slot] = tasks.slots
    if (!slot || !this.mayAbandonConnect || limits.waitTimeout >= limits.connectTimeout) return
    const at = Math.max(tasks.expectedUntil(slot), slot.taskSince + (2 * limits.waitTimeout) / 3)
    if (now < at) return this.clock.wakeBy(at)
    this.mayAbandonConnect = false
    if (!this.isAnswered?.()) this.close(slot, undefined)
  }

  /**
   * A late connect that the budget may give up, so that a dead server does not hold permits that other pools need. A
   * waiter's only connect is spared if the server has answered it.
   */
  private hungConnect(now: number): Slot<T> | undefined {
    const isOnlyHope = this.waiters.size > 0 && this.open + this.connecting === 1
    if (this.connecting === 0 || (isOnlyHope && this.isAnswered?.() !== false)) return undefined
    return [...this.tasks.slots].find((slot) => slot.task === "connect" && this.tasks.expectedUntil(slot) <= now)
  }

  /** Closes a slot to free its permit for another pool. */
  private giveUp(slot: Slot<T>, now: number): void {
    if (slot.phase === "connecting") this.share!.connectHung(now)
    this.close(slot, slot.phase === "connecting" ? undefined : "budget")
    this.lanes.free(slot)
    slot.taskSince = now
    this.clock.wakeBy(now + SLOW_CLOSE)
  }

  /** Tells the budget of closes that are slow, and of connections that have been idle long enough to be taken. */
  private reviewShare({ budget }: Share, now: number): void {
    for (const slot of this.slots) {
      const until = slot.phase === "closing" ? slot.taskSince + SLOW_CLOSE : slot.idleSince + LINGER
      if (until > now && (slot.phase === "closing" || slot.phase === "idle")) this.clock.wakeBy(until)
      else if (slot.phase === "closing") budget.markSlowToClose(slot)
    }
    budget.noteIdle()
  }

  /** Takes the most recently used idle connection that needs no ping, and closes any expired ones on the way. */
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

  /** Takes a slot out of the counts and lists of its present phase. The caller then sets the new phase. */
  private detach(slot: Slot<T>): void {
    if (slot.phase === "lent") {
      const loan = slot.loan!
      this.lent--
      this.lanes.endLoan(slot)
      slot.loan = slot.blockedOn = undefined
      loan.phase = loan.phase === "granted" ? "waiting" : "over"
      if (loan.phase === "over") return
      this.putBack(loan)
      this.clock.wakeBy(Math.max(slot.lentAt, this.waiters.deadline(loan)))
    } else if (slot.phase === "idle") {
      if (this.idle[this.idle.length - 1] === slot) this.idle.pop()
      else this.idle.splice(this.idle.indexOf(slot), 1)
    } else {
      if (slot.phase === "checking") this.checking--
      else this.connecting--
      this.tasks.end(slot)
    }
  }

  private makeIdle(slot: Slot<T>, lane: Lane<T> | undefined, now: number): void {
    const { idle } = this
    slot.phase = "idle"
    this.overload.noteIfDrained(lane ?? this.lanes.unnamed, now)
    this.share?.budget.noteIdle()
    let index = idle.length
    for (; index > 0 && idle[index - 1]!.idleSince > slot.idleSince; index--) idle[index] = idle[index - 1]!
    idle[index] = slot
    this.clock.wakeBy(Math.min(slot.expiresAt, Math.max(slot.verifiedAt, this.idleDeadline(idle[0]!))))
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
    this.lanes.lend(slot, loan)
    this.lent++
    this.earlyDeaths = 0
  }

  private grant(slot: Slot<T>, loan: T, now: number): void {
    this.lend(slot, loan, now)
    this.dequeue(loan)
    this.overload.granted(loan.lane, now)
    loan.phase = "granted"
    this.actions.push({ type: "grant", loan, waited: slot.waited })
  }

  /** Removes a waiter that has timed out or was interrupted. */
  private leave(loan: T, now: number): void {
    this.overload.leftQueue(loan, now)
    this.dequeue(loan)
    this.overload.noteIfDrained(loan.lane, now)
  }

  private dequeue(loan: T): void {
    this.waiters.remove(loan)
    this.lanes.dequeue(loan)
  }

  /** Returns a loan to the position that it had. */
  private putBack(loan: T): void {
    this.waiters.putBack(loan)
    this.lanes.enqueue(loan)
  }

  private reject(loan: T, why: Rejection): void {
    this.dequeue(loan)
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

  private begin(slot: Slot<T>, task: Task, now: number): void {
    this.excuseStall(now)
    this.tasks.begin(slot, task, now)
    const timeLimit = this.tasks.timeLimit(slot)
    this.clock.stepTowards(now + timeLimit, timeLimit, now)
  }

  private watchTasks(now: number): void {
    for (const slot of this.tasks.slots) {
      const timeLimit = this.tasks.timeLimit(slot)
      this.clock.stepTowards(Math.max(now, slot.taskSince + timeLimit), timeLimit, now)
    }
  }

  private close(slot: Slot<T>, reason: CloseReason | undefined): void {
    this.detach(slot)
    slot.phase = "closing"
    this.actions.push({ type: "close", slot, reason })
  }

  /** Closes a dead connection. Connections tend to die together, so all the others must pass a ping. */
  private lose(slot: Slot<T>, reason: CloseReason, now: number): void {
    this.close(slot, reason)
    if (this.limits.canPing && !slot.suspect) {
      for (const other of this.slots) other.suspect ||= other.phase === "idle" || other.phase === "lent"
      this.heartbeat(now)
    }
    this.earlyDeaths = slot.uses === 0 && now - slot.startedAt < EARLY_DEATH ? this.earlyDeaths + 1 : 0
    if (this.earlyDeaths > this.limits.maxSize) {
      const cause = new Error("new connections die as soon as they are open")
      this.backoff.failed({ cause, permanent: false, at: now }, 0)
    }
    if (this.closed) this.rejectAll("closed")
    this.balance(now)
  }

  /** Fails the latest of these requests that is deadlocked. By default they are those that the pool's own holders have made. */
  private breakDeadlock(
    requests: ReadonlyArray<Loan> = [...this.slots].flatMap(({ blockedOn }) => blockedOn ?? [])
  ): void {
    const waiting = requests.filter(({ pool, phase }) => pool === this && phase === "waiting")
    const victim = waiting.sort((a, b) => b.arrival - a.arrival).find(isDeadlocked)
    if (victim) this.reject(victim as T, "deadlock")
  }
}
