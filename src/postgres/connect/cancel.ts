import type { Socket } from "node:net"
import { property } from "../../diagnostics/words.js"
import { cancelRequest } from "../protocol/messages.js"

/** A statement timeout has the same code. If the server speaks another language, a cancel is taken for such a timeout. */
export const isCancelled = (error: unknown): boolean =>
  property(error, "code") === "57014" && /user request/.test(String(property(error, "message")))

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
