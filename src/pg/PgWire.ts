import type { Socket } from "node:net"
import { Effect } from "effect"
import pg from "pg"
import { type Ask, property, type ServerState, type Statement } from "../driver/Wire.js"
import type { TextRow, Wire, WireEvents } from "../driver/Wire.js"
import type { QueryError } from "../QueryError.js"
import { requestCancel } from "./cancel.js"
import {
  cursorOf,
  internalsOf,
  isCursor,
  isReading,
  makeQuery,
  type Protocol,
  type QueryLike,
  serialize
} from "./internals.js"
import { PreparedStatements } from "./PreparedStatements.js"

/** A text with several statements has several results. */
export type PgResult = pg.QueryResult | Array<pg.QueryResult>

type Done = (error: unknown, result?: PgResult) => void

const READ_ONLY_TRANSACTION = "25006"
const asText = { getTypeParser: () => String } as pg.CustomTypesConfig
/** Errors from waiting, or from the operator. Running the statement unprepared would not cure them. */
const notFromPreparing = /^(08|40|53|55|57)/

const openers = new Set(["BEGIN", "BEGIN READ ONLY"])

export const lastResult = (result: PgResult): pg.QueryResult => (Array.isArray(result) ? result.at(-1)! : result)

const rolledBack = (): Error =>
  Object.assign(new Error("COMMIT became a rollback, because a statement in the transaction had failed"), {
    code: "25P02"
  })

export class PgWire implements Wire<pg.Client, PgResult> {
  readonly client: pg.Client
  private readonly protocol: Protocol
  private readonly prepared: PreparedStatements
  private status = "I"
  /** The statement has its values, so from here on it may have had an effect. */
  private bound = false
  /** The statement under way came through `send`. */
  private sending = false
  /** The last statement, if it began a transaction. */
  private opener: string | undefined = undefined
  private onReady: (() => void) | undefined = undefined
  private lastError: unknown = undefined
  private readonly raw: Array<QueryLike> = []

  constructor(
    private readonly config: pg.ClientConfig,
    private readonly events: WireEvents,
    cacheSize: number,
    Client: typeof pg.Client = pg.Client
  ) {
    const client = (this.client = new Client(config))
    const protocol = (this.protocol = internalsOf(client).connection)
    this.prepared = new PreparedStatements(protocol, cacheSize)
    // These come before pg's own listeners, which it adds on connecting.
    protocol.on("bindComplete", () => (this.bound = true))
    protocol.on("errorMessage", (error: pg.DatabaseError) => {
      this.lastError = error
      if (error.code === READ_ONLY_TRANSACTION) events.refusedWrite()
    })
    protocol.on("readyForQuery", ({ status }: { status: string }) => {
      this.status = status
      this.lastError = undefined
      const wasRaw = !this.sending && this.raw.length > 0
      this.sending = false
      if (wasRaw) this.endRaw()
      else this.ready()
    })
    // A statement that pg refuses to send ends without a word from the server.
    client.on("drain", () => {
      this.sending = false
      for (let left = this.raw.length; left > 0; left--) this.endRaw()
      this.ready()
    })
    // A server that ends a session says why first, which is worth more than pg's "terminated unexpectedly".
    client.on("error", (error) => events.died(this.lastError ?? error))
    client.on("end", () => events.died(new Error("the connection has ended")))
  }

  get socket(): Socket {
    return this.protocol.stream
  }

  get sessionId(): string {
    return String(internalsOf(this.client).processID)
  }

  get transaction(): "none" | "open" {
    return this.status === "I" ? "none" : "open"
  }

  get paused(): boolean {
    const query = this.raw[0]
    return query !== undefined && isCursor(query) && !isReading(query)
  }

  get hasCursor(): boolean {
    return this.raw.some(isCursor)
  }

  get connect(): Effect.Effect<void, unknown> {
    return Effect.asVoid(Effect.tryPromise({ try: () => this.client.connect(), catch: (error) => error }))
  }

  get requestCancel(): Effect.Effect<void, unknown> {
    return requestCancel(this.client, this.config)
  }

  send(given: Statement, done: Done, preparableAt?: number): void {
    const statement = { ...given, values: serialize(given.values) }
    const { status, opener, socket } = this
    this.opener = status === "I" && openers.has(statement.text) ? statement.text : undefined
    // A prepared statement that has gone stale aborts its transaction, which can be begun again only if it was empty.
    if (preparableAt === undefined || (status !== "I" && !opener)) return this.query(statement, undefined, done)
    socket.cork()
    const name = this.prepared.nameFor(statement.text, preparableAt)
    const unprepared = (error?: unknown): void => (error ? done(error) : this.query(statement, undefined, done))
    this.bound = false
    this.query(statement, name, (error, result) => {
      if (!error || name === undefined || this.bound) return done(error, result)
      this.prepared.forget(statement.text)
      const curable = error instanceof pg.DatabaseError && !notFromPreparing.test(error.code ?? "")
      // A raw statement that was queued behind this one has gone ahead, and the order must not change.
      if (!curable || this.raw.length > 0) done(error)
      else if (status === "I") unprepared()
      else this.query({ text: `ROLLBACK; ${opener}` }, undefined, unprepared)
    })
    socket.uncork()
  }

  firstRow(result: PgResult): TextRow {
    return (lastResult(result).rows[0] as TextRow | undefined) ?? []
  }

  call(method: string, args: Array<unknown>): unknown {
    const { client } = this
    // What a set-up does to the client is meant to last.
    if (method === "setTypeParser" && !this.events.recording) this.events.spoil()
    const result: unknown = Reflect.apply(Reflect.get(client, method) as () => unknown, client, args)
    if (method === "end") this.events.died(new Error("the borrower ended the connection"))
    if (method !== "query") return result
    const query = (typeof args[0] === "string" ? { text: args[0] } : args[0]) as QueryLike
    const { text, values = Array.isArray(args[1]) ? args[1] : undefined } = cursorOf(query)
    this.opener = undefined
    this.raw.push(query)
    this.events.rawStarted(typeof text === "string" ? { text, values } : undefined)
    return result
  }

  readState(ask: Ask): Effect.Effect<ServerState, QueryError> {
    return Effect.map(
      ask("SELECT current_setting('transaction_read_only'), pg_is_in_recovery()"),
      ([readOnly, standby]) => ({ readOnly: readOnly === "on", standby: standby === "t" })
    )
  }

  wipe(ask: Ask): Effect.Effect<void, unknown> {
    return Effect.map(ask("DISCARD ALL"), () => this.prepared.discarded())
  }

  end(): void {
    this.client.end(() => {})
  }

  destroy(error: Error): void {
    // A socket that pg has not begun to connect has no listener yet.
    this.socket.on("error", () => {}).destroy(error)
  }

  private query(statement: Statement, name: string | undefined, done: Done): void {
    const { text, internal } = statement
    const callback = (error: unknown, result: PgResult): void => {
      // pg reports an error before the server has said what state it leaves the session in.
      if (error) this.onReady = () => done(error)
      else if (property(result, "command") === "ROLLBACK" && /^\s*(commit|end)/i.test(text)) done(rolledBack())
      else done(undefined, result)
    }
    const config = internal
      ? { text, rowMode: "array", types: asText }
      : statement.rowsAsArrays
        ? { text, rowMode: "array" }
        : text
    this.client.query(makeQuery(config, statement.values, name, callback))
    this.sending = true
  }

  private ready(): void {
    const { onReady } = this
    this.onReady = undefined
    onReady?.()
  }

  private endRaw(): void {
    this.raw.shift()
    this.events.rawEnded()
  }
}
