// The bytes of the commands that the pool writes itself.

/** The server's status flags. */
export const IN_TRANSACTION = 1
export const AUTOCOMMIT = 2
export const MORE_RESULTS = 8
export const STATE_CHANGED = 0x4000

/** A capability flag. */
const QUERY_ATTRIBUTES = 0x08000000

const HEADER_LENGTH = 4
const COM_QUERY = 0x03
const COM_STMT_PREPARE = 0x16
const COM_STMT_EXECUTE = 0x17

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
