import type pg from "pg"
import type { Prepared } from "../proofs/PreparedStatements.js"
import { forEachMessage } from "../protocol/MessageReader.js"
import { Reply } from "../protocol/replies.js"
import type { Payload, Receiver } from "../protocol/Request.js"

/** A cancel, a conflict or a lack of resources, which a fresh statement could meet as well. */
const isCircumstance = ({ severity, code = "" }: pg.DatabaseError): boolean =>
  severity === "FATAL" || /^(40|5)/.test(code)

/**
 * One run of a read that the connection keeps prepared. Its caller gets nothing until the guard has passed, so that after
 * a change of the schema it can get the answer of a fresh statement instead. A read by key has few rows to hold back.
 */
export class PreparedRead implements Receiver {
  readonly payload: Payload
  private readonly replies: Array<Buffer> = []
  private readonly isDescribed: boolean
  private failure: { readonly error: pg.DatabaseError; readonly message: Buffer } | undefined = undefined

  constructor(
    private readonly prepared: Prepared,
    private readonly bind: Buffer,
    private readonly caller: Receiver
  ) {
    const description = prepared.descriptionFor(bind)
    if (description) this.replies.push(description)
    this.isDescribed = description !== undefined
    this.payload = { protocol: "extended", messages: [prepared.runWith(bind)], count: 1, receiver: this }
  }

  /** It has failed in a way that an outdated statement could explain. */
  get holdsError(): boolean {
    return this.failure !== undefined
  }

  onReplies(messages: Buffer): void {
    this.replies.push(messages)
    if (this.isDescribed) return
    forEachMessage(messages, (reply) => reply[0] === Reply.rowDescription && this.prepared.described(this.bind, reply))
  }

  onError(error: pg.DatabaseError, message: Buffer): void {
    this.prepared.isOnServer = false
    if (isCircumstance(error)) this.caller.onError(error, message)
    else this.failure = { error, message }
  }

  /** The guard has passed. */
  release(): void {
    const { failure, caller } = this
    if (failure) return caller.onError(failure.error, failure.message)
    this.prepared.isOnServer = true
    caller.onReplies(Buffer.concat(this.replies), Reply.commandComplete)
  }
}
