// The messages that a client sends. Each is a type byte, a length that counts itself, and a body.

export const typeOf = (letter: string): number => letter.charCodeAt(0)

export const HEADER_LENGTH = 5

export const Sent = {
  bind: typeOf("B"),
  close: typeOf("C"),
  describe: typeOf("D"),
  execute: typeOf("E"),
  flush: typeOf("H"),
  parse: typeOf("P"),
  query: typeOf("Q"),
  sync: typeOf("S"),
  terminate: typeOf("X")
} as const

const int32 = (value: number): Buffer => {
  const bytes = Buffer.allocUnsafe(4)
  bytes.writeInt32BE(value)
  return bytes
}

export const message = (type: number, ...parts: ReadonlyArray<Buffer | string>): Buffer => {
  const bytes = Buffer.concat([
    Buffer.of(type, 0, 0, 0, 0),
    ...parts.map((part) => (typeof part === "string" ? Buffer.from(part) : part))
  ])
  bytes.writeInt32BE(bytes.length - 1, 1)
  return bytes
}

/** The zero-terminated string that begins at `start`. */
export const stringAt = (bytes: Buffer, start: number): string => bytes.toString("utf8", start, bytes.indexOf(0, start))

/** A string is sent in the text format, and a buffer in the binary one. */
export type Parameter = string | Buffer | null

/** The name `""` is that of the unnamed statement, which the next Parse replaces. */
export const parse = (name: string, text: string): Buffer => message(Sent.parse, `${name}\0${text}\0\0\0`)

const NOTHING = Buffer.alloc(0)

/** It runs for each batched read, so it fills one buffer, which ends with the messages of `next`. */
export const bind = (name: string, values: ReadonlyArray<Parameter> = [], next: Buffer = NOTHING): Buffer => {
  // The two names, three counts, and for each value its format and length.
  let length = HEADER_LENGTH + name.length + 2 + 6 + 6 * values.length
  for (const value of values) length += value === null ? 0 : Buffer.byteLength(value)
  const bytes = Buffer.allocUnsafe(length + next.length)
  bytes[0] = Sent.bind
  let at = bytes.writeUInt8(0, bytes.writeInt32BE(length - 1, 1))
  for (let index = 0; index < name.length; index++) bytes[at++] = name.charCodeAt(index)
  at = bytes.writeUInt16BE(values.length, bytes.writeUInt8(0, at))
  for (const value of values) at = bytes.writeUInt16BE(Buffer.isBuffer(value) ? 1 : 0, at)
  at = bytes.writeUInt16BE(values.length, at)
  for (const value of values) {
    const size =
      value === null ? -1 : typeof value === "string" ? bytes.write(value, at + 4) : value.copy(bytes, at + 4)
    at = bytes.writeInt32BE(size, at) + Math.max(size, 0)
  }
  bytes.set(next, bytes.writeUInt16BE(0, at))
  return bytes
}

export const closeStatement = (name: string): Buffer => message(Sent.close, `S${name}\0`)
export const closesPortal = (sent: Buffer): boolean => sent[0] === Sent.close && sent[HEADER_LENGTH] === typeOf("P")
export const simpleQuery = (text: string): Buffer => message(Sent.query, `${text}\0`)

export const DESCRIBE = message(Sent.describe, "P\0")
export const EXECUTE = message(Sent.execute, "\0\0\0\0\0")
export const SYNC = message(Sent.sync)

export const NO_VALUES = bind("")

export const isUnnamedBind = (sent: Buffer | undefined): boolean =>
  sent?.[0] === Sent.bind && sent[HEADER_LENGTH] === 0 && sent[HEADER_LENGTH + 1] === 0

/** Whether one of the values in a Bind of the unnamed statement is NULL. */
export const hasNull = (bind: Buffer): boolean => {
  const countAt = HEADER_LENGTH + 4 + 2 * bind.readUInt16BE(HEADER_LENGTH + 2)
  for (let left = bind.readUInt16BE(countAt), at = countAt + 2; left > 0; left--) {
    const size = bind.readInt32BE(at)
    if (size < 0) return true
    at += 4 + size
  }
  return false
}

/** The Parse of a simple Query's text, which is copied as it is. */
export const parseOf = (query: Buffer): Buffer => {
  const parse = Buffer.allocUnsafe(query.length + 3)
  parse[0] = Sent.parse
  parse.writeInt32BE(parse.length - 1, 1)
  parse[HEADER_LENGTH] = 0
  query.copy(parse, HEADER_LENGTH + 1, HEADER_LENGTH)
  parse.writeInt16BE(0, parse.length - 2)
  return parse
}

/** Says the same as a simple Query of one statement, in the extended protocol. */
export const toExtended = (query: Buffer): Array<Buffer> => [parseOf(query), NO_VALUES, DESCRIBE, EXECUTE]

/** The first name in a Parse or Bind is nearly always empty, and a search costs a call into Node's native code. */
const afterFirstName = (sent: Buffer): number =>
  (sent[HEADER_LENGTH] === 0 ? HEADER_LENGTH : sent.indexOf(0, HEADER_LENGTH)) + 1

/** Where a Parse or a Bind has its statement's name. A Bind names its portal first. */
const nameStart = (sent: Buffer): number => (sent[0] === Sent.parse ? HEADER_LENGTH : afterFirstName(sent))

export const statementNameOf = (sent: Buffer): string => {
  const start = nameStart(sent)
  return sent[start] === 0 ? "" : stringAt(sent, start)
}

/** The same Parse or Bind, for the statement of this name. */
export const withName = (sent: Buffer, name: string): Buffer => {
  const start = nameStart(sent)
  return message(sent[0]!, sent.subarray(HEADER_LENGTH, start), name, sent.subarray(sent.indexOf(0, start)))
}

/** The ids of the types that a Parse gives to its parameters. As a rule it leaves them all to the server. */
export const parameterTypesOf = (parse: Buffer): Array<number> => {
  const types: Array<number> = []
  for (let at = parse.indexOf(0, afterFirstName(parse)) + 3; at < parse.length; at += 4)
    types.push(parse.readUInt32BE(at))
  return types
}

/** The SQL of a Query or a Parse. */
export const textOf = (sent: Buffer): string =>
  stringAt(sent, sent[0] === Sent.query ? HEADER_LENGTH : afterFirstName(sent))

// The first message on a connection has no type byte.
const firstMessage = (...parts: ReadonlyArray<Buffer | string>): Buffer => message(0, ...parts).subarray(1)

export const SSL_REQUEST = firstMessage(int32(80877103))

/** `key` is the body of the session's BackendKeyData. */
export const cancelRequest = (key: Buffer): Buffer => firstMessage(int32(80877102), key)

/** Adds settings to a StartupMessage. Of two with one name, the server takes the later. */
export const withParameters = (startup: Buffer, parameters: Readonly<Record<string, string>>): Buffer =>
  firstMessage(startup.subarray(4, -1), ...Object.entries(parameters).map((pair) => `${pair.join("\0")}\0`), "\0")
