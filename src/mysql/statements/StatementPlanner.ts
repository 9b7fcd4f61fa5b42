import { AsyncResource } from "node:async_hooks"
import type mysql from "mysql2"
import { cleaningFailed } from "../../session/Wire.js"
import { divertWrite, isRunningCommand, startCommand } from "../compat/internals.js"
import { AUTOCOMMIT, IN_TRANSACTION } from "../protocol/packets.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { Prover } from "../proofs/Prover.js"
import type { Cleaner } from "../reset/Cleaner.js"
import type { Outgoing } from "./Outgoing.js"

/** A cleaning that fails is sent once more before the connection is given up. */
const CLEANING_ATTEMPTS = 2

/**
 * Decides when a statement and the cleaning are written. The server runs every command whatever became of the one before,
 * so a statement is never written behind a cleaning: it waits until that has succeeded. To spare it the wait, the cleaning
 * follows a loan's last statement in the same write, where that statement is known to be the last.
 *
 * A statement that the prover accepts is sent with its guards, and makes no cleaning due.
 */
export class StatementPlanner {
  private cleaner: Cleaner | undefined = undefined
  private prover: Prover | undefined = undefined
  /** Sends the statement that waits for a cleaning. */
  private afterCleaning: (() => void) | undefined = undefined
  /** A cleaning is on its way that will call `afterCleaning`. One that the pool runs between loans does not. */
  private isCleaning = false

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    /** Ends the connection. The statement that waits, if any, has not been sent. */
    private readonly fail: (error: Error) => void
  ) {}

  /** Until this is called, statements are sent as they are. */
  use(cleaner: Cleaner, prover: Prover | undefined): void {
    this.cleaner = cleaner
    this.prover = prover
  }

  /** Sends the cleaning that is owed, with no statement waiting for it. */
  cleanInBackground(): void {
    if (this.cleaner?.owed && this.pipeline.idle && !isRunningCommand(this.client)) this.clean()
  }

  /** 1. The statement waits for the cleaning that is owed. */
  send(outgoing: Outgoing): void {
    if (!this.cleaner?.owed) return this.start(outgoing)
    // Tracers take the async context in which mysql2 is given a statement for that of its caller.
    this.afterCleaning = AsyncResource.bind(() => this.start(outgoing), "pool.statement")
    if (!this.isCleaning) this.clean()
  }

  /** The server has answered the statement. */
  noteEnd(hasFailed: boolean): void {
    this.prover?.noteEnd(hasFailed)
  }

  /** 2. mysql2 encodes the statement, after tracers have added their comments. It writes it too, if nothing is to be decided. */
  private start(outgoing: Outgoing): void {
    const { client } = this
    const { statement, commands } = outgoing
    const last = commands.at(-1)!
    const mayProve = this.prover?.mayProve(outgoing)
    if (!mayProve) this.noteUnproved(outgoing)
    if (mayProve && commands.length > 1)
      divertWrite(client, commands[0]!, (bytes) => this.writePrepare(outgoing, bytes))
    if (mayProve || this.canCleanAfter(outgoing)) divertWrite(client, last, (bytes) => this.write(outgoing, bytes))
    last.once("end", outgoing.done)
    for (const command of commands) startCommand(client, command, statement.internal)
  }

  /** 3. Takes the bytes that mysql2 would have written, and adds the guards of a proof or the cleaning. */
  private write(outgoing: Outgoing, bytes: Buffer): void {
    const proved = this.prover?.prove(outgoing, bytes, (plain) => this.writeUnproved(outgoing, plain))
    if (proved === "diverted") return
    if (proved) this.pipeline.sendCommand(proved)
    else this.writeUnproved(outgoing, bytes)
  }

  private writePrepare(outgoing: Outgoing, bytes: Buffer): void {
    const writeUnproved = (): void => {
      this.noteUnproved(outgoing)
      this.pipeline.sendCommand(bytes)
    }
    const proved = this.prover!.prove(outgoing, bytes, writeUnproved)
    if (proved instanceof Buffer) this.pipeline.sendCommand(proved)
    else writeUnproved()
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

  private clean(attempts = CLEANING_ATTEMPTS): void {
    this.isCleaning = true
    this.cleaner!.send((error) => {
      this.isCleaning = false
      if (error) return attempts > 1 ? this.clean(attempts - 1) : this.fail(cleaningFailed(error))
      const next = this.afterCleaning
      this.afterCleaning = undefined
      next?.()
    })
  }
}
