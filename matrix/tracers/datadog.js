// Loaded after dd-trace/initialize.mjs. The tracer prints each trace that it would have sent to its agent.
import tracer from "dd-trace"

globalThis.inSpan = (name, body) => tracer.trace(name, body)
