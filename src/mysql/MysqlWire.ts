import { connect, type Socket } from "node:net"
import mysql from "mysql2"
import { property } from "../diagnostics/words.js"
import type { Endpoint } from "../options/target.js"
import type { Ask, Done, Link, Run, ServerState } from "../session/Wire.js"
import type { Statement, TextRow, Wire, WireContext, WireEvents } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { ROLE_COLUMN } from "./reset/baseline.js"
import { Cleaner } from "./reset/Cleaner.js"
import { StatementPlanner } from "./statements/StatementPlanner.js"
import { EndedTransaction } from "./statements/EndedTransaction.js"
import {
  collectCommands,
  type Command,
  divertPrepared,
  internalsOf,
  makeQuery,
  nameHostForTls
} from "./compat/internals.js"
import { startCommand, startTimeout } from "./compat/internals.js"
import { AUTOCOMMIT, IN_TRANSACTION, Pipeline, PING, STATE_CHANGED } from "./protocol/Pipeline.js"
import { changesData } from "./reset/repeats.js"
import { type MysqlResult, present } from "./compat/results.js"

interface RawStatement extends Statement {
  readonly commands: ReadonlyArray<Command>
}

/** ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE */
const readOnlyErrors = new Set<unknown>([1290, 1792, 1836])
const asText = {
  rowsAsArray: true,
  nestTables: false,
  namedPlaceholders: false,
  typeCast: (field: mysql.TypeCastField): string | null => field.string("utf8")
}
const controlTexts: Record<string, string> = {
  beginTransaction: "START TRANSACTION",
  commit: "COMMIT",
  rollback: "ROLLBACK"
}
/** These hand out a way round the guard, or undo the connection's set-up. */
const spoilers = new Set(["prepare", "changeUser", "reset", "createBinlogStream"])
/** A reset keeps the texts that the profiler has recorded, and behind a proxy nothing restores the resource group. */
const outlastsReset = /profiling|resource\s+group/i
const enders = new Set(["end", "destroy", "close"])
/** Client and server both keep the text of a prepared statement, so a longer one is closed after use. */
const LONGEST_KEPT = 10_000

const stateSql = `SELECT @@global.read_only, @@innodb_read_only, DATABASE() ${ROLE_COLUMN}`

/** As mysql2 would say it a moment later. Programs retry on these fields. */
const closedByServer = (): Error =>
  Object.assign(new Error("Connection lost: The server closed the connection."), {
    fatal: true,
    code: "PROTOCOL_CONNECTION_LOST"
  })

/** Gives a command an error that did not come from the server. mysql2 tells only callbacks, and a stream would wait. */
const failCommand = (command: Command, error: unknown): void => {
  if (command.onResult) command.onResult(error)
  else if (command.listenerCount("error") > 0) command.emit("error", error)
}

/** Hears of a command's errors, in whichever way it reports them, and lets it call back only once. */
const watchErrors = (command: Command, onError: (error: unknown) => void): void => {
  const { onResult } = command
  if (!onResult) return void command.prependListener("error", onError)
  let answered = false
  command.onResult = (error, ...results) => {
    if (answered) return
    answered = true
    if (error) onError(error)
    onResult.call(command, error, ...results)
  }
}

/** A mysql2 connection, with the pool's commands slipped in between it and its socket. */
export class MysqlWire implements Wire<mysql.Connection, MysqlResult> {
  readonly client: mysql.Connection
  readonly present = present
  #link: Link = "proxied"
  private readonly pipeline: Pipeline
  private cleaner: Cleaner | undefined = undefined
  private planner: StatementPlanner | undefined = undefined
  private ended: EndedTransaction | undefined = undefined
  /** The command that mysql2 has been given, until it ends. */
  private running: Command | undefined = undefined
  /** The open transaction has had a statement other than a read. */
  private hasWritten = false
  /** Set when the server has closed the connection. */
  private cause: Error | undefined = undefined
  /** The client's listeners have heard of a fatal error. */
  private hasFailed = false

  constructor(
    config: mysql.ConnectionOptions,
    { host, port, address }: Endpoint,
    private readonly events: WireEvents,
    private readonly context: WireContext
  ) {
    const stream = config.stream ?? (address && ((): Socket => connect({ host: address, port, noDelay: true })))
    const place = host.startsWith("/") ? { socketPath: host } : { host, port }
    this.client = mysql.createConnection({ ...config, ...place, ...(stream && { stream }) })
    if (config.ssl) nameHostForTls(this.client, host)
    this.pipeline = new Pipeline(this.client, () => this.cleaner?.noteChange())
    this.client.on("error", (error) => {
      this.hasFailed ||= error.fatal
      this.died(error)
    })
    this.client.on("end", () => this.died((this.cause = closedByServer())))
  }

  get socket(): Socket {
    return internalsOf(this.client).stream
  }

  get sessionId(): string {
    return String(this.client.threadId)
  }

  get link(): Link {
    return this.#link
  }

  get transaction(): "none" | "open" | "unknown" {
    const { status } = this.pipeline
    if (!(status & IN_TRANSACTION)) return this.ended ? "unknown" : "none"
    // With autocommit off, a mere read opens a transaction.
    return status & AUTOCOMMIT || this.hasWritten ? "open" : "unknown"
  }

  get paused(): boolean {
    return this.socket.isPaused()
  }

  /** Not bytes, since mysql2 may have read a whole result that it hands out row by row. */
  get progress(): number {
    return this.pipeline.replies
  }

  get dirty(): boolean {
    return this.cleaner?.dirty ?? false
  }

  get cleaning(): boolean {
    return !this.pipeline.idle
  }

  connect(): Promise<void> {
    return new Promise((resolve, reject) => this.client.connect((error) => (error ? reject(error) : resolve())))
  }

  send(statement: Statement, traits: Traits, done: Done<MysqlResult>): void {
    let failure: unknown
    let result: MysqlResult | undefined
    let commands: ReadonlyArray<Command>
    const refusal = statement.internal ? undefined : this.ended?.refusal(traits)
    if (traits.transaction !== "same") this.ended = undefined
    try {
      if (refusal) throw refusal
      commands =
        (statement as Partial<RawStatement>).commands ??
        this.commandsFor(statement, (error, value, fields) => (result = error ? undefined : { result: value, fields }))
    } catch (error) {
      statement.raw?.refuse(error)
      return process.nextTick(done, error)
    }
    statement.raw?.start()
    if (traits.verb === "set" && !statement.internal && !this.events.settingUp && outlastsReset.test(statement.text))
      this.events.spoil()
    const last = commands.at(-1)!
    const wasOpen = (this.pipeline.status & IN_TRANSACTION) !== 0
    // A write with RETURNING ends as a read does.
    this.hasWritten = (this.hasWritten && wasOpen) || changesData.has(traits.verb)
    const onError = (error: unknown): void => {
      failure ??= error
      // At once: a raw call hears of its error before the cleaning behind it has been answered.
      if (readOnlyErrors.has(property(error, "errno"))) this.events.server.refusedWrite()
      // A set-up that does not hear of its failure would go on, and every loan would lack what it was to set.
      const isUnheard = outgoing.settingUp && statement.raw && !last.onResult && last.listenerCount("error") === 1
      if (!property(error, "fatal") && !isUnheard) return
      this.running = undefined
      this.died(error)
    }
    for (const command of commands) watchErrors(command, onError)
    this.watchStatus(last, statement.onRow)
    if (last.timeout) startTimeout(last)

    const finish = (): void => {
      this.running = undefined
      if (statement.prepare && statement.text.length > LONGEST_KEPT)
        this.client.unprepare(optionsOf(statement) as never)
      const succeed = (): void => done(undefined, result ?? { result: undefined, fields: undefined })
      if (!failure) return outgoing.settingUp && this.cleaner?.isWatching ? this.askForChange(succeed) : succeed()
      this.afterError(() => {
        const lost = wasOpen && !(this.pipeline.status & IN_TRANSACTION) && traits.transaction === "same"
        if (lost) this.ended = new EndedTransaction(traits)
        done(lost && !statement.raw ? this.ended!.explain(failure) : failure)
      })
    }
    // mysql2 calls back on the tick after a command ends, and is in the middle of a packet until then.
    const outgoing = {
      statement,
      traits,
      commands,
      settingUp: this.events.settingUp,
      done: () => process.nextTick(finish)
    }
    this.running = last
    this.pipeline.whenFree(() => {
      if (this.planner) return this.planner.send(outgoing)
      last.once("end", outgoing.done)
      for (const command of commands) startCommand(this.client, command, statement.internal)
    })
  }

  textRows({ result }: MysqlResult): ReadonlyArray<TextRow> {
    return Array.isArray(result) ? (result as Array<TextRow>) : []
  }

  setPaused(paused: boolean): void {
    if (paused) this.client.pause()
    else if (this.paused) this.client.resume()
  }

  call(method: string, args: Array<unknown>, guard: mysql.Connection): unknown {
    const { client, events } = this
    if (spoilers.has(method)) events.spoil()
    // The promise wrapper keeps its `this`, which must be the guard.
    const call = (): unknown =>
      Reflect.apply(Reflect.get(client, method) as () => unknown, method === "promise" ? guard : client, args)
    if (enders.has(method) || method === "unprepare" || method === "resume") {
      const returned = call()
      if (enders.has(method)) events.died(new Error("the borrower ended the connection"))
      return returned
    }
    // Read first, since mysql2 writes the values into a query that it is given.
    const text = controlTexts[method] ?? (typeof args[0] === "string" ? args[0] : property(args[0], "sql"))
    const [returned, commands] = collectCommands(client, call)
    if (commands.length === 0) return returned
    const values = (typeof args[1] === "function" ? undefined : args[1]) ?? property(args[0], "values")
    if (method === "prepare")
      divertPrepared(commands[0]!, { trace: client.config.trace }, (command) =>
        this.enqueue([command], text, undefined)
      )
    this.enqueue(commands, text, values)
    return returned
  }

  async readState(ask: Ask): Promise<ServerState> {
    const row = await ask(stateSql)
    const readOnly = row.slice(0, 2).some((flag) => flag !== "0" && flag !== "OFF")
    return { readOnly, standby: readOnly, fingerprint: JSON.stringify(row.slice(2)) }
  }

  async adopt(run: Run, link: Link, setUp: ReadonlyArray<Statement>): Promise<void> {
    const { client, pipeline } = this
    this.#link = link
    if (this.context.reset === "never") return
    // Not every proxy takes commands ahead of the replies to earlier ones.
    const pipelines = link === "direct" && !internalsOf(client).config.compress
    const cleaner = (this.cleaner ??= new Cleaner(client, pipeline, this.context, link, pipelines))
    await cleaner.adopt(run, setUp)
    this.planner ??= new StatementPlanner(client, pipeline, cleaner, (error, sent = false) => {
      this.events.died(error, sent)
      this.destroy(error)
    })
  }

  endLoan(): boolean {
    const { cleaner } = this
    this.ended = undefined
    cleaner?.endLoan()
    return this.transaction === "none" && (!cleaner?.owed || cleaner.isQuick)
  }

  cleanUnwatched(): void {
    this.planner?.cleanUnwatched()
  }

  clean(run: Run): Promise<boolean> {
    const { cleaner } = this
    // A reset rolls back, too.
    return cleaner ? cleaner.clean(run) : run({ text: "ROLLBACK" }).then(() => false)
  }

  end(): void {
    this.client.end()
  }

  destroy(error: Error): void {
    // The client's own destroy() waits for the server, and leaves a running query without an answer.
    // Its listeners hear of this error, so where the server went first it is the one that mysql2 would give.
    this.socket.destroy(this.hasFailed ? undefined : (this.cause ?? error))
    this.died(error)
  }

  private enqueue(commands: ReadonlyArray<Command>, text: unknown, values: unknown): void {
    let started = false
    const refuse = (error: unknown): void => {
      if (!started && property(error, "reason") === "connection-lost") Object.assign(error as object, { fatal: true })
      if (!started) process.nextTick(failCommand, commands.at(-1), error)
      started = true
    }
    const statement: RawStatement = {
      commands,
      text: typeof text === "string" ? text : "",
      values: values as Array<unknown> | undefined,
      raw: { start: () => (started = true), refuse, streams: !commands.at(-1)!.onResult }
    }
    this.events.enqueueRaw(statement)
  }

  private commandsFor(statement: Statement, callback: NonNullable<Command["onResult"]>): Array<Command> {
    const { client } = this
    const options = optionsOf(statement)
    const values = (statement.values ?? []) as Array<never>
    if (statement.internal && this.context.reset === "never") options.sql = this.withoutVersionComments(options.sql)
    if (statement.internal && !statement.values) return [makeQuery(options, callback)]
    return collectCommands(client, () => {
      if (statement.onRow) client.query(options, values)
      else if (statement.prepare) client.execute(options, values, callback)
      else client.query(options, values, callback)
    })[1]
  }

  /** RDS Proxy pins a session at a comment that some servers execute. The handshake says whether this one would. */
  private withoutVersionComments(sql: string): string {
    const { serverVersion } = internalsOf(this.client)._handshakePacket
    const [major = 0, minor = 0, patch = 0] = serverVersion.split(".").map((part) => Number.parseInt(part))
    const executes = (since: string | undefined): boolean =>
      serverVersion.includes("MariaDB") ? !since : major * 10_000 + minor * 100 + patch >= Number(since)
    return sql.replace(/\/\*(?:M!|!(\d+)) (.*?) \*\//g, (_, since: string | undefined, code: string) =>
      executes(since) ? code : ""
    )
  }

  private watchStatus(command: Command, onRow: Statement["onRow"]): void {
    // A command with a callback keeps its rows, and so tells only of the packets that end a write.
    let isOkPacket = true
    if (!command.onResult) command.on("fields", (fields) => (isOkPacket = fields === undefined))
    command.on("result", (packet: mysql.ResultSetHeader) => {
      onRow?.(packet)
      if (!isOkPacket) return
      this.pipeline.noteStatus(packet.serverStatus)
      this.hasWritten = true
    })
  }

  /** Oracle's MySQL reports no change along with rows, but keeps it for its next OK packet. */
  private askForChange(next: () => void): void {
    const { pipeline } = this
    pipeline.whenFree(() =>
      pipeline.send(PING, (lost) => {
        if (lost) return this.destroy(lost)
        if (pipeline.status & STATE_CHANGED) this.cleaner!.noteChange()
        next()
      })
    )
  }

  /** An error says neither whether the transaction survived, nor whether the connection did. */
  private afterError(next: () => void): void {
    this.pipeline.whenFree(() => this.pipeline.send(PING, (lost) => (lost ? this.destroy(lost) : next())))
  }

  private died(error: unknown): void {
    const { running } = this
    this.running = undefined
    this.events.died(error)
    // A stream that was left behind at the release has nobody to tell, and would throw.
    if (running && (running.onResult || this.events.lent)) failCommand(running, error)
  }
}

const optionsOf = ({ text, internal, rowsAsArrays }: Statement): mysql.QueryOptions =>
  internal ? { sql: text, ...asText } : rowsAsArrays ? { sql: text, rowsAsArray: true } : { sql: text }
