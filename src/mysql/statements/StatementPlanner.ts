import { AsyncResource } from "node:async_hooks"
import type mysql from "mysql2"
import { cleaningFailed, type Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Cleaner } from "../reset/Cleaner.js"
import { type ClientInternals, type Command, internalsOf, startCommand } from "../compat/internals.js"
import { ALLOW_SCRIPTS, AUTOCOMMIT, FORBID_SCRIPTS, IN_TRANSACTION, type Pipeline } from "../protocol/Pipeline.js"

/** With these the client may have to send a file, which nothing must come ahead of. */
const mayLoad = /\b(load|execute)\b/i

/** One statement on its way through. */
export interface Outgoing {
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
const textOf = ({ commands: [command] }: Outgoing): string => (command!._queryOptions ? (command!.sql ?? "") : "")

const mayBeScript = (sql: string): boolean => sql.trimEnd().slice(0, -1).includes(";")

/** Decides how the cleaning travels with a statement. The server runs each command whatever became of the last. */
export class StatementPlanner {
  private readonly client: ClientInternals
  /** Scripts were allowed for a cleaning. To forbid them again would wipe ROW_COUNT(), so that waits until it matters. */
  private scriptsAllowed = false
  private afterCleaning: (() => void) | undefined = undefined

  constructor(
    private readonly connection: mysql.Connection,
    private readonly pipeline: Pipeline,
    private readonly cleaner: Cleaner,
    /** `sent` if the borrower's statement may have run. */
    private readonly kill: (error: Error, sent?: boolean) => void
  ) {
    this.client = internalsOf(connection)
  }

  cleanUnwatched(): void {
    const { cleaner, pipeline } = this
    if (!cleaner.owed || !pipeline.idle || this.client._command) return
    this.cleanThen(() => {})
  }

  send(outgoing: Outgoing): void {
    const { cleaner, pipeline } = this
    // Tracers take the async context in which mysql2 is given a statement for that of its caller.
    const later = (next: () => void): (() => void) => AsyncResource.bind(next, "pool.statement")
    if (this.scriptsAllowed && mayBeScript(textOf(outgoing))) {
      const again = later(() => this.send(outgoing))
      return pipeline.send(FORBID_SCRIPTS, (error) => {
        this.scriptsAllowed = false
        if (error) this.kill(error)
        else pipeline.whenFree(again)
      })
    }
    if (!cleaner.owed) return this.start(outgoing)
    const gate = this.canFollow(outgoing) ? cleaner.gate : undefined
    if (gate) this.startBehind(gate, outgoing)
    else if (pipeline.idle) this.cleanThen(later(() => this.start(outgoing)))
    else this.afterCleaning = later(() => this.send(outgoing))
  }

  private cleanThen(next: () => void, mayRetry = true): void {
    const { cleaner, pipeline } = this
    cleaner.send((error) => {
      // A statement that is already on its way has a cleaning of its own.
      if (error && !pipeline.idle) return
      if (error) return mayRetry ? this.cleanThen(next, false) : this.kill(cleaningFailed(error))
      const { afterCleaning } = this
      this.afterCleaning = undefined
      next()
      if (afterCleaning) pipeline.whenFree(afterCleaning)
    })
  }

  /** A script stops at its first error, so a text can safely follow the cleaning in one. */
  private canFollow(outgoing: Outgoing): boolean {
    const sql = textOf(outgoing)
    // Allowing scripts must not let a second statement of the borrower's in.
    return (
      /^\s*[\w(]|\*\/\s*\w/.test(sql) &&
      !mayLoad.test(sql) &&
      (this.client.config.multipleStatements || !mayBeScript(sql))
    )
  }

  private startBehind(gate: ReadonlyArray<string>, outgoing: Outgoing): void {
    const { client, pipeline, cleaner } = this
    const command = outgoing.commands[0]!
    const write = command.start.bind(command)
    const writeAgain = (): void =>
      cleaner.send((error) => {
        if (error) return this.kill(cleaningFailed(error))
        this.note(outgoing)
        client._resetSequenceId()
        write(undefined, client)
      })
    let unanswered = gate.length
    let refusal: Error | undefined
    const hear = (error: Error | undefined): void => {
      if (!error) client._bumpSequenceId(1)
      if (!error && --unanswered > 0) return pipeline.expect(hear)
      cleaner.cleaned(error ?? refusal)
      if (error) writeAgain()
      else if (refusal) this.kill(cleaningFailed(refusal), true)
      else this.note(outgoing)
    }

    client.stream.cork()
    // Only the gate's answer says whether the statement has run.
    cleaner.sendReset((error) => (refusal = error))
    if (!client.config.multipleStatements && !this.scriptsAllowed) {
      this.scriptsAllowed = true
      pipeline.send(ALLOW_SCRIPTS, () => {})
    }
    pipeline.expect(hear)
    command.on("end", outgoing.done)
    // The gate is added at the last moment, after tracers have read the text and put their comments in it.
    command.start = (packet, connection) => {
      const sql = command.sql!
      command.sql = `${gate.join(";")};${sql}`
      const next = write(packet, connection)
      command.sql = sql
      return next
    }
    startCommand(this.connection, command, outgoing.statement.internal)
    if (client._command !== command) this.kill(new Error("mysql2 could not send a statement"))
    client.stream.uncork()
  }

  private note({ statement, traits, settingUp }: Outgoing): void {
    if (!statement.internal) this.cleaner.note(statement, traits, settingUp)
  }

  private start(outgoing: Outgoing): void {
    const { client, pipeline, cleaner } = this
    const { statement, traits, commands } = outgoing
    const last = commands.at(-1)!
    let parts = 1
    const partDone = (): void => {
      if (--parts === 0) outgoing.done()
    }
    this.note(outgoing)
    const endsIdle =
      traits.transaction === "ended" || (traits.transaction === "same" && !(pipeline.status & IN_TRANSACTION))
    if (statement.last && endsIdle && pipeline.status & AUTOCOMMIT && cleaner.isQuick) {
      const write = last.start.bind(last)
      last.start = (packet, connection) => {
        client.stream.cork()
        const next = write(packet, connection)
        if (next) {
          parts++
          pipeline.leaveTo(last)
          cleaner.sendAfterLast(partDone)
        }
        client.stream.uncork()
        return next
      }
    }
    // A statement that could not be prepared ends twice.
    last.on("end", () => (pipeline.takeBack(last), partDone()))
    for (const command of commands) startCommand(this.connection, command, outgoing.statement.internal)
  }
}
