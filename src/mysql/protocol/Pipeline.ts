import type mysql from "mysql2"
import { type ClientInternals, type Command, internalsOf, type Reply } from "../compat/internals.js"

export const IN_TRANSACTION = 1
export const AUTOCOMMIT = 2
export const STATE_CHANGED = 0x4000
const QUERY_ATTRIBUTES = 0x08000000

const frame = (payload: Buffer): Buffer => {
  const header = Buffer.alloc(4)
  header.writeUIntLE(payload.length, 0, 3)
  return Buffer.concat([header, payload])
}

export const RESET = frame(Buffer.of(0x1f))
export const PING = frame(Buffer.of(0x0e))
export const ALLOW_SCRIPTS = frame(Buffer.of(0x1b, 0, 0))
export const FORBID_SCRIPTS = frame(Buffer.of(0x1b, 1, 0))

export type Listener = (error: Error | undefined) => void

/**
 * Writes the pool's own commands, each answered by one packet, in among those of mysql2, which would wait for each
 * reply before it wrote the next. mysql2 never sees their replies.
 */
export class Pipeline {
  /** From the last packet that had one. An error has none. */
  status = AUTOCOMMIT
  /** How many packets have been handled. */
  replies = 0
  private readonly client: ClientInternals
  /** Who the next replies are for: one of our listeners, or a command of mysql2's until it ends. */
  private readonly owners: Array<Listener | Command> = []

  constructor(
    client: mysql.Connection,
    /** The server says that a statement has changed the session. */
    private readonly onStateChange: () => void
  ) {
    const internals = (this.client = internalsOf(client))
    const deliver = internals.handlePacket.bind(internals)
    internals.handlePacket = (reply) => {
      // A paused client keeps the packet, and comes here with it again.
      if (!reply || internals._paused || !this.take(reply)) deliver(reply)
    }
  }

  get idle(): boolean {
    return this.owners.length === 0
  }

  /** The bytes of a statement that returns no rows. */
  statement(sql: string): Buffer {
    const { config, serverCapabilityFlags } = this.client
    const head = config.clientFlags & serverCapabilityFlags & QUERY_ATTRIBUTES ? [0x03, 0, 1] : [0x03]
    return frame(Buffer.concat([Buffer.from(head), Buffer.from(sql)]))
  }

  /** Calls back once mysql2 has no command under way: it runs a few of its own accord. */
  whenFree(callback: () => void): void {
    if (!this.client._command) return callback()
    this.client.addCommand({ execute: () => (process.nextTick(() => this.whenFree(callback)), true) })
  }

  send(bytes: Buffer, listener: Listener): void {
    this.owners.push(listener)
    if (this.client.config.compress) this.client._resetSequenceId()
    if (this.client.stream.writable) this.client.write(bytes)
  }

  /** The next reply is for something that `send` did not write. */
  expect(listener: Listener): void {
    this.owners.push(listener)
  }

  /** The replies from here on are mysql2's, until `takeBack`. */
  leaveTo(command: Command): void {
    this.owners.push(command)
  }

  /** The command has ended. */
  takeBack(command: Command): void {
    if (this.owners[0] === command) this.owners.shift()
  }

  noteStatus(status: number): void {
    this.status = status
    if (status & STATE_CHANGED) this.onStateChange()
  }

  private take(reply: Reply): boolean {
    this.replies++
    const owner = this.owners[0]
    if (typeof owner !== "function") {
      if (reply.isEOF()) this.noteStatus(reply.eofStatusFlags())
      return false
    }
    this.owners.shift()
    if (reply.isError()) {
      owner(reply.asError("utf8"))
      return true
    }
    if (!reply.isEOF()) {
      reply.skip(1)
      reply.readLengthCodedNumber()
      reply.readLengthCodedNumber()
      this.status = this.client.serverStatus = reply.readInt16()
    }
    owner(undefined)
    return true
  }
}
