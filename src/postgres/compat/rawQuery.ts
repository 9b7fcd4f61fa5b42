import { AsyncResource } from "node:async_hooks"
import { EventEmitter } from "node:events"
import type pg from "pg"
import type { Done, Statement } from "../../session/Wire.js"
import { cursorOf, internalsOf, isCursor, type QueryLike, rememberClose } from "./internals.js"

export interface RawQuery extends Statement {
  readonly query: QueryLike
}

const plainFields = new Set(["text", "values", "rowMode", "types"])

/** The statement that `query(...args)` stands for, unless it has a name, a callback or ways of its own. */
export const statementOf = ([first, given]: ReadonlyArray<unknown>): Statement | undefined => {
  const config = (typeof first === "string" ? undefined : first) as Record<string, unknown> | undefined
  const [text, values] = config ? [config.text, given ?? config.values] : [first, given]
  if (typeof text !== "string" || !(values === undefined || Array.isArray(values))) return undefined
  if (!config) return { text, values }
  for (const field in config) if (config[field] !== undefined && !plainFields.has(field)) return undefined
  if (config.submit !== undefined) return undefined
  const { rowMode, types } = config
  return { text, values, makeQuery: () => ({ text, values, rowMode, types }) }
}

/** Runs what the statement's `makeQuery` makes, with the text and the callback where a tracer looks for them. */
export const queryMade = (client: pg.Client, statement: Statement, callback: Done<any>): void => {
  // pg puts the callback there, and by then a tracer may have wrapped it.
  const query: QueryLike = statement.makeQuery!(statement, (error, result) =>
    (query.callback as Done<unknown>)(error, result)
  )
  // With no name at all, OpenTelemetry adds its comment to a copy, which would have none of the query's methods.
  if (query.submit) Object.assign(query, { text: statement.text, name: "" })
  client.query(query as pg.QueryConfig, callback)
}

const inContext = (callback: (...args: Array<unknown>) => void, onCall: () => void): typeof callback => {
  const context = new AsyncResource("pool.statement")
  return function (this: unknown, ...args) {
    onCall()
    context.runInAsyncScope(callback, this, ...args)
  }
}

/**
 * Makes a borrower's `client.query(...args)` when `enqueue` starts it, and returns at once what pg would have: the
 * submittable, nothing if there is a callback, or else a promise.
 */
export const holdQuery = (client: pg.Client, args: Array<unknown>, enqueue: (statement: RawQuery) => void): unknown => {
  let [isCalledBack, onAnswer] = [false, (): void => {}]
  const calledBack = (): void => ((isCalledBack = true), onAnswer())
  // A callback goes on in its caller's async context, and so in its trace.
  const bound = args.map((arg) => (typeof arg === "function" ? inContext(arg as () => void, calledBack) : arg))
  const call = (): unknown => Reflect.apply(Reflect.get(client, "query") as () => unknown, client, bound)
  const query = (typeof args[0] === "string" ? { text: args[0] } : args[0]) as QueryLike | null | undefined
  const callback = bound.findLast((arg) => typeof arg === "function") ?? query?.callback
  // pg throws at once for these.
  if (query == null || (callback && typeof callback !== "function" && !query.submit)) return call()

  const { connection } = internalsOf(client)
  const { text = connection.parsedStatements[query.name!], values } = cursorOf(query)
  let outcome: { readonly returned: unknown } | undefined
  let settle: ((returned: unknown) => void) | undefined
  const start = (): void => {
    outcome = { returned: call() }
    settle?.(outcome.returned)
  }
  const refuse = (error: unknown): void => {
    if (outcome) return
    outcome = { returned: query.submit ? query : callback ? undefined : Promise.reject(error) }
    if (query.submit) process.nextTick(() => Object.assign(query, { callback }).handleError?.(error, connection))
    else if (callback) process.nextTick(callback as () => void, error)
    settle?.(outcome.returned)
  }
  const whenAnswered = (listener: () => void): void => {
    if (!callback) Promise.resolve(outcome!.returned).then(listener, listener)
    else if (isCalledBack) listener()
    else onAnswer = listener
  }
  const stream = query instanceof EventEmitter ? query : undefined
  if (isCursor(query)) rememberClose(query)
  enqueue({
    query,
    text: typeof text === "string" ? text : "",
    values: Array.isArray(args[1]) ? args[1] : Array.isArray(values) ? values : undefined,
    raw: {
      start,
      refuse,
      whenAnswered: query.submit || query.callback ? undefined : whenAnswered,
      stream,
      streams: isCursor(query) || !!query.rows,
      name: query.name,
      timeout: Number(query.query_timeout) || undefined
    }
  })
  if (outcome) return outcome.returned
  return query.submit ? query : callback ? undefined : new Promise((resolve) => (settle = resolve))
}
