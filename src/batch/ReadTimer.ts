import { StallClock } from "../core/StallClock.js"
import type { BatchingPool, ReadLoan } from "./model.js"
import { LONGEST_RUN } from "./QueryStats.js"

/** A read or a batch is late when it has taken this long, plus two round trips. */
const LATE = 20
/** A late batch is then looked at this often, to see whether it is in anybody's way. */
const LOOK_INTERVAL = 50
const SHORTEST_SLEEP = 5
/** A timer that fires later than this shows a stall. It is far less than the core's, as these deadlines are. */
const STALL_TOLERANCE = 10

/** Times the running batches, and the reads that could have been batched but run alone. */
export class ReadTimer<T extends ReadLoan> {
  private readonly clock = new StallClock(STALL_TOLERANCE)
  /** The quickest answer that each connection has given since it opened. */
  private readonly quickest = new WeakMap<object, number>()
  /** The quickest answer of any open connection, which is taken to be pure network time. */
  private roundTrip = Infinity

  constructor(private readonly pool: BatchingPool<T>) {}

  /** When `findOverdue` should be called next. */
  get due(): number {
    return this.clock.due
  }

  /** A read or a batch begins. Returns its `stalledBefore`. */
  start(now: number): number {
    if (this.clock.due === Infinity) {
      this.clock.wakeBy(now + LATE)
      this.pool.resetAlarm()
    }
    return this.clock.total(now)
  }

  /** How long it has been running on `connection`, less any stall of the process. */
  runMillis(connection: unknown, stalledBefore: number, now: number): number {
    return this.pool.queryMillis(connection, now) - (this.clock.total(now) - stalledBefore)
  }

  /** Notes an answer that took `millis`, and returns the part of that which the server spent working. */
  serverMillis(connection: unknown, millis: number): number {
    const quickest = this.quickestOf(connection)
    if (millis < quickest) this.quickest.set(connection as object, millis)
    this.roundTrip = Math.min(this.roundTrip, quickest, millis)
    return millis - this.roundTrip
  }

  /** Returns the loans that have become late, or are due another look, and sets `due` for the next look. */
  findOverdue(now: number): Array<T> {
    const { clock, pool } = this
    clock.recordStall(now)
    clock.clearTimer()
    this.roundTrip = Math.min(...[...pool.connections.values()].map((connection) => this.quickestOf(connection)))
    const timed = pool.state.loans.filter((loan) => this.isTimed(loan, now))
    for (const loan of timed) clock.wakeBy(now + Math.max(SHORTEST_SLEEP, Math.min(LATE, this.millisLeft(loan, now))))
    return timed.filter((loan) => this.millisLeft(loan, now) <= 0)
  }

  private quickestOf(connection: unknown): number {
    return this.quickest.get(connection as object) ?? this.pool.roundTrip(connection)
  }

  private isTimed({ batch, pendingRead, lent }: T, now: number): boolean {
    if (!lent) return false
    if (pendingRead?.status !== "late") return batch !== undefined || pendingRead !== undefined
    // A late read has no deadline left. But its length is held against its query, so stalls must still be noticed.
    return this.runMillis(lent.connection, pendingRead.stalledBefore, now) <= LONGEST_RUN
  }

  private millisLeft({ batch, pendingRead, lent }: T, now: number): number {
    if (pendingRead?.status === "late") return Infinity
    const { stalledBefore } = batch ?? pendingRead!
    const allowed = (batch?.lastLook ? batch.lastLook.runMillis + LOOK_INTERVAL : LATE) + 2 * this.roundTrip
    return allowed - this.runMillis(lent!.connection, stalledBefore, now)
  }
}
