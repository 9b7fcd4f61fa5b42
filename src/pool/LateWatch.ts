import { Effect } from "effect"
import { LONGEST_RUN } from "../batch/QueryStats.js"
import { nextTurn } from "./fibers.js"
import { Latch } from "./Latch.js"
import type { CallerLoan, Lent, Parts } from "./parts.js"

/** A read or a packet that takes this much longer than two round trips is late. */
const LATE = 20
/** How long the riders of a late packet wait for its cancel, which spares those that have run from running twice. */
const GRACE = 25
const SHORTEST_SLEEP = 5
/** A timer that is later than this shows that the process was stalled. */
const ON_TIME = 10

/** Times the reads and packets that are out. Time in which the process could not read a reply is not held against them. */
export class LateWatch {
  /** The quickest answer that an open connection has given. */
  private roundTrip = Infinity
  private readonly underWay = new Latch()
  private wakesAt = Infinity
  private stalls = 0
  private parked = false

  constructor(
    private readonly parts: Parts,
    /** Called when it becomes late, and for a packet again when its grace is over. */
    private readonly onOverdue: (loan: CallerLoan) => void
  ) {}

  setOut(lent: Lent, now: number): void {
    lent.stallsBefore = this.stallsBy(now)
    if (!this.parked) return
    this.parked = false
    this.wakesAt = now + LATE
    this.underWay.open()
  }

  runTime({ connection, stallsBefore = 0 }: Lent, now: number): number {
    return this.parts.kind.activity!(connection).queryMillis(now) - (this.stallsBy(now) - stallsBefore)
  }

  /** The part of an answer's time that was not the round trip. */
  costOf({ slot }: CallerLoan, millis: number): number {
    slot!.roundTrip = Math.min(slot!.roundTrip, millis)
    this.roundTrip = Math.min(this.roundTrip, slot!.roundTrip)
    return millis - this.roundTrip
  }

  /** The step of its supervised fiber, which sleeps for good while nothing is out. */
  steps(): Effect.Effect<void> {
    this.wakesAt = Infinity
    return Effect.suspend(() => this.step())
  }

  private step(): Effect.Effect<void> {
    const { state, background } = this.parts
    const now = background.now()
    this.stalls = this.stallsBy(now)
    this.wakesAt = this.roundTrip = Infinity
    for (const slot of state.slots) this.roundTrip = Math.min(this.roundTrip, slot.roundTrip)
    // A read that is late stays in view until it has earned the longest rest, so that stalls are still seen.
    const out = state.loans.filter(
      ({ lent, ride }) => lent?.aboard || (lent && ride && !(lent.late && this.runTime(lent, now) > LONGEST_RUN))
    )
    if (out.length === 0) {
      this.parked = true
      this.underWay.close()
      return Effect.andThen(this.underWay.await, Effect.sleep(LATE))
    }
    const left = Math.min(LATE, ...out.map((loan) => this.timeLeft(loan, now)))
    if (left > 0) return this.sleep(left)
    const overdue = out.filter((loan) => this.timeLeft(loan, now) <= 0)
    // A busy process may simply not have read the reply yet.
    return Effect.flatMap(nextTurn, () => {
      for (const loan of overdue) if (loan.lent) this.onOverdue(loan)
      return this.sleep(0)
    })
  }

  private sleep(millis: number): Effect.Effect<void> {
    const time = Math.ceil(Math.max(millis, SHORTEST_SLEEP))
    this.wakesAt = this.parts.background.now() + time
    return Effect.sleep(time)
  }

  private stallsBy(now: number): number {
    return this.stalls + Math.max(0, now - this.wakesAt - ON_TIME)
  }

  private timeLeft({ lent, ride }: CallerLoan, now: number): number {
    const grace = !lent!.late ? 0 : ride ? Infinity : GRACE
    return LATE + grace + 2 * this.roundTrip - this.runTime(lent!, now)
  }
}
