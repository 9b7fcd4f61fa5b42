import type pg from "pg"
import { internalsOf } from "../compat/internals.js"

/**
 * Sends a CancelRequest, which needs no login and so works on a full server. The socket closes when the request has
 * been read, but a proxy may pass it on later still.
 */
export const requestCancel = (target: pg.Client, config: pg.ClientConfig, signal: AbortSignal): Promise<void> => {
  // A client that never logs in, for a socket with the same address and TLS settings.
  const { connection, ssl, sslNegotiation } = internalsOf(new (target.constructor as typeof pg.Client)(config))
  return new Promise<void>((resolve, reject) => {
    const { processID, secretKey } = internalsOf(target)
    let sent = false
    signal.addEventListener("abort", reject)
    connection.on(ssl ? "sslconnect" : "connect", () => {
      connection.cancel(processID, secretKey)
      sent = true
    })
    if (ssl && sslNegotiation !== "direct") connection.on("connect", () => connection.requestSsl())
    connection.on("error", reject)
    connection.on("end", () => (sent ? resolve() : reject(new Error("closed before the request was sent"))))
    if (target.host.startsWith("/")) connection.connect(`${target.host}/.s.PGSQL.${target.port}`)
    else connection.connect(target.port, target.host)
  }).finally(() => connection.stream.destroy())
}
