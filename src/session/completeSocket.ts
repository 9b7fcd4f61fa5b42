import type { Socket } from "node:net"

type Write = (data: Uint8Array | string, ...rest: Array<unknown>) => boolean

interface Stream {
  bytesRead?: number
  bytesWritten?: number
  write: Write
  emit: (event: string, ...args: Array<any>) => boolean
  cork?: () => void
  uncork?: () => void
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

/**
 * Adds what the pool needs of a `net.Socket` to a stream that lacks it, as pg's does on Cloudflare Workers. Without the
 * counts of bytes, a busy connection would look like a silent one.
 */
export const completeSocket = (socket: Socket): void => {
  const stream = socket as unknown as Stream
  if (!("bytesRead" in stream)) countBytes(stream)
  if (!stream.cork) addCork(stream)
}
