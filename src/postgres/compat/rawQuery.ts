// A borrower's own `client.query(...)`. It waits for its turn in the session's queue, as the pool's statements do.
import { AsyncResource } from "node:async_hooks"
import { EventEmitter } from "node:events"
import pg from "pg"
import type { Statement } from "../../session/Wire.js"
import { isCancelled } from "../connect/cancel.js"
import type { NamedStatements } from "./NamedStatements.js"
import { watchStream } from "./watchStream.js"

/** A query's config, or an object that sends itself, as those of pg-cursor, pg-query-stream and pg-copy-streams do. */
interface QueryLike {
  readonly text?: unknown
  readonly name?: string
  readonly values?: ReadonlyArray<unknown>
  readonly rows?: number
  readonly query_timeout?: number
  readonly callback?: unknown
  readonly submit?: unknown
  /** The cursor inside a stream of pg-query-stream. */
  readonly cursor?: QueryLike
  handleError?(error: unknown, connection: pg.Connection): void
}

const inContext = (callback: (...args: Array<unknown>) => void, onCall: () => void): typeof callback => {
  const context = new AsyncResource("pool.statement")
  return function (this: unknown, ...args) {
    onCall()
    context.runInAsyncScope(callback, this, ...args)
  }
}

/**
 * Makes the call when `enqueue` starts it, and returns at once what pg would have: the cursor or stream, nothing if there
 * is a callback, or else a promise.
 */
export const queueQuery = (
  { client, named }: { readonly client: pg.Client; readonly named: NamedStatements },
  args: Array<unknown>,
  enqueue: (statement: Statement) => void
): unknown => {
  let [isCalledBack, onAnswer] = [false, (): void => {}]
  const calledBack = (): void => ((isCalledBack = true), onAnswer())
  // A callback goes on in its caller's async context, and so in its trace.
  const bound = args.map((arg) => (typeof arg === "function" ? inContext(arg as () => void, calledBack) : arg))
  const call = (): unknown => Reflect.apply(Reflect.get(client, "query") as () => unknown, client, bound)
  const query = (typeof args[0] === "string" ? { text: args[0] } : args[0]) as QueryLike | null | undefined
  const callback = bound.findLast((arg) => typeof arg === "function") ?? query?.callback
  // pg throws at once for these.
  if (query == null || (callback && typeof callback !== "function" && !query.submit)) return call()

  const { text = named.textOf(query.name!), values } = query.cursor ?? query
  let outcome: { readonly returned: unknown } | undefined
  let settle: ((returned: unknown) => void) | undefined
  const start = (): void => {
    outcome = { returned: call() }
    settle?.(outcome.returned)
  }
  const refuse = (error: unknown): void => {
    if (outcome) return
    outcome = { returned: query.submit ? query : callback ? undefined : Promise.reject(error) }
    if (query.submit) process.nextTick(() => Object.assign(query, { callback }).handleError?.(error, client.connection))
    else if (callback) process.nextTick(callback as () => void, error)
    settle?.(outcome.returned)
  }
  const whenAnswered = (listener: () => void): void => {
    if (!callback) Promise.resolve(outcome!.returned).then(listener, listener)
    else if (isCalledBack) listener()
    else onAnswer = listener
  }
  const sendsItself = query.submit !== undefined && !((query as object) instanceof pg.Query)
  let abortedWith: Error | undefined
  // A callback or promise has been wrapped by whoever has the signal. A query object hears of errors by itself.
  const abort = (error: Error): void => {
    const tell = query.handleError?.bind(query)
    abortedWith = error
    if (tell) query.handleError = (given, connection) => tell(isCancelled(given) ? error : given, connection)
  }
  if (sendsItself) watchStream(query, client, () => abortedWith)
  enqueue({
    text: typeof text === "string" ? text : "",
    values: Array.isArray(args[1]) ? args[1] : Array.isArray(values) ? values : undefined,
    raw: {
      start,
      refuse,
      abort,
      whenAnswered: query.submit || query.callback ? undefined : whenAnswered,
      stream: query instanceof EventEmitter ? query : undefined,
      streams: sendsItself || !!query.rows,
      timeout: Number(query.query_timeout) || undefined
    }
  })
  if (outcome) return outcome.returned
  return query.submit ? query : callback ? undefined : new Promise((resolve) => (settle = resolve))
}
