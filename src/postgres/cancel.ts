import { Effect } from "effect"
import pg from "pg"
import { internalsOf } from "./internals.js"

/**
 * Sends a CancelRequest, which needs no login and so works on a full server. The socket closes when the request has
 * been read, but a proxy may pass it on later still.
 */
export const requestCancel = (target: pg.Client, config: pg.ClientConfig): Effect.Effect<void, unknown> =>
  Effect.acquireUseRelease(
    // A client that never logs in, for a socket with the same address and TLS settings.
    Effect.sync(() => internalsOf(new pg.Client(config))),
    ({ connection, ssl, sslNegotiation }) =>
      Effect.async<void, unknown>((resume) => {
        const { processID, secretKey } = internalsOf(target)
        let sent = false
        connection.on(ssl ? "sslconnect" : "connect", () => {
          connection.cancel(processID, secretKey)
          sent = true
        })
        if (ssl && sslNegotiation !== "direct") connection.on("connect", () => connection.requestSsl())
        connection.on("error", (error) => resume(Effect.fail(error)))
        connection.on("end", () => resume(sent ? Effect.void : Effect.fail("closed before the request was sent")))
        if (target.host.startsWith("/")) connection.connect(`${target.host}/.s.PGSQL.${target.port}`)
        else connection.connect(target.port, target.host)
      }),
    ({ connection }) => Effect.sync(() => connection.stream.destroy())
  )
