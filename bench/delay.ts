// A loopback proxy, in a process of its own, that holds what clients send for a millisecond.
import { type AddressInfo, connect, createServer } from "node:net"

const proxy = createServer({ noDelay: true }, (client) => {
  const server = connect({ port: Number(process.argv[2]), host: "127.0.0.1", noDelay: true })
  client.on("data", (data) => setTimeout(() => server.write(data), 1))
  client.on("error", () => {}).on("close", () => setTimeout(() => server.end(), 1))
  server.on("error", () => {}).pipe(client)
})
proxy.listen(0, "127.0.0.1", () => process.send!((proxy.address() as AddressInfo).port))
process.once("disconnect", () => process.exit())
