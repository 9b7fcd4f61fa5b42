import { Metric, MetricBoundaries, MetricKey, type MetricKeyType, MetricLabel, MutableHashMap } from "effect"
import { type CloseReason, closeReasons, type Loan } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"

const PREFIX = "db.client.connection."
const NO_LABELS: ReadonlyArray<MetricLabel.MetricLabel> = []
const seconds = MetricBoundaries.fromIterable([0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10])

type Instrument = Pick<Metric.Metric<unknown, number, unknown>, "unsafeUpdate" | "unsafeModify">
type Labels = Readonly<Record<string, string>>

type Key = MetricKey.MetricKey<MetricKeyType.MetricKeyType<number, unknown>>

/** How many open pools have each name, and so share its series. */
const namesInUse = new Map<string, number>()

/** Effect has no public way to drop a series. test/diagnostics/metrics.test.ts guards this one. */
const unregister = (key: Key): void =>
  void MutableHashMap.remove(
    (Metric.globalMetricRegistry as unknown as { map: MutableHashMap.MutableHashMap<Key, unknown> }).map,
    key
  )

/** A running total, kept both for `stats` and as a metric. */
class Tally {
  count = 0
  sum = 0

  constructor(
    private readonly metric: Instrument,
    private readonly unit: number
  ) {}

  add(amount = 1): void {
    this.count++
    this.sum += amount
    this.metric.unsafeUpdate(amount / this.unit, NO_LABELS)
  }
}

/** Publishes changes rather than values, so that pools with one name add up. */
class Level {
  private published = 0

  constructor(private readonly metric: Instrument) {}

  set(value: number): void {
    if (value === this.published) return
    this.metric.unsafeModify(value - this.published, NO_LABELS)
    this.published = value
  }
}

/** One pool's metrics. Each update takes nanoseconds, so they are made in place and never lag. */
export class Meters {
  readonly waitTime: Tally
  readonly useTime: Tally
  readonly createTime: Tally
  readonly timeouts: Tally
  readonly refusals: Tally
  readonly leaks: Tally
  readonly connectFailures: Tally
  readonly closes: Readonly<Record<CloseReason, Tally>>
  private readonly idle: Level
  private readonly used: Level
  private readonly pending: Level
  private readonly max: Level
  private readonly min: Level

  private readonly keys: Array<Key> = []

  constructor(private readonly poolName: string) {
    namesInUse.set(poolName, (namesInUse.get(poolName) ?? 0) + 1)
    // Labels go into the key: Metric.tagged would merge them again on every update.
    const labelled = (plain: Key, labels: Labels): Instrument => {
      const list = Object.entries(labels).map(([name, value]) => MetricLabel.make(name, value))
      const key = MetricKey.taggedWithLabels(plain, list)
      this.keys.push(key)
      return Metric.fromMetricKey(key).register() as Instrument
    }
    const pool = { [`${PREFIX}pool.name`]: poolName }
    const histogram = (name: string, description: string): Tally =>
      new Tally(labelled(MetricKey.histogram(PREFIX + name, seconds, description), { ...pool, unit: "s" }), 1_000)
    const counter = (name: string, description: string, labels?: Labels): Tally =>
      new Tally(
        labelled(MetricKey.counter(PREFIX + name, { description, incremental: true }), { ...pool, ...labels }),
        1
      )
    const gauge = (name: string, description: string, labels?: Labels): Level =>
      new Level(labelled(MetricKey.gauge(PREFIX + name, { description }), { ...pool, ...labels }))

    this.waitTime = histogram("wait_time", "Time taken to get a connection")
    this.useTime = histogram("use_time", "Time between borrowing a connection and returning it")
    this.createTime = histogram("create_time", "Time taken to open a connection")
    this.timeouts = counter("timeouts", "Callers that waited in vain")
    this.refusals = counter("refusals", "Callers turned away at once, by maxWait or an overload")
    this.leaks = counter("leaks", "Loans held past leakTimeout")
    this.connectFailures = counter("connect_failures", "Attempts to connect that failed")
    this.closes = Object.fromEntries(
      closeReasons.map((reason) => [reason, counter("closes", "Connections closed", { reason })])
    ) as Record<CloseReason, Tally>
    this.idle = gauge("count", "Open connections", { [`${PREFIX}state`]: "idle" })
    this.used = gauge("count", "Open connections", { [`${PREFIX}state`]: "used" })
    this.pending = gauge("pending_requests", "Callers waiting for a connection")
    this.max = gauge("max", "The most connections allowed")
    this.min = gauge("idle.min", "The fewest connections kept open")
  }

  /** The last pool of a name takes its series with it, or a pool for each tenant would add to them for ever. */
  retire(): void {
    const others = namesInUse.get(this.poolName)! - 1
    if (others > 0) return void namesInUse.set(this.poolName, others)
    namesInUse.delete(this.poolName)
    for (const key of this.keys) unregister(key)
  }

  publishLevels<T extends Loan>(state: PoolState<T>): void {
    this.idle.set(state.idle.length + state.checking)
    this.used.set(state.lent)
    this.pending.set(state.waiters.size)
    this.max.set(state.closed ? 0 : state.limits.maxSize)
    this.min.set(state.closed ? 0 : state.limits.minSize)
  }
}
