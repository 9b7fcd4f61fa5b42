/** The work that one packet may hold, in milliseconds. */
export const PACKET_MILLIS = 10
/** A read that needs more would leave no room for its like. */
const QUICK = PACKET_MILLIS / 2
/** A run that takes longer earns no longer a rest, which by then is ten minutes. */
export const LONGEST_RUN = 1_550
/** What is left of a penalty after each read that comes back in time. */
const FORGIVENESS = 0.999

/** What the past runs of one statement say. It only chooses who travels, so being wrong costs nothing but time. */
export class QueryStats {
  /** The least that it has been seen to need, beyond the round trip. */
  private cost = Infinity
  /** Stands in for a cost that has proved too hopeful. */
  private penalty = 0
  private lateRuns = 0
  private restsUntil = -Infinity

  /** It has to run alone, and succeed, before it travels. */
  get unproven(): boolean {
    return this.cost === Infinity
  }

  /** The part of a packet that it takes up, or `Infinity` while it must go alone. */
  estimatedMillis(now: number): number {
    const estimatedMillis = Math.max(this.cost, this.penalty)
    return estimatedMillis > QUICK || this.lateRuns > 0 || now < this.restsUntil ? Infinity : estimatedMillis
  }

  ranAlone(millis: number): void {
    this.cost = Math.min(this.cost, millis)
    this.penalty *= FORGIVENESS
  }

  /** Its packet came back in time, after this share of the time that the fares allowed for. */
  travelled(estimatedMillis: number, share: number): void {
    if (!this.unproven) this.ranAlone(estimatedMillis * share)
  }

  /** Nobody knows yet which of the packet's reads was slow. Should none be, the next packets are half the size. */
  wasInLatePacket(reads: number): void {
    if (!this.unproven) this.penalty = Math.max(2 * this.penalty, Math.min(QUICK, (2 * PACKET_MILLIS) / reads))
    this.failed()
  }

  failed(): void {
    this.cost = Infinity
  }

  readonly wrote = (): void => void (this.restsUntil = Infinity)

  becameLate(): void {
    this.lateRuns++
  }

  /** The rest grows with the square of the time: a hiccup of 30 ms costs a fifth of a second, and a second 4 minutes. */
  endedLate(millis: number, now: number): void {
    this.lateRuns--
    this.restsUntil = Math.max(this.restsUntil, now + Math.min(LONGEST_RUN, millis) ** 2 / 4)
  }
}
