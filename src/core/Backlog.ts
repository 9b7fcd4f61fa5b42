/** A change counts when it has held for this long, and a queue that has not shrunk in the longer time is stuck. */
const SHORTEST_SPAN = 700
const LONGEST_SPAN = 2_900
const SAMPLE_EVERY = 200
/** Newcomers may take up this share of the connections that are handed out. Any nearer to all, and it is chance. */
const REFILL = 0.9

/** Tells a burst, which is being worked off, from an overload or a stuck pool. Callers that give up are no progress. */
export class Backlog {
  private arrivals = 0
  private grants = 0
  private readonly samples: Array<{ readonly at: number; readonly arrivals: number; readonly grants: number }> = []

  arrived(): void {
    this.arrivals++
  }

  granted(): void {
    this.grants++
  }

  sample(now: number): void {
    const { samples, arrivals, grants } = this
    while (samples[0] && now - samples[0].at > LONGEST_SPAN) samples.shift()
    if (now - (samples.at(-1)?.at ?? -Infinity) >= SAMPLE_EVERY) samples.push({ at: now, arrivals, grants })
  }

  isShrinking(now: number): boolean {
    return this.samples.some(
      ({ at, arrivals, grants }) =>
        now - at >= SHORTEST_SPAN &&
        now - at <= LONGEST_SPAN &&
        this.arrivals - arrivals < REFILL * (this.grants - grants)
    )
  }
}
