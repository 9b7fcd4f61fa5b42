import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import type * as Core from "../batch/BatchedRead.js"
import type { LockedSession } from "../diagnostics/lockChain.js"
import type { Endpoint, Login, Target } from "../options/target.js"
import type { Classify, Traits } from "../sqltext/classify.js"
import type { Quoting } from "../sqltext/redact.js"
import type { Syntax } from "../sqltext/tokens.js"
import type { Imitator, Send } from "./sandbox/Imitator.js"
import type { RequestSettings } from "./settings/requestSettings.js"

/** A call that a borrower made on the driver's own client, held back until its turn. The driver answers it. */
export interface RawCall {
  start(): void
  /** Tells the borrower that it will never start. */
  refuse(error: unknown): void
  /** The running call has been aborted. Its borrower gets `error` in place of the server's for a cancel, or `atOnce`. */
  abort(error: Error, atOnce: boolean): void
  /** On MySQL, gives the borrower this result, and never starts. */
  answer?(result: unknown): void
  /** Calls back once the borrower has its answer, where the call has a callback or a promise that shows that. */
  readonly whenAnswered?: ((listener: () => void) => void) | undefined
  /** A cursor or COPY, which talks to the server by itself and ends only when its user sees to it. */
  readonly streams?: boolean
  /** The object through which its user reads or writes, where the wire can see that. */
  readonly stream?: (EventEmitter & { readonly writableEnded?: boolean }) | undefined
  /** Takes the place of `queryTimeout`. */
  readonly timeout?: number | undefined
}

export interface Statement {
  readonly text: string
  readonly values?: ReadonlyArray<unknown> | undefined
  readonly rowsAsArrays?: boolean
  /** On MySQL, send the values apart from the text, as mysql2's `execute` does. */
  readonly prepare?: boolean
  /** A statement of the pool's own. Its rows are arrays of text, whatever parsers the user has set. */
  readonly internal?: boolean
  /** The server must refuse it if it writes. */
  readonly readOnly?: boolean
  /** It is the only or last statement of its loan. The loan's end cancels it, and it need not keep a pooler's session. */
  readonly last?: boolean
  /** Behind a transaction pooler, the rest of the loan must reach the same server session. */
  readonly pins?: boolean
  /** Takes rows as they arrive, in place of the result. */
  readonly onRow?: (row: unknown) => void
  /** Called if the server says that the statement's transaction has written. */
  readonly onWrite?: () => void
  /** It is not cancelled when its caller is interrupted, since that would abort the transaction round it. */
  readonly spared?: boolean
  /** Errors and diagnoses show this statement in its place: a stream's query, say, in place of its FETCH. */
  readonly serves?: Statement
  /** On PostgreSQL, what to give to the client's `query`, where that has other formats or parsers. */
  readonly makeQuery?: (statement: Statement, done: Done<any>) => object
  /** On PostgreSQL, it runs with these or not at all. */
  readonly settings?: RequestSettings | undefined
  readonly raw?: RawCall
  /** A sandbox sends it on its real session. Timeouts, faults and the wording of errors are left to the loan's own session. */
  readonly forwarded?: boolean
  /** Its caller is Promise code, which gets the driver's error as it is. */
  readonly isOfPromise?: boolean
  /** It stands for a batch of these reads. */
  readonly batchedReads?: ReadonlyArray<BatchedRead>
}

export interface Read extends Core.Read {
  readonly statement: Statement
  readonly traits: Traits
}

export interface BatchedRead extends Core.BatchedRead<Read> {
  settings?: RequestSettings | undefined
}

export type Isolation = "read committed" | "repeatable read" | "serializable"

/** How a transaction begins. */
export interface Terms {
  readonly isolation?: Isolation | undefined
  readonly readOnly?: boolean
}

export type TextRow = ReadonlyArray<string | null>

/** Runs one of the pool's own statements, and gives its first row. */
export type Ask = (sql: string) => Promise<TextRow>

/** The same, for any statement and all its rows. */
export type Run = (statement: Statement) => Promise<ReadonlyArray<TextRow>>

/**
 * What lies between a connection and its session on the server.
 * - `direct`: nothing.
 * - `proxied`: a proxy that gives each client a session of its own.
 * - `pooled`: a transaction pooler, such as PgBouncer. A session is ours only until each transaction ends.
 * - `routed`: a proxy that picks one of several servers for each statement, as Pgpool-II does.
 */
export type Link = "direct" | "proxied" | "pooled" | "routed"

export interface ServerState {
  readonly readOnly: boolean
  readonly standby: boolean
  /** The server does not see our own socket. */
  readonly relayed?: boolean
  /** Session state that cleaning cannot restore. A connection on which it has changed is replaced. */
  readonly fingerprint?: string
}

export const IDENTITY_LENGTH = 5

/** What the wires of one pool share. */
export interface WireContext {
  readonly reset: "auto" | "always" | "never"
  readonly resetTimeout: number
  /** What to call its sessions on the server, unless the user has given them a name. */
  readonly applicationName: () => string | undefined
  /** Somebody needs to know when a write is committed. */
  readonly watchesWrites: boolean
  /** Counts over all sessions. `writes` goes up whenever a write may have been committed. */
  readonly seen: { writes: number; promotions: number; sawWritable: boolean }
  readonly classify: Classify
  /** The statement has been run as a standalone read, on a pool that batches those. */
  readonly isBatchable: (statement: Statement) => boolean
  readonly now: () => number
  /** How many callers wait, and how many connections are open and idle. */
  readonly counts: () => { readonly pending: number; readonly total: number; readonly idle: number }
  /** Logs a warning the first time that it sees `key`. */
  readonly warnOnce: (key: string, message: () => string) => void
}

/** What a wire tells its session, and may ask of it. */
export interface WireEvents {
  /** The connection is being set up. */
  readonly settingUp: boolean
  /** A borrower has it. */
  readonly lent: boolean
  /** Nobody wants the running statement any more. */
  readonly cancelling: boolean
  /** The running statement is a call on the raw client, and its time is up. */
  readonly rawIsOverdue: boolean
  readonly server: { refusedWrite(): void }
  /** Call it during `Wire.call`, so that the statement gets the borrower's settings. */
  enqueueRaw(statement: Statement): void
  /** The borrower has changed the client in a way that no cleaning undoes. */
  closeAfterLoan(): void
  /** The running statement has written, or may have. */
  wrote(): void
  /** The driver is about to give this error to the running statement's caller. `isLoss` if the connection is gone. */
  noteError(error: unknown, isLoss?: boolean): void
  /** `sent` is false when the running statement is known not to have run. */
  died(error: unknown, sent?: boolean): void
}

export type CommitStatus = "committed" | "aborted" | "unknown"

/**
 * How to learn whether a COMMIT took effect, should its reply be lost. It is either a query for another session, whose one
 * value is a `CommitStatus` or `in progress`, or a function that knows.
 */
export type CommitCheck = string | (() => CommitStatus)

export type Done<Result> = (error: unknown, result?: Result) => void

/** One physical connection, as a driver library offers it. It keeps each loan from the next. */
export interface Wire<Client extends EventEmitter = EventEmitter, Result = unknown> {
  readonly client: Client
  readonly socket: Socket
  /** The number by which the client was told to know its session. */
  readonly sessionId: string
  readonly link: Link
  /** The borrower's transaction. */
  readonly transaction: "none" | "open" | "unknown"
  /** That transaction has failed, and takes nothing but a rollback. */
  readonly hasFailed?: boolean
  /** The server has committed that transaction half way, as MySQL does at DDL, and the borrower has not ended it yet. */
  readonly hasCommittedPart?: boolean
  /** A statement is open, but its reader is not asking for more. */
  readonly paused: boolean
  /** A count that grows whenever a cursor or stream sends or gets anything. */
  readonly progress: number
  /** The server may still hold something of a borrower's. */
  readonly dirty: boolean
  /** A cleaning that was sent with no statement has not been answered yet. */
  readonly cleaning: boolean
  /** A statement that is sent now has to wait on the server for a round of a proof. */
  readonly isProving?: boolean
  /** `send` takes a statement with `batchedReads`. */
  readonly canBatch?: boolean
  /** Only for a read that is proved to change nothing. Reads with the same guard cost one check of the schema together. */
  guardOfRead?(traits: Traits, settings: RequestSettings | undefined): object | undefined
  /** The connection is to a pooler's admin console, which takes no SQL and keeps no session. */
  readonly isConsole?: boolean
  connect(): Promise<unknown>
  /**
   * Sends a statement, with any cleaning that is owed. Calls back on a later tick, once the connection is ready for
   * the next one, and not at all if it dies first.
   */
  send(statement: Statement, traits: Traits, done: Done<Result>): void
  /** Opens a transaction along with the next statement, for protocols that can. */
  beginLater?(terms: Terms): void
  /** For the open transaction, if anything can tell. */
  commitCheck?(): CommitCheck | undefined
  /** What a sandbox needs of this connection, which it has borrowed. `send` runs a statement on its session. */
  imitator(send: Send): Imitator
  /** Stops the running statement, on a wire that needs no help from another session for that. */
  interrupt?(): void
  textRows(result: Result): ReadonlyArray<TextRow>
  /** The driver's result as `query` gives it. */
  present(this: void, result: Result): unknown
  /** Tells the borrower, in the driver's words, that this raw call is out of time. It may be running or waiting. */
  timeOut?(raw: RawCall, isRunning: boolean): void
  setPaused?(paused: boolean): void
  /** Makes a borrower's call on the client. `guard` is the stand-in that the borrower holds, and `events` is its session. */
  call(method: string, args: Array<unknown>, guard: Client, events: WireEvents): unknown
  /** A borrower reads this field of the client. */
  onRead?(field: string | symbol): void
  /** Asks for the running statement to be stopped, for protocols that can. Nothing confirms that it has arrived. */
  requestCancel?(peer: Endpoint, signal: AbortSignal): Promise<void>
  readState(ask: Ask): Promise<ServerState>
  /** Takes the session's present state, which `setUp` led to, as the one that cleaning returns to. */
  adopt(run: Run, link: Link, setUp: ReadonlyArray<Statement>): Promise<void>
  /** Cleaning is owed from now on. True when it can be sent with the next statement; otherwise `clean` must run. */
  endLoan(): boolean
  /** Sends the cleaning that is owed, without holding up a statement that comes meanwhile. */
  cleanInBackground(): void
  /** Rolls back and cleans. Gives true if the loan may have changed what `ServerState.fingerprint` covers. */
  clean(run: Run): Promise<boolean>
  /** Says goodbye. The server then closes the socket. */
  end(): void
  destroy(error: Error): void
}

/** Who waits for whom, on the whole server. The statements are as the server shows them, with their literals. */
export interface LockWaits {
  readonly sessions: ReadonlyArray<LockedSession>
  /** What the server would not show, and what it would take. It completes "The pool cannot see…". */
  readonly unseen: string | undefined
}

/** What is the same for all wires to one family of servers. */
export interface Dialect<W extends Wire = Wire> {
  readonly syntax: Syntax
  readonly batchesReads?: boolean
  /** A statement can be stopped only from another session. */
  readonly cancelsByLogin?: boolean
  createWire(endpoint: Endpoint, events: WireEvents, context: WireContext): W
  /**
   * One row: the session's id, the connections that the server allows, and marks that tell this session from any other.
   * After those `IDENTITY_LENGTH` columns come those of `select`, which is a SELECT with no FROM.
   */
  identitySql(select: string): string
  /** Succeeds only on a proxy that sends some statements to other servers than the one that it names. */
  readonly routerSql?: string
  /** One value that differs between any two server sessions, where poolers may share those out. */
  readonly sessionMarkSql?: string
  /**
   * One value: `working`, `resting` (waiting for its client), `gone`, or `unknown` when another server answers.
   * One at the same address is ours restarted only if it has come up in the `silentSeconds` since we heard from ours.
   */
  statusSql(identity: TextRow, silentSeconds: number): string
  /** One row, whose last value is the isolation of a transaction that has asked for none. */
  readonly isolationSql: string
  /** One value: how many channels and locks of the session it holds. */
  readonly holdingsSql?: string
  readLockWaits(run: Run): Promise<LockWaits>
  stopSql(id: number, what: "statement" | "session"): string
  isPermanent(error: unknown): boolean
  /** The statement ended because a cancel reached it. */
  isCancelled(error: unknown): boolean
  /** `refusal` when the server has undone the statement and goes on, `fatal` when it ends the session. Otherwise nothing is known. */
  kindOfError(error: unknown): "refusal" | "fatal" | undefined
  /** The driver's errors, for a test that imitates them. */
  imitateError(kind: "conflict" | "cancelled" | "lost"): Error
  /** A query that takes this long. */
  sleepSql(seconds: number): string
  quoting(error: unknown): Quoting
  /** The client's methods that return a promise when they are given no callback. */
  readonly promiseMethods: ReadonlyArray<string>
  /** The driver's result for a ROLLBACK. */
  rolledBack(): object
  /** The client's methods that leave the connection alone, and so work after the loan too. */
  readonly helpers: ReadonlyArray<string>
  /** The client's field that holds settings which borrowers change in place. */
  readonly settingsField?: string
}

export type ResultOf<W extends Wire> = Parameters<W["present"]>[0]

/** What the options say for one family of servers: where to connect, and how. */
export interface Plan<W extends Wire> {
  readonly dialect: Dialect<W>
  readonly target: Target
  readonly urlPassword: string | undefined
  /** What a program has assigned to the options of its running pool. */
  readonly assigned?: (() => Record<keyof Login, string | undefined>) | undefined
  /** The pool's options that the URL states. */
  readonly urlOptions: Readonly<Record<string, number | undefined>>
}

/** Whether the server, rather than the connection, is why one of the pool's own statements failed. */
export const isRejected = (error: unknown): boolean => (error as { reason?: string } | undefined)?.reason === "rejected"

/** False if `work` fails with an error that `isRefusal` picks. Any other error is passed on. */
export const succeedsUnless =
  (isRefusal: (error: unknown) => boolean) =>
  (work: Promise<unknown>): Promise<boolean> =>
    work.then(
      () => true,
      (error) => (isRefusal(error) ? false : Promise.reject(error))
    )

/** The first row, or `undefined` where there is none or the server says no. */
export const tryAsking = (run: Run, statement: Statement): Promise<TextRow | undefined> =>
  run(statement).then(
    ([row]) => row,
    (error) => (isRejected(error) ? undefined : Promise.reject(error))
  )

/** Nobody can tell any more which statement a reply is for. */
export class UnexpectedReply extends Error {
  constructor() {
    super("the replies from the server, or from a proxy in front of it, do not match the statements that were sent")
  }
}

/** A connect has failed, but has learnt how the next one can succeed, so that is tried at once. */
export class ConnectAgain extends Error {}

export const cleaningFailed = (cause: Error): Error =>
  new Error(`the session could not be cleaned of its last loan: ${cause.message}`, { cause })
