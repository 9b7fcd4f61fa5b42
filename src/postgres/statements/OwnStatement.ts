import type { Done, Statement, TextRow } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { forEachMessage } from "../protocol/MessageReader.js"
import { bind, EXECUTE, type Parameter, parse, simpleQuery } from "../protocol/messages.js"
import { readRow, Reply } from "../protocol/replies.js"
import type { Protocol } from "../protocol/Request.js"
import type { Outgoing } from "./Outgoing.js"

/** A question of the pool's own, such as a ping. It does not pass through pg, so no tracer or type parser sees it. */
export class OwnStatement implements Outgoing {
  readonly protocol: Protocol
  readonly count = 1
  private readonly rows: Array<TextRow> = []

  constructor(
    readonly statement: Statement,
    readonly traits: Traits,
    private readonly values: ReadonlyArray<Parameter>,
    private readonly answer: Done<{ readonly rows: Array<TextRow> }>
  ) {
    // As pg chooses. A pooler's console takes only the simple protocol.
    this.protocol = values.length > 0 ? "extended" : "simple"
  }

  messages(): ReadonlyArray<Buffer> {
    const { text } = this.statement
    return this.protocol === "simple" ? [simpleQuery(text)] : [parse("", text), bind("", this.values), EXECUTE]
  }

  onReplies(messages: Buffer): void {
    forEachMessage(messages, (reply) => reply[0] === Reply.dataRow && this.rows.push(readRow(reply)))
  }

  onError(): void {}

  done(error: Error | undefined): void {
    this.answer(error, { rows: this.rows })
  }
}
