// The proved reads of several callers in one write. Those that have the same guard are one request, and so one
// transaction, with nothing between them and the guard at its end.
import type pg from "pg"
import { inOrder } from "../../session/settings/requestSettings.js"
import type { BatchedRead, WireEvents } from "../../session/Wire.js"
import type { QueryWriter, WrittenQuery } from "../compat/QueryWriter.js"
import type { Prepared } from "../proofs/PreparedStatements.js"
import type { Entry } from "../proofs/Proofs.js"
import { haveSameTokens } from "../proofs/readCode.js"
import type { SchemaGuard } from "../proofs/SchemaGuard.js"
import { textOf } from "../protocol/messages.js"
import { Reply } from "../protocol/replies.js"
import { type Failure, type Request, type Step, step } from "../protocol/Request.js"
import { hasOnlyBuiltInTypes, type ProvedLoan } from "../statements/ProvedLoan.js"
import { assigningSql } from "../statements/SettingsApplier.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"

const READ_ONLY = step("SELECT pg_catalog.set_config('transaction_read_only', 'on', true)")

/** A value that the server cannot use. Once the guard has passed, the read would meet the same error alone. */
const isBadValue = ({ code }: pg.DatabaseError): boolean => code?.startsWith("22") === true

interface Member {
  readonly read: BatchedRead
  readonly query: WrittenQuery
  readonly step: Step
  readonly prepared: Prepared | undefined
}

/** Reads that can be in one transaction. Each one's settings replace the last one's, so they must have the same names. */
interface Group {
  readonly guard: SchemaGuard
  readonly entry: Entry
  readonly terms: string
  readonly members: Array<Member>
  readonly steps: Array<Step>
}

const termsOf = ({ read: { statement }, settings }: BatchedRead, { scope }: Entry): string =>
  (statement.readOnly ? "read only" : "") + (settings ? JSON.stringify([scope?.key, ...settings.values.keys()]) : "")

/** One for each connection. */
export class ReadBatch {
  /** False once a tracer has added statements of its own to a read, or changed its SQL. */
  isSupported = true
  private written: Array<WrittenQuery> = []
  private writer: QueryWriter | undefined = undefined

  constructor(
    private readonly makeWriter: () => QueryWriter,
    private readonly planner: StatementPlanner,
    private readonly proved: ProvedLoan,
    private readonly events: WireEvents
  ) {}

  /** A read that is left with no outcome returns to the queue. */
  start(reads: ReadonlyArray<BatchedRead>, done: (error: Error | undefined) => void): void {
    const groups: Array<Group> = []
    for (const read of reads) {
      const entry = this.proved.proofs.entryOf(read.read.traits, read.settings)
      const member = entry?.current && this.write(read, entry)
      if (!member) continue
      const [{ guard }, terms] = [entry.proof!, termsOf(read, entry)]
      let group = groups.find((group) => group.guard === guard && group.terms === terms)
      if (!group)
        groups.push(
          (group = { guard, entry, terms, members: [], steps: read.read.statement.readOnly ? [READ_ONLY] : [] })
        )
      const values = read.settings?.values
      if (values?.size) group.steps.push(step(assigningSql(values.size), inOrder(values).flat()))
      group.steps.push(member.step)
      group.members.push(member)
    }
    const finish = (error?: Error): void => (this.finish(), done(error))
    if (groups.length > 0) this.send(groups, finish)
    else process.nextTick(finish)
  }

  /** The queries of unanswered reads must end too, since a tracer holds back a whole trace for one span that is open. */
  finish(): void {
    const { written } = this
    this.written = []
    for (const query of written) query.abandon()
  }

  /** Has pg make the read's query, in its caller's async context. A read that fails here gets its error when it runs alone. */
  private write(read: BatchedRead, { proof }: Entry): Member | undefined {
    const { statement } = read.read
    const writer = (this.writer ??= this.makeWriter())
    let queries: Array<WrittenQuery> = []
    const answer = (error: unknown, result: unknown): void => {
      if (queries.some(({ isAbandoned }) => isAbandoned)) return
      read.result = result
      read.outcome = !error || read.error ? "served" : "failed"
    }
    try {
      read.context.runInAsyncScope(() => (queries = writer.write(statement, answer)))
      for (const query of queries) this.written.push(query)
      this.isSupported &&= queries.length === 1
    } catch {
      queries = []
    }
    const [query] = queries
    const [parse, bind] = query?.messages ?? []
    if (!this.isSupported || !query || !parse || !bind || !hasOnlyBuiltInTypes(parse))
      return void (read.outcome = "failed")

    const prepared =
      this.planner.link === "direct" ? this.proved.steps.preparedRead(proof!, parse, read.settings) : undefined
    if (!prepared) {
      const text = textOf(parse)
      this.isSupported = text === statement.text || haveSameTokens(text, statement.text)
      if (!this.isSupported) return void (read.outcome = "failed")
      return { read, query, prepared, step: { bytes: Buffer.concat(query.messages), count: 1, onReply: query.onReply } }
    }
    const description = prepared.descriptionFor(bind)
    if (description) query.onReply(description)
    const describing = (reply: Buffer): void => {
      if (reply[0] === Reply.rowDescription) prepared.described(bind, reply)
      query.onReply(reply)
    }
    const onReply = description ? query.onReply : describing
    return { read, query, prepared, step: { bytes: prepared.runWith(bind), count: 1, onReply } }
  }

  /** As a rule all groups go at once. A guard fails only once for a change, so two groups that share it go in turn. */
  private send(groups: ReadonlyArray<Group>, done: (error?: Error) => void): void {
    const firsts = groups.filter((group) => group === groups.find(({ guard }) => guard === group.guard))
    const sent = firsts.slice(0, this.planner.takesSeveralRequests ? undefined : 1)
    let [pending, firstError] = [sent.length, undefined as Error | undefined]
    const groupEnded = (error?: Error): void => {
      firstError ??= error
      if (--pending > 0) return
      const rest = groups.filter((group) => !sent.includes(group) && group.guard.holds)
      if (rest.length === 0 || firstError || this.events.cancelling) done(firstError)
      else this.send(rest, done)
    }
    this.planner.sendReads(sent.map((group) => this.requestOf(group, groupEnded)))
  }

  private requestOf(group: Group, done: (error?: Error) => void): Request {
    const serve = (): void => {
      for (const { prepared, query } of group.members) {
        if (prepared) prepared.isOnServer = true
        query.end()
      }
    }
    group.steps.push(this.proved.steps.failing(group.guard, this.planner.link === "direct", serve))
    return { before: group.steps, done: (failure) => (failure ? this.recover(group, failure, done) : done()) }
  }

  /** The server has skipped the rest of the group, and its guard. After a bad value the guard is asked again. */
  private recover({ guard, entry, members }: Group, { step, error }: Failure, done: (error?: Error) => void): void {
    const at = members.findIndex((member) => member.step === step)
    let hasPassed = false
    const finish = (): void => {
      const { read, query, prepared } = members[at] ?? {}
      if (prepared) prepared.isOnServer = false
      if (hasPassed) for (const { query } of members.slice(0, at)) query.end()
      else this.planner.distrustSession()
      if (hasPassed) read!.error = error
      query?.end(error)
      done(hasPassed ? undefined : error)
    }
    if (at < 0 || !isBadValue(error) || !this.planner.takesSeveralRequests) return finish()
    this.planner.sendReads([
      { before: this.proved.askAgain(guard, entry.scope, () => (hasPassed = true)), done: finish }
    ])
  }
}
