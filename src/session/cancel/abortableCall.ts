// A borrower's call on the driver's client, under an `AbortSignal`.
import { AsyncResource } from "node:async_hooks"
import { property } from "../../diagnostics/words.js"
import type { Session, Shape } from "../Session.js"
import type { Statement } from "../Wire.js"
import { abortRaw } from "./abortRaw.js"
import { abortErrorOf, onAbort, reasonIn, type Signals } from "./signals.js"

export type Callback = (this: unknown, error?: unknown, ...results: Array<unknown>) => void

/** A query of mysql2's has its callback in the first, and a config or query of pg's may have one in the second. */
const callbackFields = ["onResult", "callback"]

/** Puts what `wrap` makes in the place of the call's callback. False if it has none. */
export const wrapCallback = (args: Array<unknown>, wrap: (callback: Callback) => Callback): boolean => {
  const index = args.findLastIndex((arg) => typeof arg === "function")
  if (index >= 0) return Boolean((args[index] = wrap(args[index] as Callback)))
  const query = args[0] as Record<string, unknown>
  const field = callbackFields.find((name) => typeof property(query, name) === "function")
  if (!field) return false
  // A plain config may be used again, so it is copied.
  const target = Object.getPrototypeOf(query) === Object.prototype ? { ...query } : query
  args[0] = Object.assign(target, { [field]: wrap(query[field] as Callback) })
  return true
}

export const abortableCall = (
  session: Session,
  signals: Signals,
  args: Array<unknown>,
  shape: Shape,
  call: (shape: Shape) => unknown
): unknown => {
  let statement: Statement | undefined
  let [stopListening, answer, isAnswered] = [(): void => {}, undefined as Callback | undefined, false]
  const once = (callback: Callback): Callback => {
    const inContext = AsyncResource.bind(callback)
    return (answer = function (error, ...results) {
      if (isAnswered) return
      isAnswered = true
      stopListening()
      const isOfAbort = error && session.context.dialect.isCancelled(error)
      inContext.call(this, (isOfAbort && abortErrorOf(signals)) || error, ...results)
    })
  }
  const abort = (error: Error): void => {
    if (abortRaw(session, statement!.raw!, error) && answer) process.nextTick(answer, error)
  }

  const hasCallback = wrapCallback(args, once)
  const returned = call((given) => {
    // A rollback does what an abort would.
    if (session.context.classify(given.text).rollsBack) return shape(given)
    statement = given
    return abortErrorOf(signals) ?? shape(given)
  })
  const isPromised = !hasCallback && !statement?.raw!.streams && typeof property(returned, "then") === "function"
  if (!statement || (!hasCallback && !isPromised && !session.busy)) return returned
  if (!isAnswered) stopListening = onAbort(signals, abort)
  if (!hasCallback && !isPromised) session.whenIdle(stopListening)
  if (!isPromised) return returned
  return new Promise((resolve, reject) => {
    const settle = once((error, result) => (error ? reject(reasonIn(error)) : resolve(result)))
    void (returned as Promise<unknown>).then((result) => settle(undefined, result), settle)
  })
}
