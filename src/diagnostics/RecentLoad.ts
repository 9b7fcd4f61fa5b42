const PERIOD = 5_000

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

/** The traffic of the last five to ten seconds. It turns over when it is touched, so it needs no timer. */
export class RecentLoad {
  private current = new Period(-Infinity)
  private previous: Period | undefined = undefined

  arrived(now: number): void {
    this.period(now).arrivals++
  }

  returned(holdMillis: number, queryMillis: number, now: number): void {
    const period = this.period(now)
    period.loans++
    period.holdMillis += holdMillis
    period.queryMillis += queryMillis
  }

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
