import type { BatchingPool } from "../batch/model.js"
import type { Slot } from "../core/model.js"
import { CallerLoan, type Parts } from "./parts.js"
import type { Timers } from "./Timers.js"

/** Gives src/batch, which knows nothing of Effect or of kinds, what it needs from a pool. It decides nothing. */
export class BatchHost implements BatchingPool<CallerLoan> {
  readonly state: Parts["state"]
  readonly monitor: Parts["monitor"]
  readonly transition: Parts["transition"]
  readonly now: () => number

  constructor(
    private readonly parts: Parts,
    readonly connections: ReadonlyMap<Slot<CallerLoan>, unknown>,
    private readonly timers: Timers,
    readonly traceWait: (loan: CallerLoan, waited: number) => void,
    readonly wake: (loan: CallerLoan) => void
  ) {
    this.state = parts.state
    this.monitor = parts.monitor
    this.transition = parts.transition
    this.now = parts.background.now
  }

  queryMillis(connection: unknown, now: number): number {
    return this.parts.kind.activity!(connection).queryMillis(now)
  }

  roundTrip(connection: unknown): number {
    return this.parts.kind.roundTrip?.(connection) ?? 0
  }

  lendToBatch(first: CallerLoan, connection: unknown): CallerLoan {
    const loan = CallerLoan.withoutBorrower(first.site, "usual", first.laneName, first.owner)
    loan.lent = { connection, handle: this.parts.kind.lend(connection, undefined), span: undefined }
    return loan
  }

  releaseBatch(loan: CallerLoan, isCutShort: boolean, now: number): void {
    const { connection, handle } = loan.lent!
    loan.lent = undefined
    const disposition = this.parts.kind.takeBack(connection, handle, isCutShort ? "cut-short" : "success")
    this.state.release(loan, disposition, false, now)
  }

  resetAlarm(): void {
    this.timers.wakeAlarm()
  }
}
