import type pg from "pg"
import { inOrder } from "../../session/settings/requestSettings.js"
import type { BatchedRead, Statement } from "../../session/Wire.js"
import { assigningSql } from "../statements/SettingsApplier.js"
import { CHECK_PREPARED, newSeed, passingErrors, prepareAll, RESTORE_SETTINGS, SEED } from "../reset/Cleaner.js"
import {
  BEGIN_READ_ONLY,
  COMMIT,
  READ_ONLY_TRANSACTION,
  SIMPLE_QUERY,
  textOf,
  toExtended
} from "../statements/frame.js"
import type { Handover } from "../compat/Handover.js"
import { encode, internalsOf, type Submittable, takeQueries } from "../compat/internals.js"
import { type Step, step } from "../protocol/Pipeline.js"

const [EXECUTE] = Buffer.from("E")

const texts = {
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
}
type Part = keyof typeof texts
const nameOf = (part: string): string => `effect_connection_pool_packet_${part}`

const run = (named: boolean, part: Part, ...values: Array<unknown>): Buffer =>
  encode((protocol) => {
    if (!named) protocol.parse({ text: texts[part] })
    protocol.bind({ statement: named ? nameOf(part) : undefined, values })
    protocol.execute({})
  })

const PREPARE = prepareAll(texts, nameOf)
const BETWEEN = ["cursors", "channels", "chain", "settings", "rest"] as const
const between = (named: boolean): Buffer =>
  Buffer.concat(BETWEEN.map((part) => (part === "rest" ? run(named, part, SEED) : run(named, part))))
const [NAMED, UNNAMED] = [between(true), between(false)]
const SEED_FROM_END = NAMED.length - NAMED.indexOf(SEED)
/** How many statements after a read its commit comes. */
const COMMITS_AT = BETWEEN.indexOf("chain") + 1

interface Written {
  readonly query: Submittable
  /** Parse, Bind, Describe and Execute. */
  readonly messages: ReadonlyArray<Buffer>
  /** The statement that applies its settings, if it has any. */
  readonly assigning: Buffer | undefined
}

/** Writes the reads of several callers as one step, and hands each reply to the query that it is for. */
export class ReadBatch {
  private prepared = false
  #refused = false

  constructor(
    private readonly client: pg.Client,
    private readonly handover: Handover,
    private readonly query: (statement: Statement, callback: (error: unknown, result: unknown) => void) => void
  ) {}

  /** The server does not take one of the statements that go between reads, or instrumentation adds its own. */
  get refused(): boolean {
    return this.#refused
  }

  deallocated(): void {
    this.prepared = false
  }

  /** `settings` are restored after each read. Unless `named`, nothing is prepared in the session. */
  load(batchedReads: ReadonlyArray<BatchedRead>, settings: ReadonlyArray<string>, named: boolean): Step | undefined {
    const reads = this.write(batchedReads)
    if (reads.length === 0) return undefined
    const cleaning = named ? NAMED : UNNAMED
    const restores = settings.map((json) => run(named, "restore", json))
    const isFirst = !this.prepared
    this.prepared = true
    const bytes = [BEGIN_READ_ONLY.bytes]
    if (isFirst && named) bytes.push(PREPARE)
    // An old server refuses this, which must not be taken for the failure of a read.
    if (isFirst) bytes.push(run(named, "chain"))
    reads.forEach(({ messages, assigning }, index) => {
      if (index > 0) bytes.push(newSeed(Buffer.from(cleaning), cleaning.length - SEED_FROM_END), ...restores)
      if (assigning) bytes.push(assigning)
      // Each has a Parse of its own: a plan can have an IMMUTABLE function's result built in, which may be one tenant's.
      bytes.push(messages[0]!, messages[1]!, messages[2]!, messages[3]!)
    })
    bytes.push(COMMIT.bytes)
    const [head, stride] = [isFirst ? 2 : 1, 1 + BETWEEN.length + restores.length]
    return {
      bytes: Buffer.concat(bytes),
      count: head + stride * (reads.length - 1) + 2 + reads.filter(({ assigning }) => assigning).length,
      onReply: this.router(reads, head, stride)
    }
  }

  /** Has pg make and write each query as usual, so that type parsers and whatever watches the client see no change. */
  private write(batchedReads: ReadonlyArray<BatchedRead>): Array<Written> {
    const { connection } = internalsOf(this.client)
    const reads: Array<Written> = []
    for (const batchedRead of batchedReads) {
      const { statement } = batchedRead.read
      const answer = (error: unknown, result: unknown): void => {
        batchedRead.result = result
        batchedRead.outcome ??= !error
          ? "served"
          : (error as Error & { code?: string }).code === READ_ONLY_TRANSACTION
            ? "wrote"
            : "failed"
      }
      try {
        const { settings } = batchedRead
        if (settings?.problem) throw new Error(settings.problem)
        const [query, more] = takeQueries(this.client, () =>
          batchedRead.context.runInAsyncScope(() => this.query(statement, answer))
        )
        this.#refused ||= !query || more !== undefined
        if (!query || more) throw new Error("instrumentation has made it into something else")
        const written = this.handover.collect(() => batchedRead.context.runInAsyncScope(() => query.submit(connection)))
        const messages = written[0]?.[0] === SIMPLE_QUERY ? toExtended(textOf(written[0])) : written
        if (messages[3]?.[0] !== EXECUTE) throw new Error("a value could not be sent")
        const count = settings?.values.size ?? 0
        const assigning = count > 0 ? step(assigningSql(count), inOrder(settings!.values).flat()).bytes : undefined
        reads.push({ query, messages, assigning })
      } catch {
        // Its caller gets the error when it runs alone.
        batchedRead.outcome = "failed"
      }
    }
    return reads
  }

  /**
   * After `head` statements of ours, each read is the first of `stride` statements. Its settings come just before it.
   * It has its rows once its commit has been answered, in the place where that is due.
   */
  private router(reads: ReadonlyArray<Written>, head: number, stride: number): NonNullable<Step["onReply"]> {
    const { connection } = internalsOf(this.client)
    const lead = (index: number): number => (reads[index]?.assigning ? 1 : 0)
    let [index, place] = [0, -head - lead(0)]
    return (event, message) => {
      const { query } = reads[index]!
      const commitsAt = index === reads.length - 1 ? 1 : COMMITS_AT
      if (event === "commandComplete") {
        if (place === 0) query.handleCommandComplete(message, connection)
        else if (place === commitsAt && message.text === "COMMIT") query.handleReadyForQuery(connection)
        if (++place === stride) [index, place] = [index + 1, -lead(index + 1)]
      } else if (event === "errorMessage") {
        this.prepared = false
        if (place >= -lead(index) && place <= commitsAt) query.handleError(message, connection)
        else this.#refused ||= !passingErrors.has(message.code)
      } else if (place === 0) {
        if (event === "dataRow") query.handleDataRow(message)
        else if (event === "rowDescription") query.handleRowDescription(message)
      }
    }
  }
}
