// The reads of several callers in one request: each in a read-only transaction of its own, with a short cleaning between.
import type pg from "pg"
import { inOrder } from "../../session/settings/requestSettings.js"
import type { BatchedRead } from "../../session/Wire.js"
import type { QueryWriter, WrittenQuery } from "../compat/QueryWriter.js"
import { readTag } from "../protocol/replies.js"
import { type Step, step } from "../protocol/Request.js"
import { CHECK_PREPARED, OwnStatements, passingErrors, RESTORE_SETTINGS, withNewSeed } from "../reset/statements.js"
import { BEGIN_READ_ONLY, COMMIT, READ_ONLY_TRANSACTION } from "../statements/frame.js"
import { assigningSql } from "../statements/SettingsApplier.js"

const between = new OwnStatements("effect_connection_pool_batch", {
  cursors: "CLOSE ALL",
  // It takes effect at the commit.
  channels: "UNLISTEN *",
  // Each read commits by itself, which ends its locks and local settings, and no neighbour's error can undo it.
  chain: "COMMIT AND CHAIN",
  settings: "RESET ALL",
  // A null is the login's own user, with no role.
  rest: `SELECT pg_catalog.set_config('session_authorization', NULL, false),
    pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1), ${CHECK_PREPARED}`,
  restore: RESTORE_SETTINGS
})

const stepsOf = (named: boolean): Record<"close" | "chain" | "reset", Step> => ({
  close: between.step(named, "cursors", "channels"),
  chain: between.step(named, "chain"),
  reset: between.step(named, "settings", "rest")
})
const [NAMED, UNNAMED] = [stepsOf(true), stepsOf(false)]

/** One for each connection. */
export class ReadBatch {
  /** `unsupported` once the server has refused a statement that goes between reads, or a tracer has added its own. */
  private state: "unprepared" | "prepared" | "unsupported" = "unprepared"
  private readonly unanswered = new Set<WrittenQuery>()
  private writer: QueryWriter | undefined = undefined

  constructor(private readonly makeWriter: () => QueryWriter) {}

  get isSupported(): boolean {
    return this.state !== "unsupported"
  }

  /** The server may no longer have the statements that go between reads. */
  forgetPrepared(): void {
    if (this.state === "prepared") this.state = "unprepared"
  }

  /** `settings` are restored after each read. Unless `named`, nothing is prepared in the session. */
  start(batch: ReadonlyArray<BatchedRead>, settings: ReadonlyArray<string>, named: boolean): Array<Step> {
    const reads = batch.flatMap((read) => this.write(read) ?? [])
    if (reads.length === 0) return []
    const { close, chain, reset } = named ? NAMED : UNNAMED
    const ours = ({ bytes, count }: Step): Step => ({ bytes, count, onError: this.ownStepFailed })
    const restores = settings.map((json) => ours(between.withValues(named, "restore", [json])))
    const steps = [ours(BEGIN_READ_ONLY)]
    if (this.state === "unprepared") {
      // An old server refuses this, which must not be taken for the failure of a read.
      steps.push(ours(named ? { count: 1, bytes: Buffer.concat([between.parseAll, chain.bytes]) } : chain))
      this.state = "prepared"
    }
    reads.forEach(({ query, assigning }, index) => {
      const onError = (error: Error): void => (this.forgetPrepared(), query.end(error))
      // The caller has its rows only once its transaction has committed.
      const onCommit = (reply: Buffer): void => (readTag(reply) === "COMMIT" ? query.end() : undefined)
      const isLast = index === reads.length - 1
      if (index > 0) steps.push(ours({ count: reset.count, bytes: withNewSeed(reset.bytes) }), ...restores)
      if (assigning) steps.push({ bytes: assigning, count: 1, onError })
      // Each has a Parse of its own: a plan can have an IMMUTABLE function's result built in, which may be one tenant's.
      steps.push({ bytes: Buffer.concat(query.messages), count: 1, onReply: query.onReply, onError })
      if (!isLast) steps.push({ bytes: close.bytes, count: close.count, onError })
      steps.push({ bytes: (isLast ? COMMIT : chain).bytes, count: 1, onReply: onCommit, onError })
    })
    return steps
  }

  /**
   * The reads behind a failure get no reply, and run again. Their queries must end all the same, since a tracer holds
   * back a whole trace for one span that is still open.
   */
  finish(): void {
    const queries = [...this.unanswered]
    this.unanswered.clear()
    for (const query of queries) query.end()
  }

  /** Has pg make the read's query, in its caller's async context. A read that fails here gets its error when it runs alone. */
  private write(
    read: BatchedRead
  ): { readonly query: WrittenQuery; readonly assigning: Buffer | undefined } | undefined {
    const { settings } = read
    let queries: Array<WrittenQuery> = []
    const answer = (error: unknown, result: unknown): void => {
      if (!this.unanswered.delete(queries.at(-1)!)) return
      const wrote = (error as pg.DatabaseError | undefined)?.code === READ_ONLY_TRANSACTION
      read.result = result
      read.outcome ??= !error ? "served" : wrote ? "wrote" : "failed"
    }
    try {
      if (settings?.problem) throw new Error(settings.problem)
      const writer = (this.writer ??= this.makeWriter())
      read.context.runInAsyncScope(() => (queries = writer.write(read.read.statement, answer)))
      for (const query of queries) this.unanswered.add(query)
      if (queries.length !== 1) this.state = "unsupported"
    } catch {
      queries = []
    }
    const [query] = queries
    if (queries.length !== 1 || query!.messages.length === 0) return void (read.outcome = "failed")
    const count = settings?.values.size ?? 0
    const assigning = count > 0 ? step(assigningSql(count), inOrder(settings!.values).flat()).bytes : undefined
    return { query: query!, assigning }
  }

  private readonly ownStepFailed = (error: pg.DatabaseError): void => {
    if (passingErrors.has(error.code)) this.forgetPrepared()
    else this.state = "unsupported"
  }
}
