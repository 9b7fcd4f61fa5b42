// A statement, from top to bottom: `submit`, `start`, the wire, `finish`. Callers are answered last, and may go on at once.
import { AsyncResource } from "node:async_hooks"
import { setImmediate } from "node:timers"
import type { Endpoint } from "../options/target.js"
import type { Traits } from "../sqltext/classify.js"
import { LoanActivity } from "./LoanActivity.js"
import { markOutcome } from "./outcomeMarks.js"
import { connectionLost, type QueryError, rejected, released, scrub, timedOut } from "./QueryError.js"
import { Server } from "./connect/Server.js"
import { answerLoss, LostStatement } from "./statements/LostStatement.js"
import { judgeDriverError, mayCommit } from "./statements/outcome.js"
import { type Answer, Job, StatementQueue } from "./statements/StatementQueue.js"
import type { Ask, CommitCheck, CommitStatus, Dialect, Done, RawCall, Run, Statement } from "./Wire.js"
import type { Wire, WireContext, WireEvents } from "./Wire.js"

/**
 * Behind a proxy a cancel cannot be confirmed, and so may cost the connection. A late batch is often only waiting
 * for one of the proxy's sessions, so it is left to run for this long.
 */
const PROXY_PATIENCE = 500
/** A statement that is sent behind a round of a proof gets this much longer, so that it does not time out for that. */
const PROOF_ALLOWANCE = 250

/** Call it when the cancelled statement has ended. False if a CancelRequest may still arrive, and hit the next statement. */
export type Cancellation = (endedByCancel: boolean) => boolean

/** What the sessions of one pool share. */
export interface SessionContext<W extends Wire = Wire> extends WireContext {
  readonly dialect: Dialect<W>
  readonly queryTimeout: number
  readonly silenceCheckInterval: number
  /** Calls `expire` after this time, unless what it returns is called first. */
  readonly startTimer: (millis: number, expire: () => void) => () => void
  /** Sets about stopping the running statement on the server. */
  readonly cancel: (session: Session, queue: Pick<StatementQueue, "hold" | "letGo">) => Cancellation
  /** Finds out what has become of a COMMIT whose session has died. It never rejects. */
  readonly settleCommit: (session: Session, check: CommitCheck) => Promise<CommitStatus>
  /** With the option `faults`, it takes the place of `wire.send` for a borrower's statement. */
  readonly sendWithFaults:
    ((session: Session, statement: Statement, traits: Traits, done: Done<unknown>) => void) | undefined
}

/** Makes a session that serves one loan inside a sandbox. */
export interface InSandbox<W extends Wire> {
  /** The sandbox's real session. */
  readonly parent: Session<W>
  /** The test that the sandbox belongs to. */
  readonly test: object | undefined
  createWire(session: Session<W>): W
}

/** Gives a raw statement the terms of its loan, or else the error that refuses it. */
export type Shape = (statement: Statement) => Statement | Error

/** What becomes of a session at the end of its loan. */
type Fate = "reuse" | "close-when-idle" | "close-now"

export interface Failure {
  readonly cause: unknown
  /** A borrower's statement may still be running on the server. */
  readonly leftRunning: boolean
  /** The pool, rather than a fault, has ended it. */
  readonly retired: boolean
  /** Set with `leftRunning`. */
  readonly lost: LostStatement | undefined
}

/** Takes a connection's statements from its borrowers to its wire, and their answers back. */
export class Session<W extends Wire = Wire> implements WireEvents {
  readonly wire: W
  readonly server: Server
  readonly activity: LoanActivity
  private readonly queue: StatementQueue
  private readonly closeListeners = new Set<() => void>()
  #failure: Failure | undefined = undefined
  #fate: Fate = "reuse"
  /** `lent-for-one` when the next raw statement is the only one of its loan. */
  private loan: "none" | "lent" | "lent-for-one" = "none"
  /** The statements of a set-up, while that runs. */
  #record: Array<Statement> | undefined = undefined
  /** The running statement, or the open transaction, has written. */
  private written = false
  /** Set during a borrower's call on the client. */
  private shapeRaw: Shape | undefined = undefined
  /** Set when a signal has ended the latest loan. */
  private abortedWith: Error | undefined = undefined
  private cleaningScheduled = false
  // These belong to the running statement.
  /** While it runs, a transaction that the pool has put round it for a pooler can pass for the borrower's. */
  #beganInTransaction = false
  private commitCheck: CommitCheck | undefined = undefined
  private cancellation: Cancellation | undefined = undefined
  private stopTimer: (() => void) | undefined = undefined
  private overdue: Job | undefined = undefined
  private bytesWrittenBefore = 0

  constructor(
    readonly context: SessionContext<W>,
    readonly endpoint: Endpoint,
    readonly sandbox?: InSandbox<W>
  ) {
    this.queue = new StatementQueue((job) => this.start(job), context.now)
    this.activity = new LoanActivity(this, this.queue, context.dialect, context.classify)
    this.server = sandbox?.parent.server ?? new Server(endpoint, context.seen)
    this.wire = sandbox?.createWire(this) ?? context.dialect.createWire(endpoint, this, context)
  }

  /** 1. It joins the queue, and starts at once if it is alone there. */
  submit(job: Job): void {
    if (this.#failure) return this.turnAway(job)
    this.queue.add(job)
    if (job === this.queue.current) return
    this.setPaused(false)
    if (this.overdue) this.limitWait(job)
  }

  /** 2. The wire sends it, with any cleaning that is owed. */
  private start(job: Job): void {
    const { statement } = job
    const { classify, dialect, sendWithFaults, startTimer } = this.context
    const isBorrowers = !statement.internal && !statement.forwarded
    const queryTimeout = statement.raw?.timeout ?? this.context.queryTimeout
    if (queryTimeout < Infinity && isBorrowers && !statement.onRow) {
      this.stopTimer = startTimer(queryTimeout + (this.wire.isProving ? PROOF_ALLOWANCE : 0), () => {
        if (job !== this.queue.current) return
        this.overdue = job
        this.cancelRunning()
        for (const waiting of this.queue.waiters) this.limitWait(waiting)
        if (statement.raw) this.wire.timeOut?.(statement.raw, true)
        job.answer(timedOut(queryTimeout, statement.serves ?? statement, dialect.syntax))
      })
    }
    this.bytesWrittenBefore = this.wire.socket.bytesWritten
    const traits = classify(statement.text)
    if (!statement.internal && !this.settingUp) this.activity.note(statement, traits)
    this.#beganInTransaction = this.wire.transaction === "open"
    if (isBorrowers && traits.isCommit) this.commitCheck = this.wire.commitCheck?.()
    const done: Done<unknown> = (error, result) => this.finish(job, error, result)
    if (sendWithFaults && isBorrowers && !this.settingUp) sendWithFaults(this, statement, traits, done)
    else this.wire.send(statement, traits, done)
  }

  /** On a stalled socket a raw call would wait for ever behind one that has timed out, so its own timeout starts at once. */
  private limitWait(job: Job): void {
    const { raw } = job.statement
    const millis = raw?.timeout ?? this.context.queryTimeout
    if (!raw || !this.wire.timeOut || millis === Infinity) return
    this.context.startTimer(millis, () => {
      if (this.queue.remove((waiting) => waiting === job).length > 0) this.wire.timeOut!(raw, false)
    })
  }

  /** 3. The server has answered. The next statement starts, and the caller is told. */
  private finish(job: Job, error: unknown, result: unknown): void {
    if (job !== this.queue.current) return
    const { statement } = job
    const { dialect } = this.context
    const shown = statement.serves ?? statement
    if (error) this.noteError(error)
    const isSafe = this.settle(dialect.isCancelled(error))
    if (!error && !statement.internal) this.#record?.push(statement)
    if (!isSafe) this.queue.hold()
    this.queue.next()
    if (!isSafe) this.kill("a cancel that was meant for an earlier statement may still be on its way", true)
    if (statement.forwarded) return job.answer(error as QueryError | undefined, result)
    // The driver has answered a raw call already.
    if (statement.raw) return
    if (!error) job.answer(undefined, result)
    else if (job.wanted) job.answer(rejected(scrub(error, shown, dialect), shown, dialect.syntax))
  }

  /** Stops the running statement's timer, and counts its write. False when its cancel could yet hit another statement. */
  private settle(byCancel: boolean): boolean {
    const { cancellation } = this
    this.stopTimer?.()
    this.stopTimer = this.cancellation = this.overdue = this.commitCheck = undefined
    if (this.written) this.context.seen.writes++
    this.written &&= this.wire.transaction !== "none"
    return cancellation?.(byCancel) ?? true
  }

  // Other ways in.

  readonly runOwn: Run = (statement) =>
    new Promise((resolve, reject) => {
      const answer: Answer = (error, result) => (error ? reject(error) : resolve(this.wire.textRows(result)))
      this.submit(new Job({ ...statement, internal: true }, answer))
    })

  readonly ask: Ask = async (text) => (await this.runOwn({ text }))[0] ?? []

  /** Queues a statement whose answer nobody waits for. */
  post(statement: Statement): void {
    this.submit(new Job(statement, () => {}))
  }

  /** Makes a borrower's call on the client. */
  call(method: string, args: Array<unknown>, guard: W["client"], shape: Shape): unknown {
    this.shapeRaw = shape
    try {
      return this.wire.call(method, args, guard, this)
    } finally {
      this.shapeRaw = undefined
    }
  }

  enqueueRaw(given: Statement): void {
    const shaped = this.shapeRaw?.(given) ?? given
    const statement = shaped instanceof Error ? shaped : (this.abortedWith ?? shaped)
    if (statement instanceof Error) return given.raw!.refuse(statement)
    const context = this.queue.busy ? new AsyncResource("pool.statement") : undefined
    this.submit(new Job(this.loan === "lent-for-one" ? { ...statement, last: true } : statement, undefined, context))
  }

  /** A stream never pauses while a statement waits behind it: its own reader may be waiting for that statement. */
  setPaused(paused: boolean): void {
    if (this.running?.onRow) this.wire.setPaused?.(paused && !this.queue.hasWaiting)
  }

  // Stopping a statement.

  abandon(job: Job): void {
    job.abandon()
    if (job === this.queue.current && !job.statement.spared) this.interruptRunning()
  }

  /** Takes a raw call out of the queue, unless it has started. */
  withdrawRaw(raw: RawCall, error: Error): void {
    if (this.queue.remove(({ statement }) => statement.raw === raw).length > 0) raw.refuse(error)
  }

  /** A signal has ended the loan, so it takes no more raw calls. Gives those that it has, the running one last. */
  refuseRaw(error: Error): ReadonlyArray<Statement> {
    const { waiters, current } = this.queue
    this.abortedWith = error
    return [...waiters, ...(current ? [current] : [])].map(({ statement }) => statement).filter(({ raw }) => raw)
  }

  /** A COMMIT or ROLLBACK is left to end by itself: stopping it half way would help nobody. */
  interruptRunning(): void {
    const { current } = this.queue
    if (current?.statement.batchedReads && !this.server.info.identity)
      return void this.context.startTimer(PROXY_PATIENCE, () => current === this.queue.current && this.cancelRunning())
    const traits = this.running && this.context.classify(this.running.text)
    if (!(traits?.single && traits.controlsTransaction)) this.cancelRunning()
  }

  private cancelRunning(): void {
    if (this.cancellation || !this.running || this.running.internal) return
    this.cancellation = this.wire.interrupt ? () => true : this.context.cancel(this, this.queue)
    this.wire.interrupt?.()
    this.setPaused(false)
  }

  // The ends of a loan.

  beginLoan(): void {
    this.queue.restartClock()
    this.activity.clear()
    this.abortedWith = undefined
    this.loan = "lent"
  }

  /** The next raw statement is the only one of this loan. */
  expectLast(): void {
    this.loan = "lent-for-one"
  }

  /** Adds each statement that succeeds to `record`, until it is called without one. */
  recordInto(record: Array<Statement> | undefined): void {
    this.#record = record
  }

  /** Fails the statements of fibers that have outlived the loan. Raw calls that were made in time still run. */
  revoke(): void {
    const { current, busy } = this.queue
    if (!busy) return
    const dropped = this.queue.remove(({ statement }) => !statement.raw)
    if (current && !current.statement.raw) this.interruptRunning()
    for (const job of current ? [...dropped, current] : dropped)
      if (job.wanted && !job.statement.raw) job.answer(released())
  }

  /** Its borrower has found it unfit, so it is closed without waiting for anything. */
  discard(): void {
    this.#fate = "close-now"
  }

  endLoan(): void {
    this.loan = "none"
    this.activity.clear()
    // A stream that was left behind may have nobody to tell of its end, and would throw.
    this.running?.raw?.stream?.on("error", () => {})
  }

  /** Cleans on the next turn of the event loop, unless a next borrower's statement has taken the cleaning along by then. */
  cleanSoon(): void {
    if (this.cleaningScheduled || !this.wire.dirty) return
    this.cleaningScheduled = true
    setImmediate(this.cleanIfIdle)
  }

  private readonly cleanIfIdle = (): void => {
    this.cleaningScheduled = false
    if (!this.#failure && !this.queue.busy) this.wire.cleanInBackground()
  }

  // The end of the connection.

  /** `retired` when the connection has no fault, so that an idle one's end is no error. */
  kill(why: string | Error, retired = false): void {
    const error = typeof why === "string" ? new Error(why) : why
    this.died(error, true, retired)
    this.wire.destroy(error)
  }

  died(cause: unknown, sent = true, retired = false): void {
    if (this.#failure) return
    const { current } = this.queue
    const leftRunning = sent && current !== undefined && !current.statement.internal
    const lost = leftRunning ? this.lose(current.statement, cause, retired) : undefined
    this.#failure = { cause, leftRunning, retired, lost }
    this.written ||= leftRunning
    this.settle(false)
    const waiting = this.queue.close()
    if (current) {
      const { dialect } = this.context
      const shown = current.statement.raw ? cause : scrub(cause, current.statement, dialect)
      answerLoss(current, connectionLost(shown, sent ? "sent" : "not-sent"), lost?.commit, dialect)
    }
    for (const job of waiting) this.turnAway(job)
    for (const listener of this.closeListeners) listener()
    this.closeListeners.clear()
  }

  private lose(statement: Statement, cause: unknown, retired: boolean): LostStatement {
    const { classify, dialect, settleCommit } = this.context
    this.noteError(cause, true)
    return new LostStatement(
      mayCommit(statement, classify(statement.text), dialect.syntax, this.beganInTransaction),
      this.commitCheck && !retired ? settleCommit(this, this.commitCheck) : undefined
    )
  }

  private turnAway(job: Job): void {
    const { cause, lost } = this.#failure!
    // After a failed COMMIT, query builders send ROLLBACK, and report that one's error instead.
    const isTooLate = lost?.mayBeStored && this.context.classify(job.statement.text).rollsBack
    const error = connectionLost(cause, isTooLate ? "rollback-too-late" : "not-sent")
    // Inside its transaction the ROLLBACK itself commits nothing, so only this mark keeps the doubt.
    if (isTooLate) markOutcome(error, "unknown")
    // On a later turn, in case its caller retries at once.
    if (job.statement.raw) setImmediate(() => job.statement.raw!.refuse(error))
    job.answer(error)
  }

  /** Gives a way to stop listening. */
  whenDead(callback: () => void): () => void {
    if (this.#failure) callback()
    else this.closeListeners.add(callback)
    return () => this.closeListeners.delete(callback)
  }

  whenIdle(callback: () => void): void {
    if (this.#failure) callback()
    else this.queue.whenIdle(callback)
  }

  // What the wire reports, and what anybody may read.

  closeAfterLoan(): void {
    if (this.#fate === "reuse") this.#fate = "close-when-idle"
  }

  noteError(error: unknown, isLoss = false): void {
    const { current } = this.queue
    if (current?.statement.forwarded) return current.onError?.(error)
    // The pool's own timeout has caused this error, in which mysql2 repeats the statement with its values.
    if (current && this.rawIsOverdue) scrub(error, current.statement, this.context.dialect)
    // The caller of a statement that is out of time gets an error while it may still succeed.
    if (current && (isLoss || !this.overdue))
      judgeDriverError(error, current.statement, this, this.beganInTransaction, isLoss)
  }

  wrote(): void {
    this.written = true
  }

  get failure(): Failure | undefined {
    return this.#failure
  }

  get fate(): Fate {
    return this.#fate
  }

  /** One of its statements ends only when its reader sees to it. */
  get mayStream(): boolean {
    return this.queue.some(({ statement }) => statement.raw?.streams === true)
  }

  get beganInTransaction(): boolean {
    return this.#beganInTransaction
  }

  get isAborted(): boolean {
    return this.abortedWith !== undefined
  }

  get lent(): boolean {
    return this.loan !== "none"
  }

  get settingUp(): boolean {
    return this.#record !== undefined
  }

  get cancelling(): boolean {
    return this.cancellation !== undefined
  }

  get rawIsOverdue(): boolean {
    return this.overdue?.statement.raw !== undefined
  }

  get running(): Statement | undefined {
    return this.queue.current?.statement
  }

  get busy(): boolean {
    return this.queue.busy
  }

  get hasWaiting(): boolean {
    return this.queue.hasWaiting
  }

  /** How many bytes have been sent for the running statement. */
  get upload(): number {
    return this.wire.socket.bytesWritten - this.bytesWrittenBefore
  }

  /** The server's session was still there this long ago. */
  get silentMillis(): number {
    return this.context.now() - this.queue.lastEndedAt
  }

  inTransaction(): boolean {
    return !this.#failure && this.wire.transaction === "open"
  }
}
