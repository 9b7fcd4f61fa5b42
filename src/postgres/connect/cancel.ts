import type { Socket } from "node:net"
import { cancelRequest } from "../protocol/messages.js"

/**
 * Sends a CancelRequest, which needs no login and so works on a full server. The socket closes when the request has
 * been read, but a proxy may pass it on later still.
 */
export const requestCancel = (
  socket: Socket,
  dial: () => Promise<Socket>,
  key: Buffer,
  signal: AbortSignal
): Promise<void> =>
  new Promise<void>((resolve, reject) => {
    signal.addEventListener("abort", reject)
    socket.on("error", reject)
    dial().then((open) => {
      // Only a socket that is being read learns of its end.
      open.on("error", reject).on("data", () => {})
      open.once("close", () => resolve()).write(cancelRequest(key))
    }, reject)
  }).finally(() => socket.destroy())
