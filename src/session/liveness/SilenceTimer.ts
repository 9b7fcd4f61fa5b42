import type { Socket } from "node:net"
import type { Session } from "../Session.js"

/** The most that the buffers between here and the server can hide, and the least speed that a good link is trusted with. */
const BUFFERS = 8 * 2 ** 20
export const TRUSTED_BYTES_PER_MILLI = 64
/** The system takes more of an upload only when a good part of its buffer has drained. */
const LONGEST_BLOCKED = 20_000

interface Handle {
  readonly writeQueueSize?: number
  readonly _parent?: Handle
}

/** The bytes that the system has yet to take. Node's public count falls only when a whole write is done. */
const unsentBytes = (socket: Socket): number => {
  const handle = (socket as { _handle?: Handle })._handle
  return (handle?._parent ?? handle)?.writeQueueSize ?? 0
}

/** Changes whenever the session gets anywhere. `undefined` while it waits for nothing. */
const markOf = ({ wire, running, failure }: Session): string | undefined =>
  (running || wire.cleaning) && !failure
    ? `${wire.socket.bytesRead} ${wire.socket.bytesWritten} ${unsentBytes(wire.socket)}`
    : undefined

/** A stretch of time in which a session has got nowhere, counted in rounds of the watch. */
export class SilenceTimer {
  private millis = 0

  private constructor(
    private readonly mark: string | undefined,
    private readonly running: unknown,
    /** How long this statement's upload was seen to move. */
    private readonly uploadMillis: number
  ) {}

  static observe(session: Session, last: SilenceTimer | undefined, round: number): SilenceTimer {
    if (last?.lasts(session)) return last
    const continues = last !== undefined && last.running !== undefined && last.running === session.running
    return new SilenceTimer(markOf(session), session.running, continues ? last.uploadMillis + last.millis + round : 0)
  }

  lasts(session: Session): boolean {
    return this.mark !== undefined && this.mark === markOf(session)
  }

  add(millis: number): void {
    this.millis += millis
  }

  /**
   * Whether a server that waits for its client has lost the statement, rather than being still about to get it.
   * A link with a `slowness` of 2 is trusted with half the speed.
   */
  owesReply({ wire, upload }: Session, slowness = 1): boolean {
    if (wire.paused) return false
    const millis = this.millis / slowness
    if (unsentBytes(wire.socket) > 0) return millis >= LONGEST_BLOCKED
    // Of an upload too large to hide, the part that was seen to go gives the speed.
    const seen = upload > BUFFERS ? (2 * this.uploadMillis * BUFFERS) / (upload - BUFFERS) : Infinity
    return millis >= Math.min(seen, Math.min(upload, BUFFERS) / TRUSTED_BYTES_PER_MILLI)
  }
}
