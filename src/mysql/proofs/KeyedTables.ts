import { isRejected, type Run, type WireContext } from "../../session/Wire.js"
import type { TableUse } from "../../sqltext/mysqlReads.js"

/** A table that has been read only once or twice is not worth a question. */
const READS_BEFORE_LOOKUP = 5
const RETRY_MILLIS = 30_000
const MOST_IN_LOOKUP = 20
const MOST_REMEMBERED = 2_000

interface Entry {
  isKeyed: boolean
  reads: number
  retryAt: number
}

/**
 * An expression that is 1 for a table whose reads can be proved. The tables of `performance_schema` have keys too, but they
 * show the session. MariaDB lets a generated column assign a variable, as in `AS (@x := id)`.
 */
const isProvable = (name: string): string => {
  // A name has no quote or backslash.
  const [table, schema] = name.split(".").reverse()
  const isTable = `TABLE_SCHEMA = ${schema ? `'${schema}'` : "DATABASE()"} AND TABLE_NAME = '${table}'`
  return `(EXISTS (SELECT 1 FROM information_schema.STATISTICS WHERE ${isTable}
      AND INDEX_NAME = 'PRIMARY' AND LOWER(TABLE_SCHEMA) <> 'performance_schema')
    AND 0 = (SELECT COUNT(*) FROM information_schema.COLUMNS WHERE ${isTable} AND GENERATION_EXPRESSION LIKE '%@%'))`
}

/**
 * The names that a pool has found to be tables with a primary key. Only on those does the guard succeed, so this keeps
 * views from causing errors. It may be out of date: the guard is what makes a read safe.
 */
export class KeyedTables {
  private readonly entries = new Map<string, Entry>()
  private readonly wanted = new Set<string>()
  /** One lookup runs at a time. This is a time and not a flag, because its connection may close before it starts. */
  private busyUntil = -Infinity

  constructor(private readonly now: () => number) {}

  /** Also counts the read towards a lookup of the tables that are not known. */
  areKeyed(tables: ReadonlyArray<TableUse>): boolean {
    let all = true
    for (const { name } of tables) {
      const entry = this.entryOf(name)
      if (entry.isKeyed) continue
      all = false
      if (++entry.reads >= READS_BEFORE_LOOKUP && this.wanted.size < MOST_IN_LOOKUP && this.now() >= entry.retryAt)
        this.wanted.add(name)
    }
    return all
  }

  /** The guard has failed on one of these. */
  forget(tables: ReadonlyArray<TableUse>): void {
    for (const { name } of tables) Object.assign(this.entryOf(name), { isKeyed: false, reads: 0 })
  }

  /** Gives the names to pass to `lookUp`, if a lookup is due. */
  claimLookup(): ReadonlyArray<string> | undefined {
    if (this.wanted.size === 0 || this.now() < this.busyUntil) return undefined
    const names = [...this.wanted]
    this.wanted.clear()
    this.busyUntil = this.now() + RETRY_MILLIS
    for (const name of names) this.entryOf(name).retryAt = this.busyUntil
    return names
  }

  async lookUp(names: ReadonlyArray<string>, run: Run): Promise<void> {
    try {
      const [answers = []] = await run({ text: `SELECT ${names.map(isProvable).join(", ")} LIMIT 1` })
      for (const [index, name] of names.entries()) this.entryOf(name).isKeyed = answers[index] === "1"
    } catch (error) {
      if (!isRejected(error)) throw error
    } finally {
      this.busyUntil = -Infinity
    }
  }

  private entryOf(name: string): Entry {
    let entry = this.entries.get(name)
    if (entry) return entry
    if (this.entries.size >= MOST_REMEMBERED) this.entries.delete(this.entries.keys().next().value!)
    this.entries.set(name, (entry = { isKeyed: false, reads: 0, retryAt: -Infinity }))
    return entry
  }
}

const byPool = new WeakMap<WireContext, KeyedTables>()

export const keyedTablesOf = (context: WireContext): KeyedTables => {
  if (!byPool.has(context)) byPool.set(context, new KeyedTables(context.now))
  return byPool.get(context)!
}
