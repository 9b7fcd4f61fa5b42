import { Socket } from "node:net"
import type pg from "pg"
import type { Endpoint } from "../driver/Wire.js"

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
  return { ...config, host, port, ...(address && { stream }) }
}
