import type pg from "pg"
import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { forEachMessage, lengthAt } from "../protocol/MessageReader.js"
import { HEADER_LENGTH, isUnnamedBind, NO_VALUES, parseOf, Sent, SYNC } from "../protocol/messages.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { errorResponse, Reply } from "../protocol/replies.js"
import type { Protocol } from "../protocol/Request.js"
import type { Outgoing } from "../statements/Outgoing.js"
import type { ReadsRowBytes } from "./callQuery.js"
import type { ClientStream } from "./ClientStream.js"
import { type NamedStatements, nameIn } from "./NamedStatements.js"

/** The parts of a connection that each of its client's requests needs. */
export interface ClientParts {
  readonly pipeline: Pipeline
  readonly stream: ClientStream
  readonly named: NamedStatements
  /** Gives the error as the caller should see it. */
  readonly reword: (error: pg.DatabaseError) => Error
  readonly onEnd: (error: Error | undefined, isFromPool: boolean) => void
}

/**
 * - `held`: a cursor has been opened, but the pool's steps come first. What pg writes meanwhile waits.
 * - `open`: what pg writes goes to the server, as a cursor's next Execute or the data of a COPY does.
 * - `closed`: the server needs nothing more, so anything more is dropped. A second Sync would get a second ReadyForQuery.
 */
type Writing = "held" | "open" | "closed"

/** What pg has written for one query, on its way to the server, and the replies on their way back to pg. */
export class ClientRequest implements Outgoing {
  readonly protocol: Protocol
  readonly count: number = 0
  readonly parse: Buffer | undefined = undefined
  readonly bind: Buffer | undefined = undefined
  private readonly name: string
  private mustParse = false
  private writing: Writing
  /** Once pg has had an error it has no query any more, and takes nothing but the ReadyForQuery. */
  private hasFailed = false
  /** The server has been asked for rows, and has not yet paused. */
  private isExecuting = false

  constructor(
    readonly statement: Statement,
    readonly traits: Traits,
    private readonly written: Array<Buffer>,
    private readonly parts: ClientParts,
    private readonly rowReader: ReadsRowBytes | undefined
  ) {
    const last = written.at(-1)![0]
    for (const message of written) if (message[0] === Sent.execute) this.count++
    this.isExecuting = this.count > 0
    this.name = nameIn(written)
    this.writing = last === Sent.flush ? "held" : "closed"
    this.protocol =
      last === Sent.flush || statement.raw?.streams ? "interactive" : last === Sent.query ? "simple" : "extended"
    if (this.protocol === "extended") written.pop()
    if (!traits.isQuery || this.protocol === "interactive" || this.count > 1) return
    const [first, second] = this.protocol === "simple" ? [parseOf(written[0]!), NO_VALUES] : written
    if (this.name) this.parse = parts.named.parseOf(this.name)
    else if (first![0] === Sent.parse) [this.parse, this.bind] = [first, isUnnamedBind(second) ? second : undefined]
  }

  /** A cursor between two reads, or a COPY stream. Either moves on only when its user sees to it. */
  get isPaused(): boolean {
    return this.protocol === "interactive" && !this.isExecuting
  }

  messages(dropsNames: boolean, proof: object | undefined): ReadonlyArray<Buffer> {
    const { name, written } = this
    const { named } = this.parts
    if (!name) return written
    // A kept plan can have an IMMUTABLE function's result built in, which may be one tenant's.
    if (this.statement.settings) return named.unnamed(name, written)
    this.mustParse ||= dropsNames || !named.isOnServer(name, proof)
    return this.mustParse ? named.parsingAgain(name, written, proof) : written
  }

  onSent(): void {
    if (this.writing !== "held") return
    this.writing = this.written.at(-1)![0] === Sent.sync ? "closed" : "open"
  }

  /** pg has written another message for this query. */
  write(message: Buffer): void {
    const type = message[0]
    if (this.writing === "closed" || (this.writing === "held" && this.written.at(-1)![0] === Sent.sync)) return
    this.isExecuting ||= type === Sent.execute || type === Sent.sync
    if (this.writing === "held") return void this.written.push(message)
    if (type === Sent.sync) this.writing = "closed"
    this.parts.pipeline.write(message)
  }

  onReplies(messages: Buffer, lastType: number): void {
    if (lastType === Reply.portalSuspended) this.isExecuting = false
    if (lastType === Reply.copyInResponse) this.writing = "open"
    if (this.hasFailed) return
    const { rowReader, parts } = this
    const replies = this.name ? this.withoutExtraReplies(messages) : messages
    if (replies.length === 0) return
    if (!rowReader) return parts.stream.deliver(replies)
    forEachMessage(replies, (reply) =>
      reply[0] === Reply.dataRow ? rowReader.takeRow(reply.subarray(HEADER_LENGTH)) : parts.stream.deliver(reply)
    )
  }

  /** pg must not hear of a Parse that it did not send: it would note the statement's text anew, and may not have it. */
  private withoutExtraReplies(messages: Buffer): Buffer {
    if (this.written[0]![0] === Sent.parse) return messages
    let start = 0
    while (messages[start] === Reply.closeComplete || messages[start] === Reply.parseComplete)
      start += lengthAt(messages, start)
    return messages.subarray(start)
  }

  onError(error: pg.DatabaseError, message: Buffer): void {
    const shown = this.parts.reword(error)
    this.deliverError(shown === error ? message : errorResponse(shown))
    // The server skips all up to a Sync. A cursor sends one now, but pg's own query with `rows` does not.
    if (this.writing === "open" && this.written.at(-1)![0] !== Sent.query) this.write(SYNC)
    this.writing = "closed"
  }

  /** The statement goes on, but its caller has this for an answer. */
  answerEarly(error: Error): void {
    if (this.protocol !== "interactive") this.deliverError(errorResponse(error))
  }

  private deliverError(message: Buffer): void {
    if (this.hasFailed) return
    this.hasFailed = true
    this.parts.stream.deliver(message)
  }

  done(error: Error | undefined, isFromPool: boolean): void {
    this.writing = "closed"
    // A migration may have outdated it.
    if (error && this.name) this.parts.named.forget(this.name)
    if (error && isFromPool) this.deliverError(errorResponse(error))
    this.parts.onEnd(error, isFromPool)
  }
}
