import type mysql from "mysql2"
import { cleaningFailed, type Statement } from "../session/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import type { Cleaner } from "./Cleaner.js"
import { type ClientInternals, type Command, internalsOf } from "./internals.js"
import { ALLOW_SCRIPTS, AUTOCOMMIT, FORBID_SCRIPTS, IN_TRANSACTION, type Line } from "./Line.js"

/** With these the client may have to send a file, which nothing must come ahead of. */
const mayLoad = /\b(load|execute)\b/i

/** One statement on its way through. */
export interface Trip {
  readonly statement: Statement
  readonly traits: Traits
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
    client: mysql.Connection,
    private readonly line: Line,
    private readonly cleaner: Cleaner,
    /** Commands may be written ahead of the replies to earlier ones. Not every proxy allows that. */
    readonly pipelines: boolean,
    private readonly kill: (error: Error) => void
  ) {
    this.client = internalsOf(client)
  }

  cleanUnwatched(): void {
    const { cleaner, line } = this
    if (!cleaner.owed || !line.idle || this.client._command) return
    this.cleanThen(() => {})
  }

  send(trip: Trip): void {
    const { cleaner, line } = this
    if (this.scriptsAllowed && mayBeScript(textOf(trip))) {
      return line.send(FORBID_SCRIPTS, (error) => {
        this.scriptsAllowed = false
        if (error) this.kill(error)
        else line.whenFree(() => this.send(trip))
      })
    }
    if (!trip.statement.internal) cleaner.expect(trip.traits)
    if (!cleaner.owed) return this.start(trip)
    const gate = this.canFollow(trip) ? cleaner.gate : undefined
    if (gate) this.startBehind(gate, trip)
    else if (line.idle) this.cleanThen(() => this.start(trip))
    else this.afterCleaning = () => this.send(trip)
  }

  private cleanThen(next: () => void): void {
    const { cleaner, line } = this
    const wipes = !cleaner.needsReset
    cleaner.send(this.pipelines, (error) => {
      // A statement that is already on its way has a cleaning of its own.
      if (error && !line.idle) return
      if (error) return wipes ? this.cleanThen(next) : this.kill(cleaningFailed(error))
      const { afterCleaning } = this
      this.afterCleaning = undefined
      next()
      if (afterCleaning) line.whenFree(afterCleaning)
    })
  }

  /** A script stops at its first error, so a text can safely follow the cleaning in one. */
  private canFollow(trip: Trip): boolean {
    const sql = textOf(trip)
    if (!this.pipelines || !this.cleaner.isQuick || trip.commands[0]!.timeout) return false
    // Allowing scripts must not let a second statement of the borrower's in.
    return (
      /^\s*[\w(]|\*\/\s*\w/.test(sql) &&
      !mayLoad.test(sql) &&
      (this.client.config.multipleStatements || !mayBeScript(sql))
    )
  }

  private startBehind(gate: string, trip: Trip): void {
    const { client, line, cleaner } = this
    const command = trip.commands[0]!
    const sql = command.sql!
    const resets = cleaner.needsReset
    const writeAgain = (): void =>
      cleaner.send(true, (error) => {
        if (error) return this.kill(cleaningFailed(error))
        this.note(trip)
        client._resetSequenceId()
        command.start(undefined, client)
      })

    client.stream.cork()
    if (resets) cleaner.sendReset((error) => error && this.kill(cleaningFailed(error)))
    if (!client.config.multipleStatements && !this.scriptsAllowed) {
      this.scriptsAllowed = true
      line.send(ALLOW_SCRIPTS, () => {})
    }
    line.expect((error) => {
      cleaner.cleaned(resets, error)
      if (error) return writeAgain()
      this.note(trip)
      client._bumpSequenceId(1)
    })
    command.on("end", trip.done)
    command.sql = `${gate};${sql}`
    client.addCommand(command)
    command.sql = sql
    if (client._command !== command) this.kill(new Error("mysql2 could not send a statement"))
    client.stream.uncork()
  }

  private note({ statement, traits }: Trip): void {
    if (!statement.internal) this.cleaner.note(traits)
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
    if (statement.last && endsIdle && line.status & AUTOCOMMIT && this.pipelines && cleaner.isQuick) {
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
    for (const command of commands) client.addCommand(command)
  }
}
