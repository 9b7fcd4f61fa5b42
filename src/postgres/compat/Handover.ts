import type pg from "pg"
import type { Statement } from "../../session/Wire.js"
import { activeQueryOf, encode, interceptMessages, internalsOf, type Protocol } from "./internals.js"
import type { Pipeline } from "../protocol/Pipeline.js"

const [BIND, EXECUTE, SIMPLE_QUERY, SYNC] = Buffer.from("BEQS")

/** The same Bind, of the unnamed statement. After its header come the portal's name and the statement's. */
const withoutName = (bind: Buffer): Buffer => {
  const start = bind.indexOf(0, 5) + 1
  const unnamed = Buffer.concat([bind.subarray(0, start), bind.subarray(bind.indexOf(0, start))])
  unnamed.writeInt32BE(unnamed.length - 1, 1)
  return unnamed
}

interface Pending {
  readonly messages: Array<Buffer>
  readonly written: (messages: ReadonlyArray<Buffer>) => void
  readonly refused: (thrown?: unknown) => void
}

/**
 * Lets pg write a statement as it always does, but takes the messages before they reach the socket, and tells pg
 * that the statement has ended only when the pool's own steps have too.
 */
export class Handover {
  private readonly protocol: Protocol
  private readonly outdated = new Set<string>()
  private pending: Pending | undefined = undefined
  private collected: Array<Buffer> | undefined = undefined
  private owesSync = false

  constructor(
    private readonly client: pg.Client,
    private readonly pipeline: Pipeline
  ) {
    this.protocol = internalsOf(client).connection
    interceptMessages(this.protocol, (message) => this.take(message))
    // A statement that pg refuses ends without a message.
    client.on("drain", () => (this.giveUp(undefined), this.syncIfOwed()))
  }

  /** A query with `rows` writes for itself. After an error pg sends no Sync for it, and the server would wait for ever. */
  expectSync(): void {
    this.owesSync = true
  }

  readonly syncIfOwed = (): void => {
    if (this.owesSync) this.protocol.sync()
  }

  /** Runs `submit`, and calls `written` with what pg writes, or `refused` on a later tick if that is nothing. */
  begin(submit: () => void, written: Pending["written"], refused: Pending["refused"]): void {
    this.pending = { messages: [], written, refused }
    try {
      submit()
      // Older versions of pg break off without a Sync at a value that they cannot send.
      if (this.pending && activeQueryOf(this.client)) this.take(Buffer.of(SYNC!))
    } catch (thrown) {
      this.giveUp(thrown)
    }
  }

  /** What `write` sends, for a query that pg's client is not running. */
  collect(write: () => void): ReadonlyArray<Buffer> {
    const messages = (this.collected = [])
    try {
      write()
    } finally {
      this.collected = undefined
    }
    return messages
  }

  /** `error` is one that pg has not had. A transaction of the pool's own is none to pg. */
  end(error: Error | undefined, inTransaction = this.pipeline.status !== "I"): void {
    this.owesSync = false
    if (error) this.pipeline.deliver("errorMessage", error)
    this.pipeline.deliver("readyForQuery", { status: inTransaction ? this.pipeline.status : "I" })
  }

  /** A named statement may fail because a migration has outdated it, so its next use prepares it afresh. */
  ended({ raw, settings }: Statement, failed: boolean): void {
    if (!raw?.name) return
    if (failed && this.protocol.parsedStatements[raw.name]) this.outdated.add(raw.name)
    else if (!failed && !settings) this.outdated.delete(raw.name)
  }

  /** Makes a named statement safe to send. `discarded` when a cleaning is about to drop them all. */
  complete(messages: ReadonlyArray<Buffer>, statement: Statement, discarded: boolean): ReadonlyArray<Buffer> {
    const { text, raw, settings } = statement
    const name = raw?.name
    if (!name || messages[0]![0] === SIMPLE_QUERY) return messages
    const isKnown = messages[0]![0] === BIND
    const [bind, ...rest] = isKnown ? messages : messages.slice(1)
    const parse = (as: string): Buffer => encode((protocol) => protocol.parse({ name: as, text }))
    // A kept plan can have an IMMUTABLE function's result built in, which may be one tenant's.
    if (settings) {
      if (!isKnown || discarded) this.outdated.add(name)
      return [parse(""), withoutName(bind!), ...rest]
    }
    if (!this.outdated.has(name) && isKnown && !discarded) return messages
    // PgBouncer takes a name to be in use even if its Parse has failed or was skipped.
    const close = encode((protocol) => protocol.close({ type: "S", name }))
    return [Buffer.concat([close, isKnown ? parse(name) : messages[0]!]), bind!, ...rest]
  }

  private take(message: Buffer): boolean {
    const { pending, collected } = this
    if (collected) return collected.push(message) > 0
    if (message[0] === SYNC) this.owesSync = false
    if (!pending) return false
    const { messages } = pending
    messages.push(message)
    if (message[0] !== SYNC && message[0] !== SIMPLE_QUERY) return true
    this.pending = undefined
    if (message[0] === SIMPLE_QUERY || messages.at(-2)?.[0] === EXECUTE) pending.written(messages)
    // A value could not be turned into text. pg reports that itself, and waits for the server all the same.
    else process.nextTick(() => (this.forgetUnsent(), this.end(undefined), pending.refused()))
    return true
  }

  private forgetUnsent(): void {
    if (this.protocol.submittedNamedStatements) this.protocol.submittedNamedStatements = {}
  }

  private giveUp(thrown: unknown): void {
    const { pending } = this
    this.pending = undefined
    if (pending) process.nextTick(pending.refused, thrown)
  }
}
