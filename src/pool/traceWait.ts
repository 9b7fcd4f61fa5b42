import { Context, Effect, Exit, FiberRef, Option } from "effect"
import type { Engine } from "./Engine.js"
import type { Answer, FiberLoan } from "./FiberLoan.js"

/** Adds a wait to the caller's trace once it is over, so that a waiter carries no span of its own. */
export const traceWait = <C, A>(engine: Engine<C, A>, loan: FiberLoan<C, A>, waited: number, answer: Answer): void => {
  const fiber = loan.owner
  const parent = fiber.currentSpan
  if (!parent || !fiber.getFiberRef(FiberRef.currentTracerEnabled)) return
  const end = engine.background.clock.unsafeCurrentTimeNanos()
  const start = end - BigInt(Math.round(waited * 1e6))
  try {
    const span = fiber.currentTracer.span("pool.wait", Option.some(parent), Context.empty(), [], start, "internal")
    span.attribute("db.client.connection.pool.name", engine.settings.name)
    span.end(end, Exit.asVoid(answer))
  } catch (defect) {
    // This runs in whichever caller happened to release, and the tracer is not that one's.
    engine.background.fork(Effect.logDebug("The tracer failed to record a wait.", defect))
  }
}
