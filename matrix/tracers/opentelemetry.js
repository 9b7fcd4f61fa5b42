import { register } from "node:module"
import { SpanStatusCode, trace } from "@opentelemetry/api"
import { registerInstrumentations } from "@opentelemetry/instrumentation"
import { MySQL2Instrumentation } from "@opentelemetry/instrumentation-mysql2"
import { PgInstrumentation } from "@opentelemetry/instrumentation-pg"
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node"

const print = (span) =>
  console.log(
    JSON.stringify({
      id: span.spanContext().spanId,
      parent: span.parentSpanContext?.spanId,
      name: span.name,
      text: span.attributes["db.query.text"] ?? span.attributes["db.statement"],
      failed: span.status.code === SpanStatusCode.ERROR
    })
  )

register("@opentelemetry/instrumentation/hook.mjs", import.meta.url)
new NodeTracerProvider({ spanProcessors: [{ onStart() {}, onEnd: print }] }).register()
const options = { addSqlCommenterCommentToQueries: process.env.SQL_COMMENTS === "1" }
registerInstrumentations({ instrumentations: [new PgInstrumentation(options), new MySQL2Instrumentation(options)] })

globalThis.inSpan = (name, body) =>
  trace.getTracer("program").startActiveSpan(name, (span) => body().finally(() => span.end()))
