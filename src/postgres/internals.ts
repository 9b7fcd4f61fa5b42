// Everything that this library uses of pg beyond its documented API. test/postgres/internals.test.ts guards it.
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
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
export interface Submittable {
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
  readyForQuery: boolean
  /** The second is its older name. */
  readonly _queryQueue?: Array<Submittable>
  readonly queryQueue: Array<Submittable>
}

export const internalsOf = (client: pg.Client): ClientInternals => client as unknown as ClientInternals

/** Gives the query that `ask` hands to the client, which then neither runs it nor knows of it. */
export const takeQuery = (client: pg.Client, ask: () => void): Submittable | undefined => {
  const internals = internalsOf(client)
  const { readyForQuery } = internals
  internals.readyForQuery = false
  try {
    ask()
  } finally {
    internals.readyForQuery = readyForQuery
  }
  return (internals._queryQueue ?? internals.queryQueue).pop()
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
  readonly callback?: unknown
  readonly submit?: unknown
  readonly state?: string
  readonly cursor?: QueryLike
  handleError?(error: unknown, protocol: Protocol): void
}

export const cursorOf = (query: QueryLike): QueryLike => query.cursor ?? query

/** Cursors and COPY streams end only when their user sees to it. */
export const isCursor = (query: QueryLike): boolean => query.submit !== undefined && !(query instanceof pg.Query)

/** A cursor is owed a reply only while a read is under way. */
export const isReading = (query: QueryLike): boolean => cursorOf(query).state === "busy"
