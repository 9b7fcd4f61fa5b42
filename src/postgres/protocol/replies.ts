// The messages that the server sends. Each function here takes one whole message, with its header.
import pg from "pg"
import type { TextRow } from "../../session/Wire.js"
import { HEADER_LENGTH, message, stringAt, typeOf } from "./messages.js"

export const Reply = {
  authentication: typeOf("R"),
  backendKeyData: typeOf("K"),
  bindComplete: typeOf("2"),
  closeComplete: typeOf("3"),
  commandComplete: typeOf("C"),
  copyInResponse: typeOf("G"),
  dataRow: typeOf("D"),
  emptyQuery: typeOf("I"),
  error: typeOf("E"),
  noData: typeOf("n"),
  notice: typeOf("N"),
  notification: typeOf("A"),
  parameterStatus: typeOf("S"),
  parseComplete: typeOf("1"),
  portalSuspended: typeOf("s"),
  readyForQuery: typeOf("Z"),
  rowDescription: typeOf("T")
} as const

export const readRow = (row: Buffer): TextRow => {
  const values: Array<string | null> = []
  for (let at = HEADER_LENGTH + 2; at < row.length;) {
    const size = row.readInt32BE(at)
    values.push(size < 0 ? null : row.toString("utf8", at + 4, at + 4 + size))
    at += 4 + Math.max(size, 0)
  }
  return values
}

/** Of a CommandComplete, such as `INSERT 0 1`. */
export const readTag = (complete: Buffer): string => complete.toString("latin1", HEADER_LENGTH, complete.length - 1)

export const readParameterStatus = (status: Buffer): [name: string, value: string] => [
  stringAt(status, HEADER_LENGTH),
  stringAt(status, status.indexOf(0, HEADER_LENGTH) + 1)
]

/** Of a NotificationResponse. The sender's process id comes first. */
export const readChannel = (notification: Buffer): string => stringAt(notification, HEADER_LENGTH + 4)

/** The letter under which an ErrorResponse has each field of pg's `DatabaseError`. */
const errorFields = {
  severity: "S",
  code: "C",
  detail: "D",
  hint: "H",
  position: "P",
  internalPosition: "p",
  internalQuery: "q",
  where: "W",
  schema: "s",
  table: "t",
  column: "c",
  dataType: "d",
  constraint: "n",
  file: "F",
  line: "L",
  routine: "R"
} as const

export const readError = (response: Buffer): pg.DatabaseError => {
  const parts = response.toString("utf8", HEADER_LENGTH).split("\0")
  const values = new Map(parts.map((part) => [part[0], part.slice(1)]))
  const error = new pg.DatabaseError(values.get("M") ?? "", response.length - 1, "error")
  for (const [field, letter] of Object.entries(errorFields)) Reflect.set(error, field, values.get(letter))
  return error
}

/** The ErrorResponse that pg reads as this error. A field that was hidden from logs is left out. */
export const errorResponse = (error: Error): Buffer => {
  const shown = new Map<string, unknown>(Object.entries(error))
  const field = (letter: string, value: unknown): string =>
    typeof value === "string" ? `${letter}${value.replaceAll("\0", "")}\0` : ""
  const fields = Object.entries(errorFields).map(([name, letter]) => field(letter, shown.get(name)))
  return message(Reply.error, field("M", error.message), ...fields, "\0")
}
