import pg from "pg"
import type { Done, Statement } from "../../session/Wire.js"
import type { Classify, Traits } from "../../sqltext/classify.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"
import { SIMPLE_QUERY } from "../statements/frame.js"
import type { Handover } from "./Handover.js"
import { answerEarly, divertQueries, endCursor, giveQuery, internalsOf, isCursor, isReading } from "./internals.js"
import { type QueryLike, type Submittable, takeQueries } from "./internals.js"
import { queryMade, type RawQuery } from "./rawQuery.js"

type Result = pg.QueryResult | Array<pg.QueryResult>

const asText = { getTypeParser: () => String } as pg.CustomTypesConfig

const rolledBack = (): Error =>
  Object.assign(new Error("COMMIT became a rollback, because a statement in the transaction had failed"), {
    code: "25P02"
  })

const unasked = (): Error =>
  new Error(
    "A subclass of pg's Client sent a query after its query method had answered. The connection may be another " +
      "borrower's by then, so it did not run. Have the method wait for all that it sends."
  )

/** Takes a statement through the client's `query` method, and has pg run the queries that come of that. */
export class Submitter {
  /** The queries that pg has made of the running statement, and has yet to be given. */
  private held: Array<Submittable> = []
  /** The one that it was given. */
  private active: Submittable | undefined = undefined
  private cursor: QueryLike | undefined = undefined
  /** Set while a subclass's `query` method is at work. It is called when that has sent a query. */
  private onLateQuery: (() => void) | undefined = undefined
  private hasTakenOver = false

  constructor(
    private readonly client: pg.Client,
    private readonly handover: Handover,
    private readonly planner: StatementPlanner,
    private readonly classify: Classify
  ) {}

  /** Such a method may send its query later, or send several, or none. */
  get hasOwnQuery(): boolean {
    return this.client.query !== pg.Client.prototype.query
  }

  get paused(): boolean {
    return this.cursor !== undefined && !isReading(this.cursor)
  }

  /** From now on no query reaches the server but through `send`. Until then, a subclass may set its session up. */
  takeOver(): void {
    if (this.hasTakenOver) return
    this.hasTakenOver = true
    divertQueries(this.client, (queries) => {
      if (this.onLateQuery) this.held.push(...queries)
      else for (const query of queries) query.handleError(unasked(), internalsOf(this.client).connection)
      this.onLateQuery?.()
    })
  }

  send(statement: Statement, traits: Traits, done: Done<Result>): void {
    const { client } = this
    const { raw, internal, text, values } = statement
    let outcome: { readonly error: unknown; readonly result: Result } | undefined
    let onAnswer: (() => void) | undefined
    const answer = (error: unknown, result: Result): void => {
      outcome ??= { error, result }
      onAnswer?.()
    }
    const finish = (error: unknown): void => done(outcome?.error ?? error, outcome?.result)
    const refuse = (thrown: unknown): void => {
      const error = thrown ?? outcome?.error ?? new Error("pg did not send the statement")
      raw?.refuse(error)
      done(error)
    }
    try {
      this.held = internal
        ? [new (internalsOf(client).constructor.Query)({ text, rowMode: "array", types: asText }, values, answer)]
        : takeQueries(client, () => (raw ? raw.start() : this.query(statement, answer)))
    } catch (thrown) {
      return process.nextTick(refuse, thrown)
    }
    if (!internal && (this.hasOwnQuery || this.held.length === 0)) {
      const whenAnswered = (listener: () => void): void => (outcome ? listener() : void (onAnswer = listener))
      return this.followSubclass(statement, raw ? raw.whenAnswered : whenAnswered, finish)
    }
    // Instrumentation may have put statements of its own ahead, such as one that names the trace.
    const next = (): void => {
      if (this.held.length <= 1) return this.submit(statement, traits, finish, refuse)
      const ahead = { text: String(this.held[0]!.text), pins: true }
      this.submit(ahead, this.classify(ahead.text), next, next)
    }
    next()
  }

  /**
   * The statement lasts until its caller has an answer, and every query that is sent meanwhile has its settings.
   * Where the answer cannot be seen, as with a cursor, it lasts until the query with its text has run.
   */
  private followSubclass(
    statement: Statement,
    whenAnswered: ((listener: () => void) => void) | undefined,
    done: (error: unknown) => void
  ): void {
    let [isAnswered, isRunning, failure] = [false, false, undefined as unknown]
    const next = (): void => {
      const query = this.held[0]
      if (isRunning || this.onLateQuery !== next || !(query || isAnswered)) return
      if (!query) return ((this.onLateQuery = undefined), done(failure))
      const text = typeof query.text === "string" ? query.text : statement.text
      const isOwn = !statement.raw?.streams ? text.includes(statement.text) : isCursor(query) || !!query.rows
      const { settings, readOnly = false } = statement
      const part = isOwn ? { ...statement, last: false } : { text, settings, readOnly, pins: true }
      const ran = (error: unknown): void => {
        isAnswered ||= !whenAnswered && (isOwn || this.held.length === 0)
        isRunning = false
        failure = error
        next()
      }
      const refused = (thrown: unknown): void => {
        if (thrown) query.handleError(thrown, internalsOf(this.client).connection)
        ran(thrown)
      }
      isRunning = true
      this.submit(part, this.classify(text), ran, refused)
    }
    this.onLateQuery = next
    whenAnswered?.(() => ((isAnswered = true), process.nextTick(next)))
    process.nextTick(next)
  }

  /** Has pg write the first query that is held, and read its replies. */
  private submit(statement: Statement, traits: Traits, done: Done<never>, refuse: (thrown: unknown) => void): void {
    const { planner, handover, client } = this
    const doomed = traits.commits && planner.transaction === "failed"
    let isStarted = false
    const start = (): void => {
      isStarted = true
      this.active = this.held.shift()
      if (this.active?.rows && statement.raw?.streams) handover.expectSync()
      if (this.active) giveQuery(client, this.active)
    }
    const finish = (error: Error | undefined, told: boolean): void => {
      const failure = error ?? (doomed ? rolledBack() : undefined)
      this.cursor = this.active = undefined
      handover.ended(statement, error !== undefined)
      try {
        // A stream that the server never came to is still held, and pg knows nothing of it.
        if (!isStarted) this.held.shift()?.handleError(failure, internalsOf(client).connection)
        else handover.end(error && told ? undefined : failure, planner.transaction !== "none")
      } finally {
        done(failure)
      }
    }
    if (statement.raw?.streams) {
      const { query } = statement as RawQuery
      if (isCursor(query)) this.cursor = query
      return planner.send({ statement, traits, start, done: finish })
    }
    const written = (messages: ReadonlyArray<Buffer>): void =>
      planner.send({
        statement,
        traits,
        messages: (discarded) => handover.complete(messages, statement, discarded),
        isSimple: messages[0]![0] === SIMPLE_QUERY,
        done: finish
      })
    handover.begin(start, written, refuse)
  }

  query(statement: Statement, callback: (error: unknown, result: Result) => void): void {
    const { text } = statement
    const config = statement.rowsAsArrays ? { text, rowMode: "array" } : text
    // No pg.Query: instrumentation that adds a comment copies its fields, and not all of them say what they were given.
    if (statement.makeQuery) queryMade(this.client, statement, callback)
    else this.client.query(config as string, statement.values as Array<unknown>, callback)
  }

  /** The running statement goes on, but its caller has this for an answer. */
  answerEarly(error: Error): void {
    for (const query of [this.active, ...this.held]) if (query && !isCursor(query)) answerEarly(query, error)
  }

  /** The connection has ended. */
  failAll(error: unknown, deliver: (event: string, message: unknown) => void): void {
    this.onLateQuery = undefined
    for (const query of this.held.splice(0)) query.handleError(error, internalsOf(this.client).connection)
    if (this.cursor) endCursor(this.cursor, error, deliver)
  }
}
