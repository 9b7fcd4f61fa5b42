import { once } from "node:events"
import { connect, createServer } from "node:net"

export const COM = { QUIT: 0x01, QUERY: 0x03, PING: 0x0e, PREPARE: 0x16, SET_OPTION: 0x1b, RESET: 0x1f }

const frame = (payload) =>
  Buffer.concat([Buffer.of(payload.length, payload.length >> 8, payload.length >> 16, 0), payload])

/**
 * A loopback relay that reads MySQL's commands. `makeJudge` is called for each connection, and its judge for each
 * command. It answers "refuse", "ignore" (to succeed without effect), or nothing. The server itself then gives the error
 * or the OK, which keeps the replies in order. With `hidesId`, clients get another connection id, as from a real proxy.
 */
export const startRelay = async (port, makeJudge, { hidesId }) => {
  const sockets = new Set()
  const commands = []
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port, host: "127.0.0.1", noDelay: true })
    const judge = makeJudge()
    for (const [from, to] of [
      [client, server],
      [server, client]
    ]) {
      sockets.add(from)
      from.on("error", () => {}).on("close", () => to.end())
    }
    server.once("data", (greeting) => {
      if (hidesId) greeting.writeUInt32LE(2_000_000_000, greeting.indexOf(0, 5) + 1)
      client.write(greeting)
      server.pipe(client)
    })

    // Oracle's MySQL expects a count of query attributes before each text.
    let head = Buffer.of(COM.QUERY)
    const pass = (packet) => {
      if (packet[3] !== 0) return packet
      const command = packet[4]
      if (command === COM.QUERY && packet[5] === 0) head = packet.subarray(4, 7)
      const sql = command === COM.QUERY ? packet.subarray(4 + head.length).toString() : ""
      commands.push({ command, sql })
      const verdict = command === COM.QUIT ? undefined : judge({ command, sql })
      const instead = verdict === "refuse" ? "SIGNAL SQLSTATE '42000' SET MESSAGE_TEXT = 'unsupported'" : "DO 0"
      return verdict ? frame(Buffer.concat([head, Buffer.from(instead)])) : packet
    }
    let unread = Buffer.alloc(0)
    client.on("data", (data) => {
      unread = Buffer.concat([unread, data])
      while (unread.length >= 4 && unread.length >= 4 + unread.readUIntLE(0, 3)) {
        const length = 4 + unread.readUIntLE(0, 3)
        server.write(pass(unread.subarray(0, length)))
        unread = unread.subarray(length)
      }
    })
  })
  await once(listener.listen(0, "127.0.0.1"), "listening")
  return {
    port: listener.address().port,
    commands,
    close: () => {
      for (const socket of sockets) socket.destroy()
      listener.close()
    }
  }
}
