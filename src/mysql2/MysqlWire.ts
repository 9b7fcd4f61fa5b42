import { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import { Effect } from "effect"
import mysql from "mysql2"
import { type Ask, property, type ServerState, type Statement } from "../driver/Wire.js"
import type { TextRow, Wire, WireEvents } from "../driver/Wire.js"
import type { QueryError } from "../QueryError.js"
import { type Command, socketOf } from "./internals.js"

/** The two results of mysql2's callback. */
export interface MysqlResult {
  readonly result: unknown
  readonly fields: unknown
}

type Done = (error: unknown, result?: MysqlResult) => void

const IN_TRANSACTION = 1
const AUTOCOMMIT = 2
/** ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE */
const readOnlyErrors = new Set<unknown>([1290, 1792, 1836])
const asText = {
  rowsAsArray: true,
  nestTables: false,
  typeCast: (field: mysql.TypeCastField): string | null => field.string("utf8")
}
const controlTexts: Record<string, string> = {
  beginTransaction: "START TRANSACTION",
  commit: "COMMIT",
  rollback: "ROLLBACK",
  ping: "SELECT 1"
}
const endsTransaction = /^\s*(commit|rollback(?!\s+(work\s+)?to)|begin|start)\b/i
const abortedError = (): Error =>
  new Error("the server ended this transaction after an earlier error; send ROLLBACK and start it again")
/** These hand out a way round the guard, or undo the connection's set-up. */
const spoilers = new Set(["prepare", "changeUser", "reset", "createBinlogStream"])

/** A reset returns these to the server's defaults, not to what the handshake or `init_connect` chose. */
const handshakeSettings = [
  "character_set_client",
  "character_set_results",
  "collation_connection",
  "sql_mode",
  "time_zone"
]
const stateSql = `SELECT @@global.read_only, @@innodb_read_only, ${handshakeSettings.map((name) => `@@${name}`).join(", ")},
  DATABASE() /*!80000 , CURRENT_ROLE() */ /*M! , CURRENT_ROLE() */`

export class MysqlWire implements Wire<mysql.Connection, MysqlResult> {
  readonly client: mysql.Connection
  /** From the last OK packet. Result sets and errors carry none that mysql2 shows. */
  private status = AUTOCOMMIT
  private statusIsCurrent = false
  /** An error, such as a deadlock, has ended the transaction. What follows would commit piece by piece. */
  private aborted = false
  private restoreSql: string | undefined = undefined
  private readonly commands = new Set<Command>()

  constructor(
    config: mysql.ConnectionOptions,
    private readonly events: WireEvents
  ) {
    this.client = mysql.createConnection(config)
    this.client.on("error", (error) => this.died(error))
    this.client.on("end", () => this.died(new Error("the server closed the connection")))
  }

  get socket(): Socket {
    return socketOf(this.client)
  }

  get sessionId(): string {
    return String(this.client.threadId)
  }

  get transaction(): "none" | "open" | "unknown" {
    if (this.statusIsCurrent && !this.aborted) return this.status & IN_TRANSACTION ? "open" : "none"
    return "unknown"
  }

  get paused(): boolean {
    return this.socket.isPaused()
  }

  get connect(): Effect.Effect<void, unknown> {
    return Effect.async<void, unknown>((resume) => {
      const finish = (error: unknown): void => resume(error ? Effect.fail(error) : Effect.void)
      this.client.connect((error) => (error ? finish(error) : this.refreshStatus(finish)))
    })
  }

  send(statement: Statement, done: Done): void {
    const { text: sql, onRow, internal } = statement
    const values = (statement.values ?? []) as Array<never>
    const options = { sql, ...(internal ? asText : statement.rowsAsArrays && { rowsAsArray: true }) }
    if (this.aborted) {
      this.aborted = !endsTransaction.test(sql)
      if (this.aborted || /^\s*commit/i.test(sql)) return process.nextTick(done, abortedError())
    }
    const wasOpen = this.transaction === "open"
    const finish = (error: unknown, result?: unknown, fields?: unknown): void => {
      if (!error) return done(undefined, { result, fields })
      if (!this.noteError(error)) return
      // An error says neither whether the transaction survived nor whether the connection did.
      this.refreshStatus((lost) => {
        if (lost) return this.died(error)
        this.aborted = wasOpen && !(this.status & IN_TRANSACTION) && !endsTransaction.test(sql)
        done(error)
      })
    }
    if (onRow) {
      let failure: unknown
      const command = this.watch(this.client.query(options, values), internal, onRow)
      command.on("error", (error) => (failure = error)).on("end", () => process.nextTick(finish, failure))
    } else {
      this.watch(
        statement.prepare ? this.client.execute(options, values, finish) : this.client.query(options, values, finish),
        internal
      )
    }
  }

  firstRow({ result }: MysqlResult): TextRow {
    return (Array.isArray(result) && (result[0] as TextRow | undefined)) || []
  }

  setPaused(paused: boolean): void {
    if (paused) this.client.pause()
    else if (this.paused) this.client.resume()
  }

  call(method: string, args: Array<unknown>, guard: mysql.Connection): unknown {
    const { client, events } = this
    const callback = args.at(-1)
    if (spoilers.has(method)) events.spoil()
    const isStatement = method === "query" || method === "execute" || Object.hasOwn(controlTexts, method)
    if (isStatement && typeof callback === "function") {
      args[args.length - 1] = (error: unknown, ...results: Array<unknown>): unknown => {
        if (error) this.noteError(error)
        return Reflect.apply(callback, undefined, [error, ...results])
      }
    }
    // The promise wrapper keeps its `this`, which must be the guard.
    const result: unknown = Reflect.apply(
      Reflect.get(client, method) as () => unknown,
      method === "promise" ? guard : client,
      args
    )
    if (method === "end" || method === "destroy" || method === "close")
      events.died(new Error("the borrower ended the connection"))
    if (!isStatement || !(result instanceof EventEmitter)) return result
    const text = controlTexts[method] ?? (typeof args[0] === "string" ? args[0] : property(args[0], "sql"))
    const values = (typeof args[1] === "function" ? undefined : args[1]) ?? property(args[0], "values")
    events.rawStarted(typeof text === "string" ? { text, values: values as Array<unknown> | undefined } : undefined)
    this.commands.add(result)
    return this.watch(result, false)
      .on("error", (error) => this.noteError(error))
      .once("end", () => this.commands.delete(result) && events.rawEnded())
  }

  readState(ask: Ask): Effect.Effect<ServerState, QueryError> {
    return Effect.map(ask(stateSql), (row) => {
      const settings = handshakeSettings.map((name, index) => `${name} = ${mysql.escape(row[index + 2])}`)
      this.restoreSql ??= `SET SESSION ${settings.join(", ")}`
      const readOnly = row.slice(0, 2).some((flag) => flag !== "0" && flag !== "OFF")
      return { readOnly, standby: readOnly, fingerprint: JSON.stringify(row.slice(2 + settings.length)) }
    })
  }

  wipe(ask: Ask): Effect.Effect<void, unknown> {
    const reset = Effect.async<void, unknown>((resume) => {
      this.client.reset((error) => resume(error ? Effect.fail(error) : Effect.void))
    })
    return Effect.asVoid(Effect.zipRight(reset, ask(this.restoreSql!)))
  }

  end(): void {
    this.client.end()
  }

  destroy(error: Error): void {
    // The client's own destroy() waits for the server, and leaves a running query without an answer.
    this.socket.destroy(error)
    this.died(error)
  }

  private watch(command: Command, internal: boolean | undefined, onRow?: (row: unknown) => void): Command {
    // With autocommit off, a mere read opens a transaction.
    if (!internal && !(this.status & (AUTOCOMMIT | IN_TRANSACTION))) this.statusIsCurrent = false
    let isOkPacket = false
    command.on("fields", (fields) => (isOkPacket = fields === undefined))
    return command.on("result", (packet: mysql.ResultSetHeader) => {
      if (!isOkPacket) return onRow?.(packet)
      this.status = packet.serverStatus
      this.statusIsCurrent = true
    })
  }

  private refreshStatus(done: (error: unknown) => void): void {
    this.watch(this.client.query("DO 0", done), true)
  }

  /** Returns false when the error has ended the connection. */
  private noteError(error: unknown): boolean {
    this.statusIsCurrent = false
    if (readOnlyErrors.has(property(error, "errno"))) this.events.refusedWrite()
    if (property(error, "fatal")) this.died(error)
    return !property(error, "fatal")
  }

  private died(error: unknown): void {
    this.events.died(error)
    // mysql2 tells only callbacks of a lost connection, so a borrower's stream would wait for ever.
    const orphans = [...this.commands].filter((command) => !command.onResult)
    this.commands.clear()
    for (const command of orphans) command.emit("error", error)
  }
}
