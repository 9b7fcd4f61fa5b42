import type mysql from "mysql2"
import { UnexpectedReply } from "../../session/Wire.js"
import { capabilitiesOf, type Command, interceptPackets, isErrorPacket, isRunningCommand } from "../compat/internals.js"
import { type Packet, readEofStatus, readError, readOkStatus, socketOf } from "../compat/internals.js"
import { hasWarnings, peekErrorNumber, readPrepared, restartReplies } from "../compat/internals.js"
import { whenNoCommand, writeCommand } from "../compat/internals.js"
import { AUTOCOMMIT, MORE_RESULTS, PING, queryPacket, STATE_CHANGED } from "./packets.js"

/** With the fields by which mysql2 marks a packet that it did not expect. */
class UnexpectedPacket extends UnexpectedReply {
  readonly code = "PROTOCOL_UNEXPECTED_PACKET"
  readonly fatal = true
}

export type OnReply = (error: Error | undefined) => void

/** Something that has been written, and whose replies have not all come. */
type Request =
  /** One of the pool's commands. It gets one packet: an OK or an error. */
  | { readonly kind: "own"; readonly onReply: OnReply }
  /** A SELECT of the pool's, whose columns and rows are skipped. Each of those two lists ends with an EOF. */
  | { readonly kind: "select"; lists: number }
  /** A prepare of the pool's. Its first reply gives the id, and says how many lists follow. */
  | { readonly kind: "prepare"; readonly onPrepared: (id: number) => void; id?: number; lists: number }
  /** A command of mysql2's, which gets every packet until it ends. */
  | { readonly kind: "driver" }

const DRIVER_REQUEST: Request = { kind: "driver" }

/**
 * Keeps one queue of the requests in flight, and hands each reply to the one that it is for. This lets the pool write
 * several commands at once, where mysql2 would wait for each reply. While the queue is empty, replies are for the
 * command that mysql2 is running.
 */
export class Pipeline {
  #status = AUTOCOMMIT
  #packets = 0
  #sessionChanges = 0
  #warnings = 0
  /** Set by `catchError`, until mysql2's command gets its first reply. */
  private onError: ((errno: number) => boolean) | undefined = undefined
  /** Once this is set, nothing more is read. */
  private failure: Error | undefined = undefined
  private readonly inFlight: Array<Request> = []

  constructor(
    private readonly client: mysql.Connection,
    /** The connection must be closed. */
    private readonly onBroken: (error: Error) => void
  ) {
    interceptPackets(client, (packet) => this.receive(packet))
  }

  /** The server's status flags, from the last packet that had any. An error has none. */
  get status(): number {
    return this.#status
  }

  /** How many packets have been handled. */
  get packets(): number {
    return this.#packets
  }

  /** How often the server has said that the session has changed, not counting the pool's own changes. */
  get sessionChanges(): number {
    return this.#sessionChanges
  }

  /** How many replies with rows have counted warnings. */
  get warnings(): number {
    return this.#warnings
  }

  get idle(): boolean {
    return this.inFlight.length === 0
  }

  // Writing.

  /** Makes the bytes for `send` from a statement that returns no rows. */
  encode(sql: string): Buffer {
    return queryPacket(sql, capabilitiesOf(this.client))
  }

  /** All that is sent from now until `uncork` goes in one write. */
  cork(): void {
    socketOf(this.client).cork()
  }

  uncork(): void {
    socketOf(this.client).uncork()
  }

  /** Sends one of the pool's commands. mysql2 must not be waiting for a reply, unless `sendAhead` wrote its command. */
  send(bytes: Buffer, onReply: OnReply): void {
    this.inFlight.push({ kind: "own", onReply })
    writeCommand(this.client, bytes)
  }

  /** Sends the bytes of the command that mysql2 is running. Nothing may be sent after them until it has ended. */
  sendCommand(bytes: Buffer): void {
    writeCommand(this.client, bytes)
  }

  /** The same, where the pool's commands are to follow at once. */
  sendAhead(bytes: Buffer, command: Command): void {
    this.inFlight.push(DRIVER_REQUEST)
    command.prependOnceListener("end", () => this.inFlight[0] === DRIVER_REQUEST && this.inFlight.shift())
    writeCommand(this.client, bytes)
  }

  /** Sends a SELECT in one write with the command that follows in this tick. If it fails, the connection is closed. */
  sendInFront(select: string): void {
    this.cork()
    this.inFlight.push({ kind: "select", lists: 2 })
    writeCommand(this.client, this.encode(select))
    process.nextTick(() => this.uncork())
  }

  /** Prepares a statement for the command that mysql2 is running. An error goes to that command, as its reply. */
  prepare(bytes: Buffer, onPrepared: (id: number) => void): void {
    this.inFlight.push({ kind: "prepare", onPrepared, lists: 0 })
    writeCommand(this.client, bytes)
  }

  /** If the first reply to mysql2's command is an error, `onError` may give true and write the command again. */
  catchError(onError: (errno: number) => boolean): void {
    this.onError = onError
  }

  /** Asks for the status flags. If the server refuses, the connection is closed and `next` is not called. */
  refreshStatus(next: () => void): void {
    const onReply: OnReply = (error) => {
      if (error) return this.onBroken(error)
      this.noteStatus(this.#status)
      next()
    }
    whenNoCommand(this.client, () => this.send(PING, onReply))
  }

  /** Calls `send` once mysql2 is running no command. Settles with its reply, or fails when the connection closes. */
  roundTrip(send: (onReply: OnReply) => void): Promise<void> {
    return new Promise((resolve, reject) => {
      const socket = socketOf(this.client)
      const closed = (): void => reject(this.failure ?? new Error("the server closed the connection"))
      socket.once("close", closed)
      const onReply: OnReply = (error) => (socket.off("close", closed), error ? reject(error) : resolve())
      whenNoCommand(this.client, () => send(onReply))
    })
  }

  /** `send` as a promise. */
  ask(bytes: Buffer): Promise<void> {
    return this.roundTrip((onReply) => this.send(bytes, onReply))
  }

  // Reading.

  /** Takes the flags from a reply to one of mysql2's commands. */
  noteStatus(status: number): void {
    this.#status = status
    if (status & STATE_CHANGED) this.#sessionChanges++
  }

  /** Gives false to pass the packet on to mysql2. */
  private receive(packet: Packet): boolean {
    if (this.failure) return true
    this.#packets++
    const request = this.inFlight[0]
    if (request?.kind === "select" || request?.kind === "prepare") return this.skipLists(request, packet)
    if (request?.kind === "own") this.replyToPool(request.onReply, packet)
    // A server that ends a session may say why first, and mysql2 reports that.
    else if (!isRunningCommand(this.client) && !isErrorPacket(packet)) this.giveUp()
    else return this.replyToDriver(packet)
    return true
  }

  private replyToDriver(packet: Packet): boolean {
    const { onError } = this
    this.onError = undefined
    if (onError && isErrorPacket(packet) && onError(peekErrorNumber(packet))) {
      restartReplies(this.client)
      return true
    }
    const status = readEofStatus(packet)
    if (status === undefined) return false
    this.noteStatus(status)
    if (hasWarnings(packet)) this.#warnings++
    return false
  }

  private skipLists(request: Extract<Request, { lists: number }>, packet: Packet): boolean {
    if (isErrorPacket(packet)) {
      this.inFlight.shift()
      if (request.kind === "prepare") return false
      // The command behind it is running already. mysql2 ends it only for an error that is marked as fatal.
      this.giveUp(Object.assign(readError(packet), { fatal: true }))
      return true
    }
    if (request.kind === "prepare" && request.id === undefined) {
      const prepared = readPrepared(packet)
      if (!prepared) return (this.giveUp(), true)
      Object.assign(request, prepared)
    } else if (readEofStatus(packet) !== undefined) request.lists--
    if (request.lists > 0) return true
    this.inFlight.shift()
    if (request.kind === "prepare") request.onPrepared(request.id!)
    return true
  }

  private replyToPool(onReply: OnReply, packet: Packet): void {
    if (isErrorPacket(packet)) {
      this.inFlight.shift()
      return onReply(readError(packet))
    }
    const status = readOkStatus(this.client, packet)
    if (status === undefined || status & MORE_RESULTS) return this.giveUp()
    this.#status = status
    this.inFlight.shift()
    onReply(undefined)
  }

  private giveUp(error: Error = new UnexpectedPacket()): void {
    this.onBroken((this.failure = error))
  }
}
