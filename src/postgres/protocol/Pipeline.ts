import type pg from "pg"
import type { Assignment } from "../../session/settings/requestSettings.js"
import type { TextRow } from "../../session/Wire.js"
import { encode, interceptReplies, prepareValue, type Protocol } from "../compat/internals.js"

/** Some of the pool's own statements, ready to be sent. pg never sees their replies. */
export interface Step {
  readonly bytes: Buffer
  /** How many statements it runs. */
  readonly count: number
  /** It is part of a cleaning, so its errors and notices are not the borrower's. */
  readonly cleans?: boolean
  /** It needs a packet to itself. */
  readonly alone?: boolean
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
  /**
   * The server answers it with ReadyForQuery unasked, as it does a simple query. No message may share its packet:
   * servers and proxies differ on what the two protocols mean when they are mixed before a Sync.
   */
  readonly endsPacket: boolean
  /** How many characters the pool has put in front of its text. */
  readonly offset?: number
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

/** Nobody can tell any more which statement a reply is for. */
export class UnexpectedReply extends Error {
  constructor() {
    super("the replies from the server, or from a proxy in front of it, do not match the statements that were sent")
  }
}

const partsOf = ({ before, passenger, after }: Packet): number =>
  before.length + (passenger ? 1 : 0) + (after?.length ?? 0)

/**
 * Writes several statements as one packet with one Sync, and hands each reply to its owner. After an error the server
 * skips all up to the Sync, so no statement runs unless those before it have succeeded.
 */
export class Pipeline {
  /** From the last ReadyForQuery: idle, in a transaction, or in one that has failed. */
  status: "I" | "T" | "E" = "I"
  /** Gives pg a message as though the server had sent it. */
  readonly deliver: (event: string, message: unknown) => void
  private readonly inFlight: Array<Packet> = []
  /** How far the replies to the oldest packet have come: the part, and the statements within it. */
  private part = 0
  private completed = 0
  private failure: Failure | undefined = undefined
  /** Until the first packet, pg is logging in and all replies are its own. */
  private phase: "login" | "open" | "broken" = "login"

  constructor(
    private readonly protocol: Protocol,
    /** Sees every message first, and returns true to keep it from everybody else. */
    watch: (event: string, message: any, forPassenger: boolean) => boolean,
    private readonly close: (error: UnexpectedReply) => void
  ) {
    this.deliver = interceptReplies(protocol, (event, message) => {
      if (this.phase === "broken") return event !== "error" && event !== "end"
      const step = this.currentStep()
      return watch(event, message, step === undefined) || this.route(event, message, step)
    })
  }

  get idle(): boolean {
    return this.inFlight.length === 0
  }

  get isLoggingIn(): boolean {
    return this.phase === "login"
  }

  send(packet: Packet): void {
    const { before, passenger, after = [] } = packet
    const bytes: Array<Buffer> = []
    for (const step of before) bytes.push(step.bytes)
    for (const message of passenger?.messages ?? []) bytes.push(message)
    for (const step of after) bytes.push(step.bytes)
    if (!passenger?.endsPacket) bytes.push(SYNC)
    if (this.phase === "login") this.phase = "open"
    this.inFlight.push(packet)
    if (bytes.length > 0) this.write(Buffer.concat(bytes))
  }

  /** Sends the pool's own steps, in as many round trips as they need. */
  sendSteps(steps: ReadonlyArray<Step>, done: Packet["done"]): void {
    const alone = steps.findIndex((step) => step.alone)
    const count = alone < 0 ? steps.length : Math.max(alone, 1)
    const next: Packet["done"] = (failure) =>
      failure || count === steps.length ? done(failure) : this.sendSteps(steps.slice(count), done)
    this.send({ before: steps.slice(0, count), done: next })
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
    if (!packet) return event === "readyForQuery" && this.phase === "open" && this.giveUp()
    const isAnswered = this.failure !== undefined || this.part === partsOf(packet)
    if (event === "readyForQuery")
      return isAnswered || this.mayEnd(packet) ? this.finish(packet, message) : this.giveUp()
    if (isAnswered && (event === "commandComplete" || event === "dataRow")) return this.giveUp()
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

  /** Only the server knows how many results a script has. A cursor or COPY may have read its own. */
  private mayEnd({ before, passenger }: Packet): boolean {
    if (!passenger?.endsPacket || this.part < before.length) return false
    return this.completed > 0 || passenger.messages.length === 0
  }

  private giveUp(): true {
    this.phase = "broken"
    this.close(new UnexpectedReply())
    return true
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
    if (4 * ++this.completed < passenger!.messages.length || passenger!.endsPacket) return false
    this.completed = 0
    this.part++
    return false
  }

  private fail({ before, passenger }: Packet, error: pg.DatabaseError, step: Step | undefined): boolean {
    if (passenger?.offset && error.position) error.position = String(Number(error.position) - passenger.offset)
    this.failure ??= { error, step, reached: this.part >= before.length }
    return step !== undefined
  }

  private finish(packet: Packet, { status }: { status: Pipeline["status"] }): true {
    const { failure } = this
    this.status = status
    this.part = this.completed = 0
    this.failure = undefined
    this.inFlight.shift()
    packet.done(failure)
    return true
  }
}
