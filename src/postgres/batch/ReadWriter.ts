import type { BatchedRead } from "../../session/Wire.js"
import type { QueryWriter, WrittenQuery } from "../compat/QueryWriter.js"
import type { GuardSteps } from "../proofs/GuardSteps.js"
import type { Prepared } from "../proofs/PreparedStatements.js"
import type { Proof } from "../proofs/Proofs.js"
import { haveSameTokens } from "../proofs/readCode.js"
import { hasNull, NO_VALUES, textOf } from "../protocol/messages.js"
import { Reply } from "../protocol/replies.js"
import type { Step } from "../protocol/Request.js"
import { hasOnlyBuiltInTypes } from "../statements/ProvedLoan.js"

/** One read of a batch, ready to be sent. */
export interface WrittenRead extends Step {
  readonly read: BatchedRead
  readonly query: WrittenQuery
  readonly prepared: Prepared | undefined
}

/** Turns callers' reads into steps. Each passes through the `query` method of pg's client, where a tracer sees it. */
export class ReadWriter {
  /** False once a tracer has added statements of its own to a read, or changed its SQL. */
  isSupported = true
  private open: Array<WrittenQuery> = []
  private writer: QueryWriter | undefined = undefined

  constructor(
    private readonly makeWriter: () => QueryWriter,
    private readonly steps: GuardSteps
  ) {}

  /** A read that cannot be written, as for a bad value, gets its error when it runs alone. */
  write(read: BatchedRead, proof: Proof, mayPrepare: boolean): WrittenRead | undefined {
    let written: WrittenRead | undefined
    const answer = (error: unknown, result: unknown): void => {
      if (!written || written.query.isAbandoned) return
      read.result = result
      read.outcome = !error || read.error ? "served" : "failed"
    }
    try {
      read.context.runInAsyncScope(() => {
        const queries = (this.writer ??= this.makeWriter()).write(read.read.statement, answer)
        for (const query of queries) this.open.push(query)
        this.isSupported &&= queries.length === 1
        if (this.isSupported) written = this.stepOf(read, queries[0]!, mayPrepare ? proof.prepared : undefined)
      })
    } catch {
      written = undefined
    }
    if (!written) read.outcome = "failed"
    return written
  }

  /** The queries of unanswered reads must end too, since a tracer holds back a whole trace for one span that is open. */
  abandonRest(): void {
    const { open } = this
    this.open = []
    for (const query of open) query.abandon()
  }

  private stepOf(read: BatchedRead, query: WrittenQuery, proved: Proof["prepared"]): WrittenRead | undefined {
    const { onReply } = query
    // The usual case needs only the values, so pg is not asked to write the rest.
    const isUsual = proved?.text !== undefined && query.plainText === proved.text
    const known = isUsual ? this.steps.preparedRead(proved, proved.parse, read.settings) : undefined
    const asText = known?.descriptionFor(NO_VALUES)
    const parameters = asText && query.parameters
    if (parameters && !parameters.includes(null)) {
      query.describe(asText)
      return { read, query, prepared: known, bytes: known!.runWithValues(parameters), count: 1, onReply }
    }

    const messages = query.write()
    const [parse, bind] = messages
    if (!parse || !bind || !hasOnlyBuiltInTypes(parse)) return undefined
    const prepared = hasNull(bind) ? undefined : this.steps.preparedRead(proved, parse, read.settings)
    if (!prepared) {
      const [sent, given] = [textOf(parse), read.read.statement.text]
      this.isSupported = sent === given || haveSameTokens(sent, given)
      return this.isSupported ? { read, query, prepared, bytes: Buffer.concat(messages), count: 1, onReply } : undefined
    }
    const description = prepared.descriptionFor(bind)
    if (description) query.describe(description)
    const noting = (reply: Buffer): void => {
      if (reply[0] === Reply.rowDescription) prepared.described(bind, reply)
      onReply(reply)
    }
    return { read, query, prepared, bytes: prepared.runWith(bind), count: 1, onReply: description ? onReply : noting }
  }
}
