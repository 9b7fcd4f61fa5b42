// A batch, from top to bottom: `startBatch`, the database's `runBatch`, `finishBatch`. To the rest of the pool it is
// one loan.
import { setImmediate } from "node:timers"
import type { Batching } from "./BatchedRead.js"
import { chooseBatch } from "./chooseBatch.js"
import type { Batch, BatchingPool, ReadLoan, PendingRead } from "./model.js"
import { ReadTimer } from "./ReadTimer.js"

const estimate = (pendingRead: PendingRead | undefined, connection: unknown, now: number): number =>
  pendingRead && pendingRead.attemptsLeft > 0 && pendingRead.read.fits(connection)
    ? pendingRead.read.queryStats.estimatedMillis(now)
    : Infinity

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
    if (state.waiters.size === 0 || first.phase !== "granted") return false
    const connection = pool.connections.get(first.slot!)
    if (!database.canBatch(connection)) return false
    const now = pool.now()
    const callers = chooseBatch(state, first, ({ pendingRead }) => estimate(pendingRead, connection, now))
    if (callers.length === 1) return false

    for (const caller of callers) pool.traceWait(caller, now - caller.since)
    const reads = callers.map(({ pendingRead, context, owner }) => ({
      read: pendingRead!.read,
      context: context!,
      owner,
      estimatedMillis: pendingRead!.read.queryStats.estimatedMillis(now),
      outcome: undefined,
      result: undefined
    }))
    const loan = pool.lendToBatch(first, connection)
    state.startBatch(loan, callers)
    loan.batch = { status: "running", callers, reads, stalledBefore: this.timer.start(now) }
    database.runBatch(loan.lent!.handle, reads, (timedOut) => this.finishBatch(loan, timedOut))
    return true
  }

  /** 2. The batch has been answered, or is given up. Callers with a result wake, and the others queue again. */
  private finishBatch(loan: T, timedOut: boolean): void {
    const { pool } = this
    const { state, monitor } = pool
    const batch = loan.batch!
    if (batch.status === "ended") return
    const wasLate = timedOut || batch.status === "late"
    batch.status = "ended"
    pool.transition((now) => {
      const { callers, reads } = batch
      const { connection } = loan.lent!
      const held = now - loan.since
      const queryMillis = pool.queryMillis(connection, now)
      if (wasLate) for (const { read } of reads) read.queryStats.wasInLateBatch(reads.length)
      else this.updateStats(batch, connection, queryMillis)

      const unserved: Array<T> = []
      callers.forEach((caller, index) => {
        const { outcome, result } = reads[index]!
        const pendingRead = caller.pendingRead!
        if (outcome !== "served" && caller.phase === "batched") {
          // A read that was merely skipped, after another's error, may try one more batch.
          pendingRead.attemptsLeft = wasLate || outcome ? 0 : pendingRead.attemptsLeft - 1
          unserved.push(caller)
          return
        }
        // In stats and metrics, each caller counts as a loan that had an equal part of the connection's time.
        monitor.lent(Math.max(0, loan.since - caller.since))
        monitor.returned(caller.site, held / reads.length, queryMillis / reads.length, now)
        pendingRead.status = "served"
        pendingRead.result = result
        state.release(caller, "keep", false, now)
        pool.wake(caller)
      })
      state.requeue(unserved, held, now)
      pool.releaseBatch(loan, wasLate, now)
    })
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
    for (const { read, outcome } of reads) {
      if (outcome === "wrote") read.queryStats.wrote()
      else if (outcome === "failed") read.queryStats.failed()
    }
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
      const { status } = run
      // The reply may already be in the socket, so the event loop gets a turn to read it first.
      setImmediate(() => run.status === status && this.overdue(loan))
    }
  }

  /** A late batch is cancelled, and given up if the cancel is late too. A late read keeps its query out of batches. */
  private overdue(loan: T): void {
    const { batch, pendingRead } = loan
    if (!batch) {
      pendingRead!.status = "late"
      pendingRead!.read.queryStats.becameLate()
    } else if (batch.status === "running") {
      batch.status = "late"
      this.database.cancel(loan.lent!.handle)
    } else if (batch.status === "late") {
      this.finishBatch(loan, true)
    }
  }
}
