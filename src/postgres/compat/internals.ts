// Everything that this library uses of pg beyond its documented API. test/postgres/internals.test.ts guards it.
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import { Readable, Writable } from "node:stream"
import pg from "pg"
// @ts-expect-error it has no types
import utils from "pg/lib/utils.js"

/** pg's protocol layer. It emits each message from the server under the message's name. */
export interface Protocol extends EventEmitter {
  readonly stream: Socket
  /** The named statements that pg believes the server to have, and those that it has asked for. */
  parsedStatements: Record<string, string>
  submittedNamedStatements?: Record<string, string>
  /** Every message that a query writes goes through here, one at a time. */
  _send(message: Buffer): unknown
  connect(portOrPath: number | string, host?: string): void
  requestSsl(): void
  cancel(processId: number, secretKey: number): void
  query(text: string): void
  parse(statement: { name?: string | undefined; text: string }): void
  bind(portal: { statement?: string | undefined; values?: unknown; valueMapper?: unknown }): void
  close(target: { type: "S"; name: string }): void
  describe(target: { type: "P" }): void
  execute(portal: object): void
  sync(): void
}

/** What pg's client asks of the query that it is running. */
export interface Submittable extends QueryLike {
  submit(protocol: Protocol): unknown
  handleRowDescription(message: unknown): void
  handleDataRow(message: unknown): void
  handleCommandComplete(message: unknown, protocol: Protocol): void
  handleReadyForQuery(protocol: Protocol): void
  handleError(error: unknown, protocol: Protocol): void
}

interface ClientInternals {
  readonly connection: Protocol
  readonly processID: number
  readonly secretKey: number
  readonly ssl: unknown
  readonly sslNegotiation?: string
  readonly pipeline?: boolean
  readonly constructor: { readonly Query: new (config: object, values: unknown, callback: unknown) => Submittable }
  readyForQuery: boolean
  /** Where `setTypeParser` puts its parsers. */
  _types: pg.CustomTypesConfig
  /** Those with no underscore are the older names. */
  _queryQueue?: Array<Submittable>
  queryQueue: Array<Submittable>
  _activeQuery: Submittable | undefined
  activeQuery: Submittable | undefined
  _pulseQueryQueue(): void
}

export const internalsOf = (client: pg.Client): ClientInternals => client as unknown as ClientInternals

const queueOf = (internals: ClientInternals): "_queryQueue" | "queryQueue" =>
  internals._queryQueue ? "_queryQueue" : "queryQueue"

const activeOf = (internals: ClientInternals): "_activeQuery" | "activeQuery" =>
  internals._queryQueue ? "_activeQuery" : "activeQuery"

export const activeQueryOf = (client: pg.Client): Submittable | undefined =>
  internalsOf(client)[activeOf(internalsOf(client))]

/**
 * Gives the queries that `ask` hands to the client, which then neither runs them nor knows of them. Meanwhile each
 * looks as on an idle client, active with none queued, since that is where a tracer finds it to watch for its end.
 */
export const takeQueries = (client: pg.Client, ask: () => void): Array<Submittable> => {
  const internals = internalsOf(client)
  const name = queueOf(internals)
  const activeName = activeOf(internals)
  const { readyForQuery, [name]: queue, [activeName]: active } = internals
  const taken: Array<Submittable> = []
  const empty: Array<Submittable> = []
  empty.push = (query: Submittable) => taken.push((internals[activeName] = query))
  internals.readyForQuery = false
  internals[name] = empty
  internals[activeName] = undefined
  try {
    ask()
  } finally {
    internals.readyForQuery = readyForQuery
    internals[name] = queue!
    internals[activeName] = active
  }
  return taken
}

let isGiving = false

/** Has the client run a query, unseen by whatever has patched its `query` method. */
export const giveQuery = (client: pg.Client, query: Submittable): void => {
  const internals = internalsOf(client)
  internals[queueOf(internals)]!.unshift(query)
  isGiving = true
  try {
    internals._pulseQueryQueue()
  } finally {
    isGiving = false
  }
}

/** From now on the client runs only what `giveQuery` gives it. Any other query goes to `take`, on the next tick. */
export const divertQueries = (client: pg.Client, take: (queries: Array<Submittable>) => void): void => {
  const internals = internalsOf(client)
  const pulse = internals._pulseQueryQueue.bind(internals)
  const queue = internals[queueOf(internals)]!
  internals._pulseQueryQueue = () => {
    const isGiven = isGiving
    isGiving = false
    if (isGiven || queue.length === 0) pulse()
    else process.nextTick(() => take(queue.splice(0)))
  }
}

/** Lets a loan set type parsers that go with it. Gives the way back. */
export const layerTypeParsers = (client: pg.Client): (() => void) => {
  const internals = internalsOf(client)
  const { _types: lasting } = internals
  internals._types = new pg.TypeOverrides(lasting)
  return () => (internals._types = lasting)
}

/** Answers a query's caller now, and not again when the query ends. A stream has no callback, and hears of its end. */
export const answerEarly = (query: QueryLike, error: Error): void => {
  const { callback } = query
  if (typeof callback !== "function") return
  Object.assign(query, { callback: () => {} })
  process.nextTick(callback, error)
}

export const prepareValue: (value: unknown) => unknown = utils.prepareValue

const encoder = new pg.Connection({ stream: {} } as pg.ConnectionConfig) as unknown as Protocol

/** The bytes of the messages that `write` sends. */
export const encode = (write: (protocol: Protocol) => void): Buffer => {
  const messages: Array<Buffer> = []
  encoder._send = (message) => messages.push(message)
  write(encoder)
  return Buffer.concat(messages)
}

/** Shows each message from the server to `take` first. pg gets only those for which it returns false. */
export const interceptReplies = (
  protocol: Protocol,
  take: (event: string, message: any) => boolean
): ((event: string, message: unknown) => void) => {
  const deliver = protocol.emit.bind(protocol)
  protocol.emit = (event: string, ...args: Array<unknown>) => take(event, args[0]) || deliver(event, ...args)
  return deliver
}

/** Shows each message for the server to `take` first. Only those for which it returns false are written. */
export const interceptMessages = (protocol: Protocol, take: (message: Buffer) => boolean): void => {
  const send = protocol._send.bind(protocol)
  protocol._send = (message) => take(message) || send(message)
}

/** The `Submittable`s of pg-cursor, pg-query-stream and pg-copy-streams, pg's own `Query`, and its config. */
export interface QueryLike {
  readonly text?: unknown
  readonly name?: string
  readonly values?: ReadonlyArray<unknown>
  readonly rows?: number
  readonly query_timeout?: number
  readonly callback?: unknown
  readonly submit?: unknown
  readonly state?: string
  readonly cursor?: QueryLike
  handleError?(error: unknown, protocol: Protocol): void
}

export const cursorOf = (query: QueryLike): QueryLike => query.cursor ?? query

/** Cursors and COPY streams end only when their user sees to it. */
export const isCursor = (query: QueryLike): boolean => query.submit !== undefined && !(query instanceof pg.Query)

/** A cursor is owed a reply only while a read or its close is under way. */
export const isReading = (query: QueryLike): boolean => /^(busy|done)$/.test(cursorOf(query).state ?? "")

/** A cursor takes a close before it has started to be the end of it. This has it closed again once it has. */
export const rememberClose = (query: QueryLike): void => {
  const cursor = cursorOf(query) as Record<"close" | "submit", (argument: unknown) => unknown>
  const { close, submit } = cursor
  if (typeof close !== "function") return
  cursor.close = (callback) => {
    cursor.submit = (protocol) => (submit.call(cursor, protocol), void close.call(cursor, () => {}))
    return close.call(cursor, callback)
  }
}

/** Once their connection has gone, cursors wait for ever to be closed, and COPY streams throw at their next use. */
export const endCursor = (
  query: QueryLike,
  error: unknown,
  deliver: (event: string, message: unknown) => void
): void => {
  const close = (callback?: () => void): unknown => (callback ? process.nextTick(callback) : Promise.resolve())
  Object.assign(cursorOf(query), { close })
  deliver("readyForQuery", { status: "I" })
  if (!(query instanceof Readable || query instanceof Writable)) return
  query._destroy = (cause, done) => done(cause)
  query.on("error", () => {}).destroy(error as Error)
}

/** pg's words for its `query_timeout`. */
export const READ_TIMEOUT = "Query read timeout"

export interface PendingItem {
  readonly callback: (error: unknown, client: unknown, release: () => void) => void
}

/** pg's pool, as a subclass sees it. */
export interface PoolInternals extends EventEmitter {
  readonly options: object
  ending: boolean
  ended: boolean
  readonly _endCallback: () => void
  log(message: string): void
  query(first: unknown, values?: unknown, callback?: unknown): unknown
  connect(callback?: PendingItem["callback"]): unknown
  end(callback?: unknown): unknown
  _isFull(): boolean
  newClient(item: PendingItem): void
  _pulseQueue(): void
}
