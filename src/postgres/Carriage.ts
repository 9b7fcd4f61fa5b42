import type pg from "pg"
import { inOrder } from "../session/requestSettings.js"
import type { Seat, Statement } from "../session/Wire.js"
import { assigningSql } from "./Applier.js"
import type { Catalog } from "./Catalog.js"
import { newSeed, passingErrors, RESTORE_SETTINGS, SEED } from "./Cleaner.js"
import { BEGIN_READ_ONLY, READ_ONLY_TRANSACTION, SIMPLE_QUERY, textOf, toExtended } from "./frame.js"
import type { Handover } from "./Handover.js"
import { encode, internalsOf, type Submittable, takeQueries } from "./internals.js"
import type { Step } from "./Packets.js"

/** The server plans a statement for its values five times. After that it may choose one plan for all values. */
const USES_OF_A_PARSE = 5
const [EXECUTE] = Buffer.from("E")

// They have names, so that a read's unnamed statement is still there for the next read.
const texts = {
  // Each read commits by itself, which ends its locks and local settings, and no neighbour's error can undo it.
  chain: "COMMIT AND CHAIN",
  settings: "RESET ALL",
  // A null is the login's own user, with no role.
  rest: `SELECT pg_catalog.set_config('session_authorization', NULL, false),
    pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1)`,
  cursors: "CLOSE ALL",
  channels: "UNLISTEN *",
  restore: RESTORE_SETTINGS,
  commit: "COMMIT"
}
type Part = keyof typeof texts
const parts = Object.keys(texts) as Array<Part>
const nameOf = (part: Part): string => `effect_connection_pool_packet_${part}`

const execute = (statement: string, values: Array<unknown>): Buffer =>
  encode((protocol) => {
    protocol.bind({ statement, values })
    protocol.execute({})
  })
const run = (part: Part, ...values: Array<unknown>): Buffer => execute(nameOf(part), values)

const assigners: Array<{ readonly name: string; readonly parse: Buffer; readonly close: Buffer }> = []

/** The statement that applies this many settings until the end of a read. It lasts for one packet. */
const assigner = (count: number): (typeof assigners)[number] => {
  const name = `effect_connection_pool_settings_${count}`
  if (assigners[count]) return assigners[count]
  const close = encode((protocol) => protocol.close({ type: "S", name }))
  const parse = Buffer.concat([close, encode((protocol) => protocol.parse({ name, text: assigningSql(count) }))])
  return (assigners[count] = { name, parse, close })
}

const FORGET = encode((protocol) => parts.forEach((part) => protocol.close({ type: "S", name: nameOf(part) })))
const PARSE = encode((protocol) => parts.forEach((part) => protocol.parse({ name: nameOf(part), text: texts[part] })))
const PREPARE = Buffer.concat([FORGET, PARSE, run("chain")])
const BETWEEN = Buffer.concat([run("chain"), run("settings"), run("rest", SEED)])
const SEED_AT = BETWEEN.indexOf(SEED)
/** UNLISTEN takes effect at a commit. */
const AFTER_ROUTINES = [run("cursors"), run("channels"), run("chain")]
const COMMIT = run("commit")

interface Written {
  readonly query: Submittable
  /** Parse, Bind, Describe and Execute. */
  readonly messages: ReadonlyArray<Buffer>
  /** The statement that applies its settings, if it has any, and how many those are. */
  readonly assigning: Buffer | undefined
  readonly count: number
  readonly parsing: string
}

/** A step that runs several reads. `undo` must be sent if it fails. */
export interface Reads extends Step {
  readonly undo: Buffer | undefined
}

/** Writes the reads of several callers as one step, and hands each reply to the query that it is for. */
export class Carriage {
  private prepared = false
  #refused = false

  constructor(
    private readonly client: pg.Client,
    private readonly handover: Handover,
    private readonly catalog: Catalog,
    private readonly query: (statement: Statement, callback: (error: unknown, result: unknown) => void) => void
  ) {}

  /** The server does not take one of the statements that go between reads, or instrumentation adds its own. */
  get refused(): boolean {
    return this.#refused
  }

  deallocated(): void {
    this.prepared = false
  }

  /** `settings` are restored after each read. Without `keepsNames`, nothing is left prepared in the session. */
  load(seats: ReadonlyArray<Seat>, settings: ReadonlyArray<string>, keepsNames: boolean): Reads | undefined {
    const reads = this.write(seats)
    if (reads.length === 0) return undefined
    const further = [
      ...(this.catalog.mayListenOrHold ? AFTER_ROUTINES : []),
      ...settings.map((json) => run("restore", json))
    ]
    const prepares = !this.prepared
    this.prepared = keepsNames
    const bytes = prepares ? [BEGIN_READ_ONLY.bytes, PREPARE] : [BEGIN_READ_ONLY.bytes]
    const counts = [...new Set(reads.flatMap(({ count }) => count || []))]
    for (const count of counts) bytes.push(assigner(count).parse)
    let [parsed, parsedUnder, uses] = [undefined as Buffer | undefined, "", 0]
    for (const { messages, assigning, parsing } of reads) {
      if (parsed) bytes.push(newSeed(Buffer.from(BETWEEN), SEED_AT), ...further)
      if (assigning) bytes.push(assigning)
      if (
        !parsed ||
        uses === USES_OF_A_PARSE ||
        parsing !== parsedUnder ||
        Buffer.compare(parsed, messages[0]!) !== 0
      ) {
        parsedUnder = parsing
        bytes.push((parsed = messages[0]!))
        uses = 0
      }
      uses++
      bytes.push(messages[1]!, messages[2]!, messages[3]!)
    }
    // The statement that commits has to be there until it has run.
    bytes.push(COMMIT)
    const forgetting = [...counts.map((count) => assigner(count).close), ...(keepsNames ? [] : [FORGET])]
    bytes.push(...forgetting)
    const [head, stride] = [prepares ? 2 : 1, 4 + further.length]
    return {
      bytes: Buffer.concat(bytes),
      count: head + stride * (reads.length - 1) + 2 + reads.filter(({ assigning }) => assigning).length,
      onReply: this.router(reads, head, stride),
      undo: forgetting.length > 0 ? Buffer.concat(forgetting) : undefined
    }
  }

  /** Has pg make and write each query as usual, so that type parsers and whatever watches the client see no change. */
  private write(seats: ReadonlyArray<Seat>): Array<Written> {
    const { connection } = internalsOf(this.client)
    const reads: Array<Written> = []
    for (const seat of seats) {
      const { statement } = seat.read
      const answer = (error: unknown, result: unknown): void => {
        seat.result = result
        seat.outcome ??= !error
          ? "served"
          : (error as Error & { code?: string }).code === READ_ONLY_TRANSACTION
            ? "wrote"
            : "failed"
      }
      try {
        const { settings } = seat
        if (settings?.problem) throw new Error(settings.problem)
        const [query, more] = takeQueries(this.client, () =>
          seat.context.runInAsyncScope(() => this.query(statement, answer))
        )
        this.#refused ||= more !== undefined
        if (!query || more) throw new Error("instrumentation has made it into something else")
        const written = this.handover.collect(() => seat.context.runInAsyncScope(() => query.submit(connection)))
        const messages = written[0]?.[0] === SIMPLE_QUERY ? toExtended(textOf(written[0])) : written
        if (messages[3]?.[0] !== EXECUTE) throw new Error("a value could not be sent")
        const count = settings?.values.size ?? 0
        const assigning = count > 0 ? execute(assigner(count).name, inOrder(settings!.values).flat()) : undefined
        reads.push({ query, messages, assigning, count, parsing: settings?.parsing ?? "" })
      } catch {
        // Its caller gets the error when it runs alone.
        seat.outcome = "failed"
      }
    }
    return reads
  }

  /**
   * After `head` statements of ours, each read is the first of `stride` statements, and its commit the second.
   * Its settings come just before it.
   */
  private router(reads: ReadonlyArray<Written>, head: number, stride: number): NonNullable<Step["onReply"]> {
    const { connection } = internalsOf(this.client)
    const lead = (index: number): number => (reads[index]?.assigning ? 1 : 0)
    let [index, place] = [0, -head - lead(0)]
    return (event, message) => {
      const { query } = reads[index]!
      if (event === "commandComplete") {
        if (place === 0) query.handleCommandComplete(message, connection)
        else if (place === 1) query.handleReadyForQuery(connection)
        if (++place === stride) [index, place] = [index + 1, -lead(index + 1)]
      } else if (event === "errorMessage") {
        this.prepared = false
        if (place >= -lead(index) && place <= 1) query.handleError(message, connection)
        else this.#refused ||= !passingErrors.has(message.code)
      } else if (place === 0) {
        if (event === "dataRow") query.handleDataRow(message)
        else if (event === "rowDescription") query.handleRowDescription(message)
      }
    }
  }
}
