// Opens the socket, and does TLS on it. pg sees only the plain bytes inside.
import { isIP, type Socket } from "node:net"
import { type ConnectionOptions, connect as connectTls } from "node:tls"
import { SSL_REQUEST } from "../protocol/messages.js"
import { negotiatesDirectly, type PgConfig } from "./PgConfig.js"

/** Where pg asks to be connected. */
export type Destination = { readonly path: string } | { readonly host: string; readonly port: number }

/** The next such event, or else the socket's error or end. */
const next = <A>(socket: Socket, event: "connect" | "data"): Promise<A> =>
  new Promise((resolve, reject) => {
    const closed = (): void => reject(new Error("Connection terminated unexpectedly"))
    socket.once("error", reject).once("close", closed)
    socket.once(event, (value: A) => (socket.off("error", reject).off("close", closed), resolve(value)))
  })

/** False if the server has no TLS, and that is allowed. */
const askForTls = async (socket: Socket, { allowsPlaintext, statedMode = "" }: PgConfig): Promise<boolean> => {
  socket.write(SSL_REQUEST)
  // Any byte beyond the first would have come before the encryption, and so from anybody.
  const answer = (await next<Buffer>(socket, "data")).toString()
  if (answer === "S") return true
  if (answer !== "N") throw new Error("There was an error establishing an SSL connection")
  if (allowsPlaintext && /^(prefer|allow)$/.test(statedMode)) return false
  throw new Error("The server does not support SSL connections")
}

const startTls = (socket: Socket, host: string | undefined, ssl: ConnectionOptions, isDirect: boolean): Socket => {
  const options: ConnectionOptions = {
    socket,
    ...(host && { host }),
    ...ssl,
    // pg hides the key from logs, and so from a spread.
    ...("key" in ssl && { key: ssl.key }),
    ...(isDirect && { ALPNProtocols: ["postgresql"] }),
    // An IP address may not be sent as a server name.
    ...(host && !isIP(host) && { servername: host })
  }
  // On Cloudflare Workers a socket upgrades itself.
  if (!("startTls" in socket)) return connectTls(options)
  ;(socket.startTls as (options: ConnectionOptions) => void)(options)
  return socket
}

/** Gives the socket to talk on. With an `address` it connects there, and TLS still checks the host's name. */
export const dial = async (socket: Socket, to: Destination, config: PgConfig, address?: string): Promise<Socket> => {
  const connected = next(socket, "connect")
  // A stream of the user's may lack what only TCP has.
  socket.setNoDelay?.(true)
  if ("path" in to) socket.connect(to.path)
  else socket.connect(to.port, address ?? to.host)
  await connected
  if (config.keepAlive) socket.setKeepAlive?.(true, config.keepAliveInitialDelayMillis ?? 0)
  const isDirect = negotiatesDirectly(config)
  if (!config.ssl || !(isDirect || (await askForTls(socket, config)))) return socket
  return startTls(socket, "host" in to ? to.host : undefined, config.ssl === true ? {} : config.ssl, isDirect)
}
