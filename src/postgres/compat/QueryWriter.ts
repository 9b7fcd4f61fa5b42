import pg from "pg"
import type { Done, Statement } from "../../session/Wire.js"
import type { PgConfig } from "../connect/PgConfig.js"
import { forEachMessage } from "../protocol/MessageReader.js"
import { HEADER_LENGTH, type Parameter, Sent, toExtended } from "../protocol/messages.js"
import { readRow, readTag, Reply } from "../protocol/replies.js"
import { callQuery, type ReadsRowBytes } from "./callQuery.js"
import { copyProcessId, copyRowDescription, parametersOf, plainTextOf, readRowDescription } from "./internals.js"
import { type Submittable, takeQueued } from "./internals.js"

/** A query of pg's, whose messages the pool sends and whose replies it hands in. pg parses the values. */
export class WrittenQuery {
  private state: "open" | "ended" | "abandoned" = "open"

  constructor(
    private readonly query: Submittable & Partial<ReadsRowBytes>,
    private readonly connection: pg.Connection,
    private readonly submit: (query: Submittable) => Array<Buffer>
  ) {}

  /** Its text, if pg would send nothing but that and `parameters`. */
  get plainText(): string | undefined {
    return plainTextOf(this.query)
  }

  get parameters(): Array<Parameter> {
    return parametersOf(this.query)
  }

  /** Its messages, without a Sync. None if one of its values could not be sent. */
  write(): ReadonlyArray<Buffer> {
    const written = this.submit(this.query)
    if (written[0]?.[0] === Sent.query) return toExtended(written[0])
    return written.at(-2)?.[0] === Sent.execute ? written.slice(0, -1) : []
  }

  /** Takes a RowDescription that the server has sent for an earlier run. */
  describe(description: Buffer): void {
    this.query.handleRowDescription(copyRowDescription(description))
  }

  readonly onReply = (reply: Buffer): void => {
    const { query } = this
    if (reply[0] === Reply.rowDescription) query.handleRowDescription(readRowDescription(reply))
    else if (reply[0] !== Reply.dataRow) query.handleCommandComplete({ text: readTag(reply) }, this.connection)
    else if (query.takeRow) query.takeRow(reply.subarray(HEADER_LENGTH))
    else query.handleDataRow({ fields: readRow(reply) })
  }

  /** It calls its callback, with the error or with the rows that it has had. */
  end(error?: Error): void {
    if (this.state === "open") this.state = "ended"
    if (error) this.query.handleError(error, this.connection)
    else this.query.handleReadyForQuery(this.connection)
  }

  /** Ends it if nothing else has. Its callback then gets no real answer. */
  abandon(): void {
    if (this.state !== "open") return
    this.state = "abandoned"
    this.end()
  }

  get isAbandoned(): boolean {
    return this.state === "abandoned"
  }
}

/**
 * A connected client runs one query at a time, and a batch needs many at once. So these are made by a second client,
 * which never connects: tracers see each call of its `query`, and the pool takes the query from its queue.
 */
export class QueryWriter {
  private readonly client: pg.Client
  private written: Array<Buffer> = []

  constructor(config: PgConfig, connected: pg.Client) {
    const stream = { writable: true, write: (bytes: Buffer) => forEachMessage(bytes, (it) => this.written.push(it)) }
    const { host, port, user, database } = connected
    const own = { host, port, user, database, password: undefined, types: connected, stream: () => stream }
    this.client = new pg.Client({ ...config, ...own } as unknown as pg.ClientConfig)
    copyProcessId(connected, this.client)
  }

  /** As a rule one query. A tracer may add statements of its own, or send the caller's later. */
  write(statement: Statement, callback: Done<unknown>): Array<WrittenQuery> {
    const { connection } = this.client
    callQuery(this.client, statement, callback)
    return takeQueued(this.client).map((query) => new WrittenQuery(query, connection, this.submit))
  }

  private readonly submit = (query: Submittable): Array<Buffer> => {
    this.written = []
    query.submit(this.client.connection)
    return this.written
  }
}
