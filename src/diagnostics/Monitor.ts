import type { CloseReason } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Sample } from "./History.js"
import type { Meters } from "./metrics.js"
import { RecentLoad } from "./RecentLoad.js"
import { type Present, Samples } from "./Samples.js"
import type { Site } from "./site.js"

const publish = (gauge: Meters["used"], before: number, now: number): number => {
  if (now !== before) gauge.modify(now - before)
  return now
}

/** Is told of every event in one pool, and keeps its totals, its recent load, its samples and its metrics. */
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
  /** The gauges' last values. Changes are published rather than values, so that pools with one name add up. */
  private readonly levels = { free: 0, used: 0, pending: 0, max: 0, min: 0 }

  private readonly samples = new Samples()

  constructor(
    readonly meters: Meters,
    private readonly state: Readonly<PoolState<any>>
  ) {}

  /** Call it before each change of the pool, so that the time up to now is sampled with the old state. */
  advance(now: number): void {
    if (now >= this.samples.current.end) this.samples.advance(now, this.present())
  }

  readSamples(now: number, epoch: number): Array<Sample> {
    this.advance(now)
    return this.samples.read(now, this.present(), epoch)
  }

  /** Frees memory when the pool has no connection. With `isOneOfMany`, its samples are merged too. */
  shrink(isOneOfMany: boolean): void {
    this.load.forgetNotable()
    if (isOneOfMany) this.samples.shrink()
  }

  private present(): Present {
    const { open, waiters, loans } = this.state
    return {
      total: open,
      pending: waiters.size,
      waitingSince: waiters.oldest?.since,
      lentSince: loans.map(({ since }) => since)
    }
  }

  arrived(now: number): void {
    this.advance(now)
    this.load.arrived(now)
  }

  lent(waited: number): void {
    this.totals.borrows++
    this.totals.waitMillis += waited
    this.samples.current.borrows++
    this.samples.current.waited(waited)
    this.meters.waitTime.update(waited / 1_000)
  }

  returned(site: Site | undefined, held: number, queryMillis: number, now: number): void {
    this.totals.releases++
    this.totals.holdMillis += held
    this.load.returned(site, held, queryMillis, now)
    this.samples.current.held(held)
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

  /** A caller has left the queue with no connection. */
  waitedInVain(millis: number): void {
    this.samples.current.waited(millis)
  }

  count(event: "timeouts" | "refusals" | "leaks" | "connectFailures"): void {
    this.totals[event]++
    if (event === "timeouts" || event === "refusals") this.samples.current[event]++
    this.meters[event].update(1)
  }

  changed(): void {
    const { meters, levels } = this
    const { open, idle, checking, lent, waiters, closed, limits } = this.state
    this.samples.current.reached(open, lent, waiters.size)
    levels.free = publish(meters.free, levels.free, idle.length + checking)
    levels.used = publish(meters.used, levels.used, lent)
    levels.pending = publish(meters.pending, levels.pending, waiters.size)
    levels.max = publish(meters.max, levels.max, closed ? 0 : limits.maxSize)
    levels.min = publish(meters.min, levels.min, closed ? 0 : limits.minSize)
  }
}
