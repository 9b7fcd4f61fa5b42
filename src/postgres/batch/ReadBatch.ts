// The proved reads of several callers in one write. Those that have the same guard are one request, and so one
// transaction, with nothing between them and the guard at its end.
import type pg from "pg"
import { inOrder } from "../../session/settings/requestSettings.js"
import type { BatchedRead, WireEvents } from "../../session/Wire.js"
import type { Entry } from "../proofs/Proofs.js"
import type { SchemaGuard } from "../proofs/SchemaGuard.js"
import { type Failure, type Request, type Step, step } from "../protocol/Request.js"
import type { OwnRequests } from "../statements/OwnRequests.js"
import type { ProvedLoan } from "../statements/ProvedLoan.js"
import { assigningSql } from "../statements/SettingsApplier.js"
import type { ReadWriter, WrittenRead } from "./ReadWriter.js"

const READ_ONLY = step("SELECT pg_catalog.set_config('transaction_read_only', 'on', true)")

/** A value that the server cannot use. Once the guard has passed, the read would meet the same error alone. */
const isBadValue = ({ code }: pg.DatabaseError): boolean => code?.startsWith("22") === true

/** Reads that can be in one transaction. Each one's settings replace the last one's, so they must have the same names. */
interface Group {
  readonly guard: SchemaGuard
  readonly entry: Entry
  readonly terms: string
  readonly members: Array<WrittenRead>
  readonly steps: Array<Step>
}

/** Adds a group to `groups` if none fits. */
const groupFor = ({ read: { statement }, settings }: BatchedRead, entry: Entry, groups: Array<Group>): Group => {
  const { guard } = entry.proof!
  const names = settings ? JSON.stringify([entry.scope?.key, ...settings.values.keys()]) : ""
  const terms = statement.readOnly ? `read only ${names}` : names
  for (const group of groups) if (group.guard === guard && group.terms === terms) return group
  groups.push({ guard, entry, terms, members: [], steps: statement.readOnly ? [READ_ONLY] : [] })
  return groups.at(-1)!
}

/** One for each connection. */
export class ReadBatch {
  constructor(
    private readonly writer: ReadWriter,
    private readonly own: OwnRequests,
    private readonly proved: ProvedLoan,
    private readonly events: WireEvents
  ) {}

  /** A read that is left with no outcome returns to the queue. */
  start(reads: ReadonlyArray<BatchedRead>, done: (error: Error | undefined) => void): void {
    const groups: Array<Group> = []
    for (const read of reads) {
      const entry = this.proved.proofs.entryOf(read.read.traits, read.settings)
      const proof = entry?.current
      const written = proof && this.writer.write(read, proof, this.own.link === "direct")
      if (!written) continue
      const { steps, members } = groupFor(read, entry!, groups)
      const values = read.settings?.values
      if (values?.size) steps.push(step(assigningSql(values.size), inOrder(values).flat()))
      steps.push(written)
      members.push(written)
    }
    const finish = (error?: Error): void => (this.writer.abandonRest(), done(error))
    if (groups.length > 0) this.send(groups, finish)
    else process.nextTick(finish)
  }

  /** As a rule all groups go at once. A guard fails only once for a change, so two groups that share it go in turn. */
  private send(groups: ReadonlyArray<Group>, done: (error?: Error) => void): void {
    const firsts = groups.filter((group) => group === groups.find(({ guard }) => guard === group.guard))
    const sent = firsts.slice(0, this.own.takesSeveralRequests ? undefined : 1)
    let [pending, firstError] = [sent.length, undefined as Error | undefined]
    const groupEnded = (error?: Error): void => {
      firstError ??= error
      if (--pending > 0) return
      const rest = groups.filter((group) => !sent.includes(group) && group.guard.holds)
      if (rest.length === 0 || firstError || this.events.cancelling) done(firstError)
      else this.send(rest, done)
    }
    this.own.sendReads(sent.map((group) => this.requestOf(group, groupEnded)))
  }

  private requestOf(group: Group, done: (error?: Error) => void): Request {
    const serve = (isSure: boolean): void => {
      if (!isSure) this.own.distrustSession()
      for (const { prepared, query } of group.members) {
        if (prepared) prepared.isOnServer = true
        query.end()
      }
    }
    group.steps.push(this.proved.steps.failing(group.guard, this.own.link === "direct", serve))
    return { before: group.steps, done: (failure) => (failure ? this.recover(group, failure, done) : done()) }
  }

  /** The server has skipped the rest of the group, and its guard. After a bad value the guard is asked again. */
  private recover({ guard, entry, members }: Group, { step, error }: Failure, done: (error?: Error) => void): void {
    const at = members.findIndex((member) => member === step)
    let hasPassed = false
    const finish = (): void => {
      const { read, query, prepared } = members[at] ?? {}
      if (prepared) prepared.isOnServer = false
      if (hasPassed) for (const { query } of members.slice(0, at)) query.end()
      this.own.distrustSession()
      if (hasPassed) read!.error = error
      query?.end(error)
      done(hasPassed ? undefined : error)
    }
    if (at < 0 || !isBadValue(error) || !this.own.takesSeveralRequests) return finish()
    this.own.sendReads([{ before: this.proved.askAgain(guard, entry.scope, () => (hasPassed = true)), done: finish }])
  }
}
