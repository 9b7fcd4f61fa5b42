import type { Site } from "./site.js"

const PERIOD = 5_000
/** A loan this long can explain a full pool by itself. With shorter ones, the cause is the number of callers. */
export const LONG_HOLD = 100
/** Below this, the gaps between a loan's queries are scheduling, not work. */
export const NOTICEABLE_IDLING = 2
export const MANY_STATEMENTS = 50
/** The span over which short loans are weighed against long ones, to tell a change of the load from a hiccup. */
const MOMENT = 500
const MOST_NOTABLE = 32
/** With fewer borrows than this in a period, each can afford to capture a second stack frame. */
const FEW = 5_000

class Period {
  arrivals = 0
  loans = 0
  holdMillis = 0
  queryMillis = 0

  constructor(readonly start: number) {}
}

class Moment {
  shortMillis = 0
  longMillis = 0

  constructor(readonly start: number) {}
}

/** What a loan with many statements has sent. */
export interface Repeats {
  readonly statements: number
  readonly repeatedStatement: string | undefined
}

export interface LoadSummary {
  /** How many connections were kept busy, in the last second or less, by the short loans and by the long ones that ended. */
  readonly shortConnections: number
  readonly longConnections: number
  readonly arrivalsPerSecond: number
  /** Loans that have ended, and their totals. */
  readonly loans: number
  readonly holdMillis: number
  readonly queryMillis: number
}

/** A loan that has ended, and was long or idle enough to be evidence against the line that made it. */
export class NotableLoan {
  constructor(
    readonly site: Site | undefined,
    readonly heldMillis: number,
    readonly queryMillis: number,
    readonly endedAt: number,
    readonly repeats: Repeats | undefined
  ) {}
}

/** The traffic of the last five to ten seconds. A new period begins on use, so it needs no timer. */
export class RecentLoad {
  private current = new Period(-Infinity)
  private previous: Period | undefined = undefined
  private moment = new Moment(-Infinity)
  private previousMoment: Moment | undefined = undefined
  private notable: Array<NotableLoan> | undefined = undefined
  private notableCount = 0

  get isLight(): boolean {
    return this.current.arrivals < FEW
  }

  arrived(now: number): void {
    this.period(now).arrivals++
  }

  /** Long loans stay out of the totals, where one would outweigh thousands of other lines' short ones. */
  returned(site: Site | undefined, holdMillis: number, queryMillis: number, now: number, repeats?: Repeats): void {
    if (repeats || holdMillis >= LONG_HOLD || holdMillis - queryMillis >= Math.max(NOTICEABLE_IDLING, queryMillis)) {
      ;(this.notable ??= [])[this.notableCount++ % MOST_NOTABLE] = new NotableLoan(
        site,
        holdMillis,
        queryMillis,
        now,
        repeats
      )
    }
    if (now - this.moment.start >= MOMENT) [this.previousMoment, this.moment] = [this.moment, new Moment(now)]
    if (holdMillis >= LONG_HOLD) return void (this.moment.longMillis += holdMillis)
    this.moment.shortMillis += holdMillis
    const period = this.period(now)
    period.loans++
    period.holdMillis += holdMillis
    period.queryMillis += queryMillis
  }

  /** The latest comes last. */
  recentNotable(now: number): Array<NotableLoan> {
    return (this.notable ?? []).filter(({ endedAt }) => now - endedAt < PERIOD).sort((a, b) => a.endedAt - b.endedAt)
  }

  forgetNotable(): void {
    this.notable = undefined
    this.notableCount = 0
  }

  /** The rate of all borrows, and the totals of the short loans. */
  summary(now: number): LoadSummary {
    const periods = [this.previous, this.current].flatMap((period) =>
      period && now - period.start < 2 * PERIOD ? period : []
    )
    const sum = (field: Exclude<keyof Period, "start">): number =>
      periods.reduce((total, period) => total + period[field], 0)
    // A burst in one instant is not an infinite rate.
    const elapsed = Math.max(1_000, now - (periods[0]?.start ?? now))
    const moments = [this.previousMoment, this.moment].flatMap((it) => (it && now - it.start < 3 * MOMENT ? it : []))
    const connections = (field: "shortMillis" | "longMillis"): number =>
      moments.reduce((total, it) => total + it[field], 0) / Math.max(MOMENT, now - (moments[0]?.start ?? now))
    return {
      shortConnections: connections("shortMillis"),
      longConnections: connections("longMillis"),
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
