import { once } from "node:events"
import { type AddressInfo, connect, createServer, type Socket } from "node:net"

interface Link {
  readonly client: Socket
  readonly server: Socket | undefined
  stalled: boolean
  delay: number
}

/** A loopback proxy to a port or a Unix socket, which can stall, cut and delay. */
export const startProxy = async (targetPort: number | string, host = "127.0.0.1", port = 0) => {
  const links = new Set<Link>()
  const controls = {
    targetPort,
    /** New sockets are accepted and never answered. */
    silent: false,
    /** Milliseconds by which the bytes of new sockets are held up, each way. */
    delay: 0,
    /** The most that each client may send in a second. */
    uploadRate: Infinity,
    accepted: 0,
    /** How many times clients have written. */
    writes: 0,
    /** A reply has been passed on since a client last wrote. */
    answered: true,
    /** Changes what clients send, as text of the same length. */
    rewrite: undefined as ((sent: string) => string) | undefined,
    /** Drops the next connection whose client sends this. If it `delivers` that, the server's reply is what gets lost. */
    cutAt: undefined as { readonly sent: RegExp; readonly delivers: boolean } | undefined,
    /** Everything that clients have sent, when it is set to a string. */
    sent: undefined as string | undefined
  }

  const listener = createServer({ noDelay: true }, (client) => {
    const target = controls.targetPort
    const address = typeof target === "string" ? { path: target } : { port: target, host: "127.0.0.1" }
    const server = controls.silent ? undefined : connect({ ...address, noDelay: true })
    const link: Link = { client, server, stalled: !server, delay: controls.delay }
    controls.accepted++
    links.add(link)
    const later = (act: () => unknown) => link.stalled || (link.delay ? setTimeout(act, link.delay) : act())
    const forward = (from: Socket | undefined, to: Socket | undefined) => {
      from?.on("error", () => {})
      from?.on("close", () => later(() => to?.end()))
      from?.on("data", (data: Buffer) => {
        if (from === client && !link.stalled && controls.cutAt?.sent.test(data.toString("latin1"))) {
          if (controls.cutAt.delivers) server!.write(data)
          controls.cutAt = undefined
          return void client.destroy()
        }
        if (from === client) controls.writes++
        if (from === client && controls.rewrite) data = Buffer.from(controls.rewrite(data.toString("latin1")), "latin1")
        if (from === client && controls.sent !== undefined) controls.sent += data.toString("latin1")
        if (from === client) controls.answered = false
        later(() => to?.writable && to.write(data, () => (controls.answered ||= to === client)))
        if (link.stalled && data.length > 16_000) {
          // A real stall takes no more than its buffers hold. Small writes are read, so that a close is seen.
          from.pause()
        } else if (from === client && controls.uploadRate < Infinity) {
          from.pause()
          setTimeout(() => from.resume(), (1_000 * data.length) / controls.uploadRate)
        } else if (to?.writableNeedDrain) {
          from.pause()
          to.once("drain", () => from.resume())
        }
      })
      from?.on("close", () => client.destroyed && (server?.destroyed ?? true) && links.delete(link))
      to?.on("close", () => from?.resume())
    }
    forward(client, server)
    forward(server, client)
  })
  await once(listener.listen(port, host), "listening")

  const cut = () => {
    for (const { client, server } of links) for (const socket of [client, server]) socket?.destroy()
  }
  return Object.assign(controls, {
    port: (listener.address() as AddressInfo).port,
    /** Open sockets, or the first `count` of them, pass nothing more either way, not even a close. */
    stall: (count = Infinity) => {
      for (const link of [...links].filter(({ stalled }) => !stalled).slice(0, count)) link.stalled = true
    },
    cut,
    /** Ends the delay of open sockets. Call it while nothing is on its way, or bytes would overtake each other. */
    hurry: () => {
      for (const link of links) link.delay = 0
    },
    openSockets: () => [...links].filter(({ client }) => !client.destroyed).length,
    close: () => {
      cut()
      listener.close()
    }
  })
}
