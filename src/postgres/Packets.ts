import type pg from "pg"
import type { Assignment } from "../session/requestSettings.js"
import type { TextRow } from "../session/Wire.js"
import { encode, interceptReplies, prepareValue, type Protocol } from "./internals.js"

/** Some of the pool's own statements, ready to be sent. pg never sees their replies. */
export interface Step {
  readonly bytes: Buffer
  /** How many statements it runs. */
  readonly count: number
  /** It is part of a cleaning, so its errors and notices are not the borrower's. */
  readonly cleans?: boolean
  /** The settings of a request that it applies. */
  readonly assigns?: ReadonlyArray<Assignment>
  readonly onRow?: (row: TextRow) => void
  /** Sees every message that answers it. */
  readonly onReply?: (event: string, message: any) => void
  readonly onDone?: () => void
}

export const step = (text: string, values?: ReadonlyArray<unknown>): Step => ({
  count: 1,
  bytes: encode((protocol) => {
    protocol.parse({ text })
    protocol.bind({ values, valueMapper: prepareValue })
    protocol.execute({})
  })
})

/** The place in a packet of the statement that pg wrote, and whose replies pg gets. */
export interface Passenger {
  /** Its messages, without a Sync. None for a cursor or COPY, which writes its own. */
  readonly messages: ReadonlyArray<Buffer>
  /** The server answers it with ReadyForQuery unasked, so nothing may follow it in the packet. */
  readonly endsPacket: boolean
}

export interface Failure {
  readonly error: pg.DatabaseError
  /** The step that failed. pg has had the error if there is none. */
  readonly step: Step | undefined
  /** The server got as far as the passenger. */
  readonly reached: boolean
}

export interface Packet {
  readonly before: ReadonlyArray<Step>
  readonly passenger?: Passenger
  readonly after?: ReadonlyArray<Step> | undefined
  readonly done: (failure: Failure | undefined) => void
}

const SYNC = encode((protocol) => protocol.sync())

/**
 * Writes several statements as one packet with one Sync, and hands each reply to its owner. After an error the server
 * skips all up to the Sync, so no statement runs unless those before it have succeeded.
 */
export class Packets {
  /** From the last ReadyForQuery: idle, in a transaction, or in one that has failed. */
  status: "I" | "T" | "E" = "I"
  /** Gives pg a message as though the server had sent it. */
  readonly deliver: (event: string, message: unknown) => void
  private readonly inFlight: Array<Packet> = []
  /** How far the replies to the oldest packet have come: the part, and the statements within it. */
  private part = 0
  private completed = 0
  private failure: Failure | undefined = undefined

  constructor(
    private readonly protocol: Protocol,
    /** Sees every message first, and returns true to keep it from everybody else. */
    watch: (event: string, message: any, forPassenger: boolean) => boolean
  ) {
    this.deliver = interceptReplies(protocol, (event, message) => {
      const step = this.currentStep()
      return watch(event, message, step === undefined) || this.route(event, message, step)
    })
  }

  get idle(): boolean {
    return this.inFlight.length === 0
  }

  send(packet: Packet): void {
    const { before, passenger, after = [] } = packet
    const bytes: Array<Buffer> = []
    for (const step of before) bytes.push(step.bytes)
    for (const message of passenger?.messages ?? []) bytes.push(message)
    for (const step of after) bytes.push(step.bytes)
    if (!passenger?.endsPacket) bytes.push(SYNC)
    this.inFlight.push(packet)
    if (bytes.length > 0) this.write(Buffer.concat(bytes))
  }

  sendBoth(first: Packet, second: Packet): void {
    this.protocol.stream.cork()
    this.send(first)
    this.send(second)
    this.protocol.stream.uncork()
  }

  private write(bytes: Buffer): void {
    if (this.protocol.stream.writable) this.protocol.stream.write(bytes)
  }

  /** The step whose replies are due, or `undefined` when they are pg's. */
  private currentStep(): Step | undefined {
    const packet = this.inFlight[0]
    if (!packet) return undefined
    const { before, passenger, after } = packet
    // What a commit raises comes after the last reply.
    if (!passenger) return before[this.part] ?? before.at(-1)
    return before[this.part] ?? after?.[this.part - before.length - 1]
  }

  private route(event: string, message: any, step: Step | undefined): boolean {
    const packet = this.inFlight[0]
    if (event === "readyForQuery") return this.finish(packet, message)
    if (!packet) return false
    step?.onReply?.(event, message)
    switch (event) {
      case "commandComplete":
      case "emptyQuery":
        return step ? this.completeIn(step) : this.completePassenger(packet)
      case "errorMessage":
        return this.fail(packet, message, step)
      case "dataRow":
        step?.onRow?.(message.fields)
        return step !== undefined
      case "rowDescription":
      case "parseComplete":
      case "bindComplete":
        return step !== undefined
      case "notice":
        return step?.cleans === true
      default:
        return false
    }
  }

  private completeIn(step: Step): true {
    if (++this.completed < step.count) return true
    this.completed = 0
    this.part++
    step.onDone?.()
    return true
  }

  private completePassenger({ passenger }: Packet): false {
    // A batch has four messages for each of its statements.
    if (passenger!.endsPacket || 4 * ++this.completed < passenger!.messages.length) return false
    this.completed = 0
    this.part++
    return false
  }

  private fail({ before, passenger }: Packet, error: pg.DatabaseError, step: Step | undefined): boolean {
    const reached = this.part >= before.length
    // The passenger that would have ended the packet is being skipped.
    if (!reached && passenger?.endsPacket && !this.failure) this.write(SYNC)
    this.failure ??= { error, step, reached }
    return step !== undefined
  }

  private finish(packet: Packet | undefined, { status }: { status: Packets["status"] }): boolean {
    const { failure } = this
    this.status = status
    this.part = this.completed = 0
    this.failure = undefined
    this.inFlight.shift()
    packet?.done(failure)
    return packet !== undefined
  }
}
