import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import type { Effect } from "effect"
import type { QueryError } from "../QueryError.js"
import type { Traits } from "./classify.js"
import type { Syntax } from "./tokens.js"

export interface Statement {
  readonly text: string
  readonly values?: ReadonlyArray<unknown> | undefined
  readonly rowsAsArrays?: boolean
  /** Use a prepared statement, where that is safe. */
  readonly prepare?: boolean
  /** For a statement that wraps another, and means no more than that one. */
  readonly traits?: Traits
  /** The pool's own: its rows are arrays of text whatever parsers the user has set, and it is not part of a loan. */
  readonly internal?: boolean
  /** When its turn comes, names statements to run just before and just after it, with no other in between. */
  readonly around?: (() => readonly [before: string, after: string] | undefined) | undefined
  /** Takes rows as they arrive, in place of the result. */
  readonly onRow?: (row: unknown) => void
}

export type TextRow = ReadonlyArray<string | null>

/** Runs one of the pool's own statements, and gives its first row. */
export type Ask = (sql: string) => Effect.Effect<TextRow, QueryError>

export interface Endpoint {
  /** A name, an address, or the path of a Unix socket. */
  readonly host: string
  readonly port: number
}

export interface ServerState {
  readonly readOnly: boolean
  readonly standby: boolean
  /** Session state that `wipe` cannot restore. A connection on which it has changed is replaced. */
  readonly fingerprint?: string
}

/** What a wire tells its session. "Raw" statements are those that a borrower sends through the driver's own client. */
export interface WireEvents {
  /** The connection is being set up. */
  readonly recording: boolean
  /** `undefined` when the text cannot be known. */
  rawStarted(statement: Statement | undefined): void
  /** The oldest raw statement has ended. */
  rawEnded(): void
  /** The borrower has changed the client in a way that no reset undoes. */
  spoil(): void
  /** The server has refused a write because it is read-only. */
  refusedWrite(): void
  died(error: unknown): void
}

/** One physical connection, as a driver library offers it. */
export interface Wire<Client extends EventEmitter, Result> {
  readonly client: Client
  readonly socket: Socket
  /** The number by which the client was told to know its session. */
  readonly sessionId: string
  readonly transaction: "none" | "open" | "unknown"
  /** A statement is open, but its reader is not asking for more. */
  readonly paused: boolean
  readonly connect: Effect.Effect<void, unknown>
  /**
   * Calls back once the connection is ready for the next statement, and not at all if it dies first. `preparableAt`
   * is the time, given only for a statement that is fit to prepare on a server session known to be ours.
   */
  send(statement: Statement, done: (error: unknown, result?: Result) => void, preparableAt?: number): void
  firstRow(result: Result): TextRow
  setPaused?(paused: boolean): void
  /** Makes a borrower's call on the client. `guard` is the stand-in that the borrower holds. */
  call(method: string, args: Array<unknown>, guard: Client): unknown
  /** Asks the server to stop the running statement, for protocols that can. Ends when the server has acted. */
  readonly requestCancel?: Effect.Effect<void, unknown>
  readState(ask: Ask): Effect.Effect<ServerState, QueryError>
  /** Returns the session to the state in which it began. */
  wipe(ask: Ask): Effect.Effect<void, unknown>
  /** Says goodbye. The server then closes the socket. */
  end(): void
  destroy(error: Error): void
}

/** What is the same for all wires to one family of servers. */
export interface Dialect<Client extends EventEmitter, Result> {
  readonly syntax: Syntax
  createWire(endpoint: Endpoint, password: string | undefined, events: WireEvents): Wire<Client, Result>
  /** One row: the session's id, the connections that the server allows, and marks that tell this session from any other. */
  readonly identitySql: string
  /** One value: `working`, `resting` (waiting for its client), `gone`, or `unknown` when another server answers. */
  statusSql(identity: TextRow): string
  stopSql(id: number, what: "statement" | "session"): string
  /** Whether `query` may use prepared statements: only where they mean exactly what the plain ones do. */
  readonly preparesQueries: boolean
  /** The driver's result as `query` gives it. */
  readonly present: (result: Result) => unknown
  isPermanent(error: unknown): boolean
  /** The error's message quotes data, perhaps cut short or reformatted. */
  quotesData(error: unknown): boolean
  /** The client's methods that return a promise when they are given no callback. */
  readonly promiseMethods: ReadonlyArray<string>
}

export const property = (value: unknown, name: string): unknown =>
  (value as Record<string, unknown> | undefined)?.[name]
