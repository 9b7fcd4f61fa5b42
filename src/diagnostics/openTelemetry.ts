// Metrics for the global meter provider of `@opentelemetry/api`, which may be set before or after a pool is made.
import type { OpenSeries } from "./metrics.js"

type Metric = Parameters<OpenSeries>[0]
type Series = ReturnType<OpenSeries>
type Observe = (observer: { observe(value: number, labels: object): void }) => void

interface Observable {
  addCallback(observe: Observe): void
  removeCallback(observe: Observe): void
}

interface Meter {
  createHistogram(name: string, options: object): { record(value: number, labels: object): void }
  createObservableCounter(name: string, options: object): Observable
  createObservableUpDownCounter(name: string, options: object): Observable
}

interface Provider {
  getMeter(name: string): Meter
}

/** Version 1 of the API keeps its global providers under this symbol, so the package need not be imported. */
const API = Symbol.for("opentelemetry.js.api.1")

const open = new Map<string, Series & { readonly attach: (meter: Meter | undefined) => void }>()
let provider: Provider | undefined
let meter: Meter | undefined

const follow = (): void => {
  const current = (globalThis as { [API]?: { metrics?: Provider } })[API]?.metrics
  if (current === provider) return
  provider = current
  meter = provider?.getMeter("effect-connection-pool")
  for (const series of open.values()) series.attach(meter)
}

/** Counts and levels are read when they are collected, so a borrow pays only for the histograms. */
const makeSeries = (key: string, metric: Metric): NonNullable<ReturnType<typeof open.get>> => {
  const { kind, name, description, buckets } = metric
  const { unit, ...labels } = metric.labels
  let total = 0
  let histogram: ReturnType<Meter["createHistogram"]> | undefined
  let observable: Observable | undefined
  const observe: Observe = (observer) => observer.observe(total, labels)
  const attach = (meter: Meter | undefined): void => {
    observable?.removeCallback(observe)
    const options = { description, unit, advice: { explicitBucketBoundaries: buckets } }
    if (kind === "histogram") return void (histogram = meter?.createHistogram(name, options))
    observable = meter?.[kind === "counter" ? "createObservableCounter" : "createObservableUpDownCounter"](
      name,
      options
    )
    observable?.addCallback(observe)
  }
  const update = (value: number): void => {
    follow()
    total += value
    histogram?.record(value, labels)
  }
  const remove = (): void => {
    open.delete(key)
    attach(undefined)
  }
  attach(meter)
  return { attach, remove, hooks: { update, modify: update } }
}

export const openTelemetrySeries: OpenSeries = (metric) => {
  const key = JSON.stringify([metric.name, metric.labels])
  follow()
  if (!open.has(key)) open.set(key, makeSeries(key, metric))
  return open.get(key)!
}
