// The only code that reads or writes a connection's socket, once that is open.
import type { Socket } from "node:net"
import type pg from "pg"
import { UnexpectedReply } from "../../session/Wire.js"
import { lengthAt, MessageReader } from "./MessageReader.js"
import { HEADER_LENGTH, SYNC } from "./messages.js"
import { errorResponse, readError, readRow, readTag, Reply } from "./replies.js"
import type { Failure, Request, Step } from "./Request.js"

export interface PipelineListener {
  /** A message that answers no request: one of the login, a notice, a notification, a setting's new value, a fatal error. */
  onUnrequested(message: Buffer): void
  /** Sees each error first. */
  onError(error: pg.DatabaseError): void
  /** A statement of a payload has ended with this tag. */
  onCommandComplete(tag: string): void
  /** The connection must be closed. Nothing more is read from it. */
  onUnexpected(error: UnexpectedReply): void
}

const NO_STEPS: ReadonlyArray<Step> = []

/**
 * Keeps one queue of the requests in flight, and hands each reply to the step or payload that it is for. After an error
 * the server skips all up to the Sync, so no statement runs unless those before it in its request have succeeded.
 */
export class Pipeline {
  #state: "login" | "open" | "broken" = "login"
  #socket: Socket
  #ready: Buffer | undefined = undefined
  #lastError: Error | undefined = undefined
  private readonly reader = new MessageReader()
  private readonly inFlight: Array<Request> = []
  /** How far the replies to the oldest request have come: its part (a step or the payload), and that part's statements. */
  private part = 0
  private completed = 0
  private failure: Failure | undefined = undefined

  constructor(
    socket: Socket,
    private readonly listener: PipelineListener
  ) {
    this.#socket = socket
  }

  /** Begins to read. With TLS, `socket` wraps the one that the constructor was given. */
  start(socket: Socket): void {
    this.#socket = socket.on("data", (chunk: Buffer) => this.receive(chunk))
  }

  get socket(): Socket {
    return this.#socket
  }

  get isLoggingIn(): boolean {
    return this.#state === "login"
  }

  /** The server's latest ReadyForQuery. */
  get ready(): Buffer {
    return this.#ready!
  }

  /** As that has it: idle, in a transaction, or in one that has failed. */
  get status(): "I" | "T" | "E" {
    return this.#ready ? (String.fromCharCode(this.#ready[HEADER_LENGTH]!) as "I" | "T" | "E") : "I"
  }

  /** No request in flight could change the status. */
  get isStatusKnown(): boolean {
    return this.idle || this.inFlight.every(({ keepsStatus }) => keepsStatus)
  }

  get idle(): boolean {
    return this.inFlight.length === 0
  }

  /** An error since the last ReadyForQuery. A server that ends a session says why first. */
  get lastError(): Error | undefined {
    return this.#lastError
  }

  /** Sends the requests in one write. */
  send(...requests: ReadonlyArray<Request>): void {
    const bytes: Array<Buffer> = []
    for (const request of requests) {
      const { before, payload, after = NO_STEPS } = request
      for (const step of before) bytes.push(step.bytes)
      if (payload) for (const message of payload.messages) bytes.push(message)
      for (const step of after) bytes.push(step.bytes)
      if (!payload || payload.protocol === "extended") bytes.push(SYNC)
      this.inFlight.push(request)
    }
    this.write(bytes.length === 1 ? bytes[0]! : Buffer.concat(bytes))
  }

  /** Sends the pool's own steps, in as many round trips as they need. */
  sendSteps(steps: ReadonlyArray<Step>, done: Request["done"]): void {
    const alone = steps.findIndex((step) => step.alone)
    const count = alone < 0 ? steps.length : Math.max(alone, 1)
    const next: Request["done"] = (failure) =>
      failure || count === steps.length ? done(failure) : this.sendSteps(steps.slice(count), done)
    this.send({ before: steps.slice(0, count), done: next })
  }

  /** Runs nothing, and calls back once the server has sent a ReadyForQuery for that. */
  sync(done: () => void): void {
    this.send({ before: NO_STEPS, keepsStatus: true, done })
  }

  /** For bytes that begin no request: those of the login, the rest of an interactive payload, and Terminate. */
  write(bytes: Buffer): void {
    if (this.#socket.writable) this.#socket.write(bytes)
  }

  private receive(chunk: Buffer): void {
    const bytes = this.reader.read(chunk)
    for (let start = 0; bytes && start < bytes.length && this.#state !== "broken";) start = this.route(bytes, start)
  }

  /** Deals with one or more messages from `start`, and gives the place of the next one. */
  private route(bytes: Buffer, start: number): number {
    const type = bytes[start]!
    const request = this.inFlight[0]
    const step = request && this.currentStep(request)
    if (this.#state === "open" && isResult(type)) {
      if (!request || this.isAnswered(request)) return this.giveUp()
      return step ? this.replyToStep(step, bytes, start) : this.replyToPayload(request, bytes, start)
    }
    const message = bytes.subarray(start, start + lengthAt(bytes, start))
    if (type === Reply.readyForQuery) this.finish(request, message)
    else if (type === Reply.error) this.fail(request, step, message)
    else if (type !== Reply.notice || !step?.cleans) this.listener.onUnrequested(message)
    return start + message.length
  }

  /** The step whose replies are due, or `undefined` when they are the payload's. */
  private currentStep({ before, payload, after }: Request): Step | undefined {
    if (this.part < before.length) return before[this.part]
    // An error of the implicit commit comes after the last reply.
    if (!payload) return before.at(-1)
    return this.part === before.length ? undefined : after?.[this.part - before.length - 1]
  }

  private isAnswered({ before, payload, after = NO_STEPS }: Request): boolean {
    return this.failure !== undefined || this.part === before.length + (payload ? 1 : 0) + after.length
  }

  /** Goes through the step's replies by their headers. Only those that it has a listener for are read. */
  private replyToStep(step: Step, bytes: Buffer, start: number): number {
    for (let at = start; at < bytes.length;) {
      const type = bytes[at]!
      const end = at + lengthAt(bytes, at)
      switch (type) {
        case Reply.parseComplete:
        case Reply.bindComplete:
        case Reply.closeComplete:
        case Reply.noData:
          break
        case Reply.rowDescription:
        case Reply.dataRow:
          if (type === Reply.dataRow) step.onRow?.(readRow(bytes.subarray(at, end)))
          step.onReply?.(bytes.subarray(at, end))
          break
        case Reply.commandComplete:
        case Reply.emptyQuery:
          step.onReply?.(bytes.subarray(at, end))
          if (!this.completes(step.count)) break
          step.onDone?.()
          return end
        default:
          return isResult(type) ? this.giveUp() : at
      }
      at = end
    }
    return bytes.length
  }

  /** Hands over, in one piece, all the payload's replies that follow each other from `start`. */
  private replyToPayload({ payload }: Request, bytes: Buffer, start: number): number {
    // Only the server knows how many statements a script has.
    const count = payload!.protocol === "extended" ? payload!.count : Infinity
    let [end, type, isComplete] = [start, 0, false]
    do {
      type = bytes[end]!
      const next = end + lengthAt(bytes, end)
      if (type === Reply.commandComplete) this.listener.onCommandComplete(readTag(bytes.subarray(end, next)))
      if (type === Reply.commandComplete || type === Reply.emptyQuery) isComplete = this.completes(count)
      end = next
    } while (!isComplete && end < bytes.length && isResult(bytes[end]!))
    payload!.receiver.onReplies(bytes.subarray(start, end), type)
    return end
  }

  /** Counts one statement of the present part. True if it was the last. */
  private completes(count: number): boolean {
    if (++this.completed < count) return false
    this.completed = 0
    this.part++
    return true
  }

  private fail(request: Request | undefined, step: Step | undefined, message: Buffer): void {
    const error = (this.#lastError = readError(message))
    this.listener.onError(error)
    if (!request) return this.listener.onUnrequested(message)
    this.failure ??= { error, step, reached: this.part >= request.before.length }
    const offset = request.payload?.offset
    if (offset && error.position) error.position = String(Number(error.position) - offset)
    // It ends the session, so it is no secret of the step's.
    if (step && error.severity === "FATAL") this.listener.onUnrequested(message)
    else if (step) step.onError?.(error)
    else request.payload?.receiver.onError(error, offset ? errorResponse(error) : message)
  }

  private finish(request: Request | undefined, ready: Buffer): void {
    if (this.#state === "open" && !(request && this.mayEnd(request))) return void this.giveUp()
    const { failure } = this
    this.#ready = ready
    this.part = this.completed = 0
    this.failure = this.#lastError = undefined
    if (request) return this.inFlight.shift()!.done(failure)
    this.#state = "open"
    this.listener.onUnrequested(ready)
  }

  private mayEnd(request: Request): boolean {
    const { before, payload } = request
    if (this.isAnswered(request)) return true
    if (this.part < before.length) return false
    // A cursor can be closed before it has come to an end.
    return payload?.protocol === "interactive" || (payload?.protocol === "simple" && this.completed > 0)
  }

  /** Gives a place beyond all that has been read. */
  private giveUp(): number {
    const error = (this.#lastError = new UnexpectedReply())
    this.#state = "broken"
    this.listener.onUnexpected(error)
    return Infinity
  }
}

/** Whether a reply belongs to one statement. Notices, notifications and new values of settings can come at any time. */
const isResult = (type: number): boolean =>
  type !== Reply.readyForQuery &&
  type !== Reply.error &&
  type !== Reply.notice &&
  type !== Reply.notification &&
  type !== Reply.parameterStatus
