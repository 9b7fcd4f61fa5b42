import type mysql from "mysql2"
import { property } from "../../diagnostics/words.js"
import type { Done, Statement, WireEvents } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { closedByServer } from "../errors.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { explainInSandbox } from "../sandbox/MysqlImitator.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"
import type { TransactionTracker } from "../statements/TransactionTracker.js"
import { commandsFor, unprepareIfLong } from "./commands.js"
import { type Command, failCommand, hasCallback, socketOf, startTimeout } from "./internals.js"
import { watchErrors, whenNoCommand } from "./internals.js"
import type { RawStatement } from "./rawCall.js"
import type { MysqlResult } from "./results.js"

/** ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE */
const readOnlyErrors = new Set<unknown>([1290, 1792, 1836])

const NO_RESULT: MysqlResult = { result: undefined, fields: undefined }

/** Its caller has given neither a callback nor an error listener. The one listener is that of `watchErrors`. */
const ignoresErrors = (command: Command): boolean => !hasCallback(command) && command.listenerCount("error") === 1

/** Runs statements on mysql2's client, and tells their callers how they, or the connection, have ended. */
export class MysqlClient {
  /** `failed` once the client has emitted a fatal error. */
  private state: "open" | "closed-by-server" | "failed" = "open"
  /** The command whose caller must be told if the connection dies. */
  private running: Command | undefined = undefined

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    private readonly planner: StatementPlanner,
    private readonly transaction: TransactionTracker,
    private readonly events: WireEvents
  ) {
    client.on("error", (error) => {
      if (error.fatal) this.state = "failed"
      this.died(error)
    })
    client.on("end", () => {
      if (this.state === "open") this.state = "closed-by-server"
      this.died(closedByServer())
    })
  }

  run(statement: Statement, traits: Traits, done: Done<MysqlResult>): void {
    const { client, transaction, events } = this
    let failure: unknown
    let result = NO_RESULT
    let commands: ReadonlyArray<Command>
    try {
      transaction.admit(statement, traits)
      commands =
        (statement as Partial<RawStatement>).commands ??
        commandsFor(client, statement, (_, value, fields) => (result = { result: value, fields }))
    } catch (error) {
      statement.raw?.refuse(error)
      return process.nextTick(done, error)
    }
    statement.raw?.start()
    transaction.noteStart(traits)

    const last = commands.at(-1)!
    const isRawSetUp = events.settingUp && statement.raw !== undefined
    const onError = (error: unknown): void => {
      failure ??= error
      if (statement.forwarded) explainInSandbox(error)
      events.noteError(error)
      // This cannot wait for `finish`: a raw call gets its error before the cleaning behind it has been answered.
      if (readOnlyErrors.has(property(error, "errno"))) events.server.refusedWrite()
      // A set-up that ignores its error would go on, and every loan would lack what it was to set.
      if (!property(error, "fatal") && !(isRawSetUp && ignoresErrors(last))) return
      this.running = undefined
      this.died(error)
    }
    for (const command of commands) watchErrors(command, onError)
    this.watchResults(last, statement.onRow)
    if (last.timeout) startTimeout(last)

    const finish = (): void => {
      this.running = undefined
      unprepareIfLong(client, statement)
      this.planner.noteEnd(failure !== undefined)
      if (failure) this.finishFailed(statement, traits, failure, done)
      else done(undefined, result)
    }
    // When a command ends, mysql2 is in the middle of a packet. It calls back with the result on the next tick.
    const outgoing = { statement, traits, commands, done: () => process.nextTick(finish) }
    this.running = last
    whenNoCommand(client, () => this.planner.send(outgoing))
  }

  /** The client's own `destroy` would wait for the server, and leave a running query without an answer. */
  destroy(error: Error): void {
    // The client emits this error. So it gets none if it has failed already, and mysql2's usual one if the server closed first.
    const emitted = this.state === "open" ? error : this.state === "closed-by-server" ? closedByServer() : undefined
    socketOf(this.client).destroy(emitted)
    this.died(error)
  }

  /** Passes rows to `onRow`, and the status flags of OK packets to the pipeline, which cannot tell those from rows. */
  private watchResults(command: Command, onRow: Statement["onRow"]): void {
    // A command with a callback collects its rows, and so emits `result` only for an OK packet.
    let isOkPacket = true
    if (!hasCallback(command)) command.on("fields", (fields) => (isOkPacket = fields === undefined))
    command.on("result", (packet: mysql.ResultSetHeader) => {
      onRow?.(packet)
      if (!isOkPacket) return
      this.pipeline.noteStatus(packet.serverStatus)
      this.transaction.noteWrite()
    })
  }

  /** An error says neither whether the transaction survived, nor whether the connection did. So the server is asked. */
  private finishFailed(statement: Statement, traits: Traits, error: unknown, done: Done<MysqlResult>): void {
    this.pipeline.refreshStatus(() => {
      const ended = this.transaction.noteFailure(traits)
      done(ended && !statement.raw ? ended.explain(error) : error)
    })
  }

  private died(error: unknown): void {
    const { running } = this
    this.running = undefined
    this.events.died(error)
    // A stream that its borrower left behind may have no error listener, and would throw.
    if (running && (hasCallback(running) || this.events.lent)) failCommand(running, error)
  }
}
