// A batch, from top to bottom: `startBatch`, the database's `runBatch`, `finishBatch`. To the rest of the pool it is
// one loan.
import { setImmediate } from "node:timers"
import type { Batching } from "./BatchedRead.js"
import { chooseBatch } from "./chooseBatch.js"
import type { Batch, BatchingPool, ReadLoan, PendingRead } from "./model.js"
import { ReadTimer } from "./ReadTimer.js"

/** A late batch whose callers have all had their answers, or have left, is cancelled when it has run this long. */
const LONGEST_UNWANTED = 5_000

/** Runs several waiting reads on one connection in one round trip, and learns which queries are quick enough for it. */
export class Batcher<T extends ReadLoan> {
  private readonly timer: ReadTimer<T>

  constructor(
    private readonly pool: BatchingPool<T>,
    private readonly database: Batching<unknown, unknown>
  ) {
    this.timer = new ReadTimer(pool)
  }

  /** 1. The read `first` has been granted a connection. Returns false if it should run alone, as an ordinary loan. */
  startBatch(first: T): boolean {
    const { pool, database } = this
    const { state } = pool
    if (first.lane.waiting === 0 || first.phase !== "granted") return false
    const connection = pool.connections.get(first.slot!)
    const admits = database.admitting(connection)
    if (!admits) return false
    const now = pool.now()
    const callers = chooseBatch(state, first, ({ pendingRead, owner }) => {
      if (!pendingRead || pendingRead.attemptsLeft === 0) return Infinity
      const { read } = pendingRead
      return read.fits(connection) && admits(read, owner) ? read.queryStats.estimatedMillis(now) : Infinity
    })
    if (callers.length === 1) return false

    for (const caller of callers) pool.traceWait(caller, now - caller.since)
    const reads = callers.map(({ pendingRead, context, owner }) => ({
      read: pendingRead!.read,
      context: context!,
      owner,
      estimatedMillis: pendingRead!.read.queryStats.estimatedMillis(now),
      outcome: undefined,
      result: undefined,
      error: undefined
    }))
    const loan = pool.lendToBatch(first, connection)
    state.startBatch(loan, callers)
    loan.batch = { status: "running", callers, reads, stalledBefore: this.timer.start(now) }
    database.runBatch(loan.lent!.handle, reads, (timedOut) => this.finishBatch(loan, timedOut))
    return true
  }

  /** 2. The batch has been answered, or is cut short. Its connection goes back to the pool. */
  private finishBatch(loan: T, isCutShort: boolean): void {
    const batch = loan.batch!
    const { status } = batch
    if (status === "ended") return
    batch.status = "ended"
    this.pool.transition((now) => {
      if (status === "running") this.answerCallers(loan, isCutShort, now)
      this.pool.releaseBatch(loan, isCutShort, now)
    })
  }

  /** Callers with an answer wake, and the others queue again. */
  private answerCallers(loan: T, isLate: boolean, now: number): void {
    const { pool } = this
    const { state, monitor } = pool
    const { callers, reads } = loan.batch!
    const { connection } = loan.lent!
    const held = now - loan.since
    const queryMillis = pool.queryMillis(connection, now)
    if (!isLate) this.updateStats(loan.batch!, connection, queryMillis)

    const unserved: Array<T> = []
    callers.forEach((caller, index) => {
      const batchedRead = reads[index]!
      const { outcome } = batchedRead
      const pendingRead = caller.pendingRead!
      if (isLate && !outcome) pendingRead.read.queryStats.wasInLateBatch(reads.length)
      if (outcome !== "served" && caller.phase === "batched") {
        // A read that was merely skipped, after another's error, may try one more batch.
        pendingRead.attemptsLeft = isLate || outcome ? 0 : pendingRead.attemptsLeft - 1
        unserved.push(caller)
        return
      }
      // In stats and metrics, each caller counts as a loan that had an equal part of the connection's time.
      monitor.lent(Math.max(0, loan.since - caller.since), caller.lane)
      monitor.returned(caller, held / reads.length, queryMillis / reads.length, now)
      pendingRead.status = "served"
      pendingRead.result = batchedRead.result
      if (batchedRead.error) pendingRead.error = this.database.errorOf(batchedRead)
      state.release(caller, "keep", false, now)
      pool.wake(caller)
    })
    state.requeue(unserved, held, now)
  }

  /** Learns from a batch that was not late. */
  private updateStats({ reads }: Batch<T>, connection: unknown, queryMillis: number): void {
    if (reads.every(({ outcome }) => outcome === "served")) {
      // Only the whole batch was timed, so its time is divided in proportion to the estimates.
      const estimated = reads.reduce((sum, { estimatedMillis }) => sum + estimatedMillis, 0)
      const measured = this.timer.serverMillis(connection, queryMillis)
      const scale = measured < estimated ? measured / estimated : 1
      for (const { read, estimatedMillis } of reads) read.queryStats.ranInBatch(estimatedMillis * scale)
      return
    }
    for (const { read, outcome } of reads) if (outcome === "failed") read.queryStats.failed()
  }

  /** A read begins on a connection of its own. It is timed, to learn whether its query may be batched. */
  startAlone(pendingRead: PendingRead): void {
    pendingRead.status = "running"
    pendingRead.stalledBefore = this.timer.start(this.pool.now())
  }

  /** That read has ended. If its connection died, a long run says nothing about the query. */
  finishAlone(
    pendingRead: PendingRead,
    connection: unknown,
    succeeded: boolean,
    connectionDied: boolean,
    now: number
  ): void {
    const { timer, pool } = this
    const { queryStats } = pendingRead.read
    if (pendingRead.status === "late") {
      queryStats.endedLate(connectionDied ? 0 : timer.runMillis(connection, pendingRead.stalledBefore, now), now)
    } else if (succeeded) {
      queryStats.ranAlone(timer.serverMillis(connection, pool.queryMillis(connection, now)))
    }
    pendingRead.status = "ended"
  }

  /** `tick` has nothing to do before this time. */
  get due(): number {
    return this.timer.due
  }

  /** The pool's alarm calls this. It deals with the reads and batches that are taking too long. */
  tick(now: number): void {
    if (now < this.due) return
    for (const loan of this.timer.findOverdue(now)) {
      const run = loan.batch ?? loan.pendingRead!
      const [{ status }, lastLook] = [run, loan.batch?.lastLook]
      // The reply may already be in the socket, so the event loop gets a turn to read it first.
      setImmediate(() => run.status === status && loan.batch?.lastLook === lastLook && this.overdue(loan))
    }
  }

  /**
   * A late read keeps its query out of batches. The callers of a late batch go on without it, each alone. A cancel puts an
   * error in the server's log, so the batch is left to end by itself, unless the queue has stopped moving.
   */
  private overdue(loan: T): void {
    const { batch, pendingRead } = loan
    if (!batch) {
      pendingRead!.status = "late"
      return pendingRead!.read.queryStats.becameLate()
    }
    const { pool } = this
    const { waiters, closed } = pool.state
    const runMillis = this.timer.runMillis(loan.lent!.connection, batch.stalledBefore, pool.now())
    if (batch.status === "running") {
      batch.status = "late"
      pool.transition((now) => this.answerCallers(loan, true, now))
    } else {
      const isInTheWay = closed || (waiters.oldest !== undefined && waiters.oldest === batch.lastLook!.oldestWaiter)
      const isUnwanted = runMillis > LONGEST_UNWANTED && batch.callers.every(({ phase }) => phase === "over")
      if (isInTheWay || isUnwanted) return this.finishBatch(loan, true)
    }
    batch.lastLook = { runMillis, oldestWaiter: waiters.oldest }
  }
}
