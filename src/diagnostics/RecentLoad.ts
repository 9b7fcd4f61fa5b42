import type { Site } from "./site.js"

const PERIOD = 5_000
/** A hold from here up is a cause in itself; below it, the cause is the number of callers. */
export const LONG_HOLD = 100
/** Below this, the gaps between a loan's queries are scheduling, not work. */
export const NOTICEABLE_IDLING = 2
const MOST_NOTED = 32
/** Up to this many borrows in a period, each can afford a deeper look at its stack. */
const FEW = 5_000

class Period {
  arrivals = 0
  loans = 0
  holdMillis = 0
  queryMillis = 0

  constructor(readonly start: number) {}
}

export interface LoadSummary {
  readonly arrivalsPerSecond: number
  /** Loans that have ended, and their totals. */
  readonly loans: number
  readonly holdMillis: number
  readonly queryMillis: number
}

/** A loan that has ended, and was long or idle enough to say something of its line. */
export class Noted {
  constructor(
    readonly site: Site | undefined,
    readonly heldMillis: number,
    readonly queryMillis: number,
    readonly endedAt: number
  ) {}
}

/** The traffic of the last five to ten seconds. It turns over when it is touched, so it needs no timer. */
export class RecentLoad {
  private current = new Period(-Infinity)
  private previous: Period | undefined = undefined
  private noted: Array<Noted> | undefined = undefined
  private notes = 0

  get isLight(): boolean {
    return this.current.arrivals < FEW
  }

  arrived(now: number): void {
    this.period(now).arrivals++
  }

  /** Long loans stay out of the totals, where one would outweigh thousands of other lines' short ones. */
  returned(site: Site | undefined, holdMillis: number, queryMillis: number, now: number): void {
    if (holdMillis >= LONG_HOLD || holdMillis - queryMillis >= Math.max(NOTICEABLE_IDLING, queryMillis)) {
      ;(this.noted ??= [])[this.notes++ % MOST_NOTED] = new Noted(site, holdMillis, queryMillis, now)
    }
    if (holdMillis >= LONG_HOLD) return
    const period = this.period(now)
    period.loans++
    period.holdMillis += holdMillis
    period.queryMillis += queryMillis
  }

  /** The latest comes last. */
  recentlyNoted(now: number): Array<Noted> {
    return (this.noted ?? []).filter(({ endedAt }) => now - endedAt < PERIOD).sort((a, b) => a.endedAt - b.endedAt)
  }

  forgetNoted(): void {
    this.noted = undefined
    this.notes = 0
  }

  /** Of the short loans. */
  summary(now: number): LoadSummary {
    const periods = [this.previous, this.current].flatMap((period) =>
      period && now - period.start < 2 * PERIOD ? period : []
    )
    const sum = (field: Exclude<keyof Period, "start">): number =>
      periods.reduce((total, period) => total + period[field], 0)
    // A burst in one instant is not an infinite rate.
    const elapsed = Math.max(1_000, now - (periods[0]?.start ?? now))
    return {
      arrivalsPerSecond: (sum("arrivals") * 1_000) / elapsed,
      loans: sum("loans"),
      holdMillis: sum("holdMillis"),
      queryMillis: sum("queryMillis")
    }
  }

  private period(now: number): Period {
    if (now - this.current.start >= PERIOD) {
      this.previous = this.current
      this.current = new Period(now)
    }
    return this.current
  }
}
