// An unmodified pg client, on a stream of ours. A statement goes in through its `query` method, where tracers and
// subclasses see it, and comes out of the stream as bytes. Those go to the planner, and the replies come back the same way.
import pg from "pg"
import { isWorker } from "../../options/workers.js"
import type { Done, Statement, WireEvents } from "../../session/Wire.js"
import type { Classify, Traits } from "../../sqltext/classify.js"
import type { Destination } from "../connect/dial.js"
import { negotiatesDirectly, type PgConfig } from "../connect/PgConfig.js"
import { closesPortal, Sent, textOf, withParameters } from "../protocol/messages.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { errorResponse } from "../protocol/replies.js"
import { explainInSandbox, imitate } from "../sandbox/imitate.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"
import { type ClientParts, ClientRequest } from "./ClientRequest.js"
import { ClientStream } from "./ClientStream.js"
import { checkClient, countQueued } from "./internals.js"
import { NamedStatements, nameIn } from "./NamedStatements.js"
import { callQuery, type PgResult, type ReadsRowBytes } from "./callQuery.js"

/** pg's words for its `query_timeout`. */
export const READ_TIMEOUT = "Query read timeout"
export const CANCELLED = "57014"

export const NOT_A_BORROWERS =
  "A query went round the borrowed client's own query method, so the pool cannot tell whose it is, and it did not run. " +
  "In a subclass of pg's Client, call this.query from an ordinary method, and send nothing once query has answered."

/** How a raw call has ended, until the server says otherwise. pg itself tells the borrower why. */
const NOT_SENT = new Error("pg did not send the statement")

/** One call of the client's `query`. As a rule pg writes one request for it, but a tracer or subclass may add more. */
interface Call {
  readonly statement: Statement
  readonly traits: Traits
  readonly done: Done<PgResult>
  /**
   * - `starting`: `client.query` has not returned yet.
   * - `awaiting-answer`: a subclass may send its queries later, or none at all, so the call lasts until it answers its caller.
   * - `ends-at-drain`: the usual state. The call ends as soon as pg has no query left.
   */
  state: "starting" | "awaiting-answer" | "ends-at-drain"
  /** How many more requests are its own. Any beyond those come from code that has kept the client, perhaps of another loan. */
  requestsLeft: number
  rowReader?: ReadsRowBytes
  error?: unknown
  result?: PgResult | undefined
  /** Set once its caller has been told that it is out of time. */
  timeout?: Error
}

const makeClient = (config: PgConfig, stream: ClientStream): pg.Client => {
  // A Worker's socket does not show the server's certificate, which channel binding needs.
  if (isWorker && config.requireChannelBinding)
    throw new Error("channel_binding=require cannot be met on Cloudflare Workers. Remove it, and rely on sslmode.")
  if (negotiatesDirectly(config) && !config.ssl) throw new Error("sslnegotiation=direct requires SSL to be enabled")
  const client = new (config.Client ?? pg.Client)({
    ...config,
    ...(isWorker && { enableChannelBinding: false }),
    // The socket beneath the stream has these.
    ssl: false,
    sslnegotiation: "postgres",
    keepAlive: false,
    stream: () => stream
  } as pg.ClientConfig)
  if (client.connection?.stream !== stream || client.ssl) {
    throw new Error(
      "option Client must extend pg's own Client, and pass on the stream and ssl of the config that it is given. " +
        "pg-native's cannot be cleaned"
    )
  }
  checkClient(client)
  return client
}

export class PgClient {
  readonly client: pg.Client
  readonly stream: ClientStream
  readonly named = new NamedStatements()
  private readonly parts: ClientParts
  private call: Call | undefined = undefined
  /** The messages of a request that pg is still writing. */
  private written: Array<Buffer> = []
  /** `skipped` while pg waits for the ReadyForQuery of a request that is not being sent. */
  private request: ClientRequest | "skipped" | undefined = undefined
  /** From pg's first write for a query until it emits `drain`. */
  private isBusy = false
  /** Until the pool takes the connection over, a subclass may set its session up. These are its statements. */
  private ownSetUp: Array<Statement> | undefined = []

  constructor(
    config: PgConfig,
    private readonly pipeline: Pipeline,
    private readonly planner: StatementPlanner,
    private readonly classify: Classify,
    events: WireEvents,
    onConnect: (to: Destination) => void
  ) {
    let { startupSettings } = config
    const stream = (this.stream = new ClientStream(pipeline, {
      onConnect,
      onLoginBytes: (bytes) => {
        pipeline.write(startupSettings ? withParameters(bytes, startupSettings) : bytes)
        startupSettings = undefined
      },
      onMessage: (message) => this.onMessage(message),
      // Older versions of pg break off without a Sync at a value that they cannot send.
      onUncork: () => this.request ?? this.skipRequest()
    }))
    this.parts = {
      pipeline,
      stream,
      named: this.named,
      reword: (error) =>
        events.rawIsOverdue && error.code === CANCELLED
          ? Object.assign(new Error(READ_TIMEOUT), error)
          : explainInSandbox(error, this.call?.statement),
      onEnd: (error, isFromPool) => {
        if (this.call?.statement.raw) this.call.error = error
        this.endRequest(isFromPool ? error : undefined)
      }
    }
    this.client = makeClient(config, stream).on("drain", () => this.onDrain())
  }

  /** A subclass has its own `query`, which may send its query later, or send several, or none. */
  get overridesQuery(): boolean {
    return this.client.query !== pg.Client.prototype.query
  }

  get isPaused(): boolean {
    if (this.stream.isPaused()) return true
    // The server may have ended a COPY whose stream has yet to be read.
    if (!this.request) return this.isBusy && this.call?.statement.raw?.streams === true
    return typeof this.request === "object" && this.request.isPaused
  }

  /** From now on no query reaches the server but through `run`. Gives those that have done so until now. */
  takeOver(): ReadonlyArray<Statement> {
    const statements = this.ownSetUp ?? []
    this.ownSetUp = undefined
    return statements
  }

  /** 1. Calls the client's `query`, on which pg writes to the stream. */
  run(statement: Statement, traits: Traits, done: Done<PgResult>): void {
    // pg is waiting for the end of a query that is being refused.
    if (this.isBusy) return void this.client.once("drain", () => this.run(statement, traits, done))
    const { raw } = statement
    const call: Call = (this.call = {
      statement,
      traits,
      done,
      state: "starting",
      requestsLeft: Infinity,
      error: raw && NOT_SENT
    })
    const answered = (): void => {
      if (call.state === "awaiting-answer") process.nextTick(() => this.endCall(call))
      call.state = "ends-at-drain"
    }
    try {
      if (raw) raw.start()
      else {
        const callback: Done<PgResult> = (error, result) => {
          call.error ??= error
          call.result ??= result
          answered()
        }
        callQuery(this.client, statement, callback, (query) => (call.rowReader = query))
      }
    } catch (thrown) {
      call.error = thrown
      call.state = "ends-at-drain"
      raw?.refuse(thrown)
      // A cursor that throws as it starts leaves pg waiting for the server.
      if (raw?.streams && !this.request) this.skipRequest()
      return process.nextTick(() => this.endCall(call))
    }
    if (call.state !== "starting") return process.nextTick(() => this.endCall(call))
    const hasQueuedAll = this.isBusy && !this.overridesQuery
    if (hasQueuedAll) call.requestsLeft = countQueued(this.client) + (this.request ? 0 : 1)
    const endsWithDrain = hasQueuedAll || (raw && !raw.whenAnswered)
    call.state = endsWithDrain ? "ends-at-drain" : "awaiting-answer"
    if (!endsWithDrain) raw?.whenAnswered!(answered)
  }

  /** 2. Collects what pg writes, until that is a whole request, or the opening of a cursor. */
  private onMessage(message: Buffer): void {
    const type = message[0]
    if (type === Sent.terminate) return this.pipeline.write(message)
    if (this.request) return typeof this.request === "object" ? this.request.write(message) : undefined
    // A cursor that has failed is being closed late. It sends no Sync, yet waits for a ReadyForQuery.
    if (this.written.length === 0 && closesPortal(message)) return this.skipRequest()
    this.isBusy = true
    this.written.push(message)
    if (type === Sent.sync || type === Sent.query || type === Sent.flush) this.sendRequest()
  }

  /** 3. Hands it to the planner, with the terms of the call that it belongs to. */
  private sendRequest(): void {
    const { call, written, named } = this
    const first = written[0]!
    // pg could not serialise a value, and has written Close and Sync with no Execute.
    const isBrokenOff = written.at(-2)?.[0] === Sent.close && !written.some(([type]) => type === Sent.execute)
    if (isBrokenOff) return this.skipRequest()
    if (call?.timeout) return this.skipRequest(call.timeout)
    if (call ? call.requestsLeft-- <= 0 : !this.ownSetUp) return this.skipRequest(new Error(NOT_A_BORROWERS))
    const name = nameIn(written)
    if (name) named.note(name, first)
    const hasText = first[0] === Sent.query || first[0] === Sent.parse
    const text = hasText ? textOf(first) : (named.textOf(name) ?? "")
    const statement = call ? this.statementOf(call.statement, text) : { text, internal: true }
    if (!call) this.ownSetUp!.push(statement)
    const traits = statement.text === call?.statement.text ? call.traits : this.classify(statement.text)
    this.written = []
    this.request = new ClientRequest(statement, traits, written, this.parts, call?.rowReader)
    if (statement.forwarded) imitate(this.request, this.planner, this.pipeline, this.classify)
    else this.planner.send(this.request)
  }

  /** A tracer may add a comment to the caller's text, or send a statement of its own first. So may a subclass. */
  private statementOf(given: Statement, text: string): Statement {
    // The text of several statements in one request begins with that of the first.
    const isSame = text === given.text || (given.makeQuery !== undefined && given.text.startsWith(text))
    if (isSame && !this.overridesQuery) return given
    if (isSame || text.includes(given.text))
      return { ...given, text, serves: given.serves ?? given, last: given.last === true && !this.overridesQuery }
    return { text, settings: given.settings, readOnly: given.readOnly === true, pins: true }
  }

  /** Sends none of what pg has written. pg waits for a ReadyForQuery all the same, so the server is asked for one. */
  private skipRequest(error?: Error): void {
    const [first] = this.written.splice(0)
    const name = first && nameIn([first])
    if (name) this.named.note(name, first)
    this.isBusy = true
    this.request = "skipped"
    this.pipeline.sync(() => {
      if (error) this.stream.deliver(errorResponse(error))
      this.endRequest(error)
    })
  }

  /** 4. The pool's own steps have ended too, so pg gets the ReadyForQuery, and answers its caller. */
  private endRequest(error: Error | undefined): void {
    // pg has had a copy of it, which has lost its class.
    if (error && this.call) this.call.error = error
    this.request = undefined
    this.stream.deliver(this.pipeline.ready)
  }

  private onDrain(): void {
    this.isBusy = false
    if (this.call) this.endCall(this.call)
  }

  /** 5. The session may start its next statement. */
  private endCall(call: Call): void {
    if (call !== this.call || call.state !== "ends-at-drain" || this.isBusy) return
    this.call = undefined
    call.done(call.error, call.result)
  }

  /** The running statement goes on, but its caller has this for an answer. */
  answerEarly(error: Error): void {
    const { call, request } = this
    if (call) call.timeout = error
    if (typeof request === "object") process.nextTick(() => request === this.request && request.answerEarly(error))
  }
}
