import type { Socket } from "node:net"
import { TLSSocket } from "node:tls"
import pg from "pg"
import type { Endpoint } from "../options/target.js"
import type {
  Ask,
  Done,
  Link,
  RawCall,
  Run,
  BatchedRead,
  ServerState,
  Statement,
  Terms,
  TextRow
} from "../session/Wire.js"
import type { Wire, WireContext, WireEvents } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { askEach } from "./connect/askEach.js"
import { describeUnexplained, type Given, NEW_SESSION, readGiven } from "./reset/baseline.js"
import { requestCancel } from "./connect/cancel.js"
import { ReadBatch } from "./batch/ReadBatch.js"
import { UNBOUND, watchChannelBinding } from "./connect/channelBinding.js"
import { Cleaner, type CleanerEvents } from "./reset/Cleaner.js"
import { StatementPlanner, HAS_WRITTEN } from "./statements/StatementPlanner.js"
import { configFor } from "./connect/dial.js"
import { READ_ONLY_TRANSACTION } from "./statements/frame.js"
import { Handover } from "./compat/Handover.js"
import { internalsOf, layerTypeParsers, type Protocol, READ_TIMEOUT } from "./compat/internals.js"
import { keepSetUp } from "./reset/keepSetUp.js"
import { Pipeline } from "./protocol/Pipeline.js"
import { holdQuery } from "./compat/rawQuery.js"
import { COUNT_SEQUENCES } from "./reset/Sequences.js"
import { Submitter } from "./compat/Submitter.js"
import { type Findings, tryCleaning } from "./reset/tryCleaning.js"
import { Unanswered } from "./batch/Unanswered.js"

/** A text with several statements has several results. */
export type PgResult = pg.QueryResult | Array<pg.QueryResult>

export interface PgConfig extends pg.ClientConfig {
  readonly requireChannelBinding?: boolean
  /** The URL's `sslmode`. */
  readonly statedMode?: string | undefined
  readonly Client?: typeof pg.Client | undefined
  /** Asked at each connect, and stronger than the password that the pool has. */
  readonly latestPassword?: (() => pg.ClientConfig["password"]) | undefined
}

const CANCELLED = "57014"

export const lastResult = (result: PgResult): pg.QueryResult => (Array.isArray(result) ? result.at(-1)! : result)

/** A pg client, with the pool's packets slipped in between it and its socket. */
export class PgWire implements Wire<pg.Client, PgResult> {
  readonly client: pg.Client
  readonly present = lastResult
  isConsole = false
  private readonly protocol: Protocol
  private readonly pipeline: Pipeline
  private readonly planner: StatementPlanner
  private readonly handover: Handover
  private readonly submitter: Submitter
  private readonly readBatch: ReadBatch
  private readonly unanswered: Unanswered
  private readonly lacksBinding: ((event: string, message: unknown) => boolean) | undefined
  private cleaner: Cleaner | undefined = undefined
  private channels: ReadonlyArray<string> = []
  /** The settings that the server, or a pooler, reported at login. */
  private readonly reported: Record<string, string> = {}
  private given: Given | undefined = undefined
  private dropTypeParsers: (() => void) | undefined = undefined
  private lastError: unknown = undefined
  private standby = false
  private pid: string | undefined = undefined

  constructor(
    private readonly config: PgConfig,
    endpoint: Endpoint,
    private readonly events: WireEvents,
    private readonly context: WireContext,
    private readonly findings: Findings
  ) {
    const client = (this.client = new (config.Client ?? pg.Client)(configFor(config, endpoint)))
    this.protocol = internalsOf(client).connection
    if (!this.protocol) throw new Error("option Client must extend pg's own Client; pg-native's cannot be cleaned")
    this.pipeline = new Pipeline(
      this.protocol,
      (event, message, isPgs) => this.watch(event, message, isPgs),
      (error) => {
        findings.garblesCleaning ||= this.cleaner?.owed === true && !events.lent
        this.lastError = error
        events.died(error)
        this.destroy(error)
      }
    )
    this.handover = new Handover(client, this.pipeline)
    this.planner = new StatementPlanner(this.pipeline, context, events, (error) => this.fail(error))
    const submitter = new Submitter(client, this.handover, this.planner, context.classify)
    this.submitter = submitter
    this.unanswered = new Unanswered(client)
    this.readBatch = new ReadBatch(client, this.handover, (statement, callback) =>
      this.unanswered.add((answer) => submitter.query(statement, answer), callback)
    )
    if (config.requireChannelBinding) this.lacksBinding = watchChannelBinding(() => this.socket instanceof TLSSocket)
    // A server that ends a session says why first, which is worth more than pg's "terminated unexpectedly".
    client.on("error", (error) => events.died(this.lastError ?? error))
    client.on("end", () => {
      const error = new Error("the connection has ended")
      events.died(error)
      this.planner.stopRenewingPin()
      this.unanswered.end()
      submitter.failAll(this.lastError ?? error, this.pipeline.deliver)
    })
  }

  get socket(): Socket {
    return this.protocol.stream
  }

  get sessionId(): string {
    return String(internalsOf(this.client).processID)
  }

  get link(): Link {
    return this.planner.link
  }

  get transaction(): "none" | "open" {
    return this.planner.transaction === "none" ? "none" : "open"
  }

  get paused(): boolean {
    return this.submitter.paused
  }

  get progress(): number {
    return this.socket.bytesRead + this.socket.bytesWritten
  }

  get dirty(): boolean {
    return this.cleaner?.dirty ?? false
  }

  get cleaning(): boolean {
    return !this.pipeline.idle
  }

  get canBatch(): boolean {
    const { cleaner, readBatch, submitter, client } = this
    return (
      cleaner?.settings !== undefined && !readBatch.refused && !submitter.hasOwnQuery && !internalsOf(client).pipeline
    )
  }

  connect(): Promise<unknown> {
    // A class of the user's may have only this form, which is the one that pg's pool calls.
    return new Promise((resolve, reject) =>
      this.client.connect((error: Error | null) => (error ? reject(error) : resolve(undefined)))
    )
  }

  requestCancel(peer: Endpoint, signal: AbortSignal): Promise<void> {
    return requestCancel(this.client, configFor(this.config, peer), signal)
  }

  send(statement: Statement, traits: Traits, done: Done<PgResult>): void {
    if (statement.batchedReads) this.runBatch(statement.batchedReads, traits, done)
    else this.submitter.send(statement, traits, done)
  }

  timeOut(raw: RawCall, isRunning: boolean): void {
    if (isRunning) this.submitter.answerEarly(Object.assign(new Error(READ_TIMEOUT), { code: CANCELLED }))
    else raw.refuse(new Error(READ_TIMEOUT))
  }

  private runBatch(batchedReads: ReadonlyArray<BatchedRead>, traits: Traits, done: Done<PgResult>): void {
    const reads = this.readBatch.load(batchedReads, this.cleaner!.settings!, this.link === "direct")
    const arrive = (error?: Error): void => (this.unanswered.end(), done(error))
    if (reads) this.planner.sendReads(reads, traits, arrive)
    else process.nextTick(arrive)
  }

  beginLater(terms: Terms): void {
    this.planner.beginLater(terms)
  }

  textRows(result: PgResult): ReadonlyArray<TextRow> {
    return lastResult(result).rows as Array<TextRow>
  }

  call(method: string, args: Array<unknown>): unknown {
    const { client, events } = this
    if (method === "query") return holdQuery(client, args, (statement) => events.enqueueRaw(statement))
    // What a set-up does to the client is meant to last.
    if (method === "setTypeParser" && !events.settingUp) this.dropTypeParsers ??= layerTypeParsers(client)
    const result: unknown = Reflect.apply(Reflect.get(client, method) as () => unknown, client, args)
    if (method === "end") events.died(new Error("the borrower ended the connection"))
    return result
  }

  async readState(ask: Ask): Promise<ServerState> {
    if (this.isConsole) return ask("SHOW VERSION").then(() => ({ readOnly: false, standby: false }))
    const sql = "SELECT current_setting('transaction_read_only'), pg_is_in_recovery(), inet_client_port()"
    // A server that merely speaks the protocol may lack these functions, and is taken for a primary.
    const [readOnly, standby, port] = await ask(sql).catch((error: { readonly code?: string }) =>
      /^(42|0A)/.test(error.code ?? "") ? ask("SELECT 'off', 'f'") : Promise.reject(error)
    )
    return { readOnly: readOnly === "on", standby: standby === "t", relayed: port !== String(this.socket.localPort) }
  }

  async adopt(run: Run, link: Link, setUp: ReadonlyArray<Statement>): Promise<void> {
    this.submitter.takeOver()
    if (this.context.reset === "never" || this.isConsole) return this.planner.use(link, undefined)
    if (this.cleaner) {
      this.channels = await keepSetUp(run, this.cleaner, setUp, this.context, link)
      this.planner.endLoan()
      this.cleaner.owe()
      await this.clean()
      return
    }
    const events: CleanerEvents = {
      deallocated: () => {
        this.protocol.parsedStatements = {}
        this.readBatch.deallocated()
      },
      ranIn: (pid) => this.ranIn(pid)
    }
    const cleaner = new Cleaner(this.context, events, link === "routed" || this.findings.garblesCleaning)
    const [snapshot, sequences, written] = await askEach(run, [NEW_SESSION, COUNT_SEQUENCES, HAS_WRITTEN])
    this.given = await readGiven(run, snapshot, this.reported)
    if (sequences) cleaner.sequences.counted(sequences)
    this.planner.tellsWrites = written !== undefined
    this.use(link, (this.cleaner = cleaner))
    const loss = (): unknown => this.socket.destroyed && (this.lastError ?? true)
    await tryCleaning({ cleaner, link, run, clean: () => this.clean(), loss })
  }

  private use(link: Link, cleaner: Cleaner): void {
    const { ofOwnSession, ofSharedSession, unexplained } = this.given!
    cleaner.keepGiven(link === "shared" ? ofSharedSession : ofOwnSession)
    if (link === "shared" && unexplained.length > 0)
      this.context.warnOnce("given", () => describeUnexplained(unexplained))
    this.planner.use(link, cleaner)
  }

  endLoan(): boolean {
    this.dropTypeParsers?.()
    this.dropTypeParsers = undefined
    return this.planner.endLoan()
  }

  cleanUnwatched(): void {
    if (this.cleaner?.owed && this.pipeline.idle) this.planner.clean((error) => error && this.fail(error))
  }

  clean(): Promise<boolean> {
    return new Promise((resolve, reject) => {
      const closed = (): void => reject(this.lastError ?? new Error("the connection has ended"))
      this.socket.once("close", closed)
      this.planner.clean((error) => (this.socket.off("close", closed), error ? reject(error) : resolve(false)))
    })
  }

  end(): void {
    this.client.end(() => {})
  }

  destroy(error: Error): void {
    // A socket that pg has not begun to connect has no listener yet.
    this.socket.on("error", () => {}).destroy(error)
  }

  /** Ends the connection before the running statement has reached the server's session. */
  private fail(error: Error): void {
    this.events.died(error, false)
    this.destroy(error)
  }

  /** A proxy that moves us to another session is a transaction pooler, whatever it seemed at first. */
  private ranIn(pid: string): void {
    if (pid !== (this.pid ??= pid) && this.link === "proxied") this.use("shared", this.cleaner!)
  }

  private watch(event: string, message: any, isPgs: boolean): boolean {
    if (this.lacksBinding?.(event, message)) {
      this.destroy(new Error(UNBOUND))
      return true
    }
    switch (event) {
      case "commandComplete":
        if (isPgs) this.cleaner?.noteTag(message.text)
        return false
      case "errorMessage":
        this.lastError = message
        process.nextTick(this.handover.syncIfOwed)
        if (this.events.rawIsOverdue && message.code === CANCELLED) message.message = READ_TIMEOUT
        // A standby refuses a serializable or READ WRITE transaction as a feature that it lacks.
        if (message.code === READ_ONLY_TRANSACTION || (this.standby && message.code === "0A000"))
          this.events.server.refusedWrite()
        return false
      case "readyForQuery":
        this.lastError = undefined
        return false
      case "parameterStatus":
        if (this.pipeline.isLoggingIn) this.reported[message.parameterName] = message.parameterValue
        if (message.parameterName === "server_version") this.isConsole = message.parameterValue.endsWith("/bouncer")
        if (message.parameterName === "session_authorization") this.cleaner?.noteLogin()
        if (message.parameterName !== "in_hot_standby") return false
        if (this.standby && message.parameterValue === "off") this.context.seen.promotions++
        this.standby = message.parameterValue === "on"
        return false
      case "notification":
        // It is for the last borrower, whose LISTEN is about to be undone.
        return this.cleaner?.owed === true && !this.channels.includes(message.channel)
      default:
        return false
    }
  }
}
