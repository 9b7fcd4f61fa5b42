// No server lists a session's temporary tables, prepared statements or locks for an ordinary user, so they are counted.
import type { Run } from "../../session/Wire.js"
import { makesTemporary, readCounters } from "./repeats.js"
import type { Step } from "./steps.js"

/** What a session has made since its last reset. */
export interface ObjectCounts {
  readonly tables: number
  /** Named locks, prepared statements, handlers, table locks and resource groups. */
  readonly others: ReadonlyArray<number>
}

const makesTable = /^\s*create\s+(or\s+replace\s+)?table\b/i

/** Counting releases the session's named locks. `texts` are the statements that have run. */
export const countObjects = async (run: Run, texts: ReadonlyArray<string>): Promise<ObjectCounts> => {
  const counters = await readCounters(
    run,
    "create_t|create_sequence|prepare_sql|dealloc_sql|ha_open|lock_tables|set_resource_group"
  )
  const count = (name: string): number => counters.get(name) ?? 0
  const locks = Number((await run({ text: "SELECT RELEASE_ALL_LOCKS() LIMIT 1" }))[0]![0])
  // Oracle's MySQL counts temporary tables with the others.
  const permanent = texts.filter((text) => makesTable.test(text)).length
  const prepared = count("prepare_sql") - count("dealloc_sql")
  return {
    tables:
      count("create_sequence") +
      (counters.get("create_temporary_table") ?? Math.max(0, count("create_table") - permanent)),
    others: [locks, prepared, count("ha_open"), count("lock_tables"), count("set_resource_group")]
  }
}

export const hasAny = ({ tables, others }: ObjectCounts): boolean => tables > 0 || others.some(Boolean)

/** Whether `tables` are all the temporary tables that the session has, given that it has `made` this many. */
export const areAllNamed = (steps: ReadonlyArray<Step>, tables: Map<string, string>, made: number): boolean => {
  const madeByName = steps.filter(({ text }) => makesTemporary.test(text)).length
  const changesDatabase = steps.some(({ text }) => /^\s*use\b/i.test(text))
  // Definitions are counted, because `t` and `db.t` may name the same table.
  return new Set(tables.values()).size >= made || (madeByName >= made && !changesDatabase)
}
