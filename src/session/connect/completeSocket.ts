import type { Socket } from "node:net"

type Write = (data: Uint8Array | string, ...rest: Array<unknown>) => boolean

interface Stream {
  bytesRead?: number
  bytesWritten?: number
  write: Write
  emit: (event: string, ...args: Array<any>) => boolean
  cork?: () => void
  uncork?: () => void
  destroyed: boolean
  destroy: (error?: Error) => unknown
}

const countBytes = (stream: Stream): void => {
  const [write, emit] = [stream.write.bind(stream), stream.emit.bind(stream)]
  stream.bytesRead = stream.bytesWritten = 0
  stream.write = (data, ...rest) => ((stream.bytesWritten! += data.length), write(data, ...rest))
  // A listener would start the flow of data before the driver is ready for it.
  stream.emit = (event, ...args) => {
    if (event === "data") stream.bytesRead! += (args[0] as Uint8Array).length
    return emit(event, ...args)
  }
}

const addCork = (stream: Stream): void => {
  const write = stream.write.bind(stream)
  const held: Array<Uint8Array> = []
  let corks = 0
  stream.cork = () => corks++
  stream.uncork = () => {
    if (--corks === 0 && held.length > 0) write(Buffer.concat(held.splice(0)))
  }
  // Only the write that closes the stream has a callback, and it must not wait.
  stream.write = (data, ...rest) =>
    corks > 0 && rest.length === 0 ? held.push(data as Uint8Array) > 0 : write(data, ...rest)
}

/** Otherwise a statement that the pool gives up would fail without the reason. */
const emitOnDestroy = (stream: Stream): void => {
  const destroy = stream.destroy.bind(stream)
  stream.destroy = (error) => {
    if (error && !stream.destroyed) process.nextTick(() => stream.emit("error", error))
    return destroy(error)
  }
}

/**
 * Adds what the pool needs of a `net.Socket` to a stream that lacks it, as pg's does on Cloudflare Workers. Without the
 * counts of bytes, a lost reply would be awaited for ever.
 */
export const completeSocket = (socket: Socket): void => {
  const stream = socket as unknown as Stream
  if (!("bytesRead" in stream)) countBytes(stream)
  // Any of Node's own streams has the rest.
  if (stream.cork) return
  addCork(stream)
  emitOnDestroy(stream)
}
