// A packet, from top to bottom: `board`, the kind's `carry`, `alight`. To the rest of the pool it is one loan.
import { Exit } from "effect"
import { chooseBatch } from "../batch/chooseBatch.js"
import type { Disposition, Slot } from "../core/model.js"
import type { BatchedRead } from "../batch/BatchedRead.js"
import type { Outcome } from "./ConnectionKind.js"
import { LateWatch } from "./LateWatch.js"
import { CallerLoan, type Lent, type Parts } from "./parts.js"

/** After its neighbours have cost it this many packets, a read goes alone. */
const MOST_SETBACKS = 2

/** What the lender does for a caller. */
export interface Callers {
  trace(loan: CallerLoan, waited: number): void
  wake(loan: CallerLoan): void
}

/** Lets waiting reads share a connection, and learns which of them are quick enough for that. */
export class Sharing {
  readonly watch: LateWatch

  constructor(
    private readonly parts: Parts,
    private readonly connections: ReadonlyMap<Slot<CallerLoan>, unknown>,
    private readonly callers: Callers
  ) {
    this.watch = new LateWatch(parts, (loan) => this.overdue(loan))
  }

  /** 1. A read has been granted a connection. Returns true if it has left in a packet, with others that were waiting. */
  board(first: CallerLoan): boolean {
    const { state, kind, background } = this.parts
    if (state.waiters.size === 0 || first.phase !== "granted") return false
    const connection = this.connections.get(first.slot!)
    if (!kind.batching?.canBatch(connection)) return false
    const now = background.now()
    const riders = chooseBatch(state, first, ({ ride }) =>
      ride && ride.setbacks < MOST_SETBACKS && ride.read.fits(connection)
        ? ride.read.queryStats.estimatedMillis(now)
        : Infinity
    )
    if (riders.length === 1) return false

    const batchedReads = riders.map((loan): BatchedRead => {
      const { read } = loan.ride!
      this.callers.trace(loan, now - loan.since)
      return {
        read,
        context: loan.context!,
        owner: loan.owner,
        estimatedMillis: read.queryStats.estimatedMillis(now),
        outcome: undefined,
        result: undefined
      }
    })
    const packet = new CallerLoan(first.site, Exit.succeed, false, "usual", first.owner, false, undefined)
    const handle = kind.lend(connection, undefined)
    packet.lent = { connection, handle, span: undefined, aboard: { riders, batchedReads } }
    state.board(packet, riders)
    this.watch.setOut(packet.lent, now)
    kind.batching.runBatch(handle, batchedReads, (timedOut) => this.alight(packet, timedOut))
    return true
  }

  /** 2. The packet is back, or is broken up. Those without rows return to their places in the queue. */
  private alight(packet: CallerLoan, timedOut: boolean): void {
    const { state, kind, monitor, transition } = this.parts
    const { lent } = packet
    if (!lent) return
    packet.lent = undefined
    const { riders, batchedReads } = lent.aboard!
    const late = timedOut || lent.late
    transition((now) => {
      const held = now - packet.since
      const millis = this.queryMillis(lent, now)
      const isWhole = !late && batchedReads.every(({ outcome }) => outcome === "served")
      const share = isWhole
        ? this.watch.costOf(packet, millis) /
          batchedReads.reduce((sum, { estimatedMillis }) => sum + estimatedMillis, 0)
        : NaN
      const unserved: Array<CallerLoan> = []
      riders.forEach((loan, index) => {
        const { read, estimatedMillis, outcome, result } = batchedReads[index]!
        if (late) read.queryStats.wasInLatePacket(batchedReads.length)
        else if (isWhole) read.queryStats.travelled(estimatedMillis, share < 1 ? share : 1)
        else if (outcome === "wrote") read.queryStats.wrote()
        else if (outcome === "failed") read.queryStats.failed()
        if (outcome !== "served" && loan.phase === "riding") {
          loan.ride!.setbacks += late || outcome ? MOST_SETBACKS : 1
          return unserved.push(loan)
        }
        // Each caller counts as a loan that had its part of the connection's time.
        monitor.lent(Math.max(0, packet.since - loan.since))
        monitor.returned(loan.site, held / batchedReads.length, millis / batchedReads.length, now)
        loan.ride!.served = Exit.succeed(result) as Exit.Success<unknown, never>
        state.release(loan, "keep", false, now)
        return this.callers.wake(loan)
      })
      state.putBack(unserved, held, now)
      state.release(packet, kind.takeBack(lent.connection, lent.handle, late ? "cut-short" : "success"), false, now)
    })
  }

  /** A read that had a connection to itself has ended. */
  ranAlone(loan: CallerLoan, lent: Lent, outcome: Outcome, disposition: Disposition, now: number): void {
    const { queryStats } = loan.ride!.read
    // Where the connection is in doubt, the wait says nothing of the statement.
    if (lent.late) queryStats.endedLate(disposition === "ping" ? 0 : this.watch.runTime(lent, now), now)
    else if (outcome === "success") queryStats.ranAlone(this.watch.costOf(loan, this.queryMillis(lent, now)))
  }

  private queryMillis({ connection }: Lent, now: number): number {
    return this.parts.kind.activity!(connection).queryMillis(now)
  }

  private overdue(loan: CallerLoan): void {
    const lent = loan.lent!
    if (lent.late) return this.alight(loan, true)
    lent.late = true
    if (loan.ride) loan.ride.read.queryStats.becameLate()
    else this.parts.kind.batching!.cancel(lent.handle)
  }
}
