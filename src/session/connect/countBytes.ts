import type { Socket } from "node:net"

/**
 * The check for silent sockets goes by `bytesRead` and `bytesWritten`. This adds them to a stream that is no `net.Socket`,
 * such as an SSH tunnel, or pg's socket on Cloudflare Workers.
 */
export const countBytes = (socket: Socket): void => {
  if (socket.bytesRead !== undefined) return
  const write = socket.write.bind(socket) as (data: Uint8Array, ...rest: Array<unknown>) => boolean
  const counted = Object.assign(socket, {
    bytesRead: 0,
    bytesWritten: 0,
    write: (data: Uint8Array, ...rest: Array<unknown>) => ((counted.bytesWritten += data.length), write(data, ...rest))
  }) as { bytesRead: number; bytesWritten: number }
  socket.on("data", (chunk: Uint8Array) => (counted.bytesRead += chunk.length))
}
