import type { AsyncResource } from "node:async_hooks"
import type { QueryError } from "../QueryError.js"
import type { Statement } from "../Wire.js"

export type Answer = (error: QueryError | undefined, result?: unknown) => void

export class Job {
  /** For a forwarded statement: gets the driver's error before a raw caller does. */
  declare onError?: (error: unknown) => void

  constructor(
    readonly statement: Statement,
    /** Gone once the caller has its answer, or no longer wants it. A raw call never has one. */
    private listener: Answer | undefined,
    /** The caller's async context, in which it is sent and answered. */
    readonly context?: AsyncResource
  ) {}

  get wanted(): boolean {
    return this.listener !== undefined || this.statement.raw !== undefined
  }

  answer(error: QueryError | undefined, result?: unknown): void {
    const { listener } = this
    this.abandon()
    if (listener && this.context) this.context.runInAsyncScope(listener, undefined, error, result)
    else listener?.(error, result)
  }

  abandon(): void {
    this.listener = undefined
  }
}

/**
 * Lets a connection's statements go one at a time, raw ones too. So the one that is running is always known, and a
 * cancel can be aimed at it alone.
 */
export class StatementQueue {
  #current: Job | undefined = undefined
  private waiting: Array<Job> = []
  private holds = 0
  #runningSince = 0
  private spentMillis = 0
  #lastEndedAt = 0
  private readonly idleWaiters: Array<() => void> = []

  constructor(
    private readonly start: (job: Job) => void,
    private readonly now: () => number
  ) {}

  get current(): Job | undefined {
    return this.#current
  }

  get runningSince(): number | undefined {
    return this.#current && this.#runningSince
  }

  get lastEndedAt(): number {
    return this.#lastEndedAt
  }

  get waiters(): ReadonlyArray<Job> {
    return this.waiting
  }

  get hasWaiting(): boolean {
    return this.waiting.some((job) => job.wanted)
  }

  get busy(): boolean {
    return this.#current !== undefined || this.holds > 0
  }

  some(test: (job: Job) => boolean): boolean {
    return (this.#current !== undefined && test(this.#current)) || this.waiting.some(test)
  }

  add(job: Job): void {
    if (this.busy || this.waiting.length > 0) this.waiting.push(job)
    else this.begin(job)
  }

  /** The current job has ended. */
  next(): void {
    this.#lastEndedAt = this.now()
    this.spentMillis += this.#lastEndedAt - this.#runningSince
    this.#current = undefined
    this.advance()
  }

  /** Keeps later statements from the server, until `letGo`. */
  hold(): void {
    this.holds++
  }

  letGo(): void {
    this.holds--
    this.advance()
  }

  /** Takes out the waiting jobs that `test` picks. */
  remove(test: (job: Job) => boolean): Array<Job> {
    const { waiting } = this
    if (waiting.length === 0) return waiting
    this.waiting = waiting.filter((job) => !test(job))
    return waiting.filter(test)
  }

  /** Empties the queue for good, and gives the jobs that were waiting. */
  close(): Array<Job> {
    const waiting = this.waiting.splice(0)
    this.spentMillis = this.queryMillis(this.now())
    this.#current = undefined
    for (const callback of this.idleWaiters.splice(0)) callback()
    return waiting
  }

  whenIdle(callback: () => void): void {
    if (this.busy) this.idleWaiters.push(callback)
    else callback()
  }

  restartClock(): void {
    this.spentMillis = 0
  }

  queryMillis(now: number): number {
    return this.spentMillis + (this.#current ? now - this.#runningSince : 0)
  }

  private begin(job: Job): void {
    this.#current = job
    this.#runningSince = this.now()
    this.start(job)
  }

  private advance(): void {
    if (this.busy) return
    let job = this.waiting.shift()
    while (job && !job.wanted) job = this.waiting.shift()
    if (job?.context) job.context.runInAsyncScope(() => this.begin(job))
    else if (job) this.begin(job)
    else if (this.idleWaiters.length > 0) for (const callback of this.idleWaiters.splice(0)) callback()
  }
}
