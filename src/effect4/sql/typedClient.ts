// What sql-pg 4's ways need of pg beyond its documented API. test/sql/effect4.test.ts guards it.
import { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import type { Duplex } from "node:stream"
import pg from "pg"
import { internalsOf, type Protocol } from "../../postgres/compat/internals.js"
import type { PgConfig } from "../../postgres/PgWire.js"

const HEADER = 5
const [DATA_ROW, NO_TLS] = Buffer.from("DN")

export interface TypedProtocol extends Protocol {
  /** While it is set, it gets the body of each row in pg's place, which would read binary values as text. */
  takeRow?: ((body: Buffer) => void) | undefined
  /** Starts to parse what `stream` emits. */
  attachListeners(stream: EventEmitter): void
}

/** Gives a function that takes the socket's chunks, and passes all but the rows of a typed query on to `parser`. */
const divertRows = (protocol: TypedProtocol, parser: EventEmitter): ((chunk: Buffer) => void) => {
  let [chunks, held, needed] = [[] as Array<Buffer>, 0, HEADER]
  return (chunk) => {
    chunks.push(chunk)
    held += chunk.length
    if (held < needed) return
    const bytes = chunks.length === 1 ? chunk : Buffer.concat(chunks)
    let [passed, at] = [0, 0]
    for (; (needed = at + HEADER > held ? HEADER : 1 + bytes.readUInt32BE(at + 1)) <= held - at; at += needed) {
      if (bytes[at] !== DATA_ROW) continue
      // What came before it says whose row this is.
      if (passed < at) parser.emit("data", bytes.subarray(passed, at))
      passed = protocol.takeRow ? at + needed : at
      protocol.takeRow?.(bytes.subarray(at + HEADER, at + needed))
    }
    if (passed < at) parser.emit("data", bytes.subarray(passed, at))
    chunks = at < held ? [bytes.subarray(at)] : []
    held -= at
  }
}

/** With `sslmode=prefer` the stock client goes on in the clear when the server has no TLS, where pg gives up. */
const allowClear = (protocol: TypedProtocol): void => {
  const request = protocol.requestSsl.bind(protocol)
  protocol.requestSsl = () => {
    const { stream } = protocol
    const [upgrade] = stream.listeners("data")
    stream.removeAllListeners("data").once("data", (reply: Buffer) => {
      if (reply.length > 1 || reply[0] !== NO_TLS) return upgrade!(reply)
      protocol.attachListeners(stream)
      protocol.emit("sslconnect")
    })
    request()
  }
}

export const typedClient = (startupParameters: Readonly<Record<string, string>>): typeof pg.Client =>
  class extends pg.Client {
    constructor(config?: string | PgConfig) {
      super(config)
      const protocol = internalsOf(this).connection as TypedProtocol
      const attach = protocol.attachListeners.bind(protocol)
      protocol.attachListeners = (stream) => {
        const parser = new EventEmitter()
        attach(parser)
        stream.on("data", divertRows(protocol, parser))
      }
      if (/^(prefer|allow)$/.test((config as PgConfig).statedMode ?? "")) allowClear(protocol)
    }

    getStartupConf(): object {
      return { ...Reflect.apply(Reflect.get(pg.Client.prototype, "getStartupConf"), this, []), ...startupParameters }
    }
  }

/** The stock client's `stream` is connected or connecting, and may be any duplex. pg wants a socket to connect itself. */
export const asSocket = (stream: Duplex): Duplex => {
  const socket = stream.on("error", () => {}) as Socket
  const announce = (): unknown =>
    socket.destroyed
      ? socket.emit("error", socket.errored ?? new Error("the stream has closed"))
      : socket.connecting || socket.emit("connect")
  Object.assign(socket, { connect: () => process.nextTick(announce) })
  if (socket.bytesRead !== undefined) return socket
  // The watch for silent sockets goes by these counts.
  const push = socket.push.bind(socket)
  const counted = Object.assign(socket, {
    bytesRead: 0,
    bytesWritten: 0,
    setNoDelay: () => socket,
    setKeepAlive: () => socket
  })
  socket.push = (chunk: Buffer | null) => ((counted.bytesRead += chunk?.length ?? 0), push(chunk))
  return socket
}
