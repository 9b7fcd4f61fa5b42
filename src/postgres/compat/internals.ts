// Everything that this library uses of pg beyond its documented API. `checkClient` and `checkPool` look for all of it.
import { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import pg from "pg"
// @ts-expect-error it has no types
import utils from "pg/lib/utils.js"
import { UnsupportedDriver } from "../../options/installed.js"
import { words } from "../../sqltext/tokens.js"
import type { PgConfig } from "../connect/PgConfig.js"
import type { Parameter } from "../protocol/messages.js"

/** What pg's client asks of a query. pg-cursor and its kin implement the same. */
export interface Submittable {
  submit(connection: pg.Connection): unknown
  handleRowDescription(message: { readonly fields: Array<pg.FieldDef> }): void
  handleDataRow(message: { readonly fields: ReadonlyArray<string | null> }): void
  handleCommandComplete(message: { readonly text: string }, connection: pg.Connection): void
  handleReadyForQuery(connection: pg.Connection): void
  handleError(error: unknown, connection: pg.Connection): void
}

interface ClientInternals {
  /** The queries that have yet to be sent. The second name is the older one. */
  readonly _queryQueue?: Array<Submittable>
  readonly queryQueue?: Array<Submittable>
  /** Where `setTypeParser` puts its parsers. */
  _types: pg.CustomTypesConfig
  readonly connectionParameters: { ssl: unknown }
  ssl: unknown
  processID: number
}

const internalsOf = (client: pg.Client): ClientInternals => client as unknown as ClientInternals

const queueOf = (client: pg.Client): Array<Submittable> | undefined =>
  internalsOf(client)._queryQueue ?? internalsOf(client).queryQueue

export const countQueued = (client: pg.Client): number => queueOf(client)!.length

/** Takes the queries out of a client that has never connected, and so has sent none of them. */
export const takeQueued = (client: pg.Client): Array<Submittable> => queueOf(client)!.splice(0)

const publicMethods = words(
  "query connect end cancel ref unref setTypeParser getTypeParser escapeLiteral escapeIdentifier getTransactionStatus getStartupConf"
)

/** As opposed to a method that a program has added to the class, or to a subclass. */
export const isPgsOwn = (method: string): boolean =>
  publicMethods.has(method) || (String(method).startsWith("_") && method in pg.Client.prototype)

/** pg's `query` calls this on its `this`, which is a borrower's stand-in after `super.query` in a helper method. */
export const startsQueries = (method: string): boolean => method === "_pulseQueryQueue"

/** A tracer shows this number in its spans. */
export const copyProcessId = (from: pg.Client, to: pg.Client): void => {
  internalsOf(to).processID = internalsOf(from).processID
}

/** The client does no TLS itself. Programs copy its settings to open another connection, which must not lack TLS. */
export const showTls = (client: pg.Client, ssl: unknown): void => {
  internalsOf(client).ssl = internalsOf(client).connectionParameters.ssl = ssl
}

/** Lets a loan set type parsers that go with it. Gives the way back. */
export const layerTypeParsers = (client: pg.Client): (() => void) => {
  const internals = internalsOf(client)
  const { _types: lasting } = internals
  // Older versions of pg do not export the class.
  internals._types = new (lasting.constructor as typeof pg.TypeOverrides)(lasting)
  return () => (internals._types = lasting)
}

/** The socket that pg would use: one from the option `stream`, or else that of the runtime. */
export const makeSocket = (config: PgConfig): Socket => {
  const { stream, ssl, keepAlive, keepAliveInitialDelayMillis, allowExitOnIdle } = config
  const socket = new pg.Connection({ stream, ssl, keepAlive, keepAliveInitialDelayMillis } as pg.ConnectionConfig)
    .stream as Socket
  // A Worker's socket has no process to let go.
  if (allowExitOnIdle) socket.unref?.()
  return socket
}

type RowDescription = Parameters<Submittable["handleRowDescription"]>[0]
type Parser = pg.Connection & { attachListeners(stream: EventEmitter): void }

let parseMessage: ((message: Buffer) => RowDescription) | undefined

/** With pg's own parser, because a result shows these fields to its caller. */
export const readRowDescription = (message: Buffer): RowDescription => {
  if (!parseMessage) {
    const stream = new EventEmitter()
    const parser = new pg.Connection({ stream } as unknown as pg.ConnectionConfig) as Parser
    let parsed: RowDescription
    parser.on("rowDescription", (description: RowDescription) => (parsed = description)).attachListeners(stream)
    parseMessage = (bytes) => (stream.emit("data", bytes), parsed)
  }
  return parseMessage(message)
}

/** Turns a JavaScript value into a parameter, as pg does. */
export const toParameter = (value: unknown): Parameter => utils.prepareValue(value)

const descriptions = new WeakMap<Buffer, RowDescription>()

/** For a message that is read again and again. Each result gets fields of its own, which its caller may change. */
export const copyRowDescription = (message: Buffer): RowDescription => {
  if (!descriptions.has(message)) descriptions.set(message, readRowDescription(message))
  const copy = (field: pg.FieldDef): pg.FieldDef => {
    const own = Object.create(Object.getPrototypeOf(field) as object) as pg.FieldDef
    return Object.assign(own, field)
  }
  return { fields: descriptions.get(message)!.fields.map(copy) }
}

type QueryFields = pg.QueryConfig & { readonly portal?: string; readonly rows?: number; readonly binary?: boolean }

/** The text of one of pg's own queries, if it has no option that changes what is sent. */
export const plainTextOf = (query: Submittable): string | undefined => {
  const { text, name, portal, rows, binary, types } = query as unknown as QueryFields
  const isPlain = query.constructor === pg.Query && !name && !portal && !rows && !binary && !Array.isArray(types)
  return isPlain ? text : undefined
}

export const parametersOf = (query: Submittable): Array<Parameter> =>
  (query as unknown as QueryFields).values?.map(toParameter) ?? []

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

const check = (parts: Readonly<Record<string, unknown>>): void => {
  const missing = Object.keys(parts).find((name) => !parts[name])
  if (missing) throw new UnsupportedDriver("pg", missing, "8")
}

export const checkClient = (client: pg.Client): void =>
  check({
    "Client.queryQueue": Array.isArray(queueOf(client)),
    "Client._types": internalsOf(client)._types,
    "Client.connectionParameters": internalsOf(client).connectionParameters,
    "Connection.attachListeners": "attachListeners" in client.connection,
    "utils.prepareValue": utils.prepareValue
  })

export const checkPool = (): void => {
  const { newClient, _isFull, _pulseQueue } = pg.Pool.prototype as unknown as Record<string, unknown>
  check({ "Pool.newClient": newClient, "Pool._isFull": _isFull, "Pool._pulseQueue": _pulseQueue })
}
