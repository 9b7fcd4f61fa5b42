import { once } from "node:events"
import { type AddressInfo, connect, createServer, type Socket } from "node:net"

const CANCEL_REQUEST = 80877102

/** One message from the client. `text` is the statement that it carries, or that it binds or executes. */
export interface Message {
  readonly type: string
  readonly text: string
  readonly bytes: Buffer
}

export const frame = (type: string, body: string) => {
  const bytes = Buffer.from(`${type}size${body}`)
  bytes.writeInt32BE(bytes.length - 1, 1)
  return bytes
}

/** The same Parse or Query, with a text that the server refuses. */
export const refusing = (message: Message): Message => {
  const text = 'SELECT "not supported here"'
  if (message.type === "Q") return { ...message, bytes: frame("Q", `${text}\0`) }
  const name = message.bytes.toString("utf8", 5).split("\0")[0]
  return message.type === "P" ? { ...message, bytes: frame("P", `${name}\0${text}\0\0\0`) } : message
}

/**
 * A loopback relay that reads PostgreSQL's protocol, as proxies do. It holds extended-protocol messages until a Sync or
 * Flush, and passes a simple query on at once. `handle` gets each such request, and gives what goes to the server.
 */
export const startPgRelay = async (
  port: number,
  handle: (request: Array<Message>, client: Socket) => Array<Message> = (request) => request,
  { passesCancels = true } = {}
) => {
  const sockets = new Set<Socket>()
  const requests: Array<Array<Message>> = []
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port, host: "127.0.0.1", noDelay: true })
    for (const [from, to] of [
      [client, server],
      [server, client]
    ]) {
      sockets.add(from)
      from.on("error", () => {}).on("close", () => (sockets.delete(from), to.end()))
    }
    server.on("data", (data) => client.write(data))
    const statements = new Map<string, string>()
    let [unread, started, bound, held] = [Buffer.alloc(0), false, "", [] as Array<Message>]
    const pass = (request: Array<Message>) => {
      requests.push(request)
      server.write(Buffer.concat(handle(request, client).map(({ bytes }) => bytes)))
    }
    client.on("data", (data) => {
      unread = Buffer.concat([unread, data])
      while (unread.length >= 5) {
        const size = started ? unread.readInt32BE(1) + 1 : unread.readInt32BE(0)
        if (unread.length < size) return
        const bytes = unread.subarray(0, size)
        unread = unread.subarray(size)
        if (!started) {
          started = true
          if (bytes.readInt32BE(4) === CANCEL_REQUEST && !passesCancels) client.destroy()
          else server.write(bytes)
          continue
        }
        const [type, [first, second]] = [bytes.toString("utf8", 0, 1), bytes.toString("utf8", 5).split("\0")]
        if (type === "P") statements.set(first, second)
        if (type === "B") bound = statements.get(second) ?? ""
        const message = { type, bytes, text: { Q: first, P: second, B: bound, D: bound, E: bound }[type] ?? "" }
        if (type === "Q") pass([message])
        else if (!"PBDECSH".includes(type)) server.write(bytes)
        else if (held.push(message) && "SH".includes(type)) pass(held.splice(0))
      }
    })
  })
  await once(listener.listen(0, "127.0.0.1"), "listening")
  return {
    port: (listener.address() as AddressInfo).port,
    requests,
    close: () => {
      for (const socket of sockets) socket.destroy()
      listener.close()
    }
  }
}
