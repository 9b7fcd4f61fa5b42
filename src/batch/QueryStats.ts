/** The expected work that one batch may hold, in milliseconds. */
export const BATCH_MILLIS = 10
/** A slower query is never batched: two of them would not fit. */
const SLOWEST_BATCHED = BATCH_MILLIS / 2
/** A run of this length keeps its query out of batches for ten minutes, which is the most. */
export const LONGEST_RUN = 1_550
/** Each run that ends in time multiplies the penalty by this. */
const PENALTY_DECAY = 0.999

/**
 * What the past runs of one SQL text say about its speed. It only decides which reads are batched, so a wrong
 * estimate costs time and never correctness.
 */
export class QueryStats {
  /** Its fastest run, less the round trip. */
  private fastest = Infinity
  /** A floor for the estimate, raised each time that the query is in a late batch. */
  private penalty = 0
  /** How many of its runs are late and still going. */
  private lateRuns = 0
  private excludedUntil = -Infinity

  /** False until it has run alone, and again after it has failed in a batch. */
  private get isTimed(): boolean {
    return this.fastest < Infinity
  }

  /** How much of `BATCH_MILLIS` it takes up, or `Infinity` while it must run alone. */
  estimatedMillis(now: number): number {
    const estimate = Math.max(this.fastest, this.penalty)
    return estimate > SLOWEST_BATCHED || this.lateRuns > 0 || now < this.excludedUntil ? Infinity : estimate
  }

  ranAlone(millis: number): void {
    this.fastest = Math.min(this.fastest, millis)
    this.penalty *= PENALTY_DECAY
  }

  /** Its batch ended in time, and `millis` is its part of that. */
  ranInBatch(millis: number): void {
    if (this.isTimed) this.ranAlone(millis)
  }

  /**
   * Nobody knows which of the batch's `reads` was slow, so each must run alone again. In case the batch was simply
   * too large, the penalty halves the size of the next.
   */
  wasInLateBatch(reads: number): void {
    if (this.isTimed) this.penalty = Math.max(2 * this.penalty, Math.min(SLOWEST_BATCHED, (2 * BATCH_MILLIS) / reads))
    this.failed()
  }

  failed(): void {
    this.fastest = Infinity
  }

  becameLate(): void {
    this.lateRuns++
  }

  /** A slow query is left out of batches for a while: 0.2 seconds after a 30 ms run, and 10 seconds after 200 ms. */
  endedLate(millis: number, now: number): void {
    this.lateRuns--
    this.excludedUntil = Math.max(this.excludedUntil, now + Math.min(LONGEST_RUN, millis) ** 2 / 4)
  }
}
