// Runs in a process of its own, since instrumentation has to be there before pg is loaded.
import { createRequire } from "node:module"
import { metrics, trace } from "@opentelemetry/api"
import { registerInstrumentations } from "@opentelemetry/instrumentation"
import { PgInstrumentation } from "@opentelemetry/instrumentation-pg"
import { MeterProvider, MetricReader } from "@opentelemetry/sdk-metrics"
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node"

/** Prints the spans of three requests that share one connection, and the names of the instrumentation's metrics. */
export const observe = async (importPool, connectionString, options) => {
  const exporter = new InMemorySpanExporter()
  new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register()
  const reader = new (class extends MetricReader {
    async onForceFlush() {}
    async onShutdown() {}
  })()
  metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }))
  registerInstrumentations({ instrumentations: [new PgInstrumentation(options)] })
  createRequire(import.meta.url)("pg")

  const { Pool } = await importPool()
  const pool = new Pool({ connectionString, max: 1, validateAfter: 0 })
  const request = (name) =>
    trace.getTracer("test").startActiveSpan(name, async (span) => {
      const read = `SELECT $1::text AS ${name}`
      const rows = []
      for (let round = 0; round < 3; round++) rows.push((await pool.query(read, [name])).rows)
      const client = await pool.connect()
      const [{ application_name }] = (await client.query("SHOW application_name")).rows
      client.release()
      span.end()
      return [rows, application_name.includes(span.spanContext().traceId)]
    })
  const results = await Promise.all(["a", "b", "c"].map(request))

  const finished = exporter.getFinishedSpans()
  const rootOf = (span) =>
    finished.find((root) => !root.parentSpanContext && root.spanContext().traceId === span.spanContext().traceId).name
  const spans = finished.map((span) => JSON.stringify([rootOf(span), span.name, span.attributes["db.query.text"]]))
  const { scopeMetrics } = (await reader.collect()).resourceMetrics
  const theirs = scopeMetrics.find(({ scope }) => scope.name.includes("instrumentation-pg"))
  const names = theirs.metrics.map(({ descriptor }) => descriptor.name)
  console.log(JSON.stringify({ results, spans: spans.sort(), metrics: names.sort() }))
  await pool.end()
}
