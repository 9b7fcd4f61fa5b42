import { HEADER_LENGTH } from "./messages.js"

/** The length, with its header, of the message that begins at `start`. */
export const lengthAt = (bytes: Buffer, start: number): number =>
  1 + (((bytes[start + 1]! << 24) | (bytes[start + 2]! << 16) | (bytes[start + 3]! << 8) | bytes[start + 4]!) >>> 0)

/** Cuts a stream of bytes at the ends of messages. It copies only when a message arrives in several chunks. */
export class MessageReader {
  private chunks: Array<Buffer> = []
  private held = 0
  private needed = HEADER_LENGTH

  /** The messages that this chunk completes, one after the other in one buffer. */
  read(chunk: Buffer): Buffer | undefined {
    let bytes = chunk
    if (this.held > 0) {
      this.chunks.push(chunk)
      this.held += chunk.length
      if (this.held < this.needed) return undefined
      bytes = Buffer.concat(this.chunks)
      this.chunks = []
    }
    let end = 0
    while (end + HEADER_LENGTH <= bytes.length) {
      const next = end + lengthAt(bytes, end)
      if (next > bytes.length) break
      end = next
    }
    this.held = bytes.length - end
    if (this.held === 0) return bytes
    this.chunks.push(bytes.subarray(end))
    this.needed = this.held < HEADER_LENGTH ? HEADER_LENGTH : lengthAt(bytes, end)
    return end > 0 ? bytes.subarray(0, end) : undefined
  }
}

export const forEachMessage = (messages: Buffer, visit: (message: Buffer) => void): void => {
  for (let start = 0; start < messages.length;) {
    const end = start + lengthAt(messages, start)
    visit(start === 0 && end === messages.length ? messages : messages.subarray(start, end))
    start = end
  }
}
