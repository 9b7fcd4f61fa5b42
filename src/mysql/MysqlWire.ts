import type { Socket } from "node:net"
import type mysql from "mysql2"
import type { Endpoint } from "../options/target.js"
import type { Imitator, Send } from "../session/sandbox/Imitator.js"
import type { Ask, Done, Link, Run, ServerState } from "../session/Wire.js"
import type { Statement, TextRow, Wire, WireContext, WireEvents } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { withoutVersionComments } from "./compat/commands.js"
import { isCompressed, socketOf } from "./compat/internals.js"
import { MysqlClient } from "./compat/MysqlClient.js"
import { rawCall } from "./compat/rawCall.js"
import { type MysqlResult, present } from "./compat/results.js"
import { openClient } from "./connect/openClient.js"
import { Pipeline } from "./protocol/Pipeline.js"
import { allowsProofs, mostPrepared } from "./proofs/conditions.js"
import { type KeyedTables, keyedTablesOf } from "./proofs/KeyedTables.js"
import { Prover } from "./proofs/Prover.js"
import { ROLE_COLUMN } from "./reset/baseline.js"
import { Cleaner } from "./reset/Cleaner.js"
import { HiddenChanges } from "./reset/HiddenChanges.js"
import { keepSetUp } from "./reset/keepSetUp.js"
import { MysqlImitator } from "./sandbox/MysqlImitator.js"
import { StatementPlanner } from "./statements/StatementPlanner.js"
import { TransactionTracker } from "./statements/TransactionTracker.js"

/** A reset keeps the texts that the profiler has recorded, and behind a proxy nothing restores the resource group. */
const outlastsReset = /profiling|resource\s+group/i

const STATE_SQL = `SELECT @@global.read_only, @@innodb_read_only, DATABASE() ${ROLE_COLUMN}`

/** One connection to MySQL or MariaDB. It joins the parts: mysql2's client, the planner, the cleaner and the pipeline. */
export class MysqlWire implements Wire<mysql.Connection, MysqlResult> {
  readonly client: mysql.Connection
  readonly present = present
  #link: Link = "proxied"
  private readonly pipeline: Pipeline
  private readonly planner: StatementPlanner
  private readonly tracker: TransactionTracker
  private readonly mysqlClient: MysqlClient
  private readonly hiddenChanges: HiddenChanges
  private readonly tables: KeyedTables
  private cleaner: Cleaner | undefined = undefined
  private prover: Prover | undefined = undefined
  /** The tables that this connection looks up before it is lent again. */
  private lookup: ReadonlyArray<string> | undefined = undefined

  constructor(
    config: mysql.ConnectionOptions,
    endpoint: Endpoint,
    private readonly events: WireEvents,
    private readonly context: WireContext
  ) {
    const client = (this.client = openClient(config, endpoint))
    const pipeline = (this.pipeline = new Pipeline(client, (error) => this.destroy(error)))
    this.planner = new StatementPlanner(client, pipeline, (error) => {
      events.died(error, false)
      this.destroy(error)
    })
    this.tracker = new TransactionTracker(pipeline)
    this.mysqlClient = new MysqlClient(client, pipeline, this.planner, this.tracker, events)
    this.hiddenChanges = new HiddenChanges(pipeline)
    this.tables = keyedTablesOf(context)
  }

  // Opening and closing.

  connect(): Promise<void> {
    return new Promise((resolve, reject) => this.client.connect((error) => (error ? reject(error) : resolve())))
  }

  end(): void {
    this.client.end()
  }

  destroy(error: Error): void {
    this.mysqlClient.destroy(error)
  }

  // Statements.

  send(statement: Statement, traits: Traits, done: Done<MysqlResult>): void {
    const { mysqlClient, events } = this
    if (statement.internal) {
      const avoidsPinning = this.context.reset === "never"
      return mysqlClient.run(avoidsPinning ? withoutVersionComments(this.client, statement) : statement, traits, done)
    }
    if (events.settingUp)
      return mysqlClient.run(statement, traits, this.cleaner ? this.hiddenChanges.watch(statement, traits, done) : done)
    if (traits.verb === "set" && outlastsReset.test(statement.text)) events.closeAfterLoan()
    mysqlClient.run(statement, traits, done)
  }

  call(method: string, args: Array<unknown>, guard: mysql.Connection, events: WireEvents): unknown {
    return rawCall(this.client, events, method, args, guard)
  }

  imitator(send: Send): Imitator {
    return new MysqlImitator(send as Send<MysqlResult>)
  }

  textRows({ result }: MysqlResult): ReadonlyArray<TextRow> {
    return Array.isArray(result) ? (result as Array<TextRow>) : []
  }

  setPaused(paused: boolean): void {
    if (paused) this.client.pause()
    else if (this.paused) this.client.resume()
  }

  // The session's state, and its cleaning.

  async readState(ask: Ask): Promise<ServerState> {
    const row = await ask(STATE_SQL)
    const readOnly = row.slice(0, 2).some((flag) => flag !== "0" && flag !== "OFF")
    return { readOnly, standby: readOnly, fingerprint: JSON.stringify(row.slice(2)) }
  }

  async adopt(run: Run, link: Link, setUp: ReadonlyArray<Statement>): Promise<void> {
    const { client, pipeline, hiddenChanges } = this
    const { reset, classify } = this.context
    this.#link = link
    if (reset === "never") return
    // Not every proxy takes commands ahead of the replies to earlier ones.
    const canPipeline = link === "direct" && !isCompressed(client)
    const cleaner = (this.cleaner ??= new Cleaner(client, pipeline, classify, canPipeline))
    const variables = await keepSetUp({ run, client, pipeline, cleaner, classify, link }, setUp, hiddenChanges)
    const proves = reset === "auto" && cleaner.isQuick && allowsProofs(variables)
    this.prover = proves
      ? new Prover(client, pipeline, cleaner, this.events, this.tables, mostPrepared(variables))
      : undefined
    this.planner.use(cleaner, this.prover)
  }

  endLoan(): boolean {
    const { cleaner } = this
    this.tracker.endLoan()
    this.prover?.endLoan()
    cleaner?.endLoan()
    if (this.transaction !== "none" || (cleaner?.owed && !cleaner.isQuick)) return false
    if (this.prover) this.lookup ??= this.tables.claimLookup()
    return !this.lookup
  }

  cleanInBackground(): void {
    this.planner.cleanInBackground()
  }

  async clean(run: Run): Promise<boolean> {
    const { cleaner, lookup } = this
    if (!cleaner) return run({ text: "ROLLBACK" }).then(() => false)
    this.lookup = undefined
    // A reset rolls back, too.
    const needsCheck = (!lookup || cleaner.dirty) && (await cleaner.clean(run))
    if (lookup) await this.tables.lookUp(lookup, run)
    return needsCheck
  }

  // What the session reads.

  get socket(): Socket {
    return socketOf(this.client)
  }

  get sessionId(): string {
    return String(this.client.threadId)
  }

  get link(): Link {
    return this.#link
  }

  get transaction(): "none" | "open" | "unknown" {
    return this.tracker.state
  }

  get hasCommittedPart(): boolean {
    return this.tracker.hasCommittedPart
  }

  get paused(): boolean {
    return this.socket.isPaused()
  }

  /** It counts packets and not bytes, because mysql2 may have read a whole result that it hands out row by row. */
  get progress(): number {
    return this.pipeline.packets
  }

  get dirty(): boolean {
    return this.cleaner?.dirty ?? false
  }

  get cleaning(): boolean {
    return !this.pipeline.idle
  }
}
