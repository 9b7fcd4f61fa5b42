import type { Socket } from "node:net"
import { TLSSocket } from "node:tls"
import type pg from "pg"
import type { Endpoint } from "../options/target.js"
import type { Imitator, Send } from "../session/sandbox/Imitator.js"
import type { RequestSettings } from "../session/settings/requestSettings.js"
import type { Ask, Done, Link, RawCall, Run, ServerState, Statement, Terms } from "../session/Wire.js"
import type { TextRow, Wire, WireContext, WireEvents } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { ReadBatch } from "./batch/ReadBatch.js"
import { ReadWriter } from "./batch/ReadWriter.js"
import type { PgResult } from "./compat/callQuery.js"
import { isPgsOwn, layerTypeParsers, makeSocket, showTls, startsQueries, toParameter } from "./compat/internals.js"
import { keepListeners } from "./compat/keepListeners.js"
import { CANCELLED, NOT_A_BORROWERS, PgClient, READ_TIMEOUT } from "./compat/PgClient.js"
import { QueryWriter } from "./compat/QueryWriter.js"
import { queueQuery } from "./compat/rawQuery.js"
import { askEach } from "./connect/askEach.js"
import { requestCancel } from "./connect/cancel.js"
import { type Destination, dial } from "./connect/dial.js"
import { Login, UNBOUND } from "./connect/Login.js"
import type { PgConfig } from "./connect/PgConfig.js"
import type { Proofs } from "./proofs/Proofs.js"
import { Pipeline } from "./protocol/Pipeline.js"
import { readChannel, readParameterStatus, Reply } from "./protocol/replies.js"
import type { Step } from "./protocol/Request.js"
import { describeUnexplained, type Given, newSession, readGiven } from "./reset/baseline.js"
import { Cleaner, type CleanerEvents } from "./reset/Cleaner.js"
import { keepSetUp } from "./reset/keepSetUp.js"
import { ALLOWS_DO } from "./reset/PooledCleaning.js"
import { COUNT_SEQUENCES } from "./reset/Sequences.js"
import { type Findings, tryCleaning } from "./reset/tryCleaning.js"
import { PgImitator } from "./sandbox/PgImitator.js"
import { READ_ONLY_TRANSACTION } from "./statements/frame.js"
import { OwnRequests } from "./statements/OwnRequests.js"
import { OwnStatement } from "./statements/OwnStatement.js"
import { ProofSender } from "./statements/ProofSender.js"
import { ProvedLoan } from "./statements/ProvedLoan.js"
import { StatementPlanner } from "./statements/StatementPlanner.js"
import { GIVES_TRANSACTION_IDS } from "./statements/TransactionId.js"
import { HAS_WRITTEN } from "./statements/WriteCheck.js"

export const lastResult = (result: PgResult): pg.QueryResult => (Array.isArray(result) ? result.at(-1)! : result)

/** One connection to PostgreSQL. It joins the parts: pg's client, the planner, the cleaner, and the pipeline with its socket. */
export class PgWire implements Wire<pg.Client, PgResult> {
  readonly client: pg.Client
  readonly present = lastResult
  private readonly login: Login
  private readonly pipeline: Pipeline
  private readonly own: OwnRequests
  private readonly planner: StatementPlanner
  private readonly proved: ProvedLoan
  private readonly proofSender: ProofSender
  private readonly pgClient: PgClient
  private readonly readWriter: ReadWriter
  private readonly batch: ReadBatch
  private destination: Destination | undefined = undefined
  private cleaner: Cleaner | undefined = undefined
  /** The channels that the set-up listens on. */
  private channels: ReadonlyArray<string> = []
  private given: Given | undefined = undefined
  private dropTypeParsers: (() => void) | undefined = undefined
  private dropListeners: (() => void) | undefined = undefined
  /** The client's user has ended it, or has had its error, and needs no other. */
  private isEndKnown = false
  private allowsDo = false
  private isStandby = false
  /** The server process in which the first cleaning ran, behind a proxy. */
  private pid: string | undefined = undefined

  constructor(
    private readonly config: PgConfig,
    private readonly endpoint: Endpoint,
    private readonly events: WireEvents,
    private readonly context: WireContext,
    private readonly findings: Findings,
    proofs: Proofs
  ) {
    this.login = new Login(config.requireChannelBinding === true)
    const pipeline = (this.pipeline = new Pipeline(makeSocket(config), {
      onUnrequested: (message) => this.onUnrequested(message),
      onError: ({ code }) => {
        // A standby refuses a serializable or READ WRITE transaction as a feature that it lacks.
        if (code === READ_ONLY_TRANSACTION || (this.isStandby && code === "0A000")) events.server.refusedWrite()
      },
      onCommandComplete: (tag) => {
        this.cleaner?.noteTag(tag)
        // The tag does not say which statement is gone.
        if (tag === "DEALLOCATE") this.proved.steps.prepared.forgetAll()
      },
      onUnexpected: (error) => {
        findings.garblesCleaning ||= this.cleaner?.owed === true && !events.lent
        events.died(error)
        this.destroy(error)
      }
    }))
    this.proved = new ProvedLoan(proofs, context)
    this.own = new OwnRequests(pipeline, (error) => this.fail(error))
    this.planner = new StatementPlanner(pipeline, context, events, this.proved, this.own)
    this.proofSender = new ProofSender(pipeline, this.own, this.proved, context, events)
    const { host, port } = endpoint
    const open = (to: Destination): void => void this.open(to)
    this.pgClient = new PgClient({ ...config, host, port }, pipeline, this.planner, context.classify, events, open)
    const client = (this.client = this.pgClient.client)
    this.readWriter = new ReadWriter(() => new QueryWriter(config, client), this.proved.steps)
    this.batch = new ReadBatch(this.readWriter, this.own, this.proved, events)
    this.passEventsOn(pipeline.socket)
    // What the server said last is worth more than pg's "terminated unexpectedly".
    client.on("error", (error) => {
      this.isEndKnown = true
      events.noteError(error, true)
      events.died(pipeline.lastError ?? error)
    })
    client.connection.prependListener("errorMessage", (error) => events.noteError(error))
    client.on("end", () => {
      events.died(new Error("the connection has ended"))
      this.own.pin.clear()
      this.proofSender.abandon()
      this.readWriter.abandonRest()
    })
  }

  // Opening and closing.

  async connect(): Promise<void> {
    // A class of the user's may have only this form, which is the one that pg's pool calls.
    await new Promise((resolve, reject) =>
      this.client.connect((error: Error | null) => (error ? reject(error) : resolve(undefined)))
    )
    showTls(this.client, this.config.ssl)
  }

  /** pg has asked its stream to connect. Once it has, pg logs in through it. */
  private async open(to: Destination): Promise<void> {
    const { stream } = this.pgClient
    this.destination = to
    try {
      const socket = await dial(this.socket, to, this.config, this.endpoint.address)
      if (socket !== this.socket) this.passEventsOn(socket)
      this.pipeline.start(socket)
      stream.emit("connect")
    } catch (error) {
      stream.destroy(error as Error)
    }
  }

  /** To pg, what happens to the socket happens to its stream. */
  private passEventsOn(socket: Socket): void {
    const { stream } = this.pgClient
    socket.on("drain", () => stream.emit("drain")).on("timeout", () => stream.emit("timeout"))
    socket.on("error", (error) => stream.destroy(error)).on("close", () => stream.destroy())
  }

  end(): void {
    this.client.end(() => {})
  }

  destroy(error: Error): void {
    // pg listens only once it has begun to connect.
    this.pgClient.stream.on("error", () => {}).destroy(this.isEndKnown ? undefined : error)
  }

  /** Ends the connection before the running statement has reached the server's session. */
  private fail(error: Error): void {
    this.events.died(error, false)
    this.destroy(error)
  }

  // Statements.

  send(statement: Statement, traits: Traits, done: Done<PgResult>): void {
    if (statement.batchedReads) return this.batch.start(statement.batchedReads, done)
    if (!statement.internal) return this.pgClient.run(statement, traits, done)
    const values = statement.values?.map(toParameter) ?? []
    this.planner.send(new OwnStatement(statement, traits, values, done as Done<unknown>))
  }

  beginLater(terms: Terms): void {
    this.planner.beginLater(terms)
  }

  commitCheck(): string | undefined {
    return this.transaction === "open" ? this.planner.transactionId.statusSql : undefined
  }

  imitator(send: Send): Imitator {
    const runSteps = (steps: ReadonlyArray<Step>): Promise<void> =>
      this.unlessClosed(
        new Promise((resolve, reject) =>
          this.pipeline.sendSteps(steps, (failure) => (failure ? reject(failure.error) : resolve()))
        )
      )
    return new PgImitator(send, runSteps, this.planner, this.cleaner!)
  }

  textRows(result: PgResult): ReadonlyArray<TextRow> {
    return lastResult(result).rows as Array<TextRow>
  }

  call(method: string, args: Array<unknown>, guard: pg.Client, events: WireEvents): unknown {
    const { client } = this
    if (method === "query") return queueQuery(this.pgClient, args, (statement) => events.enqueueRaw(statement))
    // pg would report a transaction of the pool's own too, such as the one that keeps a pooler's session.
    if (method === "getTransactionStatus" && this.planner.transaction === "none") return "I"
    // What a set-up does to the client is meant to last.
    if (method === "setTypeParser" && !events.settingUp) this.dropTypeParsers ??= layerTypeParsers(client)
    // An arrow field keeps the real client as `this`. Beside a subclass's own `query`, its queries would pass for another call's.
    const isUntraceable = this.pgClient.overridesQuery && Object.hasOwn(client, method) && !isPgsOwn(method)
    if (isUntraceable || startsQueries(method)) throw new Error(NOT_A_BORROWERS)
    // A method that a subclass adds gets the borrower's stand-in as `this`, so that its queries are the borrower's.
    const result: unknown = Reflect.apply(
      Reflect.get(client, method) as () => unknown,
      isPgsOwn(method) ? client : guard,
      args
    )
    if (method !== "end") return result
    this.isEndKnown = true
    events.died(new Error("the borrower ended the connection"))
    return result
  }

  onRead(field: string | symbol): void {
    // A listener there would see the rows of every later borrower.
    if (field === "connection" && !this.events.settingUp)
      this.dropListeners ??= keepListeners(this.client.connection, this.pgClient.stream)
  }

  timeOut(raw: RawCall, isRunning: boolean): void {
    const error = Object.assign(new Error(READ_TIMEOUT), isRunning && { code: CANCELLED })
    if (isRunning) this.pgClient.answerEarly(error)
    // It does nothing to a call that has started.
    raw.refuse(error)
  }

  requestCancel(peer: Endpoint, signal: AbortSignal): Promise<void> {
    const { config, destination } = this
    const socket = makeSocket(config)
    return requestCancel(socket, () => dial(socket, destination!, config, peer.address), this.login.key, signal)
  }

  private onUnrequested(message: Buffer): void {
    const isOfLogin = this.pipeline.isLoggingIn || message[0] === Reply.readyForQuery
    if (isOfLogin && !this.login.accepts(message, this.socket instanceof TLSSocket))
      return this.destroy(new Error(UNBOUND))
    if (message[0] === Reply.parameterStatus) this.onSetting(...readParameterStatus(message))
    // It is for the last borrower, whose LISTEN is about to be undone.
    if (message[0] === Reply.notification && this.cleaner?.owed && !this.channels.includes(readChannel(message))) return
    this.pgClient.stream.deliver(message)
  }

  private onSetting(name: string, value: string): void {
    if (name === "session_authorization") this.cleaner?.noteLogin()
    if (name !== "in_hot_standby") return
    if (this.isStandby && value === "off") this.context.seen.promotions++
    this.isStandby = value === "on"
  }

  // The session's state, and its cleaning.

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
    const atLogin = this.pgClient.takeOver()
    if (this.context.reset === "never" || this.isConsole) return this.own.use(link, undefined)
    if (!this.cleaner) return this.startCleaning(run, link, atLogin)
    this.channels = await keepSetUp(run, this.cleaner, setUp, this.context, link)
    this.planner.endLoan()
    this.cleaner.owe()
    await this.clean()
  }

  /** Reads what a new session came with, and tries a first cleaning. */
  private async startCleaning(run: Run, link: Link, atLogin: ReadonlyArray<Statement>): Promise<void> {
    const events: CleanerEvents = {
      deallocated: () => {
        this.pgClient.named.forgetAll()
        this.proved.steps.prepared.forgetAll()
      },
      // A proxy that moves us to another session is a transaction pooler, whatever it seemed at first.
      ranIn: (pid) => pid !== (this.pid ??= pid) && this.link === "proxied" && this.use("pooled", cleaner)
    }
    const cleaner = new Cleaner(this.context, events, link === "routed" || this.findings.garblesCleaning)
    const questions = [newSession(atLogin), COUNT_SEQUENCES, HAS_WRITTEN, GIVES_TRANSACTION_IDS]
    const [snapshot, sequences, written, ids] = await askEach(run, questions)
    this.given = await readGiven(run, snapshot, this.login.settings)
    this.allowsDo = link !== "direct" && (await askEach(run, [ALLOWS_DO]))[0]?.[0] === "1"
    if (sequences) cleaner.sequences.counted(sequences)
    this.planner.writeCheck.isSupported = written !== undefined
    this.planner.transactionId.atLogin = ids
    this.use(link, (this.cleaner = cleaner))
    const loss = (): unknown => this.socket.destroyed && (this.pipeline.lastError ?? true)
    await tryCleaning({ cleaner, link, run, clean: () => this.clean(), loss })
  }

  private use(link: Link, cleaner: Cleaner): void {
    const { ofOwnSession, ofPooledSession, unexplained } = this.given!
    cleaner.keepGiven(link === "pooled" ? ofPooledSession : ofOwnSession, this.allowsDo)
    if (link === "pooled" && unexplained.length > 0)
      this.context.warnOnce("given", () => describeUnexplained(unexplained))
    this.own.use(link, cleaner)
  }

  endLoan(): boolean {
    this.dropTypeParsers?.()
    this.dropListeners?.()
    this.dropTypeParsers = this.dropListeners = undefined
    const canWait = this.planner.endLoan()
    if (!canWait || !this.isProofDue) return canWait
    // A proof has the connection to itself if others can serve meanwhile. Otherwise the next statement is sent behind it.
    const { idle, pending, total } = this.context.counts()
    if (idle > 0 || (pending > 0 && total > 1)) return false
    this.proofSender.send(() => this.cleanInBackground())
    return true
  }

  cleanInBackground(): void {
    if (this.cleaner?.owed && this.pipeline.idle) this.own.clean((error) => error && this.fail(error))
  }

  async clean(): Promise<boolean> {
    if (this.isProofDue) await this.unlessClosed(new Promise((resolve) => this.proofSender.send(resolve)))
    await this.unlessClosed(
      new Promise((resolve, reject) => this.own.clean((error) => (error ? reject(error) : resolve())))
    )
    return false
  }

  private get isProofDue(): boolean {
    return this.proofSender.hasRound && this.planner.usesProofs
  }

  /** The pipeline calls nobody back once the socket has closed. */
  private unlessClosed(work: Promise<void>): Promise<void> {
    return new Promise((resolve, reject) => {
      const closed = (): void => reject(this.pipeline.lastError ?? new Error("the connection has ended"))
      if (this.socket.destroyed) closed()
      this.socket.once("close", closed)
      void work.then(resolve, reject).finally(() => this.socket.off("close", closed))
    })
  }

  // What the session reads.

  get socket(): Socket {
    return this.pipeline.socket
  }

  get sessionId(): string {
    return String(this.login.key.readInt32BE())
  }

  get isConsole(): boolean {
    return this.login.isConsole
  }

  get link(): Link {
    return this.own.link
  }

  get transaction(): "none" | "open" {
    return this.planner.transaction === "none" ? "none" : "open"
  }

  get hasFailed(): boolean {
    return this.planner.transaction === "failed"
  }

  get paused(): boolean {
    return this.pgClient.isPaused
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

  get isProving(): boolean {
    return this.own.isProving
  }

  get canBatch(): boolean {
    return this.planner.usesProofs && this.readWriter.isSupported && !this.pgClient.overridesQuery
  }

  guardOfRead(traits: Traits, settings: RequestSettings | undefined): object | undefined {
    const proof = this.proved.proofs.entryOf(traits, settings)?.current
    return proof?.onlyReads ? proof.guard : undefined
  }
}
