// Everything that this library uses of pg beyond its documented API. test/pg/internals.test.ts guards it.
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import pg from "pg"
// @ts-expect-error it has no types
import utils from "pg/lib/utils.js"

/** pg's protocol layer. It emits each message from the server under the message's name. */
export interface Protocol extends EventEmitter {
  readonly stream: Socket
  /** The named statements that pg believes the server to have. */
  parsedStatements: Record<string, string>
  connect(portOrPath: number | string, host?: string): void
  requestSsl(): void
  cancel(processId: number, secretKey: number): void
  parse(statement: { name: string; text: string }): void
  describe(target: { type: "S"; name: string }): void
  close(target: { type: "S"; name: string }): void
}

interface ClientInternals {
  readonly connection: Protocol
  readonly processID: number
  readonly secretKey: number
  readonly ssl: unknown
  readonly sslNegotiation?: string
}

export const internalsOf = (client: pg.Client): ClientInternals => client as unknown as ClientInternals

/** The `Submittable`s of pg-cursor and pg-query-stream, and pg's own `Query`. */
export interface QueryLike {
  readonly text?: unknown
  readonly values?: ReadonlyArray<unknown>
  readonly submit?: unknown
  readonly state?: string
  readonly cursor?: QueryLike
}

export const cursorOf = (query: QueryLike): QueryLike => query.cursor ?? query

/** Cursors and COPY streams end only when their user sees to it. */
export const isCursor = (query: QueryLike): boolean => query.submit !== undefined && !(query instanceof pg.Query)

/** A cursor is owed a reply only while a read is under way. */
export const isReading = (query: QueryLike): boolean => cursorOf(query).state === "busy"

type QueryConstructor = new (config: unknown, values: unknown, callback: unknown) => pg.Query & { name?: unknown }

/** Sets the name afterwards, because pg copies a config object descriptor by descriptor, which is slow. */
export const makeQuery = (config: unknown, values: unknown, name: string | undefined, callback: unknown): pg.Query => {
  const query = new (pg.Query as QueryConstructor)(config, values, callback)
  query.name = name
  return query
}

/** Turns objects into text as pg would. A value that throws while pg is writing it can leave the connection stuck. */
export const serialize = (values: ReadonlyArray<unknown> | undefined): ReadonlyArray<unknown> | undefined =>
  values?.map((value): unknown => (typeof value === "object" ? utils.prepareValue(value) : value))
