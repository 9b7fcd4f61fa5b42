import { AsyncResource } from "node:async_hooks"
import type mysql from "mysql2"
import { cleaningFailed } from "../../session/Wire.js"
import { capabilitiesOf, divertWrite, isRunningCommand, isTextQuery, startCommand } from "../compat/internals.js"
import { AUTOCOMMIT, IN_TRANSACTION, mayHoldSecondStatement, MULTI_STATEMENTS } from "../protocol/packets.js"
import { MULTI_STATEMENTS_OFF, MULTI_STATEMENTS_ON, takesPrefix, withPrefix } from "../protocol/packets.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { Prover } from "../proofs/Prover.js"
import type { Cleaner } from "../reset/Cleaner.js"
import type { Outgoing } from "./Outgoing.js"

/** An empty text, or one of comments alone, would get no reply of its own at the end of a script. */
const hasStatement = /^\s*[\w(]|\*\/\s*\w/
/** These may have the server ask for a file in the middle of its replies, so they are sent alone. */
const mayLoadFile = /\b(load|execute)\b/i

/**
 * Decides how a statement and the cleaning share a round trip. The server runs every command whatever became of the one
 * before, so a statement cannot simply be written behind a cleaning. There are three ways:
 *
 * - The cleaning follows a loan's last statement, in the same write.
 * - A text follows the cleaning in one script, which the server stops at its first error.
 * - The statement waits until the cleaning has been answered.
 *
 * A statement that the prover accepts is sent with its guards, and makes no cleaning due.
 *
 * A script needs multi-statements. Where the user has them off, the pool turns them on, and has the server confirm that
 * they are off again before it writes any bytes that could be two statements. It does not turn them off sooner, because
 * that would wipe `ROW_COUNT()`.
 */
export class StatementPlanner {
  private cleaner: Cleaner | undefined = undefined
  private prover: Prover | undefined = undefined
  private multiStatements: "off" | "on-by-user" | "on-by-pool" | "refused" = "off"
  /** Sends the statement that waits for a cleaning. */
  private afterCleaning: (() => void) | undefined = undefined

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    /** Ends the connection. `sent` is true if the borrower's statement may have run. */
    private readonly fail: (error: Error, sent: boolean) => void
  ) {}

  /** Until this is called, statements are sent as they are. */
  use(cleaner: Cleaner, prover: Prover | undefined): void {
    this.cleaner = cleaner
    this.prover = prover
    if (capabilitiesOf(this.client) & MULTI_STATEMENTS) this.multiStatements = "on-by-user"
  }

  /** Sends the cleaning that is owed, with no statement waiting for it. */
  cleanInBackground(): void {
    if (this.cleaner?.owed && this.pipeline.idle && !isRunningCommand(this.client)) this.clean(2)
  }

  /** 1. Only a text can join a script. Any other command waits for the cleaning, which drops prepared statements. */
  send(outgoing: Outgoing): void {
    const { cleaner } = this
    if (!cleaner?.owed || (cleaner.prefix && isTextQuery(outgoing.commands[0]!))) return this.start(outgoing)
    // Tracers take the async context in which mysql2 is given a statement for that of its caller.
    this.whenClean(AsyncResource.bind(() => this.start(outgoing), "pool.statement"))
  }

  /** The server has answered the statement. */
  noteEnd(hasFailed: boolean): void {
    this.prover?.noteEnd(hasFailed)
  }

  /** 2. mysql2 encodes the statement, after tracers have added their comments. It writes it too, if nothing is to be decided. */
  private start(outgoing: Outgoing): void {
    const { client, cleaner } = this
    const { statement, commands } = outgoing
    const last = commands.at(-1)!
    const mayProve = this.prover?.mayProve(outgoing)
    if (!mayProve && !cleaner?.owed) this.noteUnproved(outgoing)
    if (mayProve && commands.length > 1)
      divertWrite(client, commands[0]!, (bytes) => this.writePrepare(outgoing, bytes))
    if (mayProve || cleaner?.owed || this.multiStatements === "on-by-pool" || this.canCleanAfter(outgoing))
      divertWrite(client, last, (bytes) => this.write(outgoing, bytes))
    last.once("end", outgoing.done)
    for (const command of commands) startCommand(client, command, statement.internal)
  }

  /** 3. Chooses one of the three ways for the bytes that mysql2 would have written. */
  private write(outgoing: Outgoing, bytes: Buffer): void {
    const mustBeOff = this.multiStatements !== "on-by-user" && mayHoldSecondStatement(bytes)
    if (mustBeOff && this.multiStatements === "on-by-pool")
      return this.turnMultiStatementsOff(() => this.write(outgoing, bytes))
    if (!this.cleaner!.owed) return this.writeOnCleanSession(outgoing, bytes)
    if (!mustBeOff && this.canJoinScript(outgoing, bytes)) this.writeScript(outgoing, bytes)
    else this.whenClean(() => this.writeOnCleanSession(outgoing, bytes))
  }

  private writePrepare(outgoing: Outgoing, bytes: Buffer): void {
    const writeUnproved = (): void => {
      this.noteUnproved(outgoing)
      this.pipeline.sendCommand(bytes)
    }
    const proved = this.prover!.prove(outgoing, bytes, writeUnproved)
    if (proved) this.pipeline.sendCommand(proved)
    else writeUnproved()
  }

  private writeOnCleanSession(outgoing: Outgoing, bytes: Buffer): void {
    const proved = this.prove(outgoing, bytes)
    if (proved) this.pipeline.sendCommand(proved)
    else this.writeUnproved(outgoing, bytes)
  }

  private prove(outgoing: Outgoing, bytes: Buffer): Buffer | undefined {
    return this.prover?.prove(outgoing, bytes, (plain) => this.writeUnproved(outgoing, plain))
  }

  private noteUnproved(outgoing: Outgoing): void {
    if (outgoing.statement.internal) return
    this.prover?.noteUnproved(outgoing)
    this.cleaner?.noteStatement(outgoing)
  }

  private writeUnproved(outgoing: Outgoing, bytes: Buffer): void {
    const { pipeline, cleaner } = this
    this.noteUnproved(outgoing)
    if (!this.canCleanAfter(outgoing)) return pipeline.sendCommand(bytes)
    const last = outgoing.commands.at(-1)!
    last.off("end", outgoing.done)
    pipeline.cork()
    pipeline.sendAhead(bytes, last)
    // If this cleaning fails, it is still owed when the next loan begins.
    cleaner!.send(outgoing.done)
    pipeline.uncork()
  }

  /** The statement is its loan's last, and leaves no transaction open. */
  private canCleanAfter({ statement, traits }: Outgoing): boolean {
    if (!statement.last || !this.cleaner?.isQuick) return false
    const { status } = this.pipeline
    const endsIdle = traits.transaction === "ended" || (traits.transaction === "same" && !(status & IN_TRANSACTION))
    return endsIdle && (status & AUTOCOMMIT) !== 0
  }

  private canJoinScript({ commands }: Outgoing, bytes: Buffer): boolean {
    const sql = commands[0]!.sql ?? ""
    if (!this.cleaner!.prefix || this.multiStatements === "refused") return false
    return hasStatement.test(sql) && !mayLoadFile.test(sql) && takesPrefix(bytes, capabilitiesOf(this.client))
  }

  /** The script's prefix fails unless the reset has worked, so its reply alone says whether the statement has run. */
  private writeScript(outgoing: Outgoing, bytes: Buffer): void {
    const { pipeline } = this
    const cleaner = this.cleaner!
    const proved = this.prove(outgoing, bytes)
    const script = withPrefix(proved ?? bytes, cleaner.prefix!, capabilitiesOf(this.client))
    let resetError: Error | undefined
    pipeline.cork()
    cleaner.sendReset((error) => (resetError = error))
    if (this.multiStatements === "off") this.turnMultiStatementsOn()
    pipeline.sendScript(script, cleaner.prefix!.count, (error) => {
      cleaner.noteCleaning(error ?? resetError)
      if (error) {
        this.afterCleaning = () => this.writeOnCleanSession(outgoing, bytes)
        this.clean(1)
      } else if (resetError) this.fail(cleaningFailed(resetError), true)
      else if (!proved) this.noteUnproved(outgoing)
    })
    pipeline.uncork()
  }

  /** If a proxy refuses this, the script behind it is a syntax error, and its statement is sent again alone. */
  private turnMultiStatementsOn(): void {
    this.multiStatements = "on-by-pool"
    this.pipeline.send(MULTI_STATEMENTS_ON, (error) => {
      if (error) this.multiStatements = "refused"
    })
  }

  private turnMultiStatementsOff(next: () => void): void {
    this.pipeline.send(MULTI_STATEMENTS_OFF, (error) => {
      if (error) return this.fail(error, false)
      this.multiStatements = "off"
      next()
    })
  }

  private whenClean(next: () => void): void {
    this.afterCleaning = next
    // Otherwise `cleanUnwatched` has sent a cleaning already.
    if (this.pipeline.idle) this.clean(2)
  }

  private clean(attempts: number): void {
    this.cleaner!.send((error) => {
      if (!error) {
        const next = this.afterCleaning
        this.afterCleaning = undefined
        return next?.()
      }
      // A statement has come meanwhile, and sees to a cleaning of its own.
      if (!this.pipeline.idle) return
      if (attempts > 1) this.clean(attempts - 1)
      else this.fail(cleaningFailed(error), false)
    })
  }
}
