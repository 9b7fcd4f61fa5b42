// A packet, from top to bottom: `board`, the kind's `carry`, `alight`. To the rest of the pool it is one loan.
import { Effect, Exit } from "effect"
import { makeLatch } from "#effect"
import { chooseRiders } from "../core/chooseRiders.js"
import type { Disposition, Slot } from "../core/model.js"
import type { Pace } from "../core/Pace.js"
import type { Seat } from "../core/Seat.js"
import type { Outcome } from "./ConnectionKind.js"
import { nextTurn } from "./fibers.js"
import { FiberLoan, type Parts } from "./parts.js"

/** A read or a packet that takes this much longer than two round trips is late. */
const LATE = 25
const WATCH_EVERY = 5
/** After its neighbours have cost it this many packets, a read goes alone. */
const MOST_SETBACKS = 2

const paceOf = ({ ride }: FiberLoan): Pace => ride!.read.pace

/** What the lender does for a caller. */
export interface Callers {
  trace(loan: FiberLoan, waited: number): void
  wake(loan: FiberLoan): void
}

/** Lets waiting reads share a connection, and learns which of them are quick enough for that. */
export class Sharing {
  /** The quickest answer that an open connection has given. */
  private roundTrip = Infinity
  private readonly underWay = makeLatch()
  private parked = false

  constructor(
    private readonly parts: Parts,
    private readonly connections: ReadonlyMap<Slot<FiberLoan>, unknown>,
    private readonly callers: Callers
  ) {}

  /** 1. A read has been granted a connection. Returns true if it has left in a packet, with others that were waiting. */
  board(first: FiberLoan): boolean {
    const { state, kind, background } = this.parts
    if (state.waiters.size === 0 || first.phase !== "granted") return false
    const connection = this.connections.get(first.slot!)
    if (!kind.packets?.canCarry(connection)) return false
    const now = background.now()
    const riders = chooseRiders(state, first, ({ ride }) =>
      ride && ride.setbacks < MOST_SETBACKS && ride.read.fits(connection) ? ride.read.pace.fare(now) : Infinity
    )
    if (riders.length === 1) return false

    // Reads of one text side by side share its parsing. On an only connection, callers can count on their order.
    const paces = riders.map(paceOf)
    if (state.open > 1) riders.sort((a, b) => paces.indexOf(paceOf(a)) - paces.indexOf(paceOf(b)))
    const seats = riders.map((loan): Seat => {
      const { read, context } = loan.ride!
      this.callers.trace(loan, now - loan.since)
      return { read, context, fare: read.pace.fare(now), outcome: undefined, result: undefined }
    })
    const packet = new FiberLoan(first.site, Exit.succeed, false, "usual", first.owner, false, undefined)
    const handle = kind.lend(connection)
    packet.lent = { connection, handle, span: undefined, aboard: { riders, seats } }
    state.board(packet, riders)
    this.watch()
    kind.packets.carry(handle, seats, (late) => this.alight(packet, late))
    return true
  }

  /** 2. The packet is back, or is broken up. Those without rows return to their places in the queue. */
  private alight(packet: FiberLoan, late: boolean): void {
    const { state, kind, monitor, transition } = this.parts
    const { lent } = packet
    if (!lent) return
    packet.lent = undefined
    const { riders, seats } = lent.aboard!
    transition((now) => {
      const held = now - packet.since
      const millis = kind.activity!(lent.connection).queryMillis(now)
      const isWhole = !late && seats.every(({ outcome }) => outcome === "served")
      const share = isWhole ? this.costOf(packet, millis) / seats.reduce((sum, { fare }) => sum + fare, 0) : NaN
      const unserved: Array<FiberLoan> = []
      riders.forEach((loan, index) => {
        const { read, fare, outcome, result } = seats[index]!
        if (late) read.pace.wasInLatePacket(seats.length)
        else if (isWhole) read.pace.travelled(fare, share < 1 ? share : 1)
        else if (outcome === "wrote") read.pace.wrote()
        else if (outcome === "failed") read.pace.failed()
        if (outcome !== "served" && loan.phase === "riding") {
          loan.ride!.setbacks += late || outcome ? MOST_SETBACKS : 1
          return unserved.push(loan)
        }
        // Each caller counts as a loan that had its part of the connection's time.
        monitor.lent(Math.max(0, packet.since - loan.since))
        monitor.returned(held / seats.length, millis / seats.length, now)
        loan.ride!.served = Exit.succeed(result)
        state.release(loan, "keep", false, now)
        return this.callers.wake(loan)
      })
      state.putBack(unserved, held, now)
      state.release(packet, kind.takeBack(lent.connection, lent.handle, late ? "cut-short" : "success"), false, now)
    })
  }

  /** A read that had a connection to itself has ended. */
  ranAlone(loan: FiberLoan, outcome: Outcome, disposition: Disposition, millis: number, now: number): void {
    const { read, isLate } = loan.ride!
    // Where the connection is in doubt, the wait says nothing of the statement.
    if (isLate) read.pace.endedLate(disposition === "ping" ? 0 : millis, now)
    else if (outcome === "success") read.pace.ranAlone(this.costOf(loan, millis))
  }

  private costOf({ slot }: FiberLoan, millis: number): number {
    slot!.roundTrip = Math.min(slot!.roundTrip, millis)
    this.roundTrip = Math.min(this.roundTrip, slot!.roundTrip)
    return millis - this.roundTrip
  }

  /** A read or a packet is setting out. */
  watch(): void {
    if (!this.parked) return
    this.parked = false
    this.underWay.open()
  }

  /** One step of the fiber that finds what is late. It sleeps for good while no read is out. */
  readonly lookForLate: Effect.Effect<void> = Effect.suspend(() => {
    const { state, background } = this.parts
    const now = background.now()
    this.roundTrip = Infinity
    for (const slot of state.slots) this.roundTrip = Math.min(this.roundTrip, slot.roundTrip)
    const out = state.loans.filter(({ lent, ride }) => lent?.aboard || (lent && ride && !ride.isLate))
    if (out.length === 0) {
      this.parked = true
      this.underWay.close()
      return Effect.andThen(this.underWay.await, Effect.sleep(LATE))
    }
    const left = Math.min(...out.map((loan) => this.timeLeft(loan, now)))
    if (left > 0) return Effect.sleep(Math.ceil(Math.max(left, WATCH_EVERY)))
    // A busy process may simply not have read the reply yet.
    const judge = Effect.map(nextTurn, () => out.forEach((loan) => this.timeLeft(loan, now) <= 0 && this.isLate(loan)))
    return Effect.andThen(judge, Effect.sleep(WATCH_EVERY))
  })

  private timeLeft({ lent }: FiberLoan, now: number): number {
    return lent ? LATE + 2 * this.roundTrip - this.parts.kind.activity!(lent.connection).queryMillis(now) : Infinity
  }

  private isLate(loan: FiberLoan): void {
    if (!loan.ride) return this.alight(loan, true)
    loan.ride.isLate = true
    loan.ride.read.pace.becameLate()
  }
}
