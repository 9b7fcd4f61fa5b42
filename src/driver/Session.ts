import type { EventEmitter } from "node:events"
import { Effect, Exit, type Fiber, FiberId } from "effect"
import type { QueryError } from "../QueryError.js"
import type { Activity } from "../runtime/Driver.js"
import type { Host } from "../runtime/Host.js"
import { cancelUntilStopped } from "./cancel.js"
import { type Traits, unknownTraits } from "./classify.js"
import { connectionLost, rejected, released, scrub, timedOut } from "./queryErrors.js"
import { redact } from "./tokens.js"
import type { Ask, Dialect, Endpoint, ServerState, Statement, TextRow, Wire, WireEvents } from "./Wire.js"

/** What the sessions of one pool share. */
export interface SessionContext<Client extends EventEmitter, Result> {
  readonly dialect: Dialect<Client, Result>
  readonly host: Host
  readonly queryTimeout: number
  readonly classify: (sql: string) => Traits
  readonly cancel: (session: Session<Client, Result>) => Effect.Effect<void, unknown>
  /** Goes up whenever a write may have been committed. */
  writes: number
}

type Done<Result> = (exit: Exit.Exit<Result, QueryError>) => void

interface Job<Result> {
  statement: Statement
  /** Gone once the caller has its answer, or no longer wants it. */
  done: Done<Result> | undefined
}

/**
 * A connection that runs one statement at a time and knows what state they leave it in. The pool's own queue holds
 * back the next statement, so the one that is running is always known, and a cancel can be aimed at it alone.
 */
export class Session<Client extends EventEmitter, Result> implements WireEvents, Activity {
  readonly wire: Wire<Client, Result>
  readonly death = Effect.unsafeMakeLatch()
  failure: { readonly cause: unknown; readonly leftRunning: boolean } | undefined = undefined
  /** From `Dialect.identitySql`. Unknown behind a pooler, where the server's session is not ours. */
  identity: TextRow | undefined = undefined
  /** The state in which it is lent. Unknown until it has connected. */
  baseline: ServerState | undefined = undefined
  readonly openedAt: number
  /** Replayed after each wipe. */
  readonly setUp: Array<Statement> = []
  recording = false
  /** Counts the statements that have ended. */
  turn = 0
  /** The pool, rather than a fault, has ended it. */
  retired = false
  dirty = false
  spoiled = false
  writeRefused = false
  private wrote = false
  private current: Job<Result> | undefined = undefined
  private readonly queue: Array<Job<Result>> = []
  private readonly raw: Array<Statement | undefined> = []
  /** Cancels that the server has not yet acted on. */
  private cancels = 0
  private cancelledTurn = -1
  private timer: Fiber.RuntimeFiber<void> | undefined = undefined
  private runningSince = 0
  private spentMillis = 0
  private readonly idleWaiters: Array<() => void> = []

  constructor(
    readonly context: SessionContext<Client, Result>,
    readonly endpoint: Endpoint,
    password: string | undefined
  ) {
    this.wire = context.dialect.createWire(endpoint, password, this)
    this.openedAt = context.host.now()
  }

  get running(): boolean {
    return this.current !== undefined || this.raw.length > 0
  }

  get busy(): boolean {
    return this.running || this.cancels > 0
  }

  get rawStatements(): number {
    return this.raw.length
  }

  /** Interrupting it cancels the statement on the server. */
  run(statement: Statement, lease?: { readonly lent: boolean }): Effect.Effect<Result, QueryError> {
    return Effect.suspend(() => {
      const job: Job<Result> = { statement, done: undefined }
      return Effect.onError(
        Effect.async<Result, QueryError>((resume) => {
          if (lease && !lease.lent) return resume(Exit.fail(released()))
          job.done = resume
          this.submit(job)
        }),
        () => Effect.sync(() => this.abandon(job))
      )
    })
  }

  readonly ask: Ask = (text) => Effect.map(this.run({ text, internal: true }), (result) => this.wire.firstRow(result))

  private submit(job: Job<Result>): void {
    if (this.failure) return this.answer(job, Exit.fail(connectionLost(this.failure.cause, false)))
    if (!this.busy) return this.start(job)
    this.queue.push(job)
    this.setPaused(false)
  }

  /** Drops a job that is queued, and cancels one that is running. */
  private abandon(job: Job<Result>): void {
    job.done = undefined
    if (job === this.current) this.cancelRunning()
    else if (this.queue.includes(job)) this.queue.splice(this.queue.indexOf(job), 1)
  }

  /** A stream never pauses while a statement waits behind it: its own reader may be waiting for that statement. */
  setPaused(paused: boolean): void {
    if (this.current?.statement.onRow) this.wire.setPaused?.(paused && this.queue.length === 0)
  }

  beginLoan(): void {
    this.spentMillis = 0
  }

  /** Fails the statements of fibers that have outlived the loan. */
  endLoan(): void {
    if (this.current?.done) this.answer(this.current, Exit.fail(released()))
    if (this.queue.length > 0) for (const job of this.queue.splice(0)) this.answer(job, Exit.fail(released()))
    if (this.current) this.cancelRunning()
  }

  get idle(): Effect.Effect<void> {
    return Effect.async((resume) => this.whenIdle(() => resume(Effect.void)))
  }

  whenIdle(callback: () => void): void {
    if (this.busy && !this.failure) this.idleWaiters.push(callback)
    else callback()
  }

  cancelRunning(): void {
    const { turn, context, wire } = this
    if (this.cancelledTurn === turn || this.current?.statement.internal) return
    this.cancelledTurn = turn
    this.setPaused(false)
    const stopping = cancelUntilStopped({
      cancel: Effect.suspend(() => context.cancel(this)),
      stillRunning: () => this.turn === turn && !this.failure,
      // Corked, the socket lets out no later statement, even a raw one.
      hold: () => {
        this.cancels++
        wire.socket.cork()
      },
      letGo: () => {
        this.cancels--
        wire.socket.uncork()
        this.startNext()
      },
      giveUp: (why) => this.kill(why)
    })
    context.host.fork(stopping)
  }

  kill(why: string): void {
    const error = new Error(why)
    this.died(error)
    this.wire.destroy(error)
  }

  died(cause: unknown): void {
    if (this.failure) return
    const { current } = this
    this.failure = { cause, leftRunning: this.running && !current?.statement.internal }
    this.timer?.unsafeInterruptAsFork(FiberId.none)
    if (this.wrote) this.context.writes++
    if (current) {
      scrub(cause, current.statement, this.context.dialect.syntax, false)
      this.answer(current, Exit.fail(connectionLost(cause, true)))
    }
    for (const job of this.queue.splice(0)) this.answer(job, Exit.fail(connectionLost(cause, false)))
    for (const callback of this.idleWaiters.splice(0)) callback()
    this.death.unsafeOpen()
  }

  rawStarted(statement: Statement | undefined): void {
    if (!this.running) this.beginTurn()
    this.raw.push(statement)
    this.note(statement)
    if (this.recording && statement) this.setUp.push(statement)
    else if (this.recording) this.spoil()
  }

  rawEnded(): void {
    this.raw.shift()
    if (!this.current) this.endTurn()
  }

  spoil(): void {
    this.spoiled = true
  }

  refusedWrite(): void {
    this.writeRefused = true
  }

  queryMillis(now: number): number {
    return this.spentMillis + (this.running ? now - this.runningSince : 0)
  }

  runningStatement(): string | undefined {
    if (!this.running) return undefined
    const statement = this.current?.statement ?? this.raw[0]
    return statement ? redact(statement.text, this.context.dialect.syntax) : "(unknown)"
  }

  inTransaction(): boolean {
    return !this.failure && this.wire.transaction === "open"
  }

  private startAround(job: Job<Result>, [before, after]: readonly [string, string]): void {
    const { done } = job
    let outcome: Exit.Exit<Result, QueryError> | undefined
    const own = (text: string, done: Done<Result>): Job<Result> => ({ statement: { text, internal: true }, done })
    job.statement = { ...job.statement, around: undefined }
    job.done = (exit) => (outcome ??= exit)
    this.queue.unshift(
      job,
      own(after, () => outcome && done?.(outcome))
    )
    this.start(
      own(before, (exit) => {
        if (Exit.isSuccess(exit)) return
        outcome = exit
        this.abandon(job)
      })
    )
  }

  private note(statement: Statement | undefined): Traits {
    const traits = statement ? (statement.traits ?? this.context.classify(statement.text)) : unknownTraits
    this.dirty ||= !traits.plain
    this.wrote ||= traits.writes
    return traits
  }

  private start(job: Job<Result>): void {
    const { statement } = job
    const { dialect } = this.context
    const around = statement.around?.()
    if (around) return this.startAround(job, around)
    this.current = job
    this.beginTurn()
    const traits = statement.internal ? unknownTraits : this.note(statement)
    const preparable = statement.prepare && traits.plain && traits.single && this.identity
    const finish = (error: unknown, result?: Result): void => {
      if (this.failure) return
      this.current = undefined
      if (error) scrub(error, statement, dialect.syntax, dialect.quotesData(error))
      else if (this.recording && !statement.internal) this.setUp.push(statement)
      this.answer(job, error ? Exit.fail(rejected(error, statement, dialect.syntax)) : Exit.succeed(result!))
      this.endTurn()
    }
    try {
      this.wire.send(statement, finish, preparable ? this.runningSince : undefined)
    } catch (error) {
      finish(error)
    }
  }

  private answer(job: Job<Result>, exit: Exit.Exit<Result, QueryError>): void {
    const { done } = job
    job.done = undefined
    done?.(exit)
  }

  private beginTurn(): void {
    const { host, queryTimeout, dialect } = this.context
    const { current, turn } = this
    this.runningSince = host.now()
    if (queryTimeout === Infinity || current?.statement.internal || current?.statement.onRow) return
    const expire = (): void => {
      if (this.turn !== turn) return
      if (current) this.answer(current, Exit.fail(timedOut(queryTimeout, current.statement, dialect.syntax)))
      this.cancelRunning()
    }
    this.timer = host.fork(Effect.map(Effect.sleep(queryTimeout), expire))
  }

  private endTurn(): void {
    this.turn++
    this.spentMillis += this.context.host.now() - this.runningSince
    if (this.wrote) this.context.writes++
    this.wrote &&= this.running || this.wire.transaction !== "none"
    this.timer?.unsafeInterruptAsFork(FiberId.none)
    this.timer = undefined
    if (this.running) this.beginTurn()
    else this.startNext()
  }

  private startNext(): void {
    if (this.busy) return
    const job = this.queue.shift()
    if (job) this.start(job)
    else if (this.idleWaiters.length > 0) for (const callback of this.idleWaiters.splice(0)) callback()
  }
}
