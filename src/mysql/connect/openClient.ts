import { connect, type Socket } from "node:net"
import mysql from "mysql2"
import type { Endpoint } from "../../options/target.js"
import { checkClient, nameHostForTls } from "../compat/internals.js"

/** Makes mysql2's client, which begins to connect at once. Throws if this version of mysql2 lacks what the pool needs. */
export const openClient = (config: mysql.ConnectionOptions, { host, port, address }: Endpoint): mysql.Connection => {
  const { enableKeepAlive: keepAlive = true, keepAliveInitialDelay } = config
  const tcp = { port, noDelay: true, keepAlive, keepAliveInitialDelay }
  const stream = config.stream ?? (address && ((): Socket => connect({ ...tcp, host: address })))
  const where = host.startsWith("/") ? { socketPath: host } : { host, port }
  const client = mysql.createConnection({ ...config, ...where, ...(stream && { stream }) })
  const unsupported = checkClient(client)
  if (unsupported) {
    client.on("error", () => {}).destroy()
    throw unsupported
  }
  if (config.ssl) nameHostForTls(client, host)
  return client
}
