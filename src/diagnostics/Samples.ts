import type { Sample } from "./History.js"

/** Samples up to `age` old are `millis` long. Those older than the last tier are dropped. */
const TIERS = [
  { age: 120_000, millis: 1_000 },
  { age: 900_000, millis: 10_000 },
  { age: 10_800_000, millis: 60_000 }
] as const
const OLDEST = TIERS[2].age
const TIDY_EVERY = 30

const lengthAt = (age: number): number => (TIERS.find((tier) => age <= tier.age) ?? TIERS[2]).millis

/** What a sample has to know of the pool. It does not change between two events. */
export interface Present {
  readonly total: number
  readonly pending: number
  /** When the longest wait began, and when each loan did. */
  readonly waitingSince: number | undefined
  readonly lentSince: ReadonlyArray<number>
}

/** A sample that can still be added to. */
export class Tally {
  total = 0
  active = 0
  pending = 0
  borrows = 0
  timeouts = 0
  refusals = 0
  waits = 0
  waitMillis = 0
  holds = 0
  holdMillis = 0
  longestHold = 0
  longestWait = 0
  /** Once it has absorbed others: the most that any one of them had. */
  mostTimeouts: number | undefined = undefined
  mostRefusals: number | undefined = undefined

  constructor(
    readonly start: number,
    public end: number
  ) {}

  waited(millis: number): void {
    this.waits++
    this.waitMillis += millis
    if (millis > this.longestWait) this.longestWait = millis
  }

  held(millis: number): void {
    this.holds++
    this.holdMillis += millis
    if (millis > this.longestHold) this.longestHold = millis
  }

  reached(total: number, active: number, pending: number): void {
    if (total > this.total) this.total = total
    if (active > this.active) this.active = active
    if (pending > this.pending) this.pending = pending
  }

  /** Adds what was still going on at its end. */
  finish({ total, pending, waitingSince, lentSince }: Present): this {
    this.reached(total, lentSince.length, pending)
    if (waitingSince !== undefined) this.waited(Math.max(0, this.end - waitingSince))
    for (const since of lentSince) this.held(Math.max(0, this.end - since))
    return this
  }

  absorb(next: Tally): this {
    this.end = next.end
    this.reached(next.total, next.active, next.pending)
    this.longestHold = Math.max(this.longestHold, next.longestHold)
    this.longestWait = Math.max(this.longestWait, next.longestWait)
    this.mostTimeouts = Math.max(this.mostTimeouts ?? this.timeouts, next.mostTimeouts ?? next.timeouts)
    this.mostRefusals = Math.max(this.mostRefusals ?? this.refusals, next.mostRefusals ?? next.refusals)
    for (const field of ["borrows", "timeouts", "refusals", "waits", "waitMillis", "holds", "holdMillis"] as const) {
      this[field] += next[field]
    }
    return this
  }
}

/** The recent past, coarser as it ages. It has no timer: the next event, or reader, fills in the time before it. */
export class Samples {
  current = new Tally(0, TIERS[0].millis)
  private past: Array<Tally> = []
  private added = 0

  /** Call it once `now` has reached the end of `current`, before the pool changes. */
  advance(now: number, present: Present): void {
    const { past } = this
    const start = now - (now % TIERS[0].millis)
    const before = past.length
    past.push(this.current.finish(present))
    const isIdle = present.pending + present.lentSince.length === 0
    for (let from = Math.max(this.current.end, start - OLDEST); from < start; from = past.at(-1)!.end) {
      const length = lengthAt(now - from)
      past.push(new Tally(from, isIdle ? start : Math.min(start, from - (from % length) + length)).finish(present))
    }
    this.current = new Tally(start, start + TIERS[0].millis)
    this.current.reached(present.total, present.lentSince.length, present.pending)
    if ((this.added += past.length - before) >= TIDY_EVERY) this.tidy(now)
  }

  /** Merges all but the newest, for a pool that has to be small. */
  shrink(): void {
    const [first, ...rest] = this.past
    if (first && rest.length > 1)
      this.past = [rest.slice(0, -1).reduce((all, next) => all.absorb(next), first), rest.at(-1)!]
  }

  read(now: number, present: Present, epoch: number): Array<Sample> {
    const latest = new Tally(this.current.start, now).absorb(this.current)
    latest.end = now
    return [...this.past.filter(({ end }) => now - end < OLDEST), latest.finish(present)].map((it) => ({
      at: epoch + it.start,
      millis: Math.round(it.end - it.start),
      total: it.total,
      active: it.active,
      pending: it.pending,
      borrows: it.borrows,
      timeouts: it.timeouts,
      refusals: it.refusals,
      mostTimeouts: it.mostTimeouts ?? it.timeouts,
      mostRefusals: it.mostRefusals ?? it.refusals,
      meanWaitMillis: it.waits > 0 ? it.waitMillis / it.waits : undefined,
      longestWaitMillis: it.longestWait,
      meanHoldMillis: it.holds > 0 ? it.holdMillis / it.holds : undefined,
      longestHoldMillis: it.longestHold
    }))
  }

  private tidy(now: number): void {
    const kept: Array<Tally> = []
    for (const tally of this.past) {
      const [last, length] = [kept.at(-1), lengthAt(now - tally.end)]
      if (last && Math.floor(last.start / length) === Math.ceil(tally.end / length) - 1) last.absorb(tally)
      else if (now - tally.end < OLDEST) kept.push(tally)
    }
    this.past = kept
    this.added = 0
  }
}
