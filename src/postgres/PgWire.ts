import type { Socket } from "node:net"
import { TLSSocket } from "node:tls"
import pg from "pg"
import type { Endpoint } from "../options/target.js"
import type { Ask, Done, Link, Run, Seat, ServerState, Statement, Terms, TextRow } from "../session/Wire.js"
import type { Wire, WireContext, WireEvents } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { keepGiven, keepSetUp } from "./baseline.js"
import { requestCancel } from "./cancel.js"
import { Carriage } from "./Carriage.js"
import type { Catalog } from "./Catalog.js"
import { UNBOUND, watchChannelBinding } from "./channelBinding.js"
import { Cleaner, type CleanerEvents } from "./Cleaner.js"
import { Conductor } from "./Conductor.js"
import { configFor } from "./dial.js"
import { READ_ONLY_TRANSACTION } from "./frame.js"
import { Handover } from "./Handover.js"
import { giveQuery, internalsOf, isCursor, isReading, type Protocol, type QueryLike } from "./internals.js"
import { endCursor, READ_TIMEOUT, type Submittable, takeQueries } from "./internals.js"
import { Packets } from "./Packets.js"
import { holdQuery, queryMade, type RawQuery } from "./rawQuery.js"
import { Unanswered } from "./Unanswered.js"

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

const asText = { getTypeParser: () => String } as pg.CustomTypesConfig

export const lastResult = (result: PgResult): pg.QueryResult => (Array.isArray(result) ? result.at(-1)! : result)

const rolledBack = (): Error =>
  Object.assign(new Error("COMMIT became a rollback, because a statement in the transaction had failed"), {
    code: "25P02"
  })

/** A pg client, with the pool's packets slipped in between it and its socket. */
export class PgWire implements Wire<pg.Client, PgResult> {
  readonly client: pg.Client
  readonly present = lastResult
  isConsole = false
  private readonly protocol: Protocol
  private readonly packets: Packets
  private readonly conductor: Conductor
  private readonly handover: Handover
  private readonly carriage: Carriage
  private readonly unanswered: Unanswered
  private readonly lacksBinding: ((event: string, message: unknown) => boolean) | undefined
  private cleaner: Cleaner | undefined = undefined
  private channels: ReadonlyArray<string> = []
  private cursor: QueryLike | undefined = undefined
  /** The queries that pg has made of the running statement, and has yet to be given. */
  private held: Array<Submittable> = []
  private lastError: unknown = undefined
  private standby = false
  private pid: string | undefined = undefined

  constructor(
    private readonly config: PgConfig,
    endpoint: Endpoint,
    private readonly events: WireEvents,
    private readonly context: WireContext,
    private readonly catalog: Catalog
  ) {
    const client = (this.client = new (config.Client ?? pg.Client)(configFor(config, endpoint)))
    this.protocol = internalsOf(client).connection
    if (!this.protocol) throw new Error("option Client must extend pg's own Client; pg-native's cannot be cleaned")
    this.packets = new Packets(this.protocol, (event, message, isPgs) => this.watch(event, message, isPgs))
    this.handover = new Handover(client, this.packets)
    this.unanswered = new Unanswered(client)
    this.carriage = new Carriage(client, this.handover, catalog, (statement, callback) =>
      this.unanswered.add((answer) => this.query(statement, answer), callback)
    )
    this.conductor = new Conductor(this.packets, context, events, (error) => this.fail(error))
    if (config.requireChannelBinding) this.lacksBinding = watchChannelBinding(() => this.socket instanceof TLSSocket)
    // A server that ends a session says why first, which is worth more than pg's "terminated unexpectedly".
    client.on("error", (error) => events.died(this.lastError ?? error))
    client.on("end", () => {
      const error = new Error("the connection has ended")
      events.died(error)
      this.unanswered.end()
      for (const query of this.held.splice(0)) query.handleError(this.lastError ?? error, this.protocol)
      if (this.cursor) endCursor(this.cursor, this.lastError ?? error, this.packets.deliver)
    })
  }

  get socket(): Socket {
    return this.protocol.stream
  }

  get sessionId(): string {
    return String(internalsOf(this.client).processID)
  }

  get link(): Link {
    return this.conductor.link
  }

  get transaction(): "none" | "open" {
    return this.conductor.transaction === "none" ? "none" : "open"
  }

  get paused(): boolean {
    return this.cursor !== undefined && !isReading(this.cursor)
  }

  get progress(): number {
    return this.socket.bytesRead + this.socket.bytesWritten
  }

  get dirty(): boolean {
    return this.cleaner?.dirty ?? false
  }

  get cleaning(): boolean {
    return !this.packets.idle
  }

  get canCarry(): boolean {
    return this.cleaner?.settings !== undefined && !this.carriage.refused && !internalsOf(this.client).pipeline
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
    const { client } = this
    const { raw, seats, internal, text, values } = statement
    if (seats) return this.carry(seats, traits, done)
    let outcome: { readonly error: unknown; readonly result: PgResult } | undefined
    const answer = (error: unknown, result: PgResult): void => void (outcome ??= { error, result })
    const refuse = (thrown: unknown): void => {
      const error = thrown ?? outcome?.error ?? new Error("pg did not send the statement")
      raw?.refuse(error)
      done(error)
    }
    try {
      this.held = internal
        ? [new (internalsOf(client).constructor.Query)({ text, rowMode: "array", types: asText }, values, answer)]
        : takeQueries(client, () => (raw ? raw.start() : this.query(statement, answer)))
    } catch (thrown) {
      return process.nextTick(refuse, thrown)
    }
    // Instrumentation may have put statements of its own ahead, such as one that names the trace.
    const next = (): void => {
      if (this.held.length <= 1)
        return this.submit(statement, traits, (error) => done(outcome?.error ?? error, outcome?.result), refuse)
      const ahead = { text: String(this.held[0]!.text), pins: true }
      this.submit(ahead, this.context.classify(ahead.text), next, next)
    }
    next()
  }

  /** Has pg write the first query that is held, and read its replies. */
  private submit(statement: Statement, traits: Traits, done: Done<never>, refuse: (thrown: unknown) => void): void {
    const { conductor, handover } = this
    const doomed = traits.commits && conductor.transaction === "failed"
    const start = (): void => {
      const query = this.held.shift()
      if (query) giveQuery(this.client, query)
    }
    const finish = (error: Error | undefined, told: boolean): void => {
      const failure = error ?? (doomed ? rolledBack() : undefined)
      this.cursor = undefined
      if (error) handover.failed(statement)
      try {
        // A stream that the server never came to is still held, and pg knows nothing of it.
        if (statement.raw?.streams && this.held[0]) this.held.shift()!.handleError(failure, this.protocol)
        else handover.end(error && told ? undefined : failure)
      } finally {
        done(failure)
      }
    }
    if (statement.raw?.streams) {
      const { query } = statement as RawQuery
      if (isCursor(query)) this.cursor = query
      return conductor.send({ statement, traits, start, done: finish })
    }
    const written = (messages: ReadonlyArray<Buffer>): void =>
      conductor.send({
        statement,
        traits,
        messages: (discarded) => handover.complete(messages, statement, discarded),
        done: finish
      })
    handover.begin(start, written, refuse)
  }

  private carry(seats: ReadonlyArray<Seat>, traits: Traits, done: Done<PgResult>): void {
    const reads = this.carriage.load(seats, this.cleaner!.settings!, this.link === "direct")
    const arrive = (error?: Error): void => (this.unanswered.end(), done(error))
    if (reads) this.conductor.sendReads(reads, traits, arrive)
    else process.nextTick(arrive)
  }

  beginLater(terms: Terms): void {
    this.conductor.beginLater(terms)
  }

  textRows(result: PgResult): ReadonlyArray<TextRow> {
    return lastResult(result).rows as Array<TextRow>
  }

  call(method: string, args: Array<unknown>): unknown {
    const { client, events } = this
    if (method === "query") return holdQuery(client, args, (statement) => events.enqueueRaw(statement))
    // What a set-up does to the client is meant to last.
    if (method === "setTypeParser" && !events.settingUp) events.spoil()
    const result: unknown = Reflect.apply(Reflect.get(client, method) as () => unknown, client, args)
    if (method === "end") events.died(new Error("the borrower ended the connection"))
    return result
  }

  async readState(ask: Ask): Promise<ServerState> {
    if (this.isConsole) return ask("SHOW VERSION").then(() => ({ readOnly: false, standby: false }))
    const sql = "SELECT current_setting('transaction_read_only'), pg_is_in_recovery(), inet_client_port()"
    const [readOnly, standby, port] = await ask(sql)
    return { readOnly: readOnly === "on", standby: standby === "t", relayed: port !== String(this.socket.localPort) }
  }

  async adopt(run: Run, link: Link, setUp: ReadonlyArray<Statement>): Promise<void> {
    if (this.context.reset === "never" || this.isConsole) return this.conductor.use(link, undefined)
    if (this.cleaner) {
      this.channels = await keepSetUp(run, this.cleaner, setUp, this.context, link)
      this.conductor.endLoan()
      this.cleaner.owe()
      await this.clean()
      return
    }
    const events: CleanerEvents = {
      deallocated: () => {
        this.protocol.parsedStatements = {}
        this.carriage.deallocated()
      },
      ranIn: (pid) => this.ranIn(pid)
    }
    const cleaner = new Cleaner(this.context, this.catalog, events, link === "routed")
    await keepGiven(run, cleaner)
    this.conductor.use(link, (this.cleaner = cleaner))
    // The first statement takes one along, and with it the look at the catalog that the next one needs.
    cleaner.owe()
  }

  endLoan(): boolean {
    return this.conductor.endLoan()
  }

  cleanUnwatched(): void {
    if (this.cleaner?.owed && this.packets.idle) this.conductor.clean((error) => error && this.fail(error))
  }

  clean(): Promise<boolean> {
    return new Promise((resolve, reject) => {
      const closed = (): void => reject(this.lastError ?? new Error("the connection has ended"))
      this.socket.once("close", closed)
      this.conductor.clean((error) => (this.socket.off("close", closed), error ? reject(error) : resolve(false)))
    })
  }

  end(): void {
    this.client.end(() => {})
  }

  destroy(error: Error): void {
    // A socket that pg has not begun to connect has no listener yet.
    this.socket.on("error", () => {}).destroy(error)
  }

  private query(statement: Statement, callback: (error: unknown, result: PgResult) => void): void {
    const { text } = statement
    const config = statement.rowsAsArrays ? { text, rowMode: "array" } : text
    // No pg.Query: instrumentation that adds a comment copies its fields, and not all of them say what they were given.
    if (statement.makeQuery) queryMade(this.client, statement, callback)
    else this.client.query(config as string, statement.values as Array<unknown>, callback)
  }

  /** Ends the connection before the running statement has reached the server's session. */
  private fail(error: Error): void {
    this.events.died(error, false)
    this.destroy(error)
  }

  /** A proxy that moves us to another session is a transaction pooler, whatever it seemed at first. */
  private ranIn(pid: string): void {
    if (pid !== (this.pid ??= pid) && this.link === "proxied") this.conductor.use("shared", this.cleaner)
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
        if (this.events.rawIsOverdue && message.code === "57014") message.message = READ_TIMEOUT
        if (message.code === READ_ONLY_TRANSACTION) this.events.server.refusedWrite()
        return false
      case "readyForQuery":
        this.lastError = undefined
        return false
      case "parameterStatus":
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
