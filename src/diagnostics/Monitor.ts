import type { Lane } from "../core/Lane.js"
import type { CloseReason } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Sample } from "./History.js"
import { MANY_BORROWS, type Tally } from "./Loops.js"
import type { LaneMeters, Meters } from "./metrics.js"
import { RecentLoad, type Repeats } from "./RecentLoad.js"
import { type Present, Samples } from "./Samples.js"
import type { Site } from "./site.js"

/** Many loans that take longer than this are workers at their jobs, and no sign that loops are about. */
const QUICK_LOAN = 10

const publish = (gauge: Meters["used"], before: number, now: number): number => {
  if (now !== before) gauge.modify(now - before)
  return now
}

interface Returned {
  readonly site: Site | undefined
  readonly lane: Lane<any>
  readonly tally?: Tally | undefined
}

/** What a lane's gauges show. */
interface LaneLevels {
  used: number
  pending: number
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
  /** When a loan last ended. */
  returnedAt = -Infinity
  /** When one did whose request had borrowed many times. */
  sawLoopAt = -Infinity
  readonly load = new RecentLoad()
  /** The gauges' last values. Changes are published rather than values, so that pools with one name add up. */
  private readonly levels = { free: 0, used: 0, pending: 0, max: 0, min: 0 }
  /** The same for each configured lane that is in use, and their sums, which the pool's own series leave out. */
  private laneLevels: Map<string, LaneLevels> | undefined = undefined
  private readonly inLanes: LaneLevels = { used: 0, pending: 0 }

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

  lent(waited: number, lane: Lane<any>): void {
    this.totals.borrows++
    this.totals.waitMillis += waited
    this.samples.current.borrows++
    this.samples.current.waited(waited)
    this.metersOf(lane).waitTime.update(waited / 1_000)
  }

  returned({ site, lane, tally }: Returned, held: number, queryMillis: number, now: number, repeats?: Repeats): void {
    if (tally) {
      tally.ended++
      tally.heldMillis += held
      if (tally.borrows >= MANY_BORROWS && tally.heldMillis <= QUICK_LOAN * tally.ended) this.sawLoopAt = now
    }
    this.totals.releases++
    this.returnedAt = now
    this.totals.holdMillis += held
    this.load.returned(site, held, queryMillis, now, repeats)
    this.samples.current.held(held)
    this.metersOf(lane).useTime.update(held / 1_000)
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

  count(event: "leaks" | "connectFailures"): void {
    this.totals[event]++
    this.meters[event].update(1)
  }

  turnedAway(how: "timeouts" | "refusals", lane: Lane<any>): void {
    this.totals[how]++
    this.samples.current[how]++
    this.metersOf(lane)[how].update(1)
  }

  changed(): void {
    const { meters, levels, inLanes } = this
    const { open, idle, checking, lent, waiters, closed, limits, lanes } = this.state
    if (lanes.changed.size > 0) for (const lane of lanes.changed) this.publishLane(lane)
    this.samples.current.reached(open, lent, waiters.size)
    levels.free = publish(meters.free, levels.free, idle.length + checking)
    levels.used = publish(meters.used, levels.used, lent - inLanes.used)
    levels.pending = publish(meters.pending, levels.pending, waiters.size - inLanes.pending)
    levels.max = publish(meters.max, levels.max, closed ? 0 : limits.maxSize)
    levels.min = publish(meters.min, levels.min, closed ? 0 : limits.minSize)
  }

  private publishLane(lane: Lane<any>): void {
    const { name, lent, waiting } = lane
    const all = (this.laneLevels ??= new Map<string, LaneLevels>())
    const { used = 0, pending = 0 } = all.get(name) ?? {}
    const meters = this.metersOf(lane)
    this.inLanes.used += publish(meters.used, used, lent) - used
    this.inLanes.pending += publish(meters.pending, pending, waiting) - pending
    if (lent + waiting > 0) all.set(name, { used: lent, pending: waiting })
    else all.delete(name)
    this.state.lanes.changed.delete(lane)
  }

  /** Any text can name a lane, so only the configured ones get series of their own. */
  private metersOf({ isConfigured, name }: Lane<any>): LaneMeters {
    return isConfigured && name ? this.meters.ofLane(name) : this.meters
  }
}
