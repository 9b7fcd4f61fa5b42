import { Socket } from "node:net"
import type pg from "pg"
import type { Endpoint } from "../../options/target.js"
import { isWorker } from "../../options/workers.js"

/** A Worker's socket does not show the server's certificate, which channel binding needs. */
const withoutBinding = (config: object): object => {
  if ((config as { requireChannelBinding?: boolean }).requireChannelBinding)
    throw new Error("channel_binding=require cannot be met on Cloudflare Workers. Remove it, and rely on sslmode.")
  return { enableChannelBinding: false }
}

/** The config for one endpoint. With an address, the socket goes there, and TLS still checks the host's name. */
export const configFor = <Config extends pg.ClientConfig>(
  config: Config,
  { host, port, address }: Endpoint
): Config => {
  const stream = (...args: []): Socket => {
    const socket = (config.stream?.(...args) ?? new Socket()) as Socket
    const connect = socket.connect.bind(socket)
    return Object.assign(socket, { connect: () => connect(port, address!) })
  }
  // Older versions of pg check the certificate of an IP address against "localhost". The key is not enumerable.
  const ssl = config.ssl && Object.defineProperties({ host }, Object.getOwnPropertyDescriptors(config.ssl as object))
  return { ...config, host, port, ssl, ...(address && { stream }), ...(isWorker && withoutBinding(config)) }
}
