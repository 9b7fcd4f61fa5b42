// The bytes of the commands that the pool writes itself.

/** The server's status flags. */
export const IN_TRANSACTION = 1
export const AUTOCOMMIT = 2
export const MORE_RESULTS = 8
export const STATE_CHANGED = 0x4000

/** Capability flags. */
export const MULTI_STATEMENTS = 0x10000
const QUERY_ATTRIBUTES = 0x08000000

const HEADER_LENGTH = 4
const COM_QUERY = 0x03
const COM_STMT_PREPARE = 0x16
const COM_STMT_EXECUTE = 0x17
const SEMICOLON = 0x3b
const WHITESPACE = new Set(Buffer.from(" \t\r\n"))
/** Well under the smallest usual `max_allowed_packet`. */
export const SAFE_PACKET_BYTES = 500_000

/** A longer text is not worth reading for a proof. */
const LONGEST_READ = 10_000

const EMPTY_HEADER = Buffer.alloc(HEADER_LENGTH)
const PLAIN_HEAD = Buffer.of(COM_QUERY)
const PREPARE_HEAD = Buffer.of(COM_STMT_PREPARE)
const HEAD_WITH_NO_ATTRIBUTES = Buffer.of(COM_QUERY, 0, 1)

const frame = (...payload: ReadonlyArray<Buffer>): Buffer => {
  const packet = Buffer.concat([EMPTY_HEADER, ...payload])
  packet.writeUIntLE(packet.length - HEADER_LENGTH, 0, 3)
  return packet
}

export const RESET = frame(Buffer.of(0x1f))
export const PING = frame(Buffer.of(0x0e))
export const MULTI_STATEMENTS_ON = frame(Buffer.of(0x1b, 0, 0))
export const MULTI_STATEMENTS_OFF = frame(Buffer.of(0x1b, 1, 0))

/** What comes before the text of a query. Oracle's MySQL expects a count of query attributes there. */
const queryHead = (capabilities: number): Buffer =>
  capabilities & QUERY_ATTRIBUTES ? HEAD_WITH_NO_ATTRIBUTES : PLAIN_HEAD

const hasHead = (packet: Buffer, head: Buffer): boolean =>
  head.every((byte, index) => packet[HEADER_LENGTH + index] === byte)

export const queryPacket = (sql: string, capabilities: number): Buffer =>
  frame(queryHead(capabilities), Buffer.from(sql))

/** The text of a query or prepare, with one character for each byte, unless it is long or has attributes. */
export const textOf = (packet: Buffer, capabilities: number): string | undefined => {
  const head = packet[HEADER_LENGTH] === COM_STMT_PREPARE ? PREPARE_HEAD : queryHead(capabilities)
  if (packet.length > LONGEST_READ || !hasHead(packet, head)) return undefined
  return packet.toString("latin1", HEADER_LENGTH + head.length)
}

/** Takes what `textOf` gave. */
export const preparePacket = (text: string): Buffer => frame(PREPARE_HEAD, Buffer.from(text, "latin1"))

/** A copy of `packet` with `insert` at each of these offsets, which are in order. */
export const withInserts = (packet: Buffer, offsets: ReadonlyArray<number>, insert: Buffer): Buffer => {
  const copy = Buffer.allocUnsafe(packet.length + offsets.length * insert.length)
  let [read, written] = [0, 0]
  for (const offset of offsets) {
    written += packet.copy(copy, written, read, offset)
    written += insert.copy(copy, written)
    read = offset
  }
  packet.copy(copy, written, read)
  copy.writeUIntLE(copy.length - HEADER_LENGTH, 0, 3)
  return copy
}

/** The id of the prepared statement, if this packet executes one. */
export const executedId = (packet: Buffer): number | undefined =>
  packet[HEADER_LENGTH] === COM_STMT_EXECUTE ? packet.readUInt32LE(HEADER_LENGTH + 1) : undefined

export const withExecutedId = (packet: Buffer, id: number): Buffer => {
  const copy = Buffer.from(packet)
  copy.writeUInt32LE(id, HEADER_LENGTH + 1)
  return copy
}

/** Statements to put in front of a borrower's text, which makes a script of the two. */
export interface Prefix {
  readonly text: Buffer
  readonly count: number
}

export const prefixOf = (statements: ReadonlyArray<string>): Prefix => ({
  text: Buffer.from(`${statements.join(";")};`),
  count: statements.length
})

/** It is a query that is not large, and has no attributes. */
export const takesPrefix = (packet: Buffer, capabilities: number): boolean =>
  packet.length <= SAFE_PACKET_BYTES && hasHead(packet, queryHead(capabilities))

export const withPrefix = (packet: Buffer, prefix: Prefix, capabilities: number): Buffer => {
  const head = queryHead(capabilities)
  return frame(head, prefix.text, packet.subarray(HEADER_LENGTH + head.length))
}

/**
 * The server begins a second statement only after the byte 0x3B, in every `sql_mode` and client character set. So this
 * needs to know nothing of quotes or comments, and errs in one direction only: `SELECT ';'` gives true.
 * It takes bytes because a string can hide one: in latin1, mysql2 3.22 writes "Ļ" (U+013B) as 0x3B.
 */
export const mayHoldSecondStatement = (packet: Buffer): boolean => {
  if (packet[HEADER_LENGTH] !== COM_QUERY) return false
  const semicolon = packet.indexOf(SEMICOLON, HEADER_LENGTH)
  return semicolon >= 0 && packet.subarray(semicolon + 1).some((byte) => !WHITESPACE.has(byte))
}
