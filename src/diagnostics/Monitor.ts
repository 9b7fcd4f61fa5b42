import { type CloseReason, closeReasons, type Loan } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import { RecentLoad } from "./RecentLoad.js"

export const POOL_NAME = "db.client.connection.pool.name"
const SECONDS = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10]

type Kind = "counter" | "gauge" | "histogram"
type Labels = Readonly<Record<string, string>>

/** Pools with one name get the same hooks. */
interface Series {
  readonly hooks: { readonly update: (value: number) => void; readonly modify: (change: number) => void }
  readonly remove: () => unknown
}

export type OpenSeries = (metric: {
  readonly kind: Kind
  readonly name: string
  readonly description: string
  readonly labels: Labels
  readonly buckets: ReadonlyArray<number>
}) => Series

/** How many open pools write to each series. */
const writers = new WeakMap<Series["hooks"], number>()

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
  private readonly series: Array<Series> = []
  private readonly metrics

  constructor(poolName: string, openSeries: OpenSeries, moreSeries?: OpenSeries) {
    const open = (kind: Kind, name: string, description: string, own?: Labels): Series["hooks"] => {
      const labels = { [POOL_NAME]: poolName, ...own }
      const metric = { kind, name: `db.client.connection.${name}`, description, labels, buckets: SECONDS }
      const first = this.join(openSeries(metric))
      if (!moreSeries) return first
      const second = this.join(moreSeries(metric))
      return {
        update: (value) => (first.update(value), second.update(value)),
        modify: (change) => (first.modify(change), second.modify(change))
      }
    }
    // It publishes changes rather than values, so that pools with one name add up.
    const level = (name: string, description: string, labels?: Labels): ((value: number) => void) => {
      const hooks = open("gauge", name, description, labels)
      let published = 0
      return (value) => {
        if (value !== published) hooks.modify(value - published)
        published = value
      }
    }
    this.metrics = {
      waitTime: open("histogram", "wait_time", "Time taken to get a connection", { unit: "s" }),
      useTime: open("histogram", "use_time", "Time between borrowing a connection and returning it", { unit: "s" }),
      createTime: open("histogram", "create_time", "Time taken to open a connection", { unit: "s" }),
      timeouts: open("counter", "timeouts", "Callers that waited in vain"),
      refusals: open("counter", "refusals", "Callers turned away at once, by maxWait or an overload"),
      leaks: open("counter", "leaks", "Loans held past leakTimeout"),
      connectFailures: open("counter", "connect_failures", "Attempts to connect that failed"),
      closes: new Map(
        closeReasons.map((reason) => [reason, open("counter", "closes", "Connections closed", { reason })])
      ),
      idle: level("count", "Open connections", { "db.client.connection.state": "idle" }),
      used: level("count", "Open connections", { "db.client.connection.state": "used" }),
      pending: level("pending_requests", "Callers waiting for a connection"),
      max: level("max", "The most connections allowed"),
      min: level("idle.min", "The fewest connections kept open")
    }
  }

  private join(series: Series): Series["hooks"] {
    writers.set(series.hooks, (writers.get(series.hooks) ?? 0) + 1)
    this.series.push(series)
    return series.hooks
  }

  arrived(now: number): void {
    this.load.arrived(now)
  }

  lent(waited: number): void {
    this.totals.borrows++
    this.totals.waitMillis += waited
    this.metrics.waitTime.update(waited / 1_000)
  }

  returned(held: number, queryMillis: number, now: number): void {
    this.totals.releases++
    this.totals.holdMillis += held
    this.load.returned(held, queryMillis, now)
    this.metrics.useTime.update(held / 1_000)
  }

  opened(millis: number): void {
    this.totals.opened++
    this.metrics.createTime.update(millis / 1_000)
  }

  closed(reason: CloseReason): void {
    this.totals.closed++
    this.metrics.closes.get(reason)!.update(1)
  }

  count(event: "timeouts" | "refusals" | "leaks" | "connectFailures"): void {
    this.totals[event]++
    this.metrics[event].update(1)
  }

  changed<T extends Loan>({ idle, checking, lent, waiters, closed, limits }: PoolState<T>): void {
    const { metrics } = this
    metrics.idle(idle.length + checking)
    metrics.used(lent)
    metrics.pending(waiters.size)
    metrics.max(closed ? 0 : limits.maxSize)
    metrics.min(closed ? 0 : limits.minSize)
  }

  /** The last pool of a name takes its series with it, or a pool for each tenant would add to them for ever. */
  retire(): void {
    for (const { hooks, remove } of this.series) {
      writers.set(hooks, writers.get(hooks)! - 1)
      if (writers.get(hooks) === 0) remove()
    }
  }
}
