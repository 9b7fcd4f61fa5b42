/** A change counts when it has held for this long, and a queue that has not moved in the longer time is stuck. */
const SHORTEST_SPAN = 700
const LONGEST_SPAN = 2_900
const SAMPLE_EVERY = 200
/** A job with several statements comes back for each, so the queue stays level while the work shrinks. */
const LEVEL = 1.02

interface Counts {
  readonly arrivals: number
  readonly grants: number
}

const between = (from: Counts, to: Counts): Counts => ({
  arrivals: to.arrivals - from.arrivals,
  grants: to.grants - from.grants
})
const keepsUp = ({ arrivals, grants }: Counts): boolean => arrivals < LEVEL * grants

/** Tells a burst, which is being worked off, from an overload or a stuck pool. Callers that give up are no progress. */
export class Backlog {
  private readonly total = { arrivals: 0, grants: 0 }
  private readonly samples: Array<Counts & { readonly at: number }> = []

  arrived(): void {
    this.total.arrivals++
  }

  granted(): void {
    this.total.grants++
  }

  sample(now: number): void {
    const { samples } = this
    while (samples[0] && now - samples[0].at > LONGEST_SPAN) samples.shift()
    if (now - (samples.at(-1)?.at ?? -Infinity) >= SAMPLE_EVERY) samples.push({ ...this.total, at: now })
  }

  forget(): void {
    this.samples.length = 0
  }

  isShrinking(now: number): boolean {
    const { total } = this
    const samples = this.samples.filter(({ at }) => now - at <= LONGEST_SPAN)
    if (samples.some((sample) => now - sample.at >= SHORTEST_SPAN && keepsUp(between(sample, total)))) return true
    // One more burst on top, with hardly anybody before or after it, is no overload either.
    const steps = samples.map((sample, index) => between(sample, samples[index + 1] ?? total))
    const burst = Math.max(...steps.map(({ arrivals }) => arrivals))
    const all = samples[0] && between(samples[0], total)
    return steps.length > 2 && 2 * (all!.arrivals - burst) < all!.grants
  }
}
