import type { Result as QueryResult } from "@effect/sql-pg/PgConnection"
import * as PgProtocol from "@effect/sql-pg/PgProtocol"
import * as PgTypes from "@effect/sql-pg/PgTypes"
import { Result } from "effect"
import type pg from "pg"
import type { Done, Statement } from "../../session/Wire.js"
import type { Batch } from "./Connection.js"
import { toParameter } from "./parameters.js"

const DESCRIBE = PgProtocol.encodeDescribe({ target: "portal", name: "" })
const EXECUTE = PgProtocol.encodeExecute({ portal: "", maxRows: 0 })
const SYNC = PgProtocol.encodeSync()

type Form = "objects" | "arrays" | "text"

const readText: PgProtocol.FieldReader<unknown> = (bytes, at, size) =>
  size < 0 ? null : (bytes as Buffer).toString("utf8", at, at + size)

/** A codec ends its message with the value, perhaps in another form than the caller's, and keeps a copy of that. */
const withoutValue = ({ message }: Error): Error =>
  new PgTypes.CodecError({ message: message.replace(/(, received |: | ")[^]*/, "") })

/** One or more statements in sql-pg 4's binary formats, as a query that pg's client can run. */
class TypedQuery {
  private readonly results: Array<QueryResult> = []
  private rows: Array<any> = []
  private fields: QueryResult["fields"] = []
  private connection: pg.Connection | undefined = undefined
  private failure: unknown = undefined
  /** Gets the body of each row in pg's place. It is made for the columns of each statement. */
  takeRow: (body: Buffer) => void = () => {}

  constructor(
    private readonly messages: ReadonlyArray<Uint8Array>,
    private readonly form: Form,
    private readonly registry: PgTypes.Registry | undefined,
    private readonly done: Done<Array<QueryResult>>
  ) {}

  submit(connection: pg.Connection): void {
    this.connection = connection
    connection.stream.write(Buffer.concat(this.messages))
  }

  handleRowDescription({ fields }: { fields: Array<pg.FieldDef> }): void {
    const columns = fields.map(({ name, dataTypeID, tableID, columnID }) => ({
      name,
      dataTypeOid: dataTypeID,
      tableOid: tableID,
      columnAttributeNumber: columnID,
      format: 1
    }))
    const read = this.form === "text" ? readText : Result.getOrThrow(PgTypes.makeFieldReader(columns, this.registry))
    const keys = fields.map(({ name }, index) => (this.form === "objects" ? name : index))
    // A copy of it has every column as its own field, even one that is called __proto__.
    const blank = this.form === "objects" && Object.fromEntries(keys.map((key) => [key, null]))
    this.fields = fields.map(({ name, dataTypeID }) => ({ name, dataTypeId: dataTypeID }))
    this.takeRow = (body) => {
      if (this.failure) return
      const row: Record<string | number, unknown> = blank ? { ...blank } : ([] as never)
      // A user's codec may count on `slice` to copy, which a Buffer's does not.
      const bytes =
        this.registry && this.form !== "text" ? new Uint8Array(body.buffer, body.byteOffset, body.length) : body
      try {
        for (let column = 0, at = 2; column < keys.length; column++) {
          const size = body.readInt32BE(at)
          row[keys[column]!] = read(bytes, at + 4, size, column)
          at += 4 + Math.max(size, 0)
        }
        this.rows.push(row)
      } catch (error) {
        this.failure = error ?? new Error("a codec could not read a value")
      }
    }
  }

  handleCommandComplete({ text }: { text: string }): void {
    const [command = "", ...numbers] = text.split(" ")
    const oid = command === "INSERT" ? Number(numbers[0]) : null
    this.results.push({ command, rowCount: Number(numbers.at(-1)) || 0, oid, rows: this.rows, fields: this.fields })
    this.rows = []
    this.fields = []
  }

  handleEmptyQuery(): void {
    this.handleCommandComplete({ text: "" })
  }

  handleError(error: unknown): void {
    this.done(this.failure ?? error)
  }

  handleReadyForQuery(): void {
    this.done(this.failure, this.results)
  }

  /** The stock client gives the connection up too. */
  handleCopyInResponse(): void {
    const error = new Error("COPY cannot go through the SQL client. Use the client of a PgPool loan")
    // At once, since the rest of the reply may be in this same chunk.
    this.connection!.emit("error", error)
    this.connection!.stream.destroy(error)
  }

  handleCopyData(): void {
    this.handleCopyInResponse()
  }
}

type MakeQuery = NonNullable<Statement["makeQuery"]>

export interface TypedQueries {
  readonly one: MakeQuery
  readonly asText: MakeQuery
  readonly all: (batch: Batch) => MakeQuery
}

/** Each throws for a value that cannot be sent. */
export const typedQueries = (registry: PgTypes.Registry | undefined): TypedQueries => {
  const bind = PgProtocol.makeBindEncoder(
    (sink, parameter: PgTypes.Parameter) => PgTypes.writeParameter(sink, parameter, registry),
    PgTypes.isTextFormat
  )
  const make = (batch: Batch, form: Form, done: Done<Array<QueryResult>>): TypedQuery => {
    const messages: Array<Uint8Array> = []
    for (const [query, values] of batch) {
      const parameters = values.map((value) => toParameter(value, registry))
      messages.push(
        Result.getOrThrow(
          PgProtocol.encodeParse({ name: "", query, parameterTypes: parameters.map(({ oid }) => oid) })
        ),
        Result.getOrThrowWith(
          bind({ portal: "", statement: "", parameters, textResults: form === "text" }),
          withoutValue
        ),
        DESCRIBE,
        EXECUTE
      )
    }
    messages.push(SYNC)
    return new TypedQuery(messages, form, registry, done)
  }
  const single = ({ text, values = [] }: Statement, form: Form, done: Done<unknown>): TypedQuery =>
    make([[text, values]], form, (error, results) => done(error, results?.[0]))
  return {
    one: (statement, done) => single(statement, statement.rowsAsArrays ? "arrays" : "objects", done),
    asText: (statement, done) => single(statement, "text", done),
    all: (batch) => (_, done) => make(batch, "objects", done)
  }
}
