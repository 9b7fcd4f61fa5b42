import {
  bind,
  closeStatement,
  DESCRIBE,
  EXECUTE,
  HEADER_LENGTH,
  type Parameter,
  Sent,
  withName
} from "../protocol/messages.js"
import type { Preparable } from "./SchemaGuard.js"

/** Each takes some tens of kilobytes in the server's process. */
const MOST_STATEMENTS = 256
/** A statement gives up its name only after this many uses of others. Otherwise too many texts would evict each other for ever. */
const IDLE_USES = 10_000

/** The Bind of an unnamed statement to the unnamed portal has its values from here on. */
const BIND_VALUES = HEADER_LENGTH + 2

/** A Bind ends with the format that it asks for: 0 for text, and 1 for binary. */
const formatOf = (bind: Buffer): number => bind[bind.length - 1]!

/** One of the pool's statements on one connection. */
export class Prepared {
  /** Set once it has run under its guard. Until then each use parses and describes it. */
  isOnServer = false
  lastUse = 0
  private description: { readonly format: number; readonly message: Buffer } | undefined = undefined
  private readonly bindStart: Buffer
  private readonly withoutValues: Buffer

  constructor(
    readonly name: string,
    private readonly parse: Buffer
  ) {
    this.bindStart = Buffer.concat([Buffer.of(Sent.bind, 0, 0, 0, 0), Buffer.from(`\0${name}\0`)])
    this.withoutValues = bind(name, [], EXECUTE)
  }

  /** The messages that run a guard. */
  get run(): Buffer {
    return this.afterParse(this.withoutValues)
  }

  /** The messages that run a read, with the values of a Bind that was written for the unnamed statement. */
  runWith(bind: Buffer): Buffer {
    const { bindStart } = this
    const length = bindStart.length + bind.length - BIND_VALUES
    const describes = this.descriptionFor(bind) === undefined
    const bytes = Buffer.allocUnsafe(length + (describes ? DESCRIBE.length : 0) + EXECUTE.length)
    bytes.set(bindStart)
    bytes.writeInt32BE(length - 1, 1)
    bind.copy(bytes, bindStart.length, BIND_VALUES)
    if (describes) bytes.set(DESCRIBE, length)
    bytes.set(EXECUTE, bytes.length - EXECUTE.length)
    return this.afterParse(bytes)
  }

  /** The same, for a read whose rows are text, and whose description is known. */
  runWithValues(values: ReadonlyArray<Parameter>): Buffer {
    return bind(this.name, values, EXECUTE)
  }

  /** The RowDescription that the server is not asked for again. */
  descriptionFor(bind: Buffer): Buffer | undefined {
    return this.isOnServer && this.description?.format === formatOf(bind) ? this.description.message : undefined
  }

  described(bind: Buffer, message: Buffer): void {
    // A copy, or it would keep the whole chunk that it came in.
    this.description = { format: formatOf(bind), message: Buffer.from(new Uint8Array(message).buffer) }
  }

  /** The Close drops whatever had the name before. */
  private afterParse(bytes: Buffer): Buffer {
    const { name } = this
    return this.isOnServer ? bytes : Buffer.concat([closeStatement(name), withName(this.parse, name), bytes])
  }
}

/** The guards and reads that one connection keeps prepared. */
export class PreparedStatements {
  private readonly known = new Map<Preparable, Prepared>()
  private uses = 0

  /** `undefined` while every name is in use. */
  take(statement: Preparable): Prepared | undefined {
    this.uses++
    let prepared = this.known.get(statement)
    if (!prepared) {
      const name = this.freeName()
      if (!name) return undefined
      this.known.set(statement, (prepared = new Prepared(name, statement.parse)))
    }
    prepared.lastUse = this.uses
    return prepared
  }

  private freeName(): string | undefined {
    const isFull = this.known.size >= MOST_STATEMENTS
    for (const [statement, { name, lastUse }] of this.known) {
      if (statement.guard.holds && !(isFull && lastUse < this.uses - IDLE_USES)) continue
      this.known.delete(statement)
      return name
    }
    return isFull ? undefined : `effect_connection_pool_${this.known.size}`
  }

  /** The server has dropped them all. */
  forgetAll(): void {
    this.known.clear()
  }
}
