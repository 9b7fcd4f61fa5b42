import type { Socket } from "node:net"
import type { Duplex } from "node:stream"

/** The stock client's `stream` is connected or connecting, and may be any duplex. The pool wants one to connect itself. */
export const asSocket = (stream: Duplex): Duplex => {
  const socket = stream.on("error", () => {}) as Socket
  const announce = (): unknown =>
    socket.destroyed
      ? socket.emit("error", socket.errored ?? new Error("the stream has closed"))
      : socket.connecting || socket.emit("connect")
  return Object.assign(socket, { connect: () => process.nextTick(announce) })
}
