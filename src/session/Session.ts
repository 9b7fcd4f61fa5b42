import type { EventEmitter } from "node:events"
import { setImmediate } from "node:timers"
import { Effect, Exit, type Fiber, FiberId } from "effect"
import type { QueryError } from "./QueryError.js"
import type { Activity } from "../pool/ConnectionKind.js"
import type { Background } from "../pool/Background.js"
import { sleepAwake } from "../pool/fibers.js"
import { refuse } from "../pool/turns.js"
import { redact } from "../sqltext/redact.js"
import { Cancellation } from "./Cancellation.js"
import { connectionLost, rejected, released, scrub, timedOut } from "./queryErrors.js"
import { Standing } from "./Standing.js"
import { Job, StatementQueue } from "./StatementQueue.js"
import type { Ask, Dialect, Endpoint, Run, Statement, TextRow, Wire, WireContext, WireEvents } from "./Wire.js"

/** What the sessions of one pool share. */
export interface SessionContext<Client extends EventEmitter, Result> extends WireContext {
  readonly dialect: Dialect<Client, Result>
  readonly background: Background
  readonly queryTimeout: number
  /** Stops the session's running statement from another session. */
  readonly stop: (session: Session<Client, Result>, stillRunning: () => boolean) => Effect.Effect<void, unknown>
  /** What the sessions have seen. `writes` goes up whenever a write may have been committed. */
  readonly seen: { writes: number; promotions: number; sawWritable: boolean }
}

export interface Failure {
  readonly cause: unknown
  readonly leftRunning: boolean
  /** The pool, rather than a fault, has ended it. */
  readonly retired: boolean
}

/** Takes a connection's statements from its borrowers to its wire, and their answers back. */
export class Session<Client extends EventEmitter, Result> implements WireEvents, Activity {
  readonly wire: Wire<Client, Result>
  readonly standing: Standing
  readonly death = Effect.unsafeMakeLatch()
  private readonly queue: StatementQueue<Result>
  #failure: Failure | undefined = undefined
  #identity: TextRow | undefined = undefined
  #peer: Endpoint
  #spoiled = false
  #lent = false
  #record: Array<Statement> | undefined = undefined
  private written = false
  private lastIsNext = false
  private cancellation: Cancellation | undefined = undefined
  private timer: Fiber.RuntimeFiber<void> | undefined = undefined
  private cleaningScheduled = false
  private writtenBefore = 0
  #roundTrip = 0

  constructor(
    readonly context: SessionContext<Client, Result>,
    readonly endpoint: Endpoint,
    password: string | undefined
  ) {
    this.#peer = endpoint
    this.queue = new StatementQueue((job) => this.start(job), context.now)
    this.standing = new Standing(context.seen, context.now())
    this.wire = context.dialect.createWire(endpoint, password, this, context)
  }

  get failure(): Failure | undefined {
    return this.#failure
  }

  /** From `Dialect.identitySql`. Unknown behind a proxy, where the server's session may not be ours. */
  get identity(): TextRow | undefined {
    return this.#identity
  }

  /** The very server that it reached. Its name may lead elsewhere by now. */
  get peer(): Endpoint {
    return this.#peer
  }

  get spoiled(): boolean {
    return this.#spoiled
  }

  get lent(): boolean {
    return this.#lent
  }

  get settingUp(): boolean {
    return this.#record !== undefined
  }

  get cancelling(): boolean {
    return this.cancellation !== undefined
  }

  get running(): Statement | undefined {
    return this.queue.current?.statement
  }

  get upload(): number {
    return this.wire.socket.bytesWritten - this.writtenBefore
  }

  /** How long a question and its answer took when it connected. */
  get roundTrip(): number {
    return this.#roundTrip
  }

  /** The server's session was still there this long ago. */
  get silentMillis(): number {
    return this.context.now() - this.queue.lastEndedAt
  }

  get busy(): boolean {
    return this.queue.busy
  }

  get hasWaiting(): boolean {
    return this.queue.hasWaiting
  }

  get idle(): Effect.Effect<void> {
    return Effect.async((resume) => this.whenIdle(() => resume(Effect.void)))
  }

  whenIdle(callback: () => void): void {
    if (this.#failure) callback()
    else this.queue.whenIdle(callback)
  }

  identify(identity: TextRow, roundTrip: number): void {
    this.#roundTrip = roundTrip
    this.#peer = { ...this.endpoint, address: this.wire.socket.remoteAddress }
    if (identity[0] === this.wire.sessionId && !identity.includes(null)) this.#identity = identity
  }

  /** Interrupting it cancels the statement on the server. */
  run<A = Result>(
    statement: Statement,
    lent?: { readonly revoked: boolean },
    present?: (result: Result) => A
  ): Effect.Effect<A, QueryError> {
    const send = (resume: (answer: Effect.Effect<A, QueryError>) => void): Job<Result> | undefined => {
      if (lent && lent.revoked) return (resume(refuse(released())), undefined)
      if (this.#failure) return (resume(refuse(connectionLost(this.#failure.cause, false))), undefined)
      const job = new Job<Result>(statement, (error, result) =>
        resume(error ? Exit.fail(error) : Exit.succeed(present ? present(result!) : (result as A)))
      )
      this.submit(job)
      return job
    }
    // The end of the loan, which comes next, cancels it just as well.
    if (statement.last) return Effect.async((resume) => void send(resume))
    // The canceller of Effect.async would miss an interruption in the instant after sending.
    return Effect.suspend(() => {
      let job: Job<Result> | undefined
      return Effect.onError(
        Effect.async<A, QueryError>((resume) => void (job = send(resume))),
        () => Effect.sync(() => job && this.abandon(job))
      )
    })
  }

  readonly runOwn: Run = (statement) =>
    Effect.map(this.run({ ...statement, internal: true }), (result) => this.wire.textRows(result))

  readonly ask: Ask = (text) => Effect.map(this.runOwn({ text }), (rows) => rows[0] ?? [])

  enqueueRaw(statement: Statement): void {
    this.submit(new Job(this.lastIsNext ? { ...statement, last: true } : statement, undefined))
  }

  /** The next raw statement is the only one of this loan. */
  expectLast(): void {
    this.lastIsNext = true
  }

  /** Adds each statement that succeeds to `record`, until it is called without one. */
  recordInto(record: Array<Statement> | undefined): void {
    this.#record = record
  }

  /** A stream never pauses while a statement waits behind it: its own reader may be waiting for that statement. */
  setPaused(paused: boolean): void {
    if (this.running?.onRow) this.wire.setPaused?.(paused && !this.queue.hasWaiting)
  }

  beginLoan(): void {
    this.queue.restartClock()
    this.#lent = true
    this.lastIsNext = false
  }

  endLoan(): void {
    this.#lent = false
  }

  /** Fails the statements of fibers that have outlived the loan. Raw calls that were made in time still run. */
  revoke(): void {
    const { current } = this.queue
    if (!this.queue.busy) return
    for (const job of this.queue.remove(({ statement }) => !statement.raw)) job.answer(released())
    if (!current || current.statement.raw) return
    if (current.wanted) current.answer(released())
    this.interruptRunning()
  }

  /** Waits one turn, in which the next borrower's statement can come and take the cleaning along. */
  cleanSoon(): void {
    if (this.cleaningScheduled || !this.wire.dirty) return
    this.cleaningScheduled = true
    setImmediate(this.cleanIfIdle)
  }

  /** A COMMIT or ROLLBACK is left to end by itself: stopping it half way would help nobody. */
  interruptRunning(): void {
    const traits = this.running && this.context.classify(this.running.text)
    if (!(traits?.single && traits.controlsTransaction)) this.cancelRunning()
  }

  /** Queues a statement whose answer nobody waits for. */
  post(statement: Statement): void {
    this.submit(new Job(statement, () => {}))
  }

  private cancelRunning(): void {
    const { running, queue, context, wire } = this
    if (this.cancellation || !running || running.internal) return
    this.setPaused(false)
    this.cancellation = new Cancellation({
      stop: (stillRunning) => context.stop(this, stillRunning),
      request: wire.requestCancel?.(this.#peer),
      hold: () => queue.hold(),
      letGo: () => queue.letGo(),
      giveUp: (why) => this.kill(why)
    })
    context.background.fork(this.cancellation.run)
  }

  kill(why: string): void {
    const error = new Error(why)
    this.died(error)
    this.wire.destroy(error)
  }

  retire(cause: Error): void {
    this.end(cause, true, true)
  }

  died(cause: unknown, sent = true): void {
    this.end(cause, sent, false)
  }

  spoil(): void {
    this.#spoiled = true
  }

  wrote(): void {
    this.written = true
  }

  refusedWrite(): void {
    this.standing.refusedWrite()
  }

  promoted(): void {
    this.context.seen.promotions++
  }

  queryMillis(now: number): number {
    return this.queue.queryMillis(now)
  }

  runningStatement(): string | undefined {
    const { running } = this
    return running && (redact((running.serves ?? running).text, this.context.dialect.syntax) || "(unknown)")
  }

  inTransaction(): boolean {
    return !this.#failure && this.wire.transaction === "open"
  }

  private submit(job: Job<Result>): void {
    if (this.#failure) return this.turnAway(job)
    this.queue.add(job)
    if (job !== this.queue.current) this.setPaused(false)
  }

  private turnAway(job: Job<Result>): void {
    const error = connectionLost(this.#failure!.cause, false)
    // On a later turn, in case its caller retries at once.
    if (job.statement.raw) setImmediate(() => job.statement.raw!.refuse(error))
    job.answer(error)
  }

  private abandon(job: Job<Result>): void {
    job.abandon()
    if (job === this.queue.current && !job.statement.spared) this.interruptRunning()
  }

  private start(job: Job<Result>): void {
    const { statement } = job
    const { background, queryTimeout, classify, dialect } = this.context
    if (queryTimeout < Infinity && !statement.internal && !statement.onRow) {
      const expire = (): void => {
        if (job !== this.queue.current) return
        job.answer(timedOut(queryTimeout, statement.serves ?? statement, dialect.syntax))
        this.cancelRunning()
      }
      this.timer = background.fork(Effect.map(sleepAwake(queryTimeout), expire))
    }
    this.writtenBefore = this.wire.socket.bytesWritten
    this.wire.send(statement, classify(statement.text), (error, result) => this.finish(job, error, result))
  }

  private finish(job: Job<Result>, error: unknown, result: Result | undefined): void {
    if (job !== this.queue.current) return
    const { statement } = job
    const { dialect } = this.context
    const shown = statement.serves ?? statement
    const isSafe = this.settle(dialect.isCancelled(error))
    if (!error && !statement.internal) this.#record?.push(statement)
    if (!error || statement.raw) job.answer(undefined, result)
    else if (job.wanted) job.answer(rejected(scrub(error, shown, dialect), shown, dialect.syntax))
    if (!isSafe) this.queue.hold()
    this.queue.next()
    if (!isSafe) this.kill("a cancel that was meant for an earlier statement may still be on its way")
  }

  /** Ends what went with the running statement. False when its cancel could yet hit another. */
  private settle(byCancel: boolean): boolean {
    const { cancellation } = this
    this.timer?.unsafeInterruptAsFork(FiberId.none)
    this.timer = this.cancellation = undefined
    if (this.written) this.context.seen.writes++
    this.written &&= this.wire.transaction !== "none"
    return cancellation?.statementEnded(byCancel) ?? true
  }

  private end(cause: unknown, sent: boolean, retired: boolean): void {
    if (this.#failure) return
    const { current } = this.queue
    const leftRunning = sent && current !== undefined && !current.statement.internal
    this.#failure = { cause, leftRunning, retired }
    this.written ||= leftRunning
    this.settle(false)
    const waiting = this.queue.close()
    if (current) {
      const { raw } = current.statement
      const error = connectionLost(raw ? cause : scrub(cause, current.statement, this.context.dialect), sent)
      raw?.refuse(error)
      current.answer(error)
    }
    for (const job of waiting) this.turnAway(job)
    this.death.unsafeOpen()
  }

  private readonly cleanIfIdle = (): void => {
    this.cleaningScheduled = false
    if (!this.#failure && !this.queue.busy) this.wire.cleanUnwatched()
  }
}
