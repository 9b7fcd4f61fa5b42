import { type CloseReason, closeReasons } from "../core/model.js"

export const POOL_NAME = "db.client.connection.pool.name"
const LANE = "db.client.connection.pool.lane"
const STATE = "db.client.connection.state"
const SECONDS = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10]

type Labels = Readonly<Record<string, string>>

interface Metric {
  readonly kind: "counter" | "gauge" | "histogram"
  readonly name: string
  readonly description: string
  readonly labels: Labels
  readonly buckets: ReadonlyArray<number>
}

/** Pools with one name get the same hooks. */
interface Series {
  readonly hooks: { readonly update: (value: number) => void; readonly modify: (change: number) => void }
  readonly remove: () => unknown
}

export type OpenSeries = (metric: Metric) => Series

/** Effect's exporters take the unit from a label of that name. */
const metric = (
  kind: Metric["kind"],
  name: string,
  unit: string,
  description: string,
  labels: Labels = {}
): Metric => ({
  kind,
  name: `db.client.connection.${name}`,
  description,
  labels: { ...labels, unit },
  buckets: SECONDS
})

const closes = closeReasons.map((reason) => [
  reason,
  metric("counter", "closes", "{connection}", "Connections closed", { reason })
])

const metrics = {
  waitTime: metric("histogram", "wait_time", "s", "Time taken to get a connection"),
  useTime: metric("histogram", "use_time", "s", "Time between borrowing a connection and returning it"),
  createTime: metric("histogram", "create_time", "s", "Time taken to open a connection"),
  timeouts: metric("counter", "timeouts", "{timeout}", "Callers that waited in vain"),
  refusals: metric("counter", "refusals", "{refusal}", "Callers turned away at once, by maxWait or an overload"),
  leaks: metric("counter", "leaks", "{leak}", "Loans held past leakTimeout"),
  connectFailures: metric("counter", "connect_failures", "{failure}", "Attempts to connect that failed"),
  ...(Object.fromEntries(closes) as Record<CloseReason, Metric>),
  free: metric("gauge", "count", "{connection}", "Open connections", { [STATE]: "idle" }),
  used: metric("gauge", "count", "{connection}", "Open connections", { [STATE]: "used" }),
  pending: metric("gauge", "pending_requests", "{request}", "Callers waiting for a connection"),
  max: metric("gauge", "max", "{connection}", "The most connections allowed"),
  min: metric("gauge", "idle.min", "{connection}", "The fewest connections kept open")
}

/** How many open pools write to each series. */
const writers = new WeakMap<Series["hooks"], number>()

type Hooks = Series["hooks"]

const ofLanes = ["waitTime", "useTime", "timeouts", "refusals", "used", "pending"] as const

/** The metrics that a configured lane has series of its own for. */
export type LaneMeters = Readonly<Record<(typeof ofLanes)[number], Hooks>>

/** All metrics under one name. */
export interface Meters extends Readonly<Record<keyof typeof metrics, Hooks>> {
  readonly ofLane: (name: string) => LaneMeters
  readonly close: () => void
}

const both = (first: Hooks, second: Hooks): Hooks => ({
  update: (value) => (first.update(value), second.update(value)),
  modify: (change) => (first.modify(change), second.modify(change))
})

export const openMeters = (poolName: string, sinks: ReadonlyArray<OpenSeries>): Meters => {
  const opened: Array<Series> = []
  const open = (metric: Metric, labels?: Labels): Hooks => {
    const all = sinks.map((sink) => sink({ ...metric, labels: { [POOL_NAME]: poolName, ...labels, ...metric.labels } }))
    for (const { hooks } of all) writers.set(hooks, (writers.get(hooks) ?? 0) + 1)
    opened.push(...all)
    return all.map(({ hooks }) => hooks).reduce(both)
  }
  // The last pool of a name takes its series with it, or a pool for each tenant would add to them for ever.
  const close = (): void => {
    for (const { hooks, remove } of opened) {
      writers.set(hooks, writers.get(hooks)! - 1)
      if (writers.get(hooks) === 0) remove()
    }
  }
  let lanes: Map<string, LaneMeters> | undefined
  const ofLane = (name: string): LaneMeters => {
    if (!(lanes ??= new Map()).has(name))
      lanes.set(
        name,
        Object.fromEntries(ofLanes.map((key) => [key, open(metrics[key], { [LANE]: name })])) as LaneMeters
      )
    return lanes.get(name)!
  }
  const hooks = Object.entries(metrics).map(([key, metric]) => [key, open(metric)])
  return { ...Object.fromEntries(hooks), ofLane, close } as Meters
}

const MOST_NAMES = 20

/**
 * Gives the pools of one budget their meters. After 20 names, the rest use one named "(other)", to bound the series.
 */
export class MeterGroup {
  private readonly byName = new Map<string, { readonly meters: Meters; users: number }>()

  open(poolName: string, sinks: ReadonlyArray<OpenSeries>): Meters {
    const { byName } = this
    const name = byName.has(poolName) || byName.size < MOST_NAMES ? poolName : "(other)"
    if (!byName.has(name)) {
      const own = openMeters(name, sinks)
      const close = (): void => {
        if (--byName.get(name)!.users === 0 && byName.delete(name)) own.close()
      }
      byName.set(name, { meters: { ...own, close }, users: 0 })
    }
    byName.get(name)!.users++
    return byName.get(name)!.meters
  }
}
