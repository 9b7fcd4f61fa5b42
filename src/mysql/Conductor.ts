import { AsyncResource } from "node:async_hooks"
import type mysql from "mysql2"
import { cleaningFailed, type Statement } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import type { Cleaner } from "./Cleaner.js"
import { type ClientInternals, type Command, internalsOf, startCommand } from "./internals.js"
import { ALLOW_SCRIPTS, AUTOCOMMIT, FORBID_SCRIPTS, IN_TRANSACTION, type Line } from "./Line.js"

/** With these the client may have to send a file, which nothing must come ahead of. */
const mayLoad = /\b(load|execute)\b/i

/** One statement on its way through. */
export interface Trip {
  readonly statement: Statement
  readonly traits: Traits
  /** It belongs to the connection's set-up. */
  readonly settingUp: boolean
  /** What mysql2 made of it: one command, or two for a statement that may need preparing. */
  readonly commands: ReadonlyArray<Command>
  /** The server has answered it, and all that went with it. */
  readonly done: () => void
}

/** What mysql2 will send as text. Empty for a prepared statement, and for any other command. */
const textOf = ({ commands: [command] }: Trip): string => (command!._queryOptions ? (command!.sql ?? "") : "")

const mayBeScript = (sql: string): boolean => sql.trimEnd().slice(0, -1).includes(";")

/** Decides how the cleaning travels with a statement. The server runs each command whatever became of the last. */
export class Conductor {
  private readonly client: ClientInternals
  /** Scripts were allowed for a cleaning. To forbid them again would wipe ROW_COUNT(), so that waits until it matters. */
  private scriptsAllowed = false
  private afterCleaning: (() => void) | undefined = undefined

  constructor(
    private readonly connection: mysql.Connection,
    private readonly line: Line,
    private readonly cleaner: Cleaner,
    /** `sent` if the borrower's statement may have run. */
    private readonly kill: (error: Error, sent?: boolean) => void
  ) {
    this.client = internalsOf(connection)
  }

  cleanUnwatched(): void {
    const { cleaner, line } = this
    if (!cleaner.owed || !line.idle || this.client._command) return
    this.cleanThen(() => {})
  }

  send(trip: Trip): void {
    const { cleaner, line } = this
    // Tracers take the async context in which mysql2 is given a statement for that of its caller.
    const later = (next: () => void): (() => void) => AsyncResource.bind(next, "pool.statement")
    if (this.scriptsAllowed && mayBeScript(textOf(trip))) {
      const again = later(() => this.send(trip))
      return line.send(FORBID_SCRIPTS, (error) => {
        this.scriptsAllowed = false
        if (error) this.kill(error)
        else line.whenFree(again)
      })
    }
    if (!cleaner.owed) return this.start(trip)
    const gate = this.canFollow(trip) ? cleaner.gate : undefined
    if (gate) this.startBehind(gate, trip)
    else if (line.idle) this.cleanThen(later(() => this.start(trip)))
    else this.afterCleaning = later(() => this.send(trip))
  }

  private cleanThen(next: () => void, mayRetry = true): void {
    const { cleaner, line } = this
    cleaner.send((error) => {
      // A statement that is already on its way has a cleaning of its own.
      if (error && !line.idle) return
      if (error) return mayRetry ? this.cleanThen(next, false) : this.kill(cleaningFailed(error))
      const { afterCleaning } = this
      this.afterCleaning = undefined
      next()
      if (afterCleaning) line.whenFree(afterCleaning)
    })
  }

  /** A script stops at its first error, so a text can safely follow the cleaning in one. */
  private canFollow(trip: Trip): boolean {
    const sql = textOf(trip)
    // Allowing scripts must not let a second statement of the borrower's in.
    return (
      /^\s*[\w(]|\*\/\s*\w/.test(sql) &&
      !mayLoad.test(sql) &&
      (this.client.config.multipleStatements || !mayBeScript(sql))
    )
  }

  private startBehind(gate: ReadonlyArray<string>, trip: Trip): void {
    const { client, line, cleaner } = this
    const command = trip.commands[0]!
    const write = command.start.bind(command)
    const writeAgain = (): void =>
      cleaner.send((error) => {
        if (error) return this.kill(cleaningFailed(error))
        this.note(trip)
        client._resetSequenceId()
        write(undefined, client)
      })
    let unanswered = gate.length
    let refusal: Error | undefined
    const hear = (error: Error | undefined): void => {
      if (!error) client._bumpSequenceId(1)
      if (!error && --unanswered > 0) return line.expect(hear)
      cleaner.cleaned(error ?? refusal)
      if (error) writeAgain()
      else if (refusal) this.kill(cleaningFailed(refusal), true)
      else this.note(trip)
    }

    client.stream.cork()
    // Only the gate's answer says whether the statement has run.
    cleaner.sendReset((error) => (refusal = error))
    if (!client.config.multipleStatements && !this.scriptsAllowed) {
      this.scriptsAllowed = true
      line.send(ALLOW_SCRIPTS, () => {})
    }
    line.expect(hear)
    command.on("end", trip.done)
    // The gate is added at the last moment, after tracers have read the text and put their comments in it.
    command.start = (packet, connection) => {
      const sql = command.sql!
      command.sql = `${gate.join(";")};${sql}`
      const next = write(packet, connection)
      command.sql = sql
      return next
    }
    startCommand(this.connection, command, trip.statement.internal)
    if (client._command !== command) this.kill(new Error("mysql2 could not send a statement"))
    client.stream.uncork()
  }

  private note({ statement, traits, settingUp }: Trip): void {
    if (!statement.internal) this.cleaner.note(statement, traits, settingUp)
  }

  private start(trip: Trip): void {
    const { client, line, cleaner } = this
    const { statement, traits, commands } = trip
    const last = commands.at(-1)!
    let parts = 1
    const partDone = (): void => {
      if (--parts === 0) trip.done()
    }
    this.note(trip)
    const endsIdle =
      traits.transaction === "ended" || (traits.transaction === "same" && !(line.status & IN_TRANSACTION))
    if (statement.last && endsIdle && line.status & AUTOCOMMIT && cleaner.isQuick) {
      const write = last.start.bind(last)
      last.start = (packet, connection) => {
        client.stream.cork()
        const next = write(packet, connection)
        if (next) {
          parts++
          line.leaveTo(last)
          cleaner.sendAfterLast(partDone)
        }
        client.stream.uncork()
        return next
      }
    }
    // A statement that could not be prepared ends twice.
    last.on("end", () => (line.takeBack(last), partDone()))
    for (const command of commands) startCommand(this.connection, command, trip.statement.internal)
  }
}
