import type { CloseReason, Loan } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Meters } from "./metrics.js"
import { RecentLoad } from "./RecentLoad.js"

const publish = (gauge: Meters["used"], before: number, now: number): number => {
  if (now !== before) gauge.modify(now - before)
  return now
}

/** Hears of all that happens in one pool, and keeps its totals, its recent load and its metrics. */
export class Monitor {
  readonly totals = {
    borrows: 0,
    releases: 0,
    timeouts: 0,
    refusals: 0,
    leaks: 0,
    opened: 0,
    closed: 0,
    connectFailures: 0,
    waitMillis: 0,
    holdMillis: 0
  }
  readonly load = new RecentLoad()
  /** It publishes changes of these rather than values, so that pools with one name add up. */
  private readonly levels = { free: 0, used: 0, pending: 0, max: 0, min: 0 }

  constructor(readonly meters: Meters) {}

  arrived(now: number): void {
    this.load.arrived(now)
  }

  lent(waited: number): void {
    this.totals.borrows++
    this.totals.waitMillis += waited
    this.meters.waitTime.update(waited / 1_000)
  }

  returned(held: number, queryMillis: number, now: number): void {
    this.totals.releases++
    this.totals.holdMillis += held
    this.load.returned(held, queryMillis, now)
    this.meters.useTime.update(held / 1_000)
  }

  opened(millis: number): void {
    this.totals.opened++
    this.meters.createTime.update(millis / 1_000)
  }

  closed(reason: CloseReason): void {
    this.totals.closed++
    this.meters[reason].update(1)
  }

  count(event: "timeouts" | "refusals" | "leaks" | "connectFailures"): void {
    this.totals[event]++
    this.meters[event].update(1)
  }

  changed<T extends Loan>({ idle, checking, lent, waiters, closed, limits }: PoolState<T>): void {
    const { meters, levels } = this
    levels.free = publish(meters.free, levels.free, idle.length + checking)
    levels.used = publish(meters.used, levels.used, lent)
    levels.pending = publish(meters.pending, levels.pending, waiters.size)
    levels.max = publish(meters.max, levels.max, closed ? 0 : limits.maxSize)
    levels.min = publish(meters.min, levels.min, closed ? 0 : limits.minSize)
  }
}
