import { Duplex } from "node:stream"
import { UnexpectedReply } from "../../session/Wire.js"
import { words } from "../../sqltext/tokens.js"
import type { Destination } from "../connect/dial.js"
import { forEachMessage, MessageReader } from "../protocol/MessageReader.js"
import type { Pipeline } from "../protocol/Pipeline.js"

export interface ClientStreamListener {
  onConnect(to: Destination): void
  /** During the login. The first such write is the StartupMessage. */
  onLoginBytes(bytes: Buffer): void
  onMessage(message: Buffer): void
  /** pg corks the stream while it writes a query, and has now written all of it that it will. */
  onUncork(): void
}

/** What pg's client has in place of a socket. The pool gets all that it writes, and chooses what it reads. */
export class ClientStream extends Duplex {
  private readonly reader = new MessageReader()
  private readonly onMessage = (message: Buffer): void => this.listener.onMessage(message)

  constructor(
    private readonly pipeline: Pipeline,
    private readonly listener: ClientStreamListener
  ) {
    super()
  }

  /** Has pg read these messages. It does so at once, unless a COPY stream has paused the flow. */
  deliver(messages: Buffer): void {
    try {
      if (!this.destroyed && !this.push(messages)) this.pipeline.socket.pause?.()
    } catch (thrown) {
      // Another kind of server has answered, and pg's parser has choked on that.
      if (this.pipeline.isLoggingIn) return void this.destroy(new UnexpectedReply())
      // A listener of the user's has thrown, as it could on a socket. pg's parser does not recover from that.
      this.destroy(new Error("a callback of the client threw an error"))
      process.nextTick(() => {
        throw thrown
      })
    }
  }

  override _read(): void {
    this.pipeline.socket.resume?.()
  }

  /** Nothing is buffered here, so Node's queue of writes is passed over. It would cost more than the rest of a query. */
  override write(chunk: Buffer, encodingOrCallback?: unknown, callback?: unknown): boolean {
    const { pipeline } = this
    if (pipeline.isLoggingIn) this.listener.onLoginBytes(chunk)
    else if (!this.destroyed) {
      const messages = this.reader.read(chunk)
      if (messages) forEachMessage(messages, this.onMessage)
    }
    const done = callback ?? encodingOrCallback
    if (typeof done === "function") process.nextTick(done)
    // The socket's own `drain` is passed on.
    return !pipeline.socket.writableNeedDrain
  }

  override cork(): void {}

  override uncork(): void {
    this.listener.onUncork()
  }

  override _final(done: () => void): void {
    this.pipeline.socket.end()
    done()
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.pipeline.socket.destroy()
    done(error)
  }

  connect(portOrPath: number | string, host?: string): void {
    this.listener.onConnect(host === undefined ? { path: String(portOrPath) } : { host, port: Number(portOrPath) })
  }

  /** The socket has it already. */
  setNoDelay(): this {
    return this
  }

  // pg, and programs that look at its socket, expect these too. Channel binding needs the certificate.
  static {
    const names = `setKeepAlive setTimeout ref unref destroySoon resetAndDestroy address readyState bytesRead bytesWritten
      pending remoteFamily remoteAddress remotePort localAddress localPort encrypted authorized getPeerCertificate getProtocol getCipher`
    for (const name of words(names)) {
      Object.defineProperty(this.prototype, name, {
        get(this: ClientStream): unknown {
          const { socket } = this.pipeline
          const value: unknown = Reflect.get(socket, name)
          return typeof value === "function" ? value.bind(socket) : value
        }
      })
    }
  }
}
