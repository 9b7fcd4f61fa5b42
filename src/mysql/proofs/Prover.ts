import type mysql from "mysql2"
import type { WireEvents } from "../../session/Wire.js"
import { type TableUse, tablesOfPlainRead } from "../../sqltext/mysqlReads.js"
import { capabilitiesOf, forgetPrepared, isTextQuery } from "../compat/internals.js"
import { executedId, IN_TRANSACTION, preparePacket, textOf, withExecutedId, withInserts } from "../protocol/packets.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { Cleaner } from "../reset/Cleaner.js"
import type { Outgoing } from "../statements/Outgoing.js"
import type { KeyedTables } from "./KeyedTables.js"

/**
 * A view has no keys, so the server refuses this on one, before it runs anything. On a table it changes nothing, since a
 * proved read does not group. As a part of the read it is checked under the read's own metadata locks: a guard in a
 * statement of its own would miss a view that was there only in between.
 */
const GUARD = Buffer.from(" IGNORE INDEX FOR GROUP BY (PRIMARY)")
const ER_PARSE_ERROR = 1064
const ER_KEY_DOES_NOT_EXIST = 1176

/** What these begin ends with the transaction, and the server's status flags show one that is left open. */
const controlsTransaction = /^(begin|start transaction( read only)?|commit|rollback);?$/i
const readsOnlyWarnings =
  /^\s*(show\s+(count\(\*\)\s+)?(warnings|errors)|get\s+(current\s+)?diagnostics|select(\s*,?\s*@@(session\.)?(warning|error)_count(\s+as\s+\w+)?)+\s*$)[^(;]*;?\s*$/i

/** A proved read, without its guards. */
interface Read {
  readonly text: string
  readonly tables: ReadonlyArray<TableUse>
  /** The kind of value that each parameter has had, by its position or name, other than NULL. */
  readonly kinds: Record<string, unknown>
}

/** Notes the kinds of these values. False if one differs from an earlier one, as a NULL does too. */
const hasSameKinds = ({ kinds }: Read, values: object | undefined): boolean =>
  Object.entries(values ?? {}).every(([key, value]: [string, unknown]) => {
    const kind = value?.constructor
    return (kinds[key] ??= kind) === kind
  })

/**
 * Finds the statements that leave nothing to clean: plain reads of base tables, and the BEGIN and COMMIT around them. A
 * write is never among them, because nothing cheaper than a reset shows that its table has no trigger.
 */
export class Prover {
  /** The running statement, if it was sent as proved. */
  private running: Read | "control" | undefined = undefined
  /** The reads that have been prepared with their guards since the last reset, by the server's id. */
  private readonly prepared = new Map<number, Read>()
  private warningsBefore = 0
  /** Whose proved read `FOUND_ROWS()` would count. That is all that such a read leaves. */
  private foundRows: "nobody" | "this-loan" | "earlier-loan" = "nobody"

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    private readonly cleaner: Cleaner,
    private readonly events: Pick<WireEvents, "settingUp">,
    private readonly tables: KeyedTables,
    private readonly mostPrepared: number
  ) {}

  /** It is a borrower's `query` or `execute`, and its loan needs no cleaning so far. */
  mayProve({ statement, commands }: Outgoing): boolean {
    if (statement.internal || this.cleaner.used || this.events.settingUp) return false
    return commands.length === 2 || isTextQuery(commands[0]!)
  }

  /**
   * If the command is proved, gives the bytes to write in its place. Should the server refuse a guard, mysql2 does not
   * hear of it, and `sendUnproved` is called with bytes that mean what the borrower asked for. With `"diverted"` that happens in any case.
   */
  prove(outgoing: Outgoing, bytes: Buffer, sendUnproved: (bytes: Buffer) => void): Buffer | "diverted" | undefined {
    if (!this.mayProve(outgoing)) return undefined
    const id = executedId(bytes)
    if (id !== undefined) return this.proveExecute(outgoing, id, bytes, sendUnproved)
    const text = textOf(bytes, capabilitiesOf(this.client))
    if (text === undefined) return undefined
    const tables = tablesOfPlainRead(text)
    if (!tables) {
      if (!isTextQuery(outgoing.commands[0]!) || !controlsTransaction.test(text)) return undefined
      this.begin("control")
      return bytes
    }
    if (!this.tables.areKeyed(tables)) return undefined
    this.begin({ text, tables, kinds: {} })
    if (tables.length === 0) return bytes
    this.onRefusal(tables, () => sendUnproved(bytes))
    const places = tables.map(({ end }) => bytes.length - text.length + end)
    return withInserts(bytes, places, GUARD)
  }

  /** The server prepares a statement again when one of its tables has changed, and so checks the guards again. */
  private proveExecute(
    { statement }: Outgoing,
    id: number,
    bytes: Buffer,
    sendUnproved: (bytes: Buffer) => void
  ): Buffer | "diverted" | undefined {
    const justPrepared = typeof this.running === "object" ? this.running : undefined
    const read = justPrepared ?? this.prepared.get(id)
    if (!read) return undefined
    const sendAfresh = (): void =>
      this.pipeline.prepare(preparePacket(read.text), (plainId) => sendUnproved(withExecutedId(bytes, plainId)))
    // MySQL keeps a parameter's type, so after one borrower's number it would read another's "abc" as 0.
    if (!hasSameKinds(read, statement.values)) return (sendAfresh(), "diverted")
    if (justPrepared) this.prepared.set(id, read)
    else this.begin(read)
    this.onRefusal(read.tables, sendAfresh)
    return bytes
  }

  private begin(running: Read | "control"): void {
    this.running = running
    this.warningsBefore = this.pipeline.warnings
  }

  /** A syntax error counts too, since its message could quote a guard. With either error, nothing has run. */
  private onRefusal(tables: ReadonlyArray<TableUse>, sendAgain: () => void): void {
    this.pipeline.catchError((errno) => {
      if (errno !== ER_KEY_DOES_NOT_EXIST && errno !== ER_PARSE_ERROR) return false
      if (errno === ER_KEY_DOES_NOT_EXIST) this.tables.forget(tables)
      sendAgain()
      return true
    })
  }

  /** Call this just before a borrower's command that is not proved is written, and before the cleaner hears of it. */
  noteUnproved({ statement }: Outgoing): void {
    this.running = undefined
    // A statement that was prepared before would ignore this loan's USE or SET.
    if (!this.cleaner.used) this.forgetPrepared()
    if (this.foundRows === "earlier-loan") {
      // After a read that failed, the SELECT below would clear the error that this asks about.
      if (statement.text.length < 200 && readsOnlyWarnings.test(statement.text)) return
      this.pipeline.sendInFront("SELECT 1 LIMIT 1")
    }
    this.foundRows = "nobody"
  }

  /** An error or a warning stays in the session, so a proved statement that has one is cleaned after all. */
  noteEnd(hasFailed: boolean): void {
    const { running } = this
    this.running = undefined
    if (!running) return
    if (running !== "control" && !hasFailed) this.foundRows = "this-loan"
    if (hasFailed || this.pipeline.warnings > this.warningsBefore) this.needCleaning()
  }

  /** Call this before the cleaner's `endLoan`. */
  endLoan(): void {
    const mustReset = this.prepared.size > this.mostPrepared || (this.pipeline.status & IN_TRANSACTION) !== 0
    if (mustReset && !this.cleaner.dirty) this.needCleaning()
    if (this.cleaner.dirty) this.foundRows = "nobody"
    else if (this.foundRows === "this-loan") this.foundRows = "earlier-loan"
  }

  private needCleaning(): void {
    this.forgetPrepared()
    this.cleaner.noteUse()
  }

  /** The reset that is now due drops them on the server. */
  private forgetPrepared(): void {
    if (this.prepared.size > 0) forgetPrepared(this.client)
    this.prepared.clear()
  }
}
